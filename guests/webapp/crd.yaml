apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: webapps.davit.example
spec:
  group: davit.example
  names:
    kind: WebApp
    plural: webapps
    singular: webapp
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .spec.image
      name: Image
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1
    schema:
      openAPIV3Schema:
        description: "A web application: a Deployment and a Service of the same name."
        properties:
          spec:
            description: One container image, served on one port.
            properties:
              env:
                additionalProperties:
                  type: string
                description: The container's environment.
                type: object
              image:
                description: The container image.
                minLength: 1
                type: string
              port:
                default: 80
                description: The port of the container and of the Service.
                format: int32
                maximum: 65535.0
                minimum: 1.0
                type: integer
              replicas:
                default: 1
                description: How many pods to run.
                format: int32
                minimum: 0.0
                type: integer
            required:
            - image
            type: object
          status:
            description: What the controller last saw.
            nullable: true
            properties:
              conditions:
                default: []
                description: "`Reconciled` and `Ready`."
                items:
                  properties:
                    lastTransitionTime:
                      format: date-time
                      type: string
                    message:
                      type: string
                    observedGeneration:
                      format: int64
                      type: integer
                    reason:
                      type: string
                    status:
                      enum:
                      - "True"
                      - "False"
                      - Unknown
                      type: string
                    type:
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              observedGeneration:
                description: The generation that this status describes.
                format: int64
                nullable: true
                type: integer
              readyReplicas:
                description: How many pods are ready.
                format: int32
                nullable: true
                type: integer
              replicas:
                description: How many pods exist.
                format: int32
                nullable: true
                type: integer
              selector:
                description: The pods' label selector, for autoscalers.
                nullable: true
                type: string
            type: object
        required:
        - spec
        title: WebApp
        type: object
    served: true
    storage: true
    subresources:
      scale:
        labelSelectorPath: .status.selector
        specReplicasPath: .spec.replicas
        statusReplicasPath: .status.replicas
      status: {}
