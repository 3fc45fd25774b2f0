apiVersion: v1
kind: Service
metadata:
  name: davit
  namespace: davit-system
  labels: {app.kubernetes.io/name: davit}
spec:
  clusterIP: None
  # A host that is not ready is the one whose metrics are wanted most.
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: davit}
  ports:
    - {name: metrics, port: 8080, targetPort: metrics, appProtocol: https}
---
# Bind this to Prometheus's service account.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: davit-metrics-reader
rules:
  - nonResourceURLs: [/metrics]
    verbs: [get]
