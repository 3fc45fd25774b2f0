#!/usr/bin/env bash
# Checks the Python sources with ruff, and with mypy against bindings generated from the WIT.
set -euo pipefail

# shellcheck source=examples/python/venv.sh
source "$(dirname "${BASH_SOURCE[0]}")/venv.sh"

install_requirements requirements.txt
install_requirements requirements-lint.txt
rm -rf "$work/bindings"
componentize_py bindings "$work/bindings"

"$venv/bin/ruff" check --no-cache .
"$venv/bin/ruff" format --no-cache --diff .
MYPYPATH=$work/bindings "$venv/bin/mypy" --cache-dir "$work/mypy" ./*.py

# The project that `host new` writes, under the same rules.
template=../../host/embedded/python/src
"$venv/bin/ruff" check --no-cache --config pyproject.toml --config "src = ['.', '$template']" "$template"
"$venv/bin/ruff" format --no-cache --config pyproject.toml --diff "$template"
MYPYPATH=$work/bindings:$PWD "$venv/bin/mypy" --cache-dir "$work/mypy" "$template"
