#!/usr/bin/env bash
# Prints the time from an edit to the replicator's copy of it, the idle host's resident memory, and the time of a swap.
set -euo pipefail

cd "$(dirname "${BASH_SOURCE[0]}")/.."
source examples/setup.sh
source tests/guests.sh

cargo build --release --target wasm32-wasip2 "${guests[@]}"
cargo build --release --bins --tests --examples
cargo test --release --test e2e ::measure_ -- --ignored --nocapture --test-threads 1
