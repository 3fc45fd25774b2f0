# As a host has written it, after a swap and then a shadow run that held a revision.
apiVersion: v1
kind: ConfigMap
metadata:
  name: davit-rollouts
data:
  misbehave.dc037f6793808803.json: |
    {
      "version": 1,
      "component": "misbehave",
      "source": "/proc/self/cwd/misbehave.wasm",
      "updated": "2026-12-31T23:58:17.089Z",
      "serving": {
        "digest": "sha256:863fe6882fa8853dcfec4de7feac99d643438f325900dded11befa2529a14c00",
        "config": "{}"
      },
      "lastGood": {
        "digest": "sha256:52a23dbc5429d88c01eb07598b9a2232252d1f6971f0ae93346c2f588b838732",
        "config": "{}"
      },
      "previous": null,
      "approved": null,
      "rolledBack": [],
      "shadowVerdicts": [
        {
          "digest": "sha256:8cfbd61df7c5c90ea15b6d2a5bd48b0a94da093739529a7f8611ef796ba3c5e3",
          "settings": "sha256:781b9da5cd2009ccec1ccba704b3c74c0bb0e0bdc3cfdd9e15e07d0625e11cf1",
          "limits": "10% 0 0 600000ms",
          "alone": false,
          "hold": {
            "message": "it would change 3 objects, and maxChanged is 10% of 3 keys",
            "time": "2026-12-31T23:58:17.084Z",
            "counts": {
              "keys": 3,
              "changed": 3,
              "deleted": 0,
              "statusOnly": 0,
              "failed": 0,
              "inconclusive": 0,
              "denied": 0
            },
            "changes": [
              {
                "verb": "update",
                "apiVersion": "v1",
                "kind": "ConfigMap",
                "namespace": "default",
                "name": "order",
                "controller": "misbehave/main",
                "key": "default/order",
                "estimated": false,
                "diff": "@@ -4,7 +4,7 @@\n kind: ConfigMap\n metadata:\n   annotations:\n-    davit.example/synced-by: sha256:863fe6882fa8853dcfec4de7feac99d643438f325900dded11befa2529a14c00\n+    davit.example/synced-by: sha256:8cfbd61df7c5c90ea15b6d2a5bd48b0a94da093739529a7f8611ef796ba3c5e3\n   labels:\n     davit.example/misbehave: \"true\"\n   name: order\n"
              },
              {
                "verb": "update",
                "apiVersion": "v1",
                "kind": "ConfigMap",
                "namespace": "default",
                "name": "order-0",
                "controller": "misbehave/main",
                "key": "default/order-0",
                "estimated": false,
                "diff": "@@ -4,7 +4,7 @@\n kind: ConfigMap\n metadata:\n   annotations:\n-    davit.example/synced-by: sha256:863fe6882fa8853dcfec4de7feac99d643438f325900dded11befa2529a14c00\n+    davit.example/synced-by: sha256:8cfbd61df7c5c90ea15b6d2a5bd48b0a94da093739529a7f8611ef796ba3c5e3\n   labels:\n     davit.example/misbehave: \"true\"\n   name: order-0\n"
              },
              {
                "verb": "update",
                "apiVersion": "v1",
                "kind": "ConfigMap",
                "namespace": "default",
                "name": "order-1",
                "controller": "misbehave/main",
                "key": "default/order-1",
                "estimated": false,
                "diff": "@@ -4,7 +4,7 @@\n kind: ConfigMap\n metadata:\n   annotations:\n-    davit.example/synced-by: sha256:863fe6882fa8853dcfec4de7feac99d643438f325900dded11befa2529a14c00\n+    davit.example/synced-by: sha256:8cfbd61df7c5c90ea15b6d2a5bd48b0a94da093739529a7f8611ef796ba3c5e3\n   labels:\n     davit.example/misbehave: \"true\"\n   name: order-1\n"
              }
            ],
            "statusChanges": [],
            "failed": [],
            "inconclusive": [],
            "denied": [],
            "estimated": false
          },
          "released": false
        }
      ],
      "reach": {
        "namespaces": null,
        "grants": null,
        "secrets": []
      }
    }
