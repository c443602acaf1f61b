#!/bin/sh
# In a jail, this stands before npm, npx and corepack. Where Node's installation is read-only, it
# leads what they install globally to the jail's home. All else goes to the real tool unchanged.
name=${0##*/} own=$HOME/.local/jail

# A version manager's shim may run the next program of its name, which must not be this one.
rest=$PATH: others=
while [ -n "$rest" ]; do
    [ "${rest%%:*}" = "${0%/*}" ] || others=$others:${rest%%:*}
    rest=${rest#*:}
done
PATH=${others#:}

# Whether a directory can be written, or made.
is_writable() {
    if [ -e "$1" ]; then [ -w "$1" ]; else is_writable "$(dirname "$1")"; fi
}

is_global() {
    case $1 in link | ln) return 0 ;; esac
    case " $* " in *" --location global "*) return 0 ;; esac
    for word; do
        case $word in
        --) return 1 ;;
        -g | --global | --global=true | --location=global) return 0 ;;
        esac
    done
    return 1
}

use_own_prefix() {
    modules=$(npm root --global) && ! is_writable "$modules" || return 0
    # The host's global packages stay in `npm root --global`, until one is installed over its link.
    mkdir -p "$own/bin" "$own/lib/node_modules"
    for link in "$own"/lib/node_modules/* "$own"/lib/node_modules/@*/*; do
        case $([ -L "$link" ] && readlink "$link") in /*) rm -f "$link" ;; esac
    done
    for package in "$modules"/[!@]* "$modules"/@*/*; do
        link=$own/lib/node_modules/${package#"$modules"/}
        if [ -e "$package" ] && [ ! -e "$link" ]; then
            mkdir -p "${link%/*}" && ln -sfn "$package" "$link"
        fi
    done
    # npm would look for its global settings below the new prefix.
    npm_config_globalconfig=$(npm config get globalconfig)
    unset NPM_CONFIG_PREFIX
    export npm_config_globalconfig npm_config_prefix="$own"
}

case $name in
npm) if is_global "$@"; then use_own_prefix; fi ;;
npx) if [ -f "$own/bin/$1" ]; then use_own_prefix; fi ;;
corepack)
    case " $* " in
    *" --install-directory"*) ;;
    " enable "* | " disable "*)
        if real=$(command -v corepack) && ! is_writable "${real%/*}"; then
            mkdir -p "$own/bin"
            set -- "$@" --install-directory "$own/bin"
        fi
        ;;
    esac
    ;;
esac
exec "$name" "$@"
