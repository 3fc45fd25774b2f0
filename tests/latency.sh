#!/usr/bin/env bash
# Prints the time from an edit to the replicator's copy of it, the idle host's resident memory, and the time of a swap.
set -euo pipefail

cd "$(dirname "${BASH_SOURCE[0]}")/.."
source tests/ignored.sh
run_ignored ::measure_
