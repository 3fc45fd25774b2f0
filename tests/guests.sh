# shellcheck shell=bash
# Source this at the repository's root. It sets `guests` to cargo's --package arguments for every guest,
# that is, for every crate that is built as a cdylib.

guests=()
for manifest in guests/*/Cargo.toml examples/*/Cargo.toml tests/fixtures/*/Cargo.toml; do
    if grep -q '^crate-type = .*"cdylib"' "$manifest"; then
        guests+=("--package=$(awk -F '"' '/^name = / { print $2; exit }' "$manifest")")
    fi
done
