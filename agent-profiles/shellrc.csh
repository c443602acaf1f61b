# Your own start-up files stay outside the jail, since they often export keys. This one brings back
# the aliases of your tools. You may add to it.
if ($?CONDA_EXE) then
    if (-r "$CONDA_EXE:h/../etc/profile.d/conda.csh") source "$CONDA_EXE:h/../etc/profile.d/conda.csh"
endif
if ("`alias module`" == "" && -r @MODULES@/init/csh) source @MODULES@/init/csh
