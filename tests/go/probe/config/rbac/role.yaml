apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: probe
rules:
  - apiGroups: [""]
    resources: [configmaps, secrets, resourcequotas, resourcequotas/status]
    verbs: [get, list, watch, create, update, patch, delete, deletecollection]
  - apiGroups: [""]
    resources: [limitranges, pods, serviceaccounts]
    verbs: [list, watch]
