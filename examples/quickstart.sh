#!/usr/bin/env bash
# Builds the host and the replicator, runs them against a throwaway cluster, and shows a copy, a repair,
# a swap and a rollback.
set -euo pipefail

usage() {
    echo "usage: examples/quickstart.sh [--stay]"
    echo "  --stay  keep the cluster and the host running until Ctrl-C, and print commands to try"
}

# Seconds that any one wait may take.
patience=120
work='' host_pid=''

say() { printf '\n==> %s\n' "$*"; }
passed() { printf '    ok: %s\n' "$*"; }

fail() {
    printf '\nquickstart: %s\n' "$*" >&2
    if [ -s "$work/host.log" ]; then
        echo "The host's log ends:" >&2
        tail -n 20 "$work/host.log" >&2
    fi
    exit 1
}

host_runs() { [ -n "$host_pid" ] && kill -0 "$host_pid" 2>/dev/null; }

# Arguments: what should come true, then a command that succeeds once it has.
await() {
    local what=$1 deadline=$((SECONDS + patience))
    shift
    until "$@" 2>"$work/attempt.log"; do
        host_runs || fail "the host ended before this came true: $what"
        [ "$SECONDS" -lt "$deadline" ] || fail "not true after $patience s: $what. $(cat "$work/attempt.log")"
        sleep 0.2
    done
    passed "$what"
}

# Returns the host's exit status.
stop_host() {
    local pid=$host_pid deadline=$((SECONDS + patience))
    kill -TERM "$pid" 2>/dev/null || true
    while host_runs; do
        [ "$SECONDS" -lt "$deadline" ] || kill -KILL "$pid"
        sleep 0.1
    done
    host_pid=''
    wait "$pid"
}

clean_up() {
    if host_runs; then stop_host || true; fi
    rm -rf "$work"
}

kube() { "$KUBEBUILDER_ASSETS/kubectl" --cache-dir "$work/kubectl" --request-timeout 10s "$@"; }

# Shows a kubectl command, and runs it.
show() {
    echo "    \$ kubectl $*" | sed "s/{.*}/'&'/"
    kube "$@" | sed 's/^/    /' || fail "kubectl $* failed"
}

revision_of() {
    if command -v sha256sum >/dev/null; then sha256sum; else shasum -a 256; fi <"$1" | sed 's/ .*//; s/^/sha256:/'
}

# kubectl stands in for curl, which not every machine has.
status() { kube --kubeconfig /dev/null --server "http://$metrics_address" get --raw /status; }
serves() { [[ $(status) == *"\"revision\":\"$(revision_of "$1")\""* ]]; }
has_rolled_back() { [[ $(status) == *'"outcome":"rolledBack"'* ]]; }
copy_says() { [ "$(kube get configmap shared --namespace "$1" --output 'jsonpath={.data.greeting}')" = "$2" ]; }

# Replaces the file that the host runs.
deploy() { cp "$1" "$work/next" && mv "$work/next" "$work/replicator.wasm"; }

build() {
    local guest=(--release --target wasm32-wasip2 -p replicator -p broken-replicator)
    say "Building the host. The first time, this compiles Wasmtime: about 15 minutes on 2 cores"
    cargo build --release -p davit-host
    target=$(cargo metadata --no-deps --format-version 1 | sed 's/.*"target_directory":"\([^"]*\)".*/\1/')

    # The usual build comes last, so that it is the one left in the target folder.
    say "Building the replicator twice, with different optimisation, to have something to swap, and a broken one"
    cargo build "${guest[@]}" --config profile.release.package.replicator.opt-level=1
    cp "$target/wasm32-wasip2/release/replicator.wasm" "$work/second.wasm"
    cargo build "${guest[@]}"
    cp "$target/wasm32-wasip2/release/replicator.wasm" "$work/first.wasm"
    cp "$target/wasm32-wasip2/release/broken_replicator.wasm" "$work/broken.wasm"
    ! cmp -s "$work/first.wasm" "$work/second.wasm" || fail "the two builds are the same file, so a swap would not show"
}

start_host() {
    say "Starting the host, with a throwaway etcd and kube-apiserver"
    deploy "$work/first.wasm"
    # In a process group of its own, so that Ctrl-C reaches only this script, which then stops it.
    set -m
    TMPDIR=$work "$target/release/host" --local-cluster --component "$work/replicator.wasm" \
        --health-probe-bind-address 127.0.0.1:0 --metrics-bind-address 127.0.0.1:0 --cache-dir "$work/compiled" \
        --log-format text --log-level info </dev/null >"$work/host.out" 2>"$work/host.log" &
    host_pid=$!
    set +m
    await "the cluster is up" grep -q 'listening server="metrics"' "$work/host.log"
    KUBECONFIG=$(head -n 1 "$work/host.out")
    # Without it, kubectl would turn to the user's own cluster.
    [ -f "$KUBECONFIG" ] || fail "the host printed no kubeconfig"
    export KUBECONFIG
    metrics_address=$(sed -n 's/.*listening server="metrics" address=\([^ ]*\).*/\1/p' "$work/host.log")
    await "the host runs the first build, $(revision_of "$work/first.wasm")" serves "$work/first.wasm"
}

show_copy() {
    say "A ConfigMap that asks to be replicated is copied"
    show apply --filename guests/replicator/samples/source.yaml
    await "team-a has a copy that says hello" copy_says team-a hello
    show create namespace team-b
    await "team-b, made later, has one too" copy_says team-b hello
}

show_repair() {
    say "A copy that is edited or deleted is repaired"
    show patch configmap shared --namespace team-a --patch '{"data":{"greeting":"scribble"}}'
    await "the copy in team-a says hello again" copy_says team-a hello
    show delete configmap shared --namespace team-b --wait=false
    await "the copy in team-b is back" copy_says team-b hello
}

show_swap() {
    say "The file is replaced with another build, and the new code takes over"
    deploy "$work/second.wasm"
    await "the same process, $host_pid, runs $(revision_of "$work/second.wasm")" serves "$work/second.wasm"
    show patch configmap shared --patch '{"data":{"greeting":"bonjour"}}'
    await "the new code has copied the edit" copy_says team-a bonjour
}

show_rollback() {
    say "The file is replaced with a build that panics, and the host brings the last one back"
    deploy "$work/broken.wasm"
    await "the host has rolled back $(revision_of "$work/broken.wasm")" has_rolled_back
    await "it runs $(revision_of "$work/second.wasm") again" serves "$work/second.wasm"
    status | sed 's/.*"error":"\([^"]*\)".*/    \/status says: \1/'
    show patch configmap shared --patch '{"data":{"greeting":"hallo"}}'
    await "edits are still copied" copy_says team-a hallo
}

stay() {
    say "The cluster and the host stay up until you press Ctrl-C. In another terminal, try:"
    printf '    export KUBECONFIG=%q PATH=%q:"$%s"\n' "$KUBECONFIG" "$KUBEBUILDER_ASSETS" PATH
    cat <<COMMANDS
    kubectl patch configmap shared --patch '{"data":{"greeting":"hola"}}'
    kubectl get configmap shared --namespace team-a --output yaml
    kubectl get events
    kubectl annotate configmap shared davit.example/replicate-to-
    kubectl get configmaps --all-namespaces
    curl http://$metrics_address/status
COMMANDS
    printf '    cp %q %q\n    tail -f %q\n' "$work/first.wasm" "$work/replicator.wasm" "$work/host.log"
    local interrupted=''
    trap 'interrupted=yes' INT TERM
    while [ -z "$interrupted" ]; do
        host_runs || fail "the host has ended"
        sleep 1 || true
    done
}

finish() {
    say "Stopping"
    stop_host || fail "the host exited with status $?"
    [ ! -e "$KUBECONFIG" ] || fail "the host left its cluster's folder behind"
    passed "the host has stopped cleanly, and its cluster is gone"
}

case "$*" in
'' | --stay) ;;
-h | --help) usage && exit ;;
*) usage >&2 && exit 2 ;;
esac

# A relative path means what it meant where the script was called.
case ${CARGO_TARGET_DIR:-/} in /*) ;; *) export CARGO_TARGET_DIR=$PWD/$CARGO_TARGET_DIR ;; esac
cd "$(dirname "${BASH_SOURCE[0]}")/.."
say "Checking for the Wasm target and a control plane"
source examples/setup.sh

work=$(mktemp -d "${TMPDIR:-/tmp}/davit-quickstart.XXXXXX")
trap clean_up EXIT
trap 'exit 129' HUP
trap 'exit 130' INT
trap 'exit 143' TERM

build
start_host
show_copy
show_repair
show_swap
show_rollback
if [ "$*" = --stay ]; then stay; fi
finish
