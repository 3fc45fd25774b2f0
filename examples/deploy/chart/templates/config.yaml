{{- if not .Values.existingConfigMap }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "davit.metadata" (list . .Release.Name) | nindent 2 }}
data:
  config.yaml: |
    {{- pick .Values "components" "tenants" | toYaml | nindent 4 }}
{{- end }}
{{- with .Values.verifyKeys }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "davit.metadata" (list $ (print $.Release.Name "-keys")) | nindent 2 }}
data:
  {{- range . }}
  {{ sha256sum . | trunc 16 }}.pub: {{ quote . }}
  {{- end }}
{{- end }}
