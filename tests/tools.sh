# shellcheck shell=bash
# Source this to put the outside programs that tests use on PATH. Missing ones are unpacked into the user's cache
# folder, which needs no root and starts no service. If that fails, the tests that need them are skipped; under CI it
# is fatal.

davit_tools=${XDG_CACHE_HOME:-$HOME/.cache}/davit/tools
export PATH=$PATH:$davit_tools/bin

# Arguments: the program, a folder, then the Debian packages that may hold it. Prints the program's path.
davit_tool_from_debian() (
    program=$1 folder=$2
    shift 2
    command -v apt-get >/dev/null && mkdir -p "$folder/apt/lists/partial" && cd "$folder/apt" || exit 1
    trap 'rm -rf "$folder/apt"' EXIT
    # Lists of its own, since the system's may be absent or stale and only root can update them.
    apt=(apt-get -qq -o "Dir::State::Lists=$PWD/lists" -o "Dir::Cache=$PWD" -o "APT::Sandbox::User=$(id -un)"
        -o Acquire::Retries=2)
    # One broken source fails the update, and the others may still do.
    "${apt[@]}" update >&2 || true
    for package in "$@"; do
        "${apt[@]}" download "$package" >&2 && dpkg-deb -x "$package"_*.deb "$folder"
        [ -x "$folder/usr/bin/$program" ] && echo "$folder/usr/bin/$program" && exit
    done
    exit 1
)

# Arguments: the program, a folder and the conda-forge package. Prints the program's path.
davit_tool_from_conda() {
    local installer
    for installer in micromamba mamba conda; do
        command -v "$installer" >/dev/null || continue
        rm -rf "$2"
        "$installer" create --yes --quiet --prefix "$2" --override-channels --channel conda-forge "$3" >&2 &&
            [ -x "$2/bin/$1" ] && echo "$2/bin/$1" && return
    done
    return 1
}

# Arguments: the program, its conda-forge package or "", then the Debian packages that may hold it.
davit_tool() {
    local program=$1 conda=$2 folder=$davit_tools/$1 path
    shift 2
    command -v "$program" >/dev/null && return
    echo "tools: installing $program into $folder" >&2
    rm -rf "$folder"
    if { [ $# -gt 0 ] && path=$(davit_tool_from_debian "$program" "$folder" "$@"); } ||
        { [ -n "$conda" ] && path=$(davit_tool_from_conda "$program" "$folder" "$conda"); }; then
        # The link comes last, so that an interrupted run leaves nothing that looks installed.
        mkdir -p "$davit_tools/bin" && ln -sf "$path" "$davit_tools/bin/$program" && return
    fi
    echo "tools: cannot install $program from Debian or conda-forge; put it on PATH to run what needs it" >&2
    [ -z "${CI+set}" ] || exit 1
}

davit_tool promtool prometheus prometheus promtool
davit_tool docker-registry "" docker-registry
davit_tool oras oras
davit_tool cosign cosign
davit_tool helm kubernetes-helm
davit_tool lua5.1 "" lua5.1
