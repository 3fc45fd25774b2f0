//go:build wasip1

package sdk

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/yaml"

	"davit.example/sdk/internal/wit"
)

var patchTypes = map[types.PatchType]wit.PatchType{
	types.MergePatchType:          wit.MergePatch,
	types.JSONPatchType:           wit.JSONPatch,
	types.StrategicMergePatchType: wit.StrategicPatch,
	types.ApplyPatchType:          wit.ApplyPatch,
}

// callAPIServer turns a request of client-go into a call of the host, and returns the answer's body.
func callAPIServer(request *http.Request, body []byte) ([]byte, error) {
	parts, query := strings.Split(strings.Trim(request.URL.Path, "/"), "/"), request.URL.Query()
	if parts[0] == "api" {
		parts = append([]string{"apis", ""}, parts[1:]...)
	}
	switch {
	case parts[0] == "version" || parts[0] == "apis" && len(parts) < 4:
		return discover(strings.TrimSuffix(request.URL.Path, "/"))
	case parts[0] != "apis":
		return nil, errors.New("a component can ask the API server only for objects and discovery")
	case query.Get("watch") == "true":
		return nil, errors.New("a component cannot open a watch of its own; use the controller's Watches")
	case !guest.isSetUp:
		return nil, errors.New("main cannot read objects before the manager starts; read them in a reconciler, " +
			"or give the operator `args`, `env` or `files`")
	}
	call, err := targetOf(schema.GroupVersion{Group: parts[1], Version: parts[2]}, parts[3:])
	if err != nil {
		return nil, err
	}
	contentType := request.Header.Get("Content-Type")
	if len(body) > 0 && contentType == runtime.ContentTypeProtobuf {
		return nil, errors.New("a component sends JSON, not protobuf; leave the ContentType of the rest.Config as it is")
	}
	call.Body = body
	switch request.Method {
	case http.MethodGet:
		call.Operation = oneOrAll(call, wit.Get, wit.List)
	case http.MethodPost:
		call.Operation = wit.Create
	case http.MethodPut:
		call.Operation = wit.Update
	case http.MethodPatch:
		call.Operation = wit.Patch
		err = setPatch(call, types.PatchType(contentType))
	case http.MethodDelete:
		call.Operation = oneOrAll(call, wit.Delete, wit.DeleteCollection)
		err = addDeleteOptions(query, body)
	default:
		err = fmt.Errorf("a component cannot send %s to the API server", request.Method)
	}
	if err != nil {
		return nil, err
	}
	for _, name := range slices.Sorted(maps.Keys(query)) {
		// The host has its own deadline, and the others do not change the result.
		if !slices.Contains([]string{"timeout", "timeoutSeconds", "pretty", "allowWatchBookmarks"}, name) {
			call.Options = append(call.Options, name, query.Get(name))
		}
	}
	return call.Send()
}

func targetOf(groupVersion schema.GroupVersion, path []string) (_ *wit.Request, err error) {
	var call wit.Request
	if len(path) > 2 && path[0] == "namespaces" && path[2] != "status" && path[2] != "finalize" {
		call.Namespace, path = path[1], path[2:]
	}
	if len(path) > 1 {
		call.Name, call.Subresource = path[1], strings.Join(path[2:], "/")
	}
	call.Kind, err = kindAt(groupVersion.WithResource(path[0]))
	return &call, err
}

func oneOrAll(call *wit.Request, one, all wit.Operation) wit.Operation {
	if call.Name == "" {
		return all
	}
	return one
}

func setPatch(call *wit.Request, patchType types.PatchType) (err error) {
	var isKnown bool
	if call.PatchType, isKnown = patchTypes[patchType]; !isKnown {
		return fmt.Errorf("a component cannot send a patch of the type %q", patchType)
	}
	if call.PatchType == wit.ApplyPatch && !json.Valid(call.Body) {
		call.Body, err = yaml.YAMLToJSON(call.Body)
	}
	return err
}

func addDeleteOptions(query url.Values, body []byte) error {
	var options metav1.DeleteOptions
	if len(body) > 0 {
		if err := json.Unmarshal(body, &options); err != nil {
			return err
		}
	}
	if required := options.Preconditions; required != nil {
		if required.UID != nil {
			query.Set("uid", string(*required.UID))
		}
		if required.ResourceVersion != nil {
			query.Set("resourceVersion", *required.ResourceVersion)
		}
	}
	if options.PropagationPolicy != nil {
		query.Set("propagationPolicy", string(*options.PropagationPolicy))
	} else if options.OrphanDependents != nil && *options.OrphanDependents {
		query.Set("propagationPolicy", string(metav1.DeletePropagationOrphan))
	}
	if options.GracePeriodSeconds != nil {
		query.Set("gracePeriodSeconds", strconv.FormatInt(*options.GracePeriodSeconds, 10))
	}
	if len(options.DryRun) > 0 {
		query.Set("dryRun", options.DryRun[0])
	}
	return nil
}
