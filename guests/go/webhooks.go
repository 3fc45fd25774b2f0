//go:build wasip1

package sdk

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"

	admissionv1 "k8s.io/api/admission/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/healthz"

	"davit.example/sdk/internal/project"
	"davit.example/sdk/internal/wit"
)

// webhookServer holds the handlers that main registers. The host listens.
type webhookServer struct {
	mux      *http.ServeMux
	handlers map[string]http.Handler
	// paths are by the declared name.
	paths map[string]string
}

func newWebhookServer() webhookServer {
	return webhookServer{http.NewServeMux(), map[string]http.Handler{}, map[string]string{}}
}

func (s *webhookServer) Register(path string, handler http.Handler) {
	s.mux.Handle(path, handler)
	s.handlers[path] = handler
}

func (s *webhookServer) WebhookMux() *http.ServeMux    { return s.mux }
func (*webhookServer) NeedLeaderElection() bool        { return false }
func (*webhookServer) StartedChecker() healthz.Checker { return healthz.Ping }

func (*webhookServer) Start(ctx context.Context) error {
	<-ctx.Done()
	return nil
}

// declare returns the webhooks of the manifests that have a handler.
func (s *webhookServer) declare(watches []watchDeclaration) (declared []webhookDeclaration, err error) {
	for _, webhook := range guest.project.Webhooks {
		if _, pattern := s.mux.Handler(requestTo(context.Background(), webhook.Path, "")); pattern == "" {
			noteOnce("a webhook of the manifests is not served, since main registers no handler for it", "path", webhook.Path)
			continue
		}
		rules, err := rulesOf(webhook)
		if err != nil {
			return nil, fmt.Errorf("the webhook %s: %w", webhook.Path, err)
		}
		s.paths[webhook.Settings.Name] = webhook.Path
		declared = append(declared, webhookDeclaration{webhook.Settings, webhookWorkers, rules, watches})
	}
	for _, path := range slices.Sorted(maps.Keys(s.handlers)) {
		if path != conversionPath && !slices.Contains(slices.Collect(maps.Values(s.paths)), path) {
			guest.settings.refuse(path, "the webhook "+path+" is in no manifest, so it has no rules; run `make manifests`")
		}
	}
	return declared, nil
}

func rulesOf(webhook project.Webhook) (rules []ruleDeclaration, err error) {
	among := func(list []string, value string) bool {
		return slices.Contains(list, value) || slices.Contains(list, "*")
	}
	known := slices.Clone(guest.kinds)
	for gvk := range guest.manager.GetScheme().AllKnownTypes() {
		if _, isKnown := guest.kinds.byKind(gvk); !isKnown && mentions(webhook, gvk.Group) {
			known = append(known, guest.kinds.guess(gvk))
		}
	}
	for _, rule := range webhook.Rules {
		operations := rule.Operations
		if slices.Contains(operations, "*") {
			operations = []string{"CREATE", "UPDATE", "DELETE", "CONNECT"}
		}
		for _, resource := range rule.Resources {
			plural, subresource, _ := strings.Cut(resource, "/")
			before := len(rules)
			for _, kind := range known {
				if kind.Plural == plural && among(rule.APIGroups, kind.Group) && among(rule.APIVersions, kind.Version) {
					rules = append(rules, ruleDeclaration{kind, subresource, operations})
				}
			}
			if len(rules) == before || subresource == "*" {
				return nil, fmt.Errorf("%q names no known kind; a rule takes no wildcard, and `config.kinds` adds a kind", resource)
			}
		}
	}
	slices.SortStableFunc(rules, func(a, b ruleDeclaration) int {
		return cmp.Or(cmp.Compare(a.Resource.Resource(), b.Resource.Resource()), cmp.Compare(a.Resource.Version, b.Resource.Version))
	})
	return rules, nil
}

func mentions(webhook project.Webhook, group string) bool {
	return slices.ContainsFunc(webhook.Rules, func(rule project.Rule) bool { return slices.Contains(rule.APIGroups, group) })
}

func (o *operator) Admit(call wit.Call, request string) (verdict wit.Verdict, err error) {
	ctx, end := beginCall(call, true)
	defer end()
	var review struct {
		Response admissionv1.AdmissionResponse
	}
	server := &o.manager.webhooks
	body := `{"apiVersion":"admission.k8s.io/v1","kind":"AdmissionReview","request":` + request + "}"
	if err := server.post(ctx, server.paths[call.Name], body, &review); err != nil {
		return verdict, err
	}
	response := review.Response
	verdict.Warnings = response.Warnings
	if response.Allowed {
		verdict.Patch = response.Patch
		return verdict, nil
	}
	status := cmp.Or(response.Result, &metav1.Status{})
	status.Message = cmp.Or(status.Message, string(status.Reason), "denied without explanation")
	verdict.Denial, err = json.Marshal(status)
	return verdict, err
}

func requestTo(ctx context.Context, path, body string) *http.Request {
	request, _ := http.NewRequestWithContext(ctx, http.MethodPost, "/", strings.NewReader(body))
	request.URL.Path = path
	request.Header.Set("Content-Type", "application/json")
	return request
}

// post calls a handler as the API server would, and decodes its answer into review.
func (s *webhookServer) post(ctx context.Context, path, body string, review any) error {
	response := &bufferedResponse{header: http.Header{}, code: http.StatusOK}
	s.mux.ServeHTTP(response, requestTo(ctx, path, body))
	if response.code != http.StatusOK {
		return fmt.Errorf("the handler of %s answered %d: %s", path, response.code, response)
	}
	return json.Unmarshal(response.Bytes(), review)
}

type bufferedResponse struct {
	bytes.Buffer
	header http.Header
	code   int
}

func (r *bufferedResponse) Header() http.Header  { return r.header }
func (r *bufferedResponse) WriteHeader(code int) { r.code = code }
