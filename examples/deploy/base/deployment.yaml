apiVersion: apps/v1
kind: Deployment
metadata:
  name: davit
  namespace: davit-system
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: davit}
  template:
    metadata:
      labels: {app.kubernetes.io/name: davit}
    spec:
      serviceAccountName: davit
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
            matchLabels: {app.kubernetes.io/name: davit}
      containers:
        - name: host
          image: davit
          # After changing these, generate rbac.yaml again.
          args:
            - --config=/etc/davit/config.yaml
            - --sharding
            - --metrics-secure
            - --shadow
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
          livenessProbe:
            httpGet: {path: /livez, port: probes}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: probes}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests: {cpu: 100m, memory: 128Mi}
            limits: {memory: 1Gi}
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
          configMap: {name: davit}
        - name: cache
          emptyDir: {sizeLimit: 2Gi}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: davit
  namespace: davit-system
spec:
  maxUnavailable: 1
  # One stuck component makes both pods unready, and that must not hold up the draining of a node.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: davit}
