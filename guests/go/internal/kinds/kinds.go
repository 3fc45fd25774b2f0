// Package kinds describes the kinds of object that are known without asking a cluster.
package kinds

import (
	_ "embed"
	"strings"
)

// Kind is a resource-type of the WIT.
type Kind struct {
	Group      string `json:"group"`
	Version    string `json:"version"`
	Kind       string `json:"kind"`
	Plural     string `json:"plural"`
	Namespaced bool   `json:"namespaced"`
}

// APIVersion is the group and the version, as objects name them.
func (k Kind) APIVersion() string { return strings.TrimPrefix(k.Group+"/"+k.Version, "/") }

// Resource is the plural and the group, which is also the name of a CRD.
func (k Kind) Resource() string { return strings.TrimSuffix(k.Plural+"."+k.Group, ".") }

// Kubernetes 1.34 serves these by default. A test compares the file with a real API server.
//
//go:embed builtin.txt
var builtin string

// KubernetesMinor is the minor version of Kubernetes that Builtin describes.
const KubernetesMinor = "34"

// Builtin returns the kinds of Kubernetes itself, with a group's preferred version first.
func Builtin() []Kind {
	var all []Kind
	for line := range strings.Lines(builtin) {
		fields := strings.Fields(line)
		group, version, hasGroup := strings.Cut(fields[0], "/")
		if !hasGroup {
			group, version = "", group
		}
		all = append(all, Kind{group, version, fields[1], fields[2], fields[3] == "namespaced"})
	}
	return all
}
