# For `host --config`. Paths are relative to this file.
components:
  - name: rotator
    source: ../../../target/wasm32-wasip2/release/rotator.wasm
    config:
      namespace: default
      name: session-key
      period: 30s
      overlap: 10s
