# Bind this to Prometheus's service account.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ .Release.Name }}-metrics-reader
rules:
  - nonResourceURLs: [/metrics]
    verbs: [get]
{{- if .Values.tenants }}
---
# Bind this to a team in its namespace. It is not part of `edit`, since it passes on the tenant's grants.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ .Release.Name }}-component-editor
rules:
  - apiGroups: [davit.example]
    resources: [components]
    verbs: [get, list, watch, create, update, patch, delete]
  - apiGroups: [""]
    resources: [events]
    verbs: [get, list, watch]
{{- end }}
