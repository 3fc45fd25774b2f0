package main

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/util/yaml"

	"davit.example/sdk/internal/kinds"
	"davit.example/sdk/internal/project"
)

// manifest has the fields that matter here, of all the kinds that controller-gen writes.
type manifest struct {
	Kind     string
	Metadata struct{ Name, Namespace string }
	Spec     json.RawMessage
	Rules    []policyRule
	Webhooks []webhookManifest
}

type policyRule struct{ APIGroups, Resources, ResourceNames, Verbs []string }

// isGenerated knows controller-gen's files by their names. The other roles of a scaffold are for
// users and for leader election, and the other CRDs are kustomize's patches.
func isGenerated(path string) bool {
	folder, name := filepath.Base(filepath.Dir(path)), filepath.Base(path)
	return folder == "rbac" && name == "role.yaml" || folder == "webhook" && name == "manifests.yaml" ||
		folder == "bases" && strings.HasSuffix(name, ".yaml")
}

// readManifests returns the project's description, and its CRDs for the declaration.
func (b *build) readManifests() (described project.Project, crds []any, err error) {
	folder := filepath.Join(b.root, "config")
	crds = []any{}
	hasRole := false
	err = filepath.WalkDir(folder+string(filepath.Separator), func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() || !isGenerated(path) {
			return err
		}
		text, err := os.ReadFile(path)
		if err != nil {
			return err
		}
		err = eachDocument(text, func(document []byte) error {
			var m manifest
			if err := json.Unmarshal(document, &m); err != nil {
				return err
			}
			switch m.Kind {
			case "ClusterRole", "Role":
				hasRole = true
				described.Permissions = append(described.Permissions, permissionsOf(m)...)
			case "MutatingWebhookConfiguration", "ValidatingWebhookConfiguration":
				var patched manifest
				document, err := kustomized(filepath.Dir(path), m.Kind, document)
				if err == nil {
					err = json.Unmarshal(document, &patched)
				}
				return errors.Join(err, addWebhooks(&described, patched))
			case "CustomResourceDefinition":
				crds = append(crds, map[string]any{"metadata": map[string]string{"name": m.Metadata.Name}, "spec": m.Spec})
				return addCRD(&described, m)
			}
			return nil
		})
		if err != nil {
			return fmt.Errorf("%s: %w", path, err)
		}
		return nil
	})
	if _, absent := os.Stat(folder); absent != nil || err == nil && !hasRole {
		err = errors.New("there is no config/rbac/role.yaml, which says what the operator may do; " +
			"run `make manifests`, or copy the generated files to config/rbac, config/crd/bases and config/webhook")
	}
	return described, crds, err
}

// eachDocument passes each YAML document that is not empty to visit, as JSON.
func eachDocument(text []byte, visit func([]byte) error) (err error) {
	for decoder := yaml.NewYAMLToJSONDecoder(bytes.NewReader(text)); err == nil; {
		var document json.RawMessage
		if err = decoder.Decode(&document); err == nil && len(document) > 0 {
			err = visit(document)
		}
	}
	if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}

func permissionsOf(role manifest) (permissions []project.Permission) {
	for _, rule := range role.Rules {
		// The host asks for `watch` itself, for what is watched.
		verbs := slices.DeleteFunc(slices.Clone(rule.Verbs), func(verb string) bool { return verb == "watch" })
		if slices.Contains(verbs, "*") {
			verbs = []string{"get", "list", "create", "update", "patch", "delete", "deletecollection"}
		}
		for _, group := range rule.APIGroups {
			for _, resource := range rule.Resources {
				permission := project.Permission{Group: group, Verbs: verbs, Names: rule.ResourceNames}
				permission.Resource, permission.Subresource, _ = strings.Cut(resource, "/")
				if role.Kind == "Role" && role.Metadata.Namespace != "" {
					permission.Namespaces = []string{role.Metadata.Namespace}
				}
				if len(verbs) > 0 {
					permissions = append(permissions, permission)
				}
			}
		}
	}
	return permissions
}

func addCRD(described *project.Project, m manifest) error {
	var spec struct {
		Group, Scope string
		Names        struct{ Kind, Plural string }
		Versions     []struct {
			Name    string
			Storage bool
		}
	}
	if err := json.Unmarshal(m.Spec, &spec); err != nil || len(spec.Versions) == 0 {
		return errors.Join(fmt.Errorf("the CRD %s has no versions; run `make manifests`", m.Metadata.Name), err)
	}
	var crd project.CRD
	for _, version := range spec.Versions {
		position := len(crd.Versions)
		if version.Storage {
			position = 0
		}
		crd.Versions = slices.Insert(crd.Versions, position, kinds.Kind{
			Group: spec.Group, Version: version.Name, Kind: spec.Names.Kind, Plural: spec.Names.Plural,
			Namespaced: spec.Scope != "Cluster",
		})
	}
	described.CRDs = append(described.CRDs, crd)
	return nil
}
