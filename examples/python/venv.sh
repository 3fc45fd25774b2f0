# shellcheck shell=bash
# What build.sh and lint.sh share. It leaves the shell in this folder.

cd "$(dirname "${BASH_SOURCE[0]}")/../.." || exit
mkdir -p "${CARGO_TARGET_DIR:-target}/python"
target=$(cd "${CARGO_TARGET_DIR:-target}" && pwd)
work=$target/python
venv=$work/venv
cd examples/python || exit

# Installs a requirements file into the venv, unless it is there already.
install_requirements() {
    # A venv holds absolute paths, so one that was moved or whose Python has gone is made anew.
    if ! grep -qsF "$venv" "$venv/bin/pip" || [[ ! -x $venv/bin/python ]]; then
        if ! python3 -m venv --clear "$venv"; then
            echo "The Python guest needs python3 with its venv module (on Debian: python3-venv)." >&2
            return 1
        fi
    fi
    if ! cmp -s "$1" "$venv/$1"; then
        "$venv/bin/pip" install --quiet --disable-pip-version-check --only-binary :all: --requirement "$1"
        cp "$1" "$venv/$1"
    fi
}

componentize_py() {
    "$venv/bin/componentize-py" --quiet --wit-path ../../wit --world operator "$@"
}
