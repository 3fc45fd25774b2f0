#!/usr/bin/env bash
# Installs the host as a user would, from a git URL and from the packaged crates. Each install must make a project
# and run it against a real API server; the second builds it against the packaged SDK.
#
# It works on a copy of the working tree. Dependencies come from the checkout's lock file and target folder, so after
# `cargo build --release -p davit-host` only Davit's own crates are compiled.
set -euo pipefail

cd "$(dirname "${BASH_SOURCE[0]}")/.."
source examples/setup.sh

crates=(davit-core davit-cluster davit-wasm davit-host davit-guest davit-testkit)
target=$(mkdir -p "${CARGO_TARGET_DIR:-target}" && cd "${CARGO_TARGET_DIR:-target}" && pwd)
export CARGO_TARGET_DIR=$target
# Always in one place, since cargo keeps a clone for each URL.
repository=$target/install/repository
work=$(mktemp -d "${TMPDIR:-/tmp}/davit-install.XXXXXX")
host_pid=''

say() { printf '\n==> [%d s] %s\n' "$SECONDS" "$*" >&2; }

fail() {
    echo "install: $*" >&2
    [ ! -s "$work/host.log" ] || tail -n 20 "$work/host.log" >&2
    exit 1
}

clean_up() {
    if [ -n "$host_pid" ] && kill "$host_pid" 2>/dev/null; then wait "$host_pid" || true; fi
    rm -rf "$work"
}
trap clean_up EXIT

await() {
    local deadline=$((SECONDS + 180))
    until "$@"; do
        kill -0 "$host_pid" 2>/dev/null || fail "the host ended before: $*"
        [ "$SECONDS" -lt "$deadline" ] || fail "gave up waiting for: $*"
        sleep 0.2
    done
}

kube() { "$KUBEBUILDER_ASSETS/kubectl" --kubeconfig "$(head -n 1 "$work/host.out")" --cache-dir "$work/kubectl" "$@"; }
is_greeted() { [ "$(kube get configmap hello --output 'jsonpath={.data.greeting}')" = 'Hello, world!' ]; }

copy_repository() {
    rm -rf "$repository" && mkdir -p "$repository"
    git ls-files -z --cached --others --exclude-standard | while IFS= read -r -d '' file; do
        if [ -e "$file" ]; then printf '%s\0' "$file"; fi
    done | tar -cf - --null -T - | tar -xf - -C "$repository"
    git -C "$repository" init --quiet
    git -C "$repository" add --all
    git -C "$repository" -c user.name=install -c user.email=install@example.com -c commit.gpgsign=false \
        commit --quiet --no-verify --message Snapshot
}

# Unpacks each crate into $work/crates/NAME.
package() {
    local crate folder field
    (cd "$repository" && cargo package --quiet --locked --no-verify --target-dir "$work/packaging" "${crates[@]/#/--package=}")
    for crate in "${crates[@]}"; do
        folder=$work/crates/$crate
        mkdir -p "$folder"
        tar -xzf "$work/packaging/package/$crate"-[0-9]*.crate -C "$folder" --strip-components 1
        cmp LICENSE "$folder/LICENSE" || fail "$crate lacks the licence"
        [ -s "$folder/README.md" ] || fail "$crate lacks a README"
        for field in description keywords categories license readme rust-version; do
            grep -q "^$field = [\"[]" "$folder/Cargo.toml" || fail "$crate lacks $field"
        done
    done
    diff -r host/embedded "$work/crates/davit-host/embedded" || fail "davit-host lacks files that it embeds"
}

# Arguments: the root to install into, then what to install. Optimising Davit's crates would take most of the time.
install_host() {
    local root=$1 crate settings=(--config "$PWD/tests/shared-build.toml")
    shift
    for crate in davit-core davit-cluster davit-wasm davit-host; do
        settings+=(--config "profile.release.package.$crate.opt-level=0")
    done
    cargo install --locked --root "$root" "${settings[@]}" "$@"
}

# Arguments: the root of an install, a project's name, and optionally an SDK in place of the project's own.
run_new_project() {
    local host=$1/bin/host name=$2 project=$work/$2 shared=$PWD/tests/shared-build.toml
    "$host" new "$project"
    if [ $# -gt 2 ]; then rm -r "$project/sdk" && cp -R "$3" "$project/sdk"; fi
    (cd "$project" && cargo build --release --target wasm32-wasip2 --config "$shared")

    : >"$work/host.out"
    "$host" --local-cluster --component "$target/wasm32-wasip2/release/$name.wasm" --cache-dir "$1/cache" \
        --health-probe-bind-address 0 --metrics-bind-address 0 </dev/null >"$work/host.out" 2>"$work/host.log" &
    host_pid=$!
    await test -s "$work/host.out"
    kube apply --filename "$project/samples/hello.yaml"
    await is_greeted
    kill "$host_pid"
    wait "$host_pid" || fail "the host did not stop cleanly"
    host_pid=''
}

say "Packaging"
copy_repository
package

say "Installing from a git URL"
install_host "$work/from-git" --git "file://$repository" davit-host
run_new_project "$work/from-git" installed

say "Installing from the packaged crates"
# They name each other as a registry's crates. Fetching moves just those entries of the packaged lock file.
patches=()
for crate in davit-core davit-cluster davit-wasm; do
    patches+=(--config "patch.crates-io.$crate.path='$work/crates/$crate'")
done
cargo fetch --quiet --target "$(rustc --print host-tuple)" --manifest-path "$work/crates/davit-host/Cargo.toml" "${patches[@]}"
install_host "$work/from-crates" --path "$work/crates/davit-host" "${patches[@]}"
run_new_project "$work/from-crates" packaged "$work/crates/davit-guest"

say "Both installs work"
