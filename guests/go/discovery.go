//go:build wasip1

package sdk

import (
	"encoding/json"
	"net/http"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/version"

	"davit.example/sdk/internal/kinds"
	"davit.example/sdk/internal/wit"
)

var errNotServed = &wit.Error{
	Code: http.StatusNotFound, Reason: "NotServed", Message: "the server could not find the requested resource",
}

// discover asks the cluster. Setup must not depend on a cluster, so it gets the known kinds.
func discover(path string) ([]byte, error) {
	if guest.isSetUp {
		return wit.Discover(path)
	}
	noteOnce("main's discovery saw only the built-in kinds, the component's CRDs and `config.kinds`", "kubernetes", "1."+kinds.KubernetesMinor)
	if document := guest.kinds.document(path); document != nil {
		return json.Marshal(document)
	}
	return nil, errNotServed
}

func (k knownKinds) document(path string) any {
	switch path {
	case "/version":
		return version.Info{Major: "1", Minor: kinds.KubernetesMinor, GitVersion: "v1." + kinds.KubernetesMinor + ".0"}
	case "/api":
		return metav1.APIVersions{Versions: []string{"v1"}}
	case "/apis":
		return metav1.APIGroupList{Groups: k.groups()}
	}
	_, name, _ := strings.Cut(path[1:], "/")
	for _, group := range k.groups() {
		if group.Name == name {
			return group
		}
	}
	list := metav1.APIResourceList{GroupVersion: name}
	for _, kind := range k {
		if kind.APIVersion() == name {
			list.APIResources = append(list.APIResources, metav1.APIResource{
				Name: kind.Plural, SingularName: strings.ToLower(kind.Kind), Kind: kind.Kind, Namespaced: kind.Namespaced,
				Verbs: []string{"create", "delete", "deletecollection", "get", "list", "patch", "update", "watch"},
			})
		}
	}
	if list.APIResources == nil {
		return nil
	}
	return list
}

func (k knownKinds) groups() (groups []metav1.APIGroup) {
	for _, kind := range k {
		served := metav1.GroupVersionForDiscovery{GroupVersion: kind.APIVersion(), Version: kind.Version}
		i := slices.IndexFunc(groups, func(group metav1.APIGroup) bool { return group.Name == kind.Group })
		switch {
		case kind.Group == "":
		case i < 0:
			groups = append(groups, metav1.APIGroup{
				Name: kind.Group, Versions: []metav1.GroupVersionForDiscovery{served}, PreferredVersion: served,
			})
		case !slices.Contains(groups[i].Versions, served):
			groups[i].Versions = append(groups[i].Versions, served)
		}
	}
	return groups
}

var discoveredKinds = map[schema.GroupVersionResource]kinds.Kind{}

// kindAt returns the kind that a request's path names.
func kindAt(resource schema.GroupVersionResource) (kinds.Kind, error) {
	for _, kind := range guest.kinds {
		if kind.Plural == resource.Resource && kind.Group == resource.Group && kind.Version == resource.Version {
			return kind, nil
		}
	}
	if kind, ok := discoveredKinds[resource]; ok {
		return kind, nil
	}
	path := "/apis/" + resource.GroupVersion().String()
	if resource.Group == "" {
		path = "/api/" + resource.Version
	}
	var list metav1.APIResourceList
	body, err := wit.Discover(path)
	if err == nil {
		err = json.Unmarshal(body, &list)
	}
	if err != nil {
		return kinds.Kind{}, err
	}
	for _, served := range list.APIResources {
		if served.Name == resource.Resource {
			discoveredKinds[resource] = kinds.Kind{
				Group: resource.Group, Version: resource.Version, Kind: served.Kind, Plural: served.Name, Namespaced: served.Namespaced,
			}
			return discoveredKinds[resource], nil
		}
	}
	return kinds.Kind{}, errNotServed
}
