# For `host --config`. Paths are relative to this file.
components:
  - name: mirror
    source: ../../../target/wasm32-wasip2/release/mirror.wasm
    config:
      url: http://127.0.0.1:9000
      owner: blue
      checkInterval: 5s
    secrets:
      token: /var/run/secrets/mirror/token
