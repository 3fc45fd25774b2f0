#!/usr/bin/env bash
# Makes docs/status.png: runs two guests on a throwaway cluster for a minute or two, with one stuck object and a swap.
# It needs chromium on PATH, and the host and guests that tests/run.sh builds.
set -euo pipefail

cd "$(dirname "${BASH_SOURCE[0]}")/.."
source examples/setup.sh
root=$PWD target=${CARGO_TARGET_DIR:-$PWD/target} work=$(mktemp -d)
cp "$target"/wasm32-wasip2/release/{replicator,webapp}.wasm "$work"
cd "$work"

TMPDIR=$work "$target/debug/host" --local-cluster --component replicator.wasm --component webapp.wasm \
    --identity davit-0 --health-probe-bind-address 0 --metrics-bind-address 127.0.0.1:0 --probation 20s \
    --log-format text >kubeconfig-path 2>log &
host=$!
trap 'kill "$host" && wait "$host"; rm -rf "$work"' EXIT

logged() {
    for _ in $(seq 600); do
        grep -q "$1" log && return
        sleep 0.2
    done
    cat log >&2
    echo "screenshot: the host did not log $1" >&2
    exit 1
}
kube() { "$KUBEBUILDER_ASSETS/kubectl" --kubeconfig "$(head -n 1 kubeconfig-path)" --cache-dir kubectl "$@" >/dev/null; }

# Arguments: how many ConfigMaps to write, and what they say.
settings() {
    for number in $(seq "$1"); do
        echo "{apiVersion: v1, kind: ConfigMap, data: {release: '$2'},"
        echo " metadata: {name: settings-$number, annotations: {davit.example/replicate-to: 'team-a,team-b'}}}"
        echo ---
    done | kube apply --server-side --filename -
}

work_for() {
    local end=$((SECONDS + $1))
    while [ "$SECONDS" -lt "$end" ]; do
        settings $((RANDOM % 30 + 1)) "$SECONDS"
        kube patch webapp hello --type merge --patch "{\"spec\": {\"replicas\": $((RANDOM % 3 + 1))}}"
        sleep 2
    done
}

logged 'listening server="metrics"'
kube apply --filename "$root/guests/webapp/crd.yaml"
kube wait --for condition=established crd/webapps.davit.example
kube apply --filename "$root/guests/webapp/samples/webapp.yaml"
for team in a b c; do kube create namespace "team-$team"; done
logged 'replicator.*serving'
logged 'webapp.*serving'
work_for 40

# A custom section at the end gives the same code another digest.
{ cat replicator.wasm && printf '\0\2\1b'; } >next && mv next replicator.wasm
logged swapped
work_for 20

# No controller manager runs, so the quota's status is written here.
kube create quota no-secrets --namespace team-c --hard secrets=0
kube patch quota no-secrets --namespace team-c --subresource status --type merge \
    --patch '{"status": {"hard": {"secrets": "0"}, "used": {"secrets": "0"}}}'
kube create secret generic registry-login --from-literal user=robot
kube annotate secret registry-login davit.example/replicate-to=team-a,team-c
logged 'exceeded quota'
work_for 20

flags=(--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update
    --disable-sync --no-proxy-server "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1" --hide-scrollbars)
[ "$(id -u)" != 0 ] || flags+=(--no-sandbox)
address=$(sed -n 's/.*listening server="metrics" address=\([^ ]*\).*/\1/p' log)
timeout 120 chromium "${flags[@]}" --user-data-dir="$work/profile" --window-size=1200,1180 --virtual-time-budget=1000 \
    --screenshot="$root/docs/status.png" "http://$address/" 2>chromium.log
"$target/debug/host" status "$address"
