#!/usr/bin/env bash
# Sets the machine up, builds everything and runs all tests. Arguments go to `cargo test` for the
# host's packages, as in: tests/run.sh --test e2e informers
set -euo pipefail

cd "$(dirname "${BASH_SOURCE[0]}")/.."
source examples/setup.sh
source tests/tools.sh
source tests/guests.sh

step() {
    printf '\n==> %s\n' "$*" >&2
    "$@"
}

step cargo build --release --target wasm32-wasip2 "${guests[@]}"
# Without Python its test is skipped, except under CI.
step examples/python/build.sh || [[ -z ${CI+set} ]]
step cargo build --release --bins --tests --examples
step cargo test --release "$@"
# On their own: beside the host's packages, their features would rebuild Wasmtime.
step cargo test --release --package=davit-guest "${guests[@]}"
