# shellcheck shell=bash
# Shared by the installers of the suites that use real tools.
umask 022

root=${AGENT_SANDBOX_TEST_CACHE:-/var/tmp/agent-sandbox-tests}/agents

has() { PATH=$PATH:/usr/sbin:/sbin command -v "$1" >/dev/null; }

# part NAME PACKAGE...: builds $root/NAME with `install_NAME DIRECTORY PACKAGE...`, unless that is done.
part() {
    local directory=$root/$1
    [[ $(cat "$directory/.installed" 2>/dev/null) == "$*" ]] && return
    echo "installing $*"
    rm -rf "$directory"
    "install_$1" "$directory" "${@:2}"
    chmod -R a+rX "$directory"
    echo "$*" >"$directory/.installed"
}

conda_forge() {
    if ! has micromamba; then
        echo "the system suite installs Node and Python with micromamba; please install that" >&2
        exit 1
    fi
    micromamba create --yes --quiet --always-copy --override-channels --channel conda-forge --prefix "$@"
}

virtual_environment() {
    local uv=$root/python/bin/uv
    "$uv" venv --quiet --python "$root/python/bin/python3" "$1"
    "$uv" pip install --quiet --no-cache --compile-bytecode --python "$1/bin/python" "${@:2}"
}

# Runs the caller's `install_all`, and prints the directory that holds it all.
install_locked() {
    mkdir -p "$root"
    # The directory is the lock, since a user who did not install can still open it.
    exec {lock}<"$root"
    flock "$lock"
    install_all >&2
    echo "$root"
}
