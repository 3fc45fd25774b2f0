#!/usr/bin/env bash
# Builds a host whose WIT has gained a function and a patch number, and runs the released guests on it.
set -euo pipefail

cd "$(dirname "${BASH_SOURCE[0]}")/.."
optimised=yes source tests/single.sh
target=$(cd "${CARGO_TARGET_DIR:-target}" && pwd)
copy=$target/grown-wit

rm -rf "$copy" && mkdir -p "$copy/source"
cp -R Cargo.* LICENSE README.md docs examples guests host tests wit "$copy/source"

# Arguments: a file of the copy, and a sed script that must change it.
edit() {
    sed "$2" "$1" >"$copy/source/$1"
    ! cmp -s "$1" "$copy/source/$1"
}
edit wit/world.wit 's/^\(package davit:controller@0\.1\)\..*/\1.99;/'
edit wit/imports.wit 's/^    panicking: func.*/& @since(version = 0.1.99) flush: func();/'
edit host/crates/wasm/src/imports/log.rs 's/^impl Host for State {/& fn flush(\&mut self) {}/'

# Installed rather than built, which would replace the checkout's own host. Optimising it would take minutes.
settings=()
for crate in core cluster wasm host; do
    settings+=(--config "profile.release.package.davit-$crate.opt-level=0")
done
cargo install --locked --path "$copy/source/host" --root "$copy" --target-dir "$target" "${settings[@]}"
grep -q 'davit:controller/log@0.1.99' "$copy/bin/host"

mkdir "$copy/release" && mv "$copy/bin/host" "$copy/release"
E2E_TARGET_DIR=$copy run_test released::the_released_configuration_runs_the_released_guests
