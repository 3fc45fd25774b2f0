# Every value of the chart.
image: {repository: registry.example/davit/host, tag: 0.2.0, pullPolicy: Always}
imagePullSecrets: [{name: login}]
replicas: 3
tenants:
  - {namespaces: [shop], sources: ["oci://registry.example/shop/*"], grants: []}
components:
  - {source: "oci://registry.example/platform/labeler:main", grants: [{resource: configmaps, verbs: [list, watch, patch]}]}
existingConfigMap: own
verifyKeys:
  - |
    -----BEGIN PUBLIC KEY-----
    MFkwEwYHKoZIzj0CAQYIKoZIzj0DAQcDQgAExo3lMK0oVItgFlN7HzkSXoXmOaAl
    xAL/5zfY6ukRhAYgwAi8xipztfMqOgZlZuoUA/gTV/21Wr4OoyKIgOxlFw==
    -----END PUBLIC KEY-----
registrySecret: login
sharding: true
shadow: false
webhooks: {enabled: true, port: 8443}
monitoring: {enabled: true, labels: {release: prometheus}}
resources: {limits: {memory: 4Gi}}
cacheSize: 4Gi
extraArgs: [--log-level=debug]
extraEnv: [{name: HTTPS_PROXY, value: "http://proxy.example:3128"}]
extraVolumes: [{name: guests, emptyDir: {}}]
extraVolumeMounts: [{name: guests, mountPath: /guests}]
extraRules: [{apiGroups: [""], resources: [nodes], verbs: [get]}]
podAnnotations: {team: platform}
nodeSelector: {kubernetes.io/os: linux}
tolerations: [{operator: Exists}]
affinity: {nodeAffinity: {}}
priorityClassName: high
