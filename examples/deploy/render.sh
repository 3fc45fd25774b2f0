#!/usr/bin/env bash
# Renders base/manifests.yaml from the chart. Further arguments go to `helm template`.
set -euo pipefail

cd "$(dirname "${BASH_SOURCE[0]}")"
manifests=$(helm template davit chart --namespace davit-system --values base/values.yaml --values from-registry/config.yaml "$@")
printf '# Rendered by ../render.sh. Change the chart or values.yaml instead.\n%s\n' "$manifests" >base/manifests.yaml
