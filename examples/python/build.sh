#!/usr/bin/env bash
# Builds target/wasm32-wasip2/release/expirer.wasm, unless its inputs are unchanged.
# An argument names another module to build, of this folder or of tests/.
set -euo pipefail

# shellcheck source=examples/python/venv.sh
source "$(dirname "${BASH_SOURCE[0]}")/venv.sh"

module=${1-expirer}
output=$target/wasm32-wasip2/release/$module.wasm
inputs=$(cksum ./*.py tests/*.py build.sh venv.sh requirements.txt ../../wit/*.wit)
if [[ -f $output && -f $work/$module.inputs && $(<"$work/$module.inputs") == "$inputs" ]]; then
    echo "$output is up to date" >&2
    exit
fi

# After a failed build, no test may pass on an older component.
rm -f "$output"
install_requirements requirements.txt

# From a copy, since the build writes bytecode beside the sources.
rm -rf "$work/src"
mkdir -p "$work/src" "${output%/*}"
cp ./*.py tests/*.py "$work/src"
VIRTUAL_ENV=$venv componentize_py componentize --python-path "$work/src" --output "$work/$module.wasm" "$module"
mv "$work/$module.wasm" "$output"
echo "$inputs" >"$work/$module.inputs"
echo "built $output" >&2
