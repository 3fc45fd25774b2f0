# As a host has written it, after a shadow run and `host rollback`.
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
      "updated": "2026-12-31T20:55:27.445Z",
      "serving": {
        "digest": "sha256:52a23dbc5429d88c01eb07598b9a2232252d1f6971f0ae93346c2f588b838732",
        "config": "{}"
      },
      "lastGood": {
        "digest": "sha256:52a23dbc5429d88c01eb07598b9a2232252d1f6971f0ae93346c2f588b838732",
        "config": "{}"
      },
      "previous": null,
      "approved": null,
      "rolledBack": [
        {
          "digest": "sha256:8cfbd61df7c5c90ea15b6d2a5bd48b0a94da093739529a7f8611ef796ba3c5e3",
          "configDigest": "sha256:fb533127424a531e704fb31a95674d56b221bbccaa91486fa73e0eb060569dbf",
          "workers": null,
          "secrets": null,
          "restored": "sha256:52a23dbc5429d88c01eb07598b9a2232252d1f6971f0ae93346c2f588b838732",
          "withSettings": false,
          "supersededBy": null,
          "cause": "requested",
          "message": "a request by `host rollback`",
          "time": "2026-12-31T20:55:27.445Z"
        }
      ],
      "shadowVerdicts": [
        {
          "digest": "sha256:8cfbd61df7c5c90ea15b6d2a5bd48b0a94da093739529a7f8611ef796ba3c5e3",
          "settings": "sha256:781b9da5cd2009ccec1ccba704b3c74c0bb0e0bdc3cfdd9e15e07d0625e11cf1",
          "limits": "10% 0 0 600000ms",
          "alone": false,
          "hold": null,
          "released": false
        }
      ],
      "reach": {
        "namespaces": null,
        "grants": null,
        "secrets": []
      }
    }
