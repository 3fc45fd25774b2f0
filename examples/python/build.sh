#!/usr/bin/env bash
# Builds target/wasm32-wasip2/release/expirer.wasm, unless its inputs are unchanged.
set -euo pipefail

# shellcheck source=examples/python/venv.sh
source "$(dirname "${BASH_SOURCE[0]}")/venv.sh"

output=$target/wasm32-wasip2/release/expirer.wasm
inputs=$(cksum ./*.py build.sh venv.sh requirements.txt ../../wit/*.wit)
if [[ -f $output && -f $work/inputs && $(<"$work/inputs") == "$inputs" ]]; then
    echo "$output is up to date" >&2
    exit
fi

# After a failed build, no test may pass on an older component.
rm -f "$output"
install_requirements requirements.txt

# From a copy, since the build writes bytecode beside the sources.
rm -rf "$work/src"
mkdir -p "$work/src" "${output%/*}"
cp ./*.py "$work/src"
VIRTUAL_ENV=$venv componentize_py componentize --python-path "$work/src" --output "$work/expirer.wasm" expirer
mv "$work/expirer.wasm" "$output"
echo "$inputs" >"$work/inputs"
echo "built $output" >&2
