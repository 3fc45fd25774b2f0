{{- $rules := dict "" .Values.extraRules }}
{{- include "davit.allowHost" (dict "rules" $rules "root" .) }}
{{- range .Values.tenants }}{{ include "davit.allowTenant" (dict "rules" $rules "root" $ "tenant" .) }}{{ end }}
{{- range .Values.components }}{{ include "davit.allowComponent" (dict "rules" $rules "component" .) }}{{ end }}
{{- $name := printf "davit:%s:%s" .Release.Namespace .Release.Name -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "davit.metadata" (list . .Release.Name) | nindent 2 }}
{{- range $namespace, $list := $rules }}
{{- $kind := empty $namespace | ternary "ClusterRole" "Role" }}
{{- $metadata := dict "name" $name }}
{{- with $namespace }}{{ $_ := set $metadata "namespace" . }}{{ end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata: {{ toJson $metadata }}
rules:
  {{- range $list }}
  - {{ toJson . }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{ toJson $metadata }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ quote $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ quote $.Release.Name }}, namespace: {{ quote $.Release.Namespace }}}
{{- end }}
