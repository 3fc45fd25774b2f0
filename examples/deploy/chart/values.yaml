image:
  # Build it from ../Containerfile.
  repository: registry.example/davit/host
  # By default the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []
replicas: 2

# These two are the keys of the host's configuration file. The host follows a change without new pods.
# The chart makes RBAC from their `grants`, so each entry needs those, and their namespaces must exist.
tenants: []
components: []
# A ConfigMap of your own with a config.yaml. `tenants` and `components` then only give the RBAC.
existingConfigMap: ""

# Public keys in PEM. With any, only artifacts that cosign has signed with one of them run.
verifyKeys: []
# A Secret of the type kubernetes.io/dockerconfigjson, for pulling `components`. Tenants bring their own.
registrySecret: ""

# Without sharding, one replica leads and the others stand by.
sharding: true
shadow: true
webhooks:
  enabled: true
  port: 443

monitoring:
  # A ServiceMonitor and a PrometheusRule, for the Prometheus Operator.
  enabled: false
  labels: {}

# The compiler runs in the same container, and a Go operator takes most of 1Gi to compile.
resources:
  requests: {cpu: 100m, memory: 256Mi}
  limits: {memory: 2Gi}
cacheSize: 2Gi

extraArgs: []
extraEnv: []
extraVolumes: []
extraVolumeMounts: []
# Cluster-wide RBAC rules beyond those that `grants` give.
extraRules: []
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""
