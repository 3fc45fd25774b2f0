#!/usr/bin/env bash
# Builds the host and the replicator, runs them against a throwaway cluster, and shows a copy, a repair,
# a swap, a hold, a rollback and a restart.
set -euo pipefail

usage() {
    echo "usage: examples/quickstart.sh [--stay] [--prebuilt]"
    echo "  --prebuilt  use the host and the guests that tests/run.sh has built"
    echo "  --stay      keep the cluster and the host running until Ctrl-C, and print commands to try"
}

# Seconds that any one wait may take.
patience=120
work='' log='' host_pid='' cluster_pid='' stays='' prebuilt=''

say() { printf '\n==> %s\n' "$*"; }
passed() { printf '    ok: %s\n' "$*"; }

fail() {
    printf '\nquickstart: %s\n' "$*" >&2
    if [ -s "$log" ]; then
        echo "The log ends:" >&2
        tail -n 20 "$log" >&2
    fi
    exit 1
}

is_running() { kill -0 "$1" 2>/dev/null; }
all_run() { is_running "$cluster_pid" && { [ -z "$host_pid" ] || is_running "$host_pid"; }; }

# Arguments: what should come true, then a command that succeeds once it has.
await() {
    local what=$1 deadline=$((SECONDS + patience))
    shift
    until "$@" 2>"$work/attempt.log"; do
        all_run || fail "the host or the cluster ended before this came true: $what"
        [ "$SECONDS" -lt "$deadline" ] || fail "not true after $patience s: $what. $(cat "$work/attempt.log")"
        sleep 0.2
    done
    passed "$what"
}

# Stops the process with this id, and returns its exit status.
stop() {
    local deadline=$((SECONDS + patience))
    kill -TERM "$1" 2>/dev/null || true
    while is_running "$1"; do
        [ "$SECONDS" -lt "$deadline" ] || kill -KILL "$1"
        sleep 0.1
    done
    wait "$1"
}

stop_host() {
    local pid=$host_pid
    host_pid=''
    stop "$pid" || fail "the host exited with status $?"
}

clean_up() {
    local pid
    for pid in $host_pid $cluster_pid; do stop "$pid" || true; done
    rm -rf "$work"
}

kube() { "$KUBEBUILDER_ASSETS/kubectl" --cache-dir "$work/kubectl" --request-timeout 10s "$@"; }

# Shows a kubectl command, and runs it.
show() {
    echo "    \$ kubectl $*" | sed "s/{.*}/'&'/"
    kube "$@" | sed 's/^/    /' || fail "kubectl $* failed"
}

# Arguments: the expected exit status, then a command of the host's. Shows the command, and runs it.
show_host() {
    local expected=$1 code=0
    shift
    echo "    \$ host ${*//$work\//}"
    "$host" "$@" 2>&1 | sed 's/^./    &/' || code=$?
    [ "$code" = "$expected" ] || fail "host $1 exited with status $code"
}

revision_of() {
    if command -v sha256sum >/dev/null; then sha256sum; else shasum -a 256; fi <"$1" | sed 's/ .*//; s/^/sha256:/'
}

# kubectl stands in for curl, which not every machine has.
status() { kube --kubeconfig /dev/null --server "http://$metrics_address" get --raw /status; }
serves() { [[ $(status) == *"\"revision\":\"$(revision_of "$1")\",\"servingSince\""* ]]; }
is_last_good() { [[ $(status) == *"\"lastGood\":\"$(revision_of "$1")\""* ]]; }
is_held() { [[ $(status) == *"\"held\":{\"revision\":\"$(revision_of "$1")\""* ]]; }
has_rolled_back() { [[ $(status) == *'"outcome":"rolledBack"'* ]]; }
shared_uids() { kube get configmaps -A --field-selector metadata.name=shared --output 'jsonpath={..uid}'; }
copy_says() { [ "$(kube get configmap shared --namespace "$1" --output 'jsonpath={.data.greeting}')" = "$2" ]; }

# Prints the reason for the latest hold or rollback.
show_reason() {
    echo "    /status says: $(status | sed 's/.*"history":\[{[^}]*"message":"\([^"]*\)".*/\1/')"
}

# Replaces the file that the host runs.
deploy() { cp "$1" "$work/next" && mv "$work/next" "$work/replicator.wasm"; }

build() {
    local target
    target=$(cargo metadata --no-deps --format-version 1 | sed 's/.*"target_directory":"\([^"]*\)".*/\1/')
    if [ -n "$prebuilt" ]; then
        host=$target/debug/host
        [ -x "$host" ] || fail "$host is not built; run tests/run.sh, or leave out --prebuilt"
    else
        say "Building the host. The first time, this compiles Wasmtime: about 15 minutes on 2 cores"
        cargo build --release -p davit-host
        host=$target/release/host
        say "Building the replicator, a wrong one and a broken one"
        cargo build --release --target wasm32-wasip2 -p replicator -p wrong-replicator -p broken-replicator
    fi
    cp "$target/wasm32-wasip2/release/replicator.wasm" "$work/first.wasm"
    cp "$target/wasm32-wasip2/release/wrong_replicator.wasm" "$work/wrong.wasm"
    cp "$target/wasm32-wasip2/release/broken_replicator.wasm" "$work/broken.wasm"
    # To have something to swap: an empty custom section named "v2" gives the file another digest.
    { cat "$work/first.wasm" && printf '\000\003\002v2'; } >"$work/second.wasm"
}

# The cluster has a process of its own, so that it outlives a restart of the host.
start_cluster() {
    say "Starting a throwaway etcd and kube-apiserver"
    # In a process group of its own, so that Ctrl-C reaches only this script, which then stops it.
    set -m
    TMPDIR=$work "$host" --local-cluster --health-probe-bind-address 0 --metrics-bind-address 0 \
        </dev/null >"$work/cluster.out" 2>"$work/cluster.log" &
    cluster_pid=$!
    set +m
    log=$work/cluster.log
    await "the cluster is up" test -s "$work/cluster.out"
    KUBECONFIG=$(head -n 1 "$work/cluster.out")
    # Without it, kubectl and the host would turn to the user's own cluster.
    [ -f "$KUBECONFIG" ] || fail "the cluster printed no kubeconfig"
    export KUBECONFIG
}

start_host() {
    log=$work/host.log
    : >"$log"
    set -m
    "$host" --kubeconfig "$KUBECONFIG" --component "$work/replicator.wasm" --shadow --probation 3s \
        --health-probe-bind-address 127.0.0.1:0 --metrics-bind-address 127.0.0.1:0 --cache-dir "$work/cache" \
        --log-format text --log-level info </dev/null >/dev/null 2>"$log" &
    host_pid=$!
    set +m
    await "the host is up, as process $host_pid" grep -q 'listening server="metrics"' "$log"
    metrics_address=$(sed -n 's/.*listening server="metrics" address=\([^ ]*\).*/\1/p' "$log")
}

show_start() {
    say "Starting the host"
    deploy "$work/first.wasm"
    start_host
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
    say "The file is replaced with another build, which passes its shadow run and takes over"
    deploy "$work/second.wasm"
    await "the same process, $host_pid, runs $(revision_of "$work/second.wasm")" serves "$work/second.wasm"
    show patch configmap shared --patch '{"data":{"greeting":"bonjour"}}'
    await "the new code has copied the edit" copy_says team-a bonjour
    await "it has passed probation" is_last_good "$work/second.wasm"
}

show_hold() {
    say "Another build has a mistake in one line. host diff shows what it would do, and stores nothing"
    show_host 1 diff --component "$work/wrong.wasm" --cache-dir "$work/cache" --log-level warn
    say "The file is replaced with that build all the same, and the host holds it"
    local copies
    copies=$(shared_uids)
    deploy "$work/wrong.wasm"
    await "the host holds $(revision_of "$work/wrong.wasm")" is_held "$work/wrong.wasm"
    show_reason
    await "it still runs $(revision_of "$work/second.wasm")" serves "$work/second.wasm"
    [ "$(shared_uids)" = "$copies" ] || fail "the wrong build has deleted a copy"
    passed "no copy was deleted"
}

show_rollback() {
    say "A build that panics is held too. It is approved by mistake, and the host brings the last one back"
    deploy "$work/broken.wasm"
    await "the host holds $(revision_of "$work/broken.wasm")" is_held "$work/broken.wasm"
    show_reason
    show_host 0 approve replicator "$(revision_of "$work/broken.wasm" | cut -c 1-19)" --cache-dir "$work/cache"
    await "the host has rolled back $(revision_of "$work/broken.wasm")" has_rolled_back
    await "it runs $(revision_of "$work/second.wasm") again" serves "$work/second.wasm"
    show_reason
    show patch configmap shared --patch '{"data":{"greeting":"hallo"}}'
    await "edits are still copied" copy_says team-a hallo
}

show_restart() {
    say "The host is restarted with the broken file still in place, and the rollback lasts"
    stop_host
    start_host
    await "the new process runs $(revision_of "$work/second.wasm")" serves "$work/second.wasm"
    show patch configmap shared --patch '{"data":{"greeting":"ciao"}}'
    await "edits are still copied" copy_says team-a ciao
    # One line quotes the panic that caused the rollback.
    ! grep -v 'holds a rolled-back revision' "$log" | grep panicked || fail "the broken build ran again"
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
    printf '    %q status %s --key default/shared\n' "$host" "$metrics_address"
    printf '    %q rollback replicator --cache-dir %q\n' "$host" "$work/cache"
    printf '    cp %q %q\n    tail -f %q\n' "$work/first.wasm" "$work/replicator.wasm" "$work/host.log"
    local interrupted=''
    trap 'interrupted=yes' INT TERM
    while [ -z "$interrupted" ]; do
        all_run || fail "the host or the cluster has ended"
        sleep 1 || true
    done
}

finish() {
    say "Stopping"
    stop_host
    local pid=$cluster_pid
    cluster_pid=''
    stop "$pid" || fail "the cluster exited with status $?"
    [ ! -e "$KUBECONFIG" ] || fail "the cluster left its folder behind"
    passed "the host has stopped cleanly, and the cluster is gone"
}

for argument in "$@"; do
    case $argument in
    --stay) stays=yes ;;
    --prebuilt) prebuilt=yes ;;
    -h | --help) usage && exit ;;
    *) usage >&2 && exit 2 ;;
    esac
done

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
start_cluster
show_start
show_copy
show_repair
show_swap
show_hold
show_rollback
show_restart
if [ -n "$stays" ]; then stay; fi
finish
