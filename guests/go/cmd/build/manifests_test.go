package main

import (
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"testing/fstest"

	"davit.example/sdk/internal/project"
)

const (
	role = `
---
kind: ClusterRole
rules:
- {apiGroups: [apps], resources: [deployments, deployments/scale], verbs: [get, watch]}
- {nonResourceURLs: [/metrics], verbs: [get]}
---
kind: Role
metadata: {namespace: system}
rules:
- {apiGroups: [""], resources: [secrets], resourceNames: [login], verbs: [list]}
`
	webhooks = `
kind: ValidatingWebhookConfiguration
webhooks:
- {name: vpod.kb.io, clientConfig: {service: {path: /validate--v1-pod}}, failurePolicy: Fail}
`
)

func projectWith(t *testing.T, files map[string]string) *build {
	all, root := fstest.MapFS{}, t.TempDir()
	for name, text := range files {
		all[filepath.Join("config", name)] = &fstest.MapFile{Data: []byte(text)}
	}
	if err := os.CopyFS(root, all); err != nil {
		t.Fatal(err)
	}
	return &build{root: root}
}

func TestOnlyTheManagersRoleGivesPermissions(t *testing.T) {
	everything := "{kind: ClusterRole, rules: [{apiGroups: ['*'], resources: ['*'], verbs: ['*']}]}"
	for _, text := range []string{role, "\ufeff" + strings.ReplaceAll(role, "\n", "\r\n")} {
		described, _, err := projectWith(t, map[string]string{
			"rbac/role.yaml": text, "rbac/admin_role.yaml": everything, "prometheus/role.yaml": everything,
		}).readManifests()
		wanted := []project.Permission{
			{Group: "apps", Resource: "deployments", Verbs: []string{"get"}},
			{Group: "apps", Resource: "deployments", Subresource: "scale", Verbs: []string{"get"}},
			{Resource: "secrets", Verbs: []string{"list"}, Names: []string{"login"}, Namespaces: []string{"system"}},
		}
		if err != nil || !reflect.DeepEqual(described.Permissions, wanted) {
			t.Fatal(described.Permissions, err)
		}
	}
}

func TestAWebhookKeepsTheSelectorOfItsPatch(t *testing.T) {
	files := map[string]string{
		"rbac/role.yaml":             role,
		"webhook/manifests.yaml":     webhooks,
		"webhook/kustomization.yaml": "patches: [{path: patch.yaml}]",
		"webhook/patch.yaml": `{kind: ValidatingWebhookConfiguration, webhooks: [{name: vpod.kb.io, objectSelector:
  {matchLabels: {a: b}, matchExpressions: [{key: c, operator: NotIn, values: [d, e]}, {key: f, operator: Exists}]}}]}`,
	}
	described, _, err := projectWith(t, files).readManifests()
	if err != nil {
		t.Fatal(err)
	}
	if got := described.Webhooks[0].Settings; got.ObjectSelector != "a=b,c notin (d,e),f" || got.FailurePolicy != "Fail" {
		t.Fatal(got)
	}

	files["webhook/kustomization.yaml"] = `
patches:
- {target: {kind: MutatingWebhookConfiguration}, patch: "[{op: remove, path: /webhooks/0}]"}
- {target: {kind: ValidatingWebhookConfiguration}, patch: "[{op: add, path: /webhooks/0/objectSelector, value: {matchLabels: {g: h}}}]"}
`
	if described, _, err := projectWith(t, files).readManifests(); err != nil || described.Webhooks[0].Settings.ObjectSelector != "g=h" {
		t.Fatal(described, err)
	}
}

func TestAProjectWithoutManifestsIsToldToMakeThem(t *testing.T) {
	if _, _, err := projectWith(t, nil).readManifests(); err == nil || !strings.Contains(err.Error(), "make manifests") {
		t.Fatal(err)
	}
}
