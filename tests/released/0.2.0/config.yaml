# Every key that release 0.2.0 has added.
components:
  - source: misbehave.wasm
    config: {admission: true}
    args: [--port, "080"]
    env: {REGION: north}
    files: {/etc/settings: "text\n"}
    folders: {/wit: wit}
    shards: 4
    controllers: {main: {workers: 2, paused: false}}
    limits: {keyHistory: 1Mi}
    probation: 10m
    shadow: {maxChanged: 20%, maxDeleted: 1, maxFailed: 0, timeout: 5m}
    applyCrds: false
    grants:
      - {resource: configmaps, verbs: [list, watch, patch, delete, validate, mutate]}
      - {group: davit.example, resource: webapps, verbs: [convert]}
      - {group: rbac.authorization.k8s.io, resource: roles, verbs: [bind, escalate]}

tenants:
  - namespaces: [shop]
    sources: ["oci://registry.example/shop/*", "oci://registry.example/shared:*", "oci://registry.example/one:main"]
    grants:
      - {resource: configmaps, verbs: [list, watch, patch, delete, validate, mutate]}
      - {host: api.example}
    clusterGrants:
      - {resource: namespaces, verbs: [list, watch]}
    actsIn: [shop-staging]
    crds: [webapps.davit.example]
    limits: {memory: 64Mi}
    maxComponents: 10
    verify: {keys: [cosign.pub]}
