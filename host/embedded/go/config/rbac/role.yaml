# What the operator may do. The host refuses anything else.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: "@name@"
rules:
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [list, watch, patch]
