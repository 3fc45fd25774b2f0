# shellcheck shell=bash
# Source this at the repository's root. It sets the machine up and builds what the end-to-end tests need.
# Set `optimised` first to build the host as users do, for measurements.

source examples/setup.sh
source tests/guests.sh

cargo build --release --target wasm32-wasip2 "${guests[@]}"
if [[ -n ${optimised-} ]]; then
    selection=(--release)
else
    selection=(--workspace)
fi
cargo build "${selection[@]}" --bins --tests --examples

# Runs the end-to-end test of that name, even if it is ignored, with its output shown.
run_test() {
    local test=(cargo test "${selection[@]}" --test e2e -- --include-ignored --exact "$1")
    # A name that matches nothing would pass.
    [[ $("${test[@]}" --list) == *"$1: test"* ]] || { echo "there is no test $1" >&2 && return 1; }
    "${test[@]}" --nocapture
}
