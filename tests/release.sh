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
optimised=yes source tests/single.sh
step run_test stalls::with_20000_readers_and_changes_probes_take_under_100_ms_and_a_reaction_under_1_s
step run_test status::crowd::among_thousands_of_failing_keys_the_page_stays_quick_and_any_error_can_be_read
step tests/go/build.sh "${CARGO_TARGET_DIR:-target}/release/host" oldest jobset kuberay
step run_test go::sdk::the_oldest_supported_controller_runtime_works_alike
step run_test go::imported::jobset_does_what_it_does_natively
step run_test go::imported::kuberay_does_what_it_does_natively
step run_test go::instances::half_a_million_syncs_with_garbage_collections_end_without_a_trap
step tests/install.sh
step tests/grown-wit.sh
step echo "All release checks passed."
