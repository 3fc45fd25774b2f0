//go:build wasip1

package sdk

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/selection"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/client/apiutil"

	"davit.example/sdk/internal/wit"
)

// readable returns the watch of a kind, or else scopes that read it live.
func (c *hostCache) readable(gvk schema.GroupVersionKind, metadataOnly bool) (*watchedKind, error) {
	if !guest.isSetUp {
		return nil, &cache.ErrCacheNotStarted{}
	}
	watched := c.find(gvk, metadataOnly)
	if watched == nil {
		watched = c.find(gvk, false)
	}
	if watched != nil && currentCall != nil && currentCall.hasCaches {
		return watched, nil
	}
	if watched == nil && c.options.ReaderFailOnMissingInformer {
		return nil, &cache.ErrResourceNotCached{GVK: gvk}
	}
	mapping, err := guest.manager.mapper.RESTMapping(gvk.GroupKind(), gvk.Version)
	if err != nil {
		return nil, err
	}
	live := &watchedKind{kind: kindOf(mapping)}
	live.scopes = c.scopesOf(live)
	if watched == nil {
		noteOnce("a kind that is not watched is read from the API server each time", "kind", live.kind.Resource())
	}
	return live, nil
}

func (c *hostCache) Get(_ context.Context, key client.ObjectKey, out client.Object, _ ...client.GetOption) error {
	gvk, err := apiutil.GVKForObject(out, c.scheme)
	if err != nil {
		return err
	}
	watched, err := c.readable(gvk, isMetadata(out))
	if err != nil {
		return err
	}
	if !watched.kind.Namespaced {
		key.Namespace = ""
	}
	scope := watched.scopeFor(key.Namespace)
	if scope == nil {
		return fmt.Errorf("unable to get: %v because of unknown namespace for the cache", key)
	}
	text, err := scope.get(wit.Key(key))
	if err != nil {
		return err
	}
	if text == "" {
		return apierrors.NewNotFound(schema.GroupResource{Group: gvk.Group, Resource: gvk.Kind}, key.Name)
	}
	object, err := scope.decode(out, text, atSecondRead)
	if err != nil {
		return err
	}
	reflect.ValueOf(out).Elem().Set(reflect.ValueOf(object.DeepCopyObject()).Elem())
	return nil
}

// get returns "" for an object that does not exist.
func (s *scope) get(key wit.Key) (found string, err error) {
	if key.Name == "" || s.watched.kind.Namespaced && key.Namespace == "" {
		return "", nil
	}
	if s.watch != "" {
		return wit.CacheGet(s.watch, key)
	}
	// A list, because that is what the operator's role allows for a cached kind.
	err = s.listLive(key.Namespace, nil, fields.OneTermEqualSelector("metadata.name", key.Name), func(text string) bool {
		found = text
		return false
	})
	return found, err
}

func (c *hostCache) List(_ context.Context, out client.ObjectList, given ...client.ListOption) error {
	gvk, prototype, err := c.itemOf(out)
	if err != nil {
		return err
	}
	watched, err := c.readable(gvk, isMetadata(out))
	if err != nil {
		return err
	}
	options := (&client.ListOptions{}).ApplyOptions(given)
	indexed, err := watched.checkList(options)
	if err != nil {
		return err
	}
	scopes := watched.scopes
	if options.Namespace != "" {
		scopes = []*scope{watched.scopeFor(options.Namespace)}
		if scopes[0] == nil {
			return fmt.Errorf("unable to list: %v because of unknown namespace for the cache", options.Namespace)
		}
	}
	var items []runtime.Object
	hasRoom := func() bool { return options.Limit <= 0 || int64(len(items)) < options.Limit }
	for _, scope := range scopes {
		var undecodable error
		err := scope.list(options, indexed, func(text string) bool {
			var object client.Object
			if object, undecodable = scope.decode(prototype, text, atSecondRead); undecodable != nil {
				return false
			}
			if hasRoom() && watched.matches(object, options.LabelSelector, indexed) {
				items = append(items, object.DeepCopyObject())
			}
			return hasRoom()
		})
		if err != nil {
			return err
		}
		if undecodable != nil {
			return undecodable
		}
	}
	out.SetContinue("continue-not-supported")
	return meta.SetList(out, items)
}

func (c *hostCache) itemOf(list client.ObjectList) (schema.GroupVersionKind, client.Object, error) {
	gvk, err := apiutil.GVKForObject(list, c.scheme)
	gvk.Kind = strings.TrimSuffix(gvk.Kind, "List")
	if _, isUnstructured := list.(runtime.Unstructured); isUnstructured || err != nil {
		return gvk, &unstructured.Unstructured{}, err
	}
	if isMetadata(list) {
		return gvk, &metav1.PartialObjectMetadata{}, nil
	}
	item, err := c.scheme.New(gvk)
	object, _ := item.(client.Object)
	return gvk, object, err
}

// checkList refuses what controller-runtime's cache refuses, and returns the wanted field values.
func (w *watchedKind) checkList(options *client.ListOptions) (fields.Requirements, error) {
	if options.Continue != "" {
		return nil, errors.New("continue list option is not supported by the cache")
	}
	if options.FieldSelector == nil {
		return nil, nil
	}
	required := options.FieldSelector.Requirements()
	isInexact := func(r fields.Requirement) bool { return r.Operator == selection.NotEquals }
	if len(required) == 0 || slices.ContainsFunc(required, isInexact) {
		return nil, errors.New("non-exact field matches are not supported by the cache")
	}
	for _, requirement := range required {
		if w.index(requirement.Field) == nil {
			return nil, fmt.Errorf("Index with name field:%s does not exist", requirement.Field)
		}
	}
	// A selector that is made from a map has no fixed order, and a replay must make the same call.
	slices.SortFunc(required, func(a, b fields.Requirement) int { return strings.Compare(a.Field, b.Field) })
	return required, nil
}

// matches checks the fields after the first, and the labels, since labels.Nothing has no text.
func (w *watchedKind) matches(object client.Object, selector labels.Selector, indexed fields.Requirements) bool {
	for _, requirement := range indexed[min(1, len(indexed)):] {
		if !slices.Contains(w.index(requirement.Field).extract(object), requirement.Value) {
			return false
		}
	}
	return selector == nil || selector.Matches(labels.Set(object.GetLabels()))
}

func (s *scope) list(options *client.ListOptions, indexed fields.Requirements, visit func(string) bool) error {
	if options.Namespace != "" && !s.watched.kind.Namespaced {
		return nil
	}
	if s.watch == "" {
		return s.listLive(options.Namespace, options.LabelSelector, nil, visit)
	}
	query := wit.Pairs{"namespace", options.Namespace, "labelSelector", selectorText(options.LabelSelector)}
	if len(indexed) > 0 {
		query = append(query, "index", s.watched.index(indexed[0].Field).name, "indexValue", indexed[0].Value)
	}
	return wit.CacheList(s.watch, query, visit)
}

func (s *scope) listLive(namespace string, byLabel labels.Selector, byField fields.Selector, visit func(string) bool) error {
	if namespace == "" {
		namespace = s.namespace
	}
	both := func(first, second string) string { return strings.Trim(first+","+second, ",") }
	request := wit.Request{Operation: wit.List, Kind: s.watched.kind, Namespace: namespace}
	for token := ""; ; {
		request.Options = wit.Pairs{
			"labelSelector", both(selectorText(s.LabelSelector), selectorText(byLabel)),
			"fieldSelector", both(selectorText(s.FieldSelector), selectorText(byField)),
			"limit", "250", "continue", token,
		}
		body, err := request.Send()
		if status := statusOf(err); status != nil {
			return &apierrors.StatusError{ErrStatus: *status}
		} else if err != nil {
			return err
		}
		var page struct {
			Metadata metav1.ListMeta
			Items    []json.RawMessage
		}
		if err := json.Unmarshal(body, &page); err != nil {
			return err
		}
		for _, item := range page.Items {
			if !visit(string(item)) {
				return nil
			}
		}
		if token = page.Metadata.Continue; token == "" {
			return nil
		}
	}
}
