#!/usr/bin/env bash
# Prepares a machine that has rustup: adds the Wasm target, and finds or installs a control plane.
# Run it, or source it to get KUBEBUILDER_ASSETS: a folder with etcd, kube-apiserver and kubectl.
#
# DAVIT_ENVTEST_LIST names a file to use instead of envtest.txt, such as one that lists a mirror.
#
# Each step checks its own result, because `set -e` is the caller's choice.

davit_examples=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")" && pwd)
davit_cache=${XDG_CACHE_HOME:-$HOME/.cache}/davit
davit_programs=(etcd kube-apiserver kubectl)

davit_say() { printf 'setup: %s\n' "$*" >&2; }
davit_has() { command -v "$1" >/dev/null 2>&1; }

davit_add_wasm_target() {
    davit_has cargo || export PATH=$PATH:${CARGO_HOME:-$HOME/.cargo}/bin
    if ! davit_has cc; then
        davit_say "Rust needs a C compiler, and there is no cc; install build-essential, or Xcode's command line tools"
        return 1
    fi
    # Both run inside the repository, where a toolchain override would apply.
    [ -d "$(cd "$davit_examples" && rustc --print target-libdir --target wasm32-wasip2 2>/dev/null)" ] && return
    davit_say "adding the Rust target wasm32-wasip2"
    (cd "$davit_examples" && rustup target add wasm32-wasip2) && return
    davit_say "cannot add the target; install rustup and a toolchain (https://rustup.rs), then try again"
    return 1
}

# Prints the path of a program. The host looks in the same places, in the same order.
davit_find() {
    PATH=${KUBEBUILDER_ASSETS:+$KUBEBUILDER_ASSETS:}$PATH:$davit_cache/control-plane/bin type -P "$1"
}

davit_holds_all() {
    local program
    for program in "${davit_programs[@]}"; do
        [ -x "$1/$program" ] || return 1
    done
}

# Prints a folder that holds all the programs, if they are installed.
davit_find_all() {
    local program path folder links=$davit_cache/control-plane-links
    for program in "${davit_programs[@]}"; do
        davit_find "$program" >/dev/null || return 1
    done
    folder=$(dirname -- "$(davit_find kube-apiserver)")
    if ! davit_holds_all "$folder"; then
        mkdir -p "$links" || return 1
        for program in "${davit_programs[@]}" kube-controller-manager; do
            path=$(davit_find "$program") || continue
            path=$(CDPATH='' cd -- "$(dirname -- "$path")" && pwd)/$program
            [ "$path" -ef "$links/$program" ] || ln -sf "$path" "$links/$program" || return 1
        done
        folder=$links
    fi
    (CDPATH='' cd -- "$folder" && pwd)
}

davit_install_with_conda() {
    local prefix=$1 tool
    for tool in micromamba mamba conda; do
        davit_has "$tool" || continue
        davit_say "installing etcd, Kubernetes and kubectl from conda-forge with $tool; this may take a few minutes"
        "$tool" create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge \
            kubernetes-server=1.34.3 kubernetes-client=1.34.3 etcd >&2 && davit_holds_all "$prefix/bin" && return
        davit_say "$tool could not install them"
        rm -rf "$prefix"
    done
    return 1
}

davit_install_release() {
    local prefix=$1 archive=$1.tar.gz list=${DAVIT_ENVTEST_LIST:-$davit_examples/envtest.txt}
    local platform entry url expected actual
    platform=$(uname -sm | tr 'A-Z ' 'a-z-' | sed 's/x86_64/amd64/; s/aarch64/arm64/')
    if ! entry=$(grep -m 1 "^[0-9a-f]* .*-$platform\.tar\.gz$" "$list"); then
        davit_say "$list has no release for $platform"
        return 1
    fi
    expected=${entry%% *} url=${entry##* }

    davit_say "downloading $url"
    if davit_has curl; then
        curl --fail --location --silent --show-error --connect-timeout 30 --speed-limit 1024 --speed-time 60 \
            --retry 2 --output "$archive" --url "$url"
    else
        wget --no-verbose --timeout 60 --tries 3 --output-document "$archive" -- "$url"
    fi || {
        davit_say "the download failed; it needs curl or wget, and the network"
        return 1
    }
    actual=$(if davit_has sha512sum; then sha512sum; else shasum -a 512; fi <"$archive")
    if [ "${actual%% *}" != "$expected" ]; then
        davit_say "the download is damaged or altered: its SHA-512 is ${actual%% *}, but $list expects $expected"
        return 1
    fi
    mkdir -p "$prefix/bin" && tar -xzf "$archive" -C "$prefix/bin" --strip-components 2 && davit_holds_all "$prefix/bin"
}

# Installs aside and then renames, so that an interrupted run leaves nothing that looks installed.
davit_install() (
    mkdir -p "$davit_cache" && staging=$(mktemp -d "$davit_cache/installing.XXXXXX") || exit 1
    trap 'rm -rf "$staging"' EXIT
    davit_install_with_conda "$staging/new" || davit_install_release "$staging/new" || exit 1
    # Another run may have got there first.
    davit_holds_all "$davit_cache/control-plane/bin" && exit
    rm -rf "$davit_cache/control-plane" && mv "$staging/new" "$davit_cache/control-plane"
)

davit_setup() {
    local folder
    # `host setup`, which holds a copy of this script, also serves those who write only Python.
    [ -n "${davit_without_rust-}" ] || davit_add_wasm_target || return 1
    if ! folder=$(davit_find_all); then
        if ! davit_install; then
            davit_say "no control plane; try again, or set KUBEBUILDER_ASSETS to a folder with ${davit_programs[*]}"
            return 1
        fi
        folder=$davit_cache/control-plane/bin
    fi
    export KUBEBUILDER_ASSETS=$folder
    davit_say "using the control plane in $folder"
}

davit_setup
