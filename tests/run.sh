#!/usr/bin/env bash
# Sets the machine up, builds everything and runs all tests. Arguments go to `cargo test`,
# as in: tests/run.sh --test e2e informers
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
# Without Python their tests are skipped, except under CI.
for module in expirer lamps; do
    step examples/python/build.sh "$module" || [[ -z ${CI+set} ]]
done
step cargo build --workspace --bins --tests --examples
# Likewise without Go.
if command -v go >/dev/null || [[ -n ${CI+set} ]]; then
    step go test -C guests/go -trimpath ./...
    step go test -C host/embedded/go -trimpath ./...
    step tests/go/build.sh "${CARGO_TARGET_DIR:-target}/debug/host" shop probe
fi
# End-to-end tests mostly wait, so more of them run at once than there are cores.
export RUST_TEST_THREADS=${RUST_TEST_THREADS:-$((3 * $(getconf _NPROCESSORS_ONLN)))}
step cargo test --workspace "$@"
