apiVersion: v1
kind: ConfigMap
metadata:
  name: colours
  namespace: default
data:
  sky: blue
  grass: green
