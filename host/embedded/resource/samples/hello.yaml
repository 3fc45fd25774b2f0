apiVersion: "@group@/v1"
kind: "@Kind@"
metadata:
  name: hello
spec:
  name: world
