apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: "@plural@.@group@"
spec:
  group: "@group@"
  names:
    kind: "@Kind@"
    plural: "@plural@"
    singular: "@singular@"
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.greeting
      name: Greeting
      type: string
    name: v1
    schema:
      openAPIV3Schema:
        description: Asks for a greeting.
        properties:
          spec:
            description: What the user wants.
            properties:
              name:
                description: Whom to greet.
                type: string
            required:
            - name
            type: object
          status:
            description: What the controller has done.
            nullable: true
            properties:
              conditions:
                default: []
                description: Whether it is ready.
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
              greeting:
                default: ""
                description: The greeting.
                type: string
            type: object
        required:
        - spec
        title: "@Kind@"
        type: object
    served: true
    storage: true
    subresources:
      status: {}
