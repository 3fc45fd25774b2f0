#!/usr/bin/env bash
# Prints how probes, a healthy controller and the lease fare beside guests that spin, panic and allocate.
# See docs/limits.md.
set -euo pipefail

cd "$(dirname "${BASH_SOURCE[0]}")/.."
optimised=yes source tests/single.sh

# The host, the test and the control plane all share the first two cores that this shell may use.
if command -v taskset >/dev/null; then
    cores=$(taskset --cpu-list --pid $$ | sed 's/.*: //' | tr , '\n' |
        awk -F - '{ for (core = $1; core <= $NF && found < 2; core++) printf "%s%d", found++ ? "," : "", core }')
    taskset --cpu-list --pid "$cores" $$ >/dev/null
fi
run_test fairness::benchmark::run
