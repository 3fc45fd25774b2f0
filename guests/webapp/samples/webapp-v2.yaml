# Needs `config: {webhooks: true}`.
apiVersion: davit.example/v2
kind: WebApp
metadata:
  name: hello-v2
spec:
  container:
    image: nginx:1.27
    port: 80
  replicas: 2
