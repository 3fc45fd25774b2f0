//go:build wasip1

package sdk

import (
	"net/http"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/client/apiutil"

	"davit.example/sdk/internal/kinds"
	"davit.example/sdk/internal/project"
)

// knownKinds are those that need no discovery, each with its preferred version first.
type knownKinds []kinds.Kind

func newKnownKinds(built project.Project, given settings) knownKinds {
	known := slices.Clone(given.Kinds)
	for _, crd := range built.CRDs {
		known = append(known, crd.Versions...)
	}
	return append(known, kinds.Builtin()...)
}

// byKind takes an empty version for the preferred one.
func (k knownKinds) byKind(gvk schema.GroupVersionKind) (kinds.Kind, bool) {
	for _, kind := range k {
		if kind.Kind == gvk.Kind && kind.Group == gvk.Group && (gvk.Version == "" || kind.Version == gvk.Version) {
			return kind, true
		}
	}
	return kinds.Kind{}, false
}

// guess describes a kind that is watched, although setup cannot ask the cluster about it. The host
// refuses a wrong guess, and `config.kinds` corrects it.
func (k knownKinds) guess(gvk schema.GroupVersionKind) kinds.Kind {
	if kind, ok := k.byKind(gvk.GroupKind().WithVersion("")); ok {
		kind.Version = gvk.Version
		return kind
	}
	usual, _ := meta.UnsafeGuessKindToResource(gvk)
	plural, singular := usual.Resource, strings.ToLower(gvk.Kind)
	// The role has the true plural, as for a Gateway or an Ingress.
	for _, permission := range guest.project.Permissions {
		if permission.Group == gvk.Group && slices.Contains([]string{singular, singular + "s", singular + "es"}, permission.Resource) {
			plural = permission.Resource
		}
	}
	return kinds.Kind{
		Group: gvk.Group, Version: gvk.Version, Kind: gvk.Kind, Plural: plural,
		Namespaced: !strings.HasPrefix(gvk.Kind, "Cluster") || gvk.Kind == "Cluster",
	}
}

func gvkOf(kind kinds.Kind) schema.GroupVersionKind {
	return schema.GroupVersionKind{Group: kind.Group, Version: kind.Version, Kind: kind.Kind}
}

func kindOf(mapping *meta.RESTMapping) kinds.Kind {
	gvk := mapping.GroupVersionKind
	return kinds.Kind{
		Group: gvk.Group, Version: gvk.Version, Kind: gvk.Kind, Plural: mapping.Resource.Resource,
		Namespaced: mapping.Scope.Name() == meta.RESTScopeNameNamespace,
	}
}

// mapper answers for known kinds at once, and leaves the rest to controller-runtime's own.
type mapper struct {
	config     *rest.Config
	httpClient *http.Client
	dynamic    meta.RESTMapper
	// isLive is whether dynamic was made after setup, whose discovery is not the cluster's.
	isLive bool
}

func (m *mapper) discovering() meta.RESTMapper {
	if m.dynamic == nil || m.isLive != guest.isSetUp {
		dynamic, err := apiutil.NewDynamicRESTMapper(m.config, m.httpClient)
		if err != nil {
			panic(err) // The manager has made clients from the same config.
		}
		m.dynamic, m.isLive = dynamic, guest.isSetUp
	}
	return m.dynamic
}

func (m *mapper) RESTMapping(groupKind schema.GroupKind, versions ...string) (*meta.RESTMapping, error) {
	version := ""
	if len(versions) > 0 {
		version = versions[0]
	}
	kind, ok := guest.kinds.byKind(groupKind.WithVersion(version))
	if !ok {
		return m.discovering().RESTMapping(groupKind, versions...)
	}
	gvk, scope := gvkOf(kind), meta.RESTScopeRoot
	if kind.Namespaced {
		scope = meta.RESTScopeNamespace
	}
	return &meta.RESTMapping{Resource: gvk.GroupVersion().WithResource(kind.Plural), GroupVersionKind: gvk, Scope: scope}, nil
}

func (m *mapper) RESTMappings(groupKind schema.GroupKind, versions ...string) ([]*meta.RESTMapping, error) {
	return m.discovering().RESTMappings(groupKind, versions...)
}

func (m *mapper) KindFor(resource schema.GroupVersionResource) (schema.GroupVersionKind, error) {
	return m.discovering().KindFor(resource)
}

func (m *mapper) KindsFor(resource schema.GroupVersionResource) ([]schema.GroupVersionKind, error) {
	return m.discovering().KindsFor(resource)
}

func (m *mapper) ResourceFor(resource schema.GroupVersionResource) (schema.GroupVersionResource, error) {
	return m.discovering().ResourceFor(resource)
}

func (m *mapper) ResourcesFor(resource schema.GroupVersionResource) ([]schema.GroupVersionResource, error) {
	return m.discovering().ResourcesFor(resource)
}

func (m *mapper) ResourceSingularizer(resource string) (string, error) {
	return m.discovering().ResourceSingularizer(resource)
}
