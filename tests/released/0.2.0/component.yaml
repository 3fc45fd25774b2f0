# Every field of a Component.
apiVersion: davit.example/v1alpha1
kind: Component
metadata:
  name: app
  annotations: {davit.example/approve: "sha256:8cfbd61df7c5c90ea15b6d2a5bd48b0a94da093739529a7f8611ef796ba3c5e3", davit.example/rollback: "sha256:00000000"}
spec:
  source: oci://registry.example/shop/app:main
  digest: sha256:8cfbd61df7c5c90ea15b6d2a5bd48b0a94da093739529a7f8611ef796ba3c5e3
  pullSecrets: [login]
  config: {admission: true}
  args: [--verbose]
  env: {REGION: north}
  files: {/etc/settings: text}
  secrets: {token: {name: login, key: token}}
  namespaces: [shop]
  grants:
    - {group: "", resource: configmaps, subresource: "", verbs: [list, watch, patch, delete, validate, mutate], namespaces: [shop]}
    - {resource: configmaps, verbs: [patch], names: [one]}
    - {host: api.example}
    - {probe: liveness}
  applyCrds: true
  limits: {memory: 32Mi, instances: 32}
  workers: 2
  shards: 2
  controllers: {main: {workers: 1, paused: false}}
  paused: false
  logLevel: debug
  probation: 10m
  shadow: {maxChanged: 100%, maxDeleted: 1, maxFailed: 0, timeout: 5m}
status:
  observedGeneration: 1
  state: Held
  revision: sha256:8cfbd61df7c5c90ea15b6d2a5bd48b0a94da093739529a7f8611ef796ba3c5e3
  signer: sha256:0000000000000000000000000000000000000000000000000000000000000000
  probation: false
  failingKeys: 3
  failingKeysByReplica: {davit-1: 1}
  failingChecks: [mood]
  held: {revision: "sha256:0000000000000000000000000000000000000000000000000000000000000000", message: it would delete 2 objects, summary: delete ConfigMap shop/one, time: "2026-12-31T12:00:00Z"}
  lastRollback: {revision: "sha256:0000000000000000000000000000000000000000000000000000000000000000", cause: traps, message: 3 traps, time: "2026-12-31T11:00:00Z"}
  rights: {requested: ['{"host":"api.example"}'], granted: ['{"host":"api.example"}']}
  requests: {davit.example/rollback: {digest: "sha256:00000000", done: true, message: rolled back}}
  conditions:
    - {type: Ready, status: "False", reason: Held, message: it is held, observedGeneration: 1, lastTransitionTime: "2026-12-31T12:00:00Z"}
