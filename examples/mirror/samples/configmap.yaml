apiVersion: v1
kind: ConfigMap
metadata:
  name: flags
  namespace: default
  labels:
    davit.example/mirror: "true"
data:
  dark-mode: "on"
