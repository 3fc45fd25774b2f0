apiVersion: v1
kind: ConfigMap
metadata:
  name: hello
  labels:
    davit.example/controller: "@name@"
data:
  name: world
