{{/*
Each of these adds to .rules, which has a list of RBAC rules for each namespace, and for the cluster under "".
Together they allow what `host rbac` prints.
*/}}

{{/* Takes rules, namespaces (none for the cluster), group, resource, verbs and names. */}}
{{- define "davit.allow" -}}
{{- $rule := dict "apiGroups" (list (.group | default "")) "resources" (list .resource) "verbs" .verbs }}
{{- with .names }}{{ $_ := set $rule "resourceNames" . }}{{ end }}
{{- range $namespace := .namespaces | default (list "") }}
  {{- $_ := set $.rules $namespace (append (get $.rules $namespace | default list) $rule | uniq) }}
{{- end }}
{{- end }}

{{/* Takes rules, grants, and the namespaces that those are confined to (none for all). */}}
{{- define "davit.allowGrants" -}}
{{- range $grant := .grants }}
  {{- $namespaces := $grant.namespaces | default $.namespaces }}
  {{- if $.namespaces }}
    {{- range $namespaces }}{{ if not (has . $.namespaces) }}{{ $namespaces = without $namespaces . }}{{ end }}{{ end }}
  {{- end }}
  {{- if and $grant.resource (or $namespaces (not $.namespaces)) }}
    {{- $verbs := without $grant.verbs "validate" "mutate" "convert" }}
    {{- /* A shadow run lists the objects that it shows to webhooks. */}}
    {{- if ne (len $verbs) (len $grant.verbs) }}
      {{- include "davit.allow" (dict "rules" $.rules "namespaces" $namespaces "group" $grant.group "resource" $grant.resource "verbs" (list "list")) }}
    {{- end }}
    {{- /* RBAC has no wildcard for the subresources of one resource. */}}
    {{- $subresources := list ($grant.subresource | default "") }}
    {{- if has "*" $subresources }}
      {{- $subresources = eq $grant.resource "*" | ternary (list "") (list "" "finalizers" "scale" "status") }}
    {{- end }}
    {{- range $subresource := $subresources }}
      {{- $resource := list $grant.resource $subresource | compact | join "/" }}
      {{- $named := $verbs }}
      {{- /* A new object's name is in the body, which RBAC does not read. */}}
      {{- if and $grant.names (has "create" $verbs) (not $subresource) }}
        {{- $named = without $verbs "create" }}
        {{- include "davit.allow" (dict "rules" $.rules "namespaces" $namespaces "group" $grant.group "resource" $resource "verbs" (list "create")) }}
      {{- end }}
      {{- if $named }}
        {{- include "davit.allow" (dict "rules" $.rules "namespaces" $namespaces "group" $grant.group "resource" $resource "verbs" $named "names" $grant.names) }}
      {{- end }}
    {{- end }}
  {{- end }}
{{- end }}
{{- end }}

{{/* Takes rules and root. */}}
{{- define "davit.allowHost" -}}
{{- $rules := .rules }}
{{- $id := .root.Release.Name }}
{{- $home := list .root.Release.Namespace }}
{{- include "davit.allow" (dict "rules" $rules "namespaces" $home "resource" "events" "verbs" (list "create" "patch")) }}
{{- include "davit.allow" (dict "rules" $rules "namespaces" $home "resource" "pods" "verbs" (list "get")) }}
{{- include "davit.allow" (dict "rules" $rules "namespaces" $home "group" "apps" "resource" "replicasets" "verbs" (list "get")) }}
{{- include "davit.allow" (dict "rules" $rules "namespaces" $home "resource" "configmaps" "verbs" (list "create" "get" "patch") "names" (list (print $id "-rollouts"))) }}
{{- $leases := dict "group" "coordination.k8s.io" "resource" "leases" "verbs" (list "create" "delete" "get" "list" "update" "watch") }}
{{- if not .root.Values.sharding }}
  {{- $leases = merge (dict "verbs" (without $leases.verbs "delete") "names" (list $id)) $leases }}
{{- end }}
{{- include "davit.allowGrants" (dict "rules" $rules "namespaces" $home "grants" (list $leases)) }}
{{- include "davit.allow" (dict "rules" $rules "group" "authentication.k8s.io" "resource" "tokenreviews" "verbs" (list "create")) }}
{{- include "davit.allow" (dict "rules" $rules "group" "authorization.k8s.io" "resource" "subjectaccessreviews" "verbs" (list "create")) }}
{{- include "davit.allow" (dict "rules" $rules "namespaces" (list "kube-system") "resource" "configmaps" "verbs" (list "get") "names" (list "extension-apiserver-authentication")) }}
{{- if .root.Values.webhooks.enabled }}
  {{- include "davit.allow" (dict "rules" $rules "namespaces" $home "resource" "secrets" "verbs" (list "create" "get" "patch" "update") "names" (list (print $id "-webhook-tls"))) }}
  {{- include "davit.allow" (dict "rules" $rules "group" "apiextensions.k8s.io" "resource" "customresourcedefinitions" "verbs" (list "list")) }}
  {{- range list "mutating" "validating" }}
    {{- include "davit.allow" (dict "rules" $rules "group" "admissionregistration.k8s.io" "resource" (print . "webhookconfigurations") "verbs" (list "create" "delete" "get" "patch" "update") "names" (list (printf "davit.%s.%s" (first $home) $id))) }}
  {{- end }}
{{- end }}
{{- end }}

{{/* Takes rules, root and tenant. */}}
{{- define "davit.allowTenant" -}}
{{- $rules := .rules }}
{{- $own := .tenant.namespaces }}
{{- include "davit.allow" (dict "rules" $rules "namespaces" $own "group" "davit.example" "resource" "components" "verbs" (list "list" "watch")) }}
{{- include "davit.allow" (dict "rules" $rules "namespaces" $own "group" "davit.example" "resource" "components/status" "verbs" (list "update")) }}
{{- include "davit.allow" (dict "rules" $rules "namespaces" $own "resource" "secrets" "verbs" (list "list" "watch")) }}
{{- range $own }}
  {{- include "davit.allow" (dict "rules" $rules "namespaces" (list $.root.Release.Namespace) "resource" "configmaps" "verbs" (list "create" "get" "patch") "names" (list (printf "%s-rollouts.tenant.%s" $.root.Release.Name .))) }}
{{- end }}
{{- with .tenant.crds }}
  {{- include "davit.allow" (dict "rules" $rules "group" "apiextensions.k8s.io" "resource" "customresourcedefinitions" "verbs" (list "create" "get" "patch" "update") "names" .) }}
{{- end }}
{{- $reach := concat $own (.tenant.actsIn | default list) }}
{{- if has "*" $reach }}{{ $reach = list }}{{ end }}
{{- include "davit.allow" (dict "rules" $rules "namespaces" $reach "resource" "events" "verbs" (list "create" "patch")) }}
{{- include "davit.allowGrants" (dict "rules" $rules "namespaces" $reach "grants" .tenant.grants) }}
{{- include "davit.allowGrants" (dict "rules" $rules "grants" .tenant.clusterGrants) }}
{{- end }}

{{/* Takes rules and component. */}}
{{- define "davit.allowComponent" -}}
{{- include "davit.allow" (dict "rules" .rules "namespaces" .component.namespaces "resource" "events" "verbs" (list "create" "patch")) }}
{{- include "davit.allowGrants" (dict "rules" .rules "namespaces" .component.namespaces "grants" .component.grants) }}
{{- range .component.grants }}
  {{- if has "convert" (.verbs | default list) }}
    {{- include "davit.allow" (dict "rules" $.rules "group" "apiextensions.k8s.io" "resource" "customresourcedefinitions" "verbs" (list "get" "update") "names" (list (printf "%s.%s" .resource .group))) }}
  {{- end }}
{{- end }}
{{- end }}
