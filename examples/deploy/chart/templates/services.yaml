apiVersion: v1
kind: Service
metadata:
  {{- include "davit.metadata" (list . .Release.Name) | nindent 2 }}
spec:
  clusterIP: None
  # A host that is not ready is the one whose metrics are wanted most.
  publishNotReadyAddresses: true
  selector:
    {{- include "davit.selector" . | nindent 4 }}
  ports:
    - {name: metrics, port: 8080, targetPort: metrics, appProtocol: https}
{{- if .Values.webhooks.enabled }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "davit.metadata" (list . (print .Release.Name "-webhooks")) | nindent 2 }}
spec:
  selector:
    {{- include "davit.selector" . | nindent 4 }}
  ports:
    - {name: webhooks, port: {{ .Values.webhooks.port }}, targetPort: webhooks, appProtocol: https}
{{- end }}
