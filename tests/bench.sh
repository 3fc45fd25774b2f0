#!/usr/bin/env bash
# Runs Davit and its native peers in turn, and writes a table, JSON and a plot. See docs/performance.md.
set -euo pipefail

usage() {
    echo "usage: tests/bench.sh [--tiny] [--only PART,...]    (parts: idle write webhook crowd readers start empty swap shadow scale pods webapp replicas go)"
}

part='(idle|write|webhook|crowd|readers|start|empty|swap|shadow|scale|pods|webapp|replicas|go)'
while (($#)); do
    case $1 in
    --tiny) export BENCH_TINY=1 ;;
    --only)
        [[ ${2-} =~ ^$part(,$part)*$ ]] || { usage >&2 && exit 2; }
        export BENCH_ONLY=$2 && shift
        ;;
    --help | -h) usage && exit ;;
    *) usage >&2 && exit 2 ;;
    esac
    shift
done

cd "$(dirname "${BASH_SOURCE[0]}")/.."
optimised=yes source tests/single.sh
# On its own: beside the host's packages, kube's runtime would change the features of Wasmtime's dependencies.
cargo build --release --package kube-rs-peer
source tests/tools.sh
davit_tool go go
peer=$(realpath "${CARGO_TARGET_DIR:-target}")/release/controller-runtime-peer
go build -C tests/peer-go -trimpath -buildvcs=false -o "$peer"
if [[ ${BENCH_ONLY-go} == *go* ]]; then
    tests/go/build.sh "$(dirname "$peer")/host" shop probe
fi
run_test bench::run
