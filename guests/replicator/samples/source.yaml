apiVersion: v1
kind: Namespace
metadata:
  name: team-a
---
# team-b gets its copy as soon as it is created.
apiVersion: v1
kind: ConfigMap
metadata:
  name: shared
  namespace: default
  annotations:
    davit.example/replicate-to: team-a,team-b
data:
  greeting: hello
