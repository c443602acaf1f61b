# shellcheck shell=bash disable=SC1090,SC1091
# Your own start-up files stay outside the jail, since they often export keys. This one brings back
# the shell functions of your tools. You may add to it.
tools_shell=${ZSH_VERSION:+zsh}${BASH_VERSION:+bash}
tools_modules=@MODULES@
if [ -x "${CONDA_EXE-}" ]; then
    . "${CONDA_EXE%/*}/../etc/profile.d/conda.sh"
fi
if [ -x "${MAMBA_EXE-}" ]; then
    eval "$("$MAMBA_EXE" shell hook --shell "${tools_shell:-posix}")"
fi
if [ -r "$tools_modules/init/${tools_shell:-sh}" ] && ! command -v module >/dev/null; then
    . "$tools_modules/init/${tools_shell:-sh}"
fi
if [ -r "${NVM_DIR-}/nvm.sh" ]; then
    . "$NVM_DIR/nvm.sh" --no-use
fi
unset tools_shell tools_modules
