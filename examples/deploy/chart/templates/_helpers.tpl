{{- define "davit.selector" -}}
app.kubernetes.io/name: {{ .Release.Name | quote }}
{{- end }}

{{/* Takes the root and the object's name. */}}
{{- define "davit.metadata" -}}
{{- $root := first . -}}
name: {{ last . | quote }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- include "davit.selector" $root | nindent 2 }}
{{- end }}
