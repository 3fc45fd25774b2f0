apiVersion: v1
kind: ServiceAccount
metadata:
  name: davit
  namespace: davit-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: davit:davit-system:davit
rules:
- apiGroups:
  - ""
  resources:
  - configmaps
  verbs:
  - create
  - delete
  - list
  - update
  - watch
- apiGroups:
  - ""
  resources:
  - events
  verbs:
  - create
  - patch
- apiGroups:
  - ""
  resources:
  - namespaces
  verbs:
  - list
  - watch
- apiGroups:
  - ""
  resources:
  - secrets
  verbs:
  - create
  - delete
  - list
  - update
  - watch
- apiGroups:
  - authentication.k8s.io
  resources:
  - tokenreviews
  verbs:
  - create
- apiGroups:
  - authorization.k8s.io
  resources:
  - subjectaccessreviews
  verbs:
  - create
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: davit:davit-system:davit
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: davit:davit-system:davit
subjects:
- kind: ServiceAccount
  name: davit
  namespace: davit-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: davit:davit-system:davit
  namespace: davit-system
rules:
- apiGroups:
  - ""
  resourceNames:
  - davit-rollouts
  resources:
  - configmaps
  verbs:
  - get
  - patch
- apiGroups:
  - ""
  resources:
  - pods
  verbs:
  - get
- apiGroups:
  - apps
  resources:
  - replicasets
  verbs:
  - get
- apiGroups:
  - coordination.k8s.io
  resources:
  - leases
  verbs:
  - create
  - delete
  - get
  - list
  - update
  - watch
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: davit:davit-system:davit
  namespace: davit-system
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: davit:davit-system:davit
subjects:
- kind: ServiceAccount
  name: davit
  namespace: davit-system
