#!/usr/bin/env bash
# Builds target/@name@.wasm. It installs requirements.txt into target/venv, and nothing elsewhere.
set -euo pipefail

cd "$(dirname "${BASH_SOURCE[0]}")"
export VIRTUAL_ENV=$PWD/target/venv

# A venv that was moved no longer works, so its place counts as much as its packages.
wanted=$(pwd -P && cat requirements.txt)
if [[ $(cat target/venv/installed 2>/dev/null) != "$wanted" ]]; then
    python3 -m venv --clear target/venv
    target/venv/bin/python -m pip install --quiet --disable-pip-version-check --requirement requirements.txt
    echo "$wanted" >target/venv/installed
fi

# Bytecode is taken for current if its source has the same size and the same second.
rm -rf src/__pycache__
target/venv/bin/componentize-py --quiet --wit-path sdk/wit --world controller \
    componentize --python-path src --python-path sdk --output target/building controller
mv target/building "target/@name@.wasm"
