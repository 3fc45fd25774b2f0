# Every key that release 0.1.0 reads.
x-limits: &limits
  memory: 64Mi
  instances: 32
  syncTimeout: 1m30s
  setupTimeout: 60s
  filterTimeout: 30s
  indexerTimeout: 30s
  checkerTimeout: 2m
  componentSize: 32M
  valueSize: 8388608
  httpResponseSize: 1Mi
  httpRequests: 4
  queuedKeys: 100000
  timers: 50000
  readsPerKey: 1024
  reads: 500000
  indexValues: 100
  handles: 512
  listings: 16
  guards: 16
  logPerCall: 128Ki
  logRate: 512Ki
  metricSeries: 1000
  apiRate: 200

components:
  - name: copier
    source: replicator.wasm
    digest: sha256:99aad907bce99a81b9874e3e78cc7559ea22ca9904a4b21a37ecd4539e1a537d
    namespaces: [released-home, released-copies]
    workers: 2
    limits: *limits
    logLevel: debug
    paused: false
    config: {region: no, sizes: [1, 2.5], nested: {enabled: true}}
    secrets: {token: config.yaml}
    grants:
      - {resource: configmaps, verbs: [list, watch, create, update, delete]}
      - {resource: secrets, verbs: ["*"], namespaces: [released-home, released-copies]}
      - {resource: namespaces, verbs: [list, watch]}
      - {group: apps, resource: deployments, subresource: scale, verbs: [get], names: [web]}
      - {host: "*.api.example:8443"}
      - {probe: liveness}
  - source: plugins/
    namespaces: [released-home]
    limits: {<<: *limits, memory: 32Mi}
  - source: oci://127.0.0.1:1/team/webapp:main
    paused: true
