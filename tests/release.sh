#!/usr/bin/env bash
# The checks that need an optimised host or several builds of it. Run them before a release, after .ci/run.
set -euo pipefail

cd "$(dirname "${BASH_SOURCE[0]}")/.."
export CI=true

step() {
    printf '\n==> [%d min] %s\n' $((SECONDS / 60)) "$*" >&2
    "$@"
}

step env RUSTDOCFLAGS='-D warnings' cargo doc --workspace --no-deps
step examples/quickstart.sh
step tests/bench.sh --tiny
step tests/install.sh
step tests/grown-wit.sh
step echo "All release checks passed."
