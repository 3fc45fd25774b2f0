# Deleted at once.
apiVersion: v1
kind: ConfigMap
metadata:
  name: expired
  namespace: default
  annotations:
    davit.example/expires-at: "2020-01-01T00:00:00Z"
---
# Kept until its time.
apiVersion: v1
kind: ConfigMap
metadata:
  name: lasting
  namespace: default
  annotations:
    davit.example/expires-at: "2099-01-01T09:00:00+02:00"
---
# Kept, with the Warning InvalidExpiry.
apiVersion: v1
kind: ConfigMap
metadata:
  name: malformed
  namespace: default
  annotations:
    davit.example/expires-at: next Tuesday
