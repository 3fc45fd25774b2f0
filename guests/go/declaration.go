//go:build wasip1

package sdk

import (
	"cmp"
	"encoding/json"
	"errors"
	"slices"
	"strings"
	"time"

	"davit.example/sdk/internal/kinds"
	"davit.example/sdk/internal/project"
)

const (
	// Each parallel worker takes an instance.
	maxWorkers = 16
	// Each takes an instance.
	webhookWorkers = 2
	// controller-runtime's default.
	defaultResync = 10 * time.Hour
	// controller-gen's name for the operator's own namespace, which kustomize replaces.
	ownNamespace = "system"
)

// These follow wit/declaration.schema.json.
type (
	declaration struct {
		Instances    string                  `json:"instances"`
		Controllers  []controllerDeclaration `json:"controllers,omitempty"`
		Webhooks     []webhookDeclaration    `json:"webhooks,omitempty"`
		Conversions  []conversionDeclaration `json:"conversions,omitempty"`
		Permissions  []project.Permission    `json:"permissions,omitempty"`
		Hosts        []string                `json:"hosts,omitempty"`
		GrantedHosts bool                    `json:"grantedHosts"`
		Checks       []healthCheck           `json:"checks,omitempty"`
		Metrics      []*metric               `json:"metrics,omitempty"`
	}
	controllerDeclaration struct {
		Name        string              `json:"name"`
		Workers     int                 `json:"workers,omitempty"`
		Watches     []watchDeclaration  `json:"watches,omitempty"`
		InitialKeys []struct{}          `json:"initialKeys,omitempty"`
		ResyncMs    int64               `json:"resyncMs,omitempty"`
		Backoff     *backoffDeclaration `json:"backoff,omitempty"`
	}
	backoffDeclaration struct {
		BaseMs int64 `json:"baseMs"`
		MaxMs  int64 `json:"maxMs"`
	}
	watchDeclaration struct {
		Name          string     `json:"name"`
		Resource      kinds.Kind `json:"resource"`
		Namespace     string     `json:"namespace,omitempty"`
		LabelSelector string     `json:"labelSelector,omitempty"`
		FieldSelector string     `json:"fieldSelector,omitempty"`
		MetadataOnly  bool       `json:"metadataOnly,omitempty"`
		ManagedFields bool       `json:"managedFields,omitempty"`
		Triggers      []any      `json:"triggers,omitempty"`
		Indexes       []string   `json:"indexes,omitempty"`
	}
	webhookDeclaration struct {
		project.WebhookSettings
		Workers int                `json:"workers"`
		Rules   []ruleDeclaration  `json:"rules"`
		Watches []watchDeclaration `json:"watches,omitempty"`
	}
	ruleDeclaration struct {
		Resource    kinds.Kind `json:"resource"`
		Subresource string     `json:"subresource,omitempty"`
		Operations  []string   `json:"operations"`
	}
	conversionDeclaration struct {
		Resource kinds.Kind `json:"resource"`
		Versions []string   `json:"versions"`
	}
)

func (o *operator) declare() (_ []byte, err error) {
	m := o.manager
	// main may add these in the order of a map, and every instance must declare the same.
	slices.SortFunc(m.controllers, func(a, b *controller) int { return cmp.Compare(a.name, b.name) })
	slices.SortFunc(m.upkeep.checks, func(a, b healthCheck) int { return cmp.Compare(a.Name, b.Name) })
	for _, c := range m.controllers {
		if err := c.startSources(m); err != nil {
			return nil, err
		}
	}
	if err := m.metrics.declare(); err != nil {
		return nil, err
	}
	declared := declaration{
		Instances:    "single",
		Controllers:  m.declareControllers(),
		Conversions:  m.declareConversions(),
		Permissions:  o.permissions(),
		Hosts:        o.settings.Hosts,
		GrantedHosts: true,
		Checks:       m.upkeep.checks,
		Metrics:      m.metrics.declared,
	}
	if o.settings.Parallel {
		declared.Instances = "shared"
	}
	if declared.Webhooks, err = m.webhooks.declare(m.cache.declare(&eventHandlers{})); err != nil {
		return nil, err
	}
	if err := o.settings.refusal(); err != nil {
		return nil, err
	}
	if len(m.controllers)+len(declared.Webhooks)+len(declared.Conversions) == 0 {
		return nil, errors.New("main started the manager with no controller and no webhook; " +
			"if a goroutine sets them up, it must not wait for a timer or for a part that is left out")
	}
	text, err := json.Marshal(declared)
	if err != nil {
		return nil, err
	}
	// Joined as text, since encoding would check megabytes of schemas at each instance's start.
	return append(append(append(text[:len(text)-1], `,"crds":`...), o.crdsJSON...), '}'), nil
}

func (m *hostManager) declareControllers() (declared []controllerDeclaration) {
	resync := defaultResync
	if period := m.options.Cache.SyncPeriod; period != nil {
		resync = *period
	}
	if resync != 0 {
		resync = max(resync, time.Second)
	}
	for _, c := range m.controllers {
		declared = append(declared, controllerDeclaration{
			Name: c.name, Workers: c.workers(), Watches: m.cache.declare(&c.handlers),
			ResyncMs: resync.Milliseconds(), Backoff: c.backoff(),
		})
	}
	if len(m.upkeep.checks)+len(m.upkeep.handlers.all)+len(m.metrics.declared) > 0 {
		declared = append(declared, controllerDeclaration{
			Name: upkeepName, Watches: m.cache.declare(&m.upkeep.handlers), InitialKeys: []struct{}{{}},
		})
	}
	return declared
}

// declare returns every watch, since any part of an operator can read all of the manager's cache.
func (c *hostCache) declare(handlers *eventHandlers) (watches []watchDeclaration) {
	for _, scope := range c.scopes {
		watch := watchDeclaration{
			Name: scope.watch, Resource: scope.watched.kind, Namespace: scope.namespace,
			LabelSelector: selectorText(scope.LabelSelector), FieldSelector: selectorText(scope.FieldSelector),
			MetadataOnly: scope.watched.metadataOnly, ManagedFields: guest.settings.ManagedFields,
			Triggers: handlers.triggers(scope.watched),
		}
		for _, index := range scope.watched.indexes {
			watch.Indexes = append(watch.Indexes, index.name)
		}
		slices.Sort(watch.Indexes)
		watches = append(watches, watch)
	}
	slices.SortFunc(watches, func(a, b watchDeclaration) int { return cmp.Compare(a.Name, b.Name) })
	return watches
}

func (o *operator) permissions() []project.Permission {
	for _, permission := range o.project.Permissions {
		if i := slices.Index(permission.Namespaces, ownNamespace); i >= 0 {
			permission.Namespaces[i] = o.hostNamespace
		}
	}
	return o.project.Permissions
}

// plainName keeps what the host allows in a name.
func plainName(name string) string {
	plain := strings.Map(func(r rune) rune {
		if 'a' <= r && r <= 'z' || 'A' <= r && r <= 'Z' || '0' <= r && r <= '9' || r == '.' || r == '_' {
			return r
		}
		return '-'
	}, name)
	return cmp.Or(strings.TrimLeft(plain, "._-"), "unnamed")
}
