//go:build wasip1

package sdk

import (
	"maps"
	"slices"

	"k8s.io/apimachinery/pkg/fields"
	"sigs.k8s.io/controller-runtime/pkg/cache"
)

// A scope is the part of a kind that the cache's options select in one namespace, or in all others.
type scope struct {
	watched   *watchedKind
	namespace string
	cache.Config
	// watch is its name in the declaration. It is empty for a kind that is read live.
	watch string
}

// scopesOf applies cache.Options in controller-runtime's order of precedence.
func (c *hostCache) scopesOf(watched *watchedKind) (scopes []*scope) {
	own := c.byObject[gvkOf(watched.kind)]
	namespaces := own.Namespaces
	if namespaces == nil {
		namespaces = c.options.DefaultNamespaces
	}
	if len(namespaces) == 0 || !watched.kind.Namespaced {
		namespaces = map[string]cache.Config{cache.AllNamespaces: {}}
	}
	names := slices.Sorted(maps.Keys(namespaces))
	for _, name := range names {
		s := &scope{watched: watched, namespace: name, Config: namespaces[name]}
		s.fillFrom(cache.Config{LabelSelector: own.Label, FieldSelector: own.Field, Transform: own.Transform})
		if watched.kind.Namespaced {
			s.fillFrom(c.options.DefaultNamespaces[name])
		}
		s.fillFrom(cache.Config{
			LabelSelector: c.options.DefaultLabelSelector,
			FieldSelector: c.options.DefaultFieldSelector,
			Transform:     c.options.DefaultTransform,
		})
		if name == cache.AllNamespaces {
			for _, other := range names[1:] {
				s.FieldSelector = bothFields(s.FieldSelector, fields.OneTermNotEqualSelector("metadata.namespace", other))
			}
		}
		scopes = append(scopes, s)
	}
	return scopes
}

func (s *scope) fillFrom(defaults cache.Config) {
	if s.LabelSelector == nil {
		s.LabelSelector = defaults.LabelSelector
	}
	if s.FieldSelector == nil {
		s.FieldSelector = defaults.FieldSelector
	}
	if s.Transform == nil {
		s.Transform = defaults.Transform
	}
}

func bothFields(first, second fields.Selector) fields.Selector {
	if first == nil || first.Empty() {
		return second
	}
	return fields.AndSelectors(first, second)
}

func selectorText(selector interface{ String() string }) string {
	if selector == nil {
		return ""
	}
	return selector.String()
}

// scopeFor returns the scope that holds a namespace, or nil.
func (w *watchedKind) scopeFor(namespace string) *scope {
	for _, s := range slices.Backward(w.scopes) {
		if s.namespace == namespace || s.namespace == cache.AllNamespaces {
			return s
		}
	}
	return nil
}
