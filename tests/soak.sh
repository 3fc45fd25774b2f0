#!/usr/bin/env bash
# Runs two hosts, or five with --sharding, under steady edits and seeded faults, and judges what they did. See docs/contributing.md.
set -euo pipefail

usage() {
    echo "usage: tests/soak.sh [--seed NUMBER] [--length DURATION] [--sharding] [--optimised]    (by default a random seed, and 1m)"
}

while (($#)); do
    case $1:${2-} in
    --seed:[0-9]*) export SOAK_SEED=$2 ;;
    --length:[0-9]*) export SOAK_LENGTH=$2 ;;
    --optimised:*) optimised=yes && shift && continue ;;
    --sharding:*) test=soak::replicas::run && shift && continue ;;
    --help:* | -h:*) usage && exit ;;
    *) usage >&2 && exit 2 ;;
    esac
    shift 2
done

cd "$(dirname "${BASH_SOURCE[0]}")/.."
source tests/single.sh
run_test "${test-soak::run}"
