# The least that a host needs to run the labeler.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: labeler
  namespace: default
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: labeler
rules:
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [list, watch, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: labeler
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: labeler}
subjects:
  - {kind: ServiceAccount, namespace: default, name: labeler}
