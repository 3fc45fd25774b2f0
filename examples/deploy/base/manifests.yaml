# Rendered by ../render.sh. Change the chart or values.yaml instead.
---
# Source: davit/templates/deployment.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: "davit"
  namespace: "davit-system"
  labels:
    app.kubernetes.io/name: "davit"
spec:
  maxUnavailable: 1
  # One stuck component can make all pods unready, and that must not hold up the draining of a node.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: "davit"

---
# Source: davit/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: "davit"
  namespace: "davit-system"
  labels:
    app.kubernetes.io/name: "davit"
---
# Source: davit/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {"name":"davit:davit-system:davit"}
rules:
  - {"apiGroups":["authentication.k8s.io"],"resources":["tokenreviews"],"verbs":["create"]}
  - {"apiGroups":["authorization.k8s.io"],"resources":["subjectaccessreviews"],"verbs":["create"]}
  - {"apiGroups":["apiextensions.k8s.io"],"resources":["customresourcedefinitions"],"verbs":["list"]}
  - {"apiGroups":["admissionregistration.k8s.io"],"resourceNames":["davit.davit-system.davit"],"resources":["mutatingwebhookconfigurations"],"verbs":["create","delete","get","patch","update"]}
  - {"apiGroups":["admissionregistration.k8s.io"],"resourceNames":["davit.davit-system.davit"],"resources":["validatingwebhookconfigurations"],"verbs":["create","delete","get","patch","update"]}
  - {"apiGroups":[""],"resources":["events"],"verbs":["create","patch"]}
  - {"apiGroups":[""],"resources":["configmaps"],"verbs":["list","watch","create","update","delete"]}
  - {"apiGroups":[""],"resources":["secrets"],"verbs":["list","watch","create","update","delete"]}
  - {"apiGroups":[""],"resources":["namespaces"],"verbs":["list","watch"]}
---
# Source: davit/templates/roles-to-bind.yaml
# Bind this to Prometheus's service account.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: davit-metrics-reader
rules:
  - nonResourceURLs: [/metrics]
    verbs: [get]

---
# Source: davit/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {"name":"davit:davit-system:davit"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "davit:davit-system:davit"}
subjects:
  - {kind: ServiceAccount, name: "davit", namespace: "davit-system"}
---
# Source: davit/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {"name":"davit:davit-system:davit","namespace":"davit-system"}
rules:
  - {"apiGroups":[""],"resources":["events"],"verbs":["create","patch"]}
  - {"apiGroups":[""],"resources":["pods"],"verbs":["get"]}
  - {"apiGroups":["apps"],"resources":["replicasets"],"verbs":["get"]}
  - {"apiGroups":[""],"resourceNames":["davit-rollouts"],"resources":["configmaps"],"verbs":["create","get","patch"]}
  - {"apiGroups":["coordination.k8s.io"],"resources":["leases"],"verbs":["create","delete","get","list","update","watch"]}
  - {"apiGroups":[""],"resourceNames":["davit-webhook-tls"],"resources":["secrets"],"verbs":["create","get","patch","update"]}
---
# Source: davit/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {"name":"davit:davit-system:davit","namespace":"kube-system"}
rules:
  - {"apiGroups":[""],"resourceNames":["extension-apiserver-authentication"],"resources":["configmaps"],"verbs":["get"]}
---
# Source: davit/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {"name":"davit:davit-system:davit","namespace":"davit-system"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: "davit:davit-system:davit"}
subjects:
  - {kind: ServiceAccount, name: "davit", namespace: "davit-system"}
---
# Source: davit/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {"name":"davit:davit-system:davit","namespace":"kube-system"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: "davit:davit-system:davit"}
subjects:
  - {kind: ServiceAccount, name: "davit", namespace: "davit-system"}

---
# Source: davit/templates/services.yaml
apiVersion: v1
kind: Service
metadata:
  name: "davit"
  namespace: "davit-system"
  labels:
    app.kubernetes.io/name: "davit"
spec:
  clusterIP: None
  # A host that is not ready is the one whose metrics are wanted most.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: "davit"
  ports:
    - {name: metrics, port: 8080, targetPort: metrics, appProtocol: https}
---
# Source: davit/templates/services.yaml
apiVersion: v1
kind: Service
metadata:
  name: "davit-webhooks"
  namespace: "davit-system"
  labels:
    app.kubernetes.io/name: "davit"
spec:
  selector:
    app.kubernetes.io/name: "davit"
  ports:
    - {name: webhooks, port: 443, targetPort: webhooks, appProtocol: https}

---
# Source: davit/templates/deployment.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: "davit"
  namespace: "davit-system"
  labels:
    app.kubernetes.io/name: "davit"
spec:
  replicas: 2
  # A pod with webhooks is ready before its caches are, so give those a start before the next old pod goes.
  minReadySeconds: 15
  selector:
    matchLabels:
      app.kubernetes.io/name: "davit"
  template:
    metadata:
      labels:
        app.kubernetes.io/name: "davit"
    spec:
      serviceAccountName: "davit"
      # Syncs get 30 s. Releasing the Lease, flushing events and closing the servers then get 10 s each at most.
      terminationGracePeriodSeconds: 65
      # A Service named davit-... would otherwise add variables that start with DAVIT_, as the host's settings do.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: "davit"
      containers:
        - name: host
          image: "davit:0.2.0"
          imagePullPolicy: IfNotPresent
          args:
            - --config=/etc/davit/config.yaml
            - --sharding
            - --leader-election-id=davit
            - --shadow
            - --webhook-service=davit-webhooks:443
            - --metrics-secure
            - --graceful-shutdown-timeout=30s
            - --cache-dir=/var/cache/davit/host
            - --log-format=json
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
          ports:
            - {name: probes, containerPort: 8000}
            - {name: metrics, containerPort: 8080}
            - {name: webhooks, containerPort: 9443}
          livenessProbe:
            httpGet: {path: /livez, port: probes}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: probes}
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {"limits":{"memory":"2Gi"},"requests":{"cpu":"100m","memory":"256Mi"}}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            # No subPath, or the kubelet would not update the files.
            - {name: config, mountPath: /etc/davit, readOnly: true}
            - {name: cache, mountPath: /var/cache/davit}
      volumes:
        - name: config
          configMap: {name: "davit"}
        - name: cache
          emptyDir: {sizeLimit: "2Gi"}
