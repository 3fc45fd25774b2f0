apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: components.davit.example
spec:
  group: davit.example
  scope: Namespaced
  names: {kind: Component, listKind: ComponentList, plural: components, singular: component}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Ready, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].status'}
        - {name: State, type: string, jsonPath: .status.state}
        - {name: Revision, type: string, jsonPath: .status.revision}
        - {name: Failing keys, type: integer, jsonPath: .status.failingKeys}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
        - {name: Source, type: string, jsonPath: .spec.source, priority: 1}
      schema:
        openAPIV3Schema:
          description: A controller that a Davit host runs, within the limits of its namespace's tenant.
          type: object
          required: [spec]
          properties:
            apiVersion: {type: string}
            kind: {type: string}
            metadata: {type: object}
            spec:
              type: object
              required: [source]
              properties:
                source:
                  description: oci://REGISTRY/REPOSITORY with :TAG or @sha256:DIGEST, among the tenant's sources.
                  type: string
                digest:
                  description: The SHA-256 of the .wasm bytes. Any other content is refused.
                  type: string
                pullSecrets:
                  description: Secrets with a .dockerconfigjson, and the label davit.example/component-secret=true.
                  type: array
                  items: {type: string}
                config:
                  description: Handed to the guest as JSON.
                  x-kubernetes-preserve-unknown-fields: true
                args:
                  description: The guest's command-line arguments.
                  type: array
                  items: {type: string}
                env:
                  description: The guest's environment variables.
                  type: object
                  additionalProperties: {type: string}
                files:
                  description: The text of read-only files, by their absolute paths in the guest.
                  type: object
                  additionalProperties: {type: string}
                secrets:
                  description: Keys of Secrets with the label davit.example/component-secret=true, by the guest's names for them.
                  type: object
                  additionalProperties:
                    type: object
                    required: [name, key]
                    properties:
                      name: {type: string}
                      key: {type: string}
                namespaces:
                  description: The namespaces that it acts in, as far as the tenant's actsIn allows. By default its own.
                  type: array
                  items: {type: string}
                grants:
                  description: The most that the guest may declare, within the tenant's grants. By default those.
                  type: array
                  items:
                    type: object
                    properties:
                      group: {type: string}
                      resource: {type: string}
                      subresource: {type: string}
                      verbs: {type: array, items: {type: string}}
                      names: {type: array, items: {type: string}}
                      namespaces: {type: array, items: {type: string}}
                      host: {type: string}
                      probe: {type: string}
                applyCrds:
                  description: Whether the host applies the CRDs that the guest carries. They must be among the tenant's crds.
                  type: boolean
                limits:
                  description: Lower limits than the tenant's, by name.
                  type: object
                  additionalProperties: {x-kubernetes-int-or-string: true}
                workers:
                  description: Replaces the number of workers that each of its controllers declares.
                  type: integer
                  minimum: 1
                  maximum: 256
                shards:
                  description: Into how many shards its keys are hashed, if the host shards.
                  type: integer
                  minimum: 1
                  maximum: 64
                controllers:
                  description: Settings of single controllers, by their declared names.
                  type: object
                  additionalProperties:
                    type: object
                    properties:
                      workers: {type: integer, minimum: 1, maximum: 256}
                      paused: {type: boolean}
                paused:
                  description: While true, it follows its source and its watches but syncs nothing.
                  type: boolean
                logLevel:
                  description: The most detailed level of the guest's own log lines.
                  type: string
                  enum: ["off", error, warn, info, debug, trace]
                probation:
                  description: How long a new revision must sync before it is good, such as 10m; 0s for no probation.
                  type: string
                shadow:
                  description: Whether a new revision must first pass a shadow run. It is true, false, or the run's maxChanged, maxDeleted, maxFailed and timeout.
                  x-kubernetes-preserve-unknown-fields: true
            status:
              type: object
              # Flux would take a Component without a status for ready.
              default: {observedGeneration: -1}
              properties:
                observedGeneration: {type: integer, format: int64}
                state:
                  description: Waiting, Running, Paused or Failed; or, while an earlier revision serves, the reason why it is not Ready.
                  type: string
                revision:
                  description: The digest of the code that serves.
                  type: string
                signer:
                  description: The SHA-256 of the public key, in DER, that has signed that code.
                  type: string
                probation:
                  description: Whether that code can still be rolled back by itself.
                  type: boolean
                failingKeys:
                  description: How many keys' last sync failed.
                  type: integer
                failingKeysByReplica:
                  description: The part of those that the owners of further shards have reported.
                  type: object
                  additionalProperties: {type: integer}
                failingChecks:
                  description: The guest's own health checks that fail.
                  type: array
                  items: {type: string}
                held:
                  description: The candidate that a shadow run holds.
                  type: object
                  properties:
                    revision: {type: string}
                    message: {type: string}
                    summary: {type: string}
                    time: {type: string}
                lastRollback:
                  type: object
                  properties:
                    revision: {type: string}
                    cause: {type: string}
                    message: {type: string}
                    time: {type: string}
                rights:
                  description: What the wanted revision declares, and what it may.
                  type: object
                  properties:
                    requested: {type: array, items: {type: string}}
                    granted: {type: array, items: {type: string}}
                requests:
                  description: What came of the annotations davit.example/approve and davit.example/rollback.
                  type: object
                  additionalProperties:
                    type: object
                    properties:
                      digest: {type: string}
                      done: {type: boolean}
                      message: {type: string}
                conditions:
                  description: Ready is true when the wanted revision serves, and Serving when any does.
                  type: array
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [type]
                  items:
                    type: object
                    required: [type, status]
                    properties:
                      type: {type: string}
                      status: {type: string, enum: ["True", "False", Unknown]}
                      reason: {type: string}
                      message: {type: string}
                      observedGeneration: {type: integer, format: int64}
                      lastTransitionTime: {type: string, format: date-time}
