# shellcheck shell=bash disable=SC1090,SC1091
# Your own start-up files stay outside the jail, since they often export keys. This one brings back
# the shell functions of your tools. You may add to it.
shell=${ZSH_VERSION:+zsh}
if [ -x "${CONDA_EXE-}" ]; then
    . "${CONDA_EXE%/*}/../etc/profile.d/conda.sh"
fi
if [ -x "${MAMBA_EXE-}" ]; then
    eval "$("$MAMBA_EXE" shell hook --shell "${shell:-bash}")"
fi
if [ -r "${MODULESHOME-}/init/${shell:-bash}" ] && ! command -v module >/dev/null; then
    . "$MODULESHOME/init/${shell:-bash}"
fi
if [ -r "${NVM_DIR-}/nvm.sh" ]; then
    . "$NVM_DIR/nvm.sh" --no-use
fi
unset shell
