# shellcheck shell=bash
# Source this at the repository's root. It sets the machine up and builds what the end-to-end tests need.

source examples/setup.sh
source tests/guests.sh

cargo build --release --target wasm32-wasip2 "${guests[@]}"
cargo build --release --bins --tests --examples

# Runs the ignored end-to-end tests that the arguments select, one at a time and with their output shown.
run_ignored() {
    cargo test --release --test e2e -- --ignored --nocapture --test-threads 1 "$@"
}
