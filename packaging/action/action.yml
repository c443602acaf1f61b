name: agent-sandbox
description: Run a step in a jail that holds none of the runner's tokens and reaches only allowed hosts

inputs:
  run:
    description: The script, for `bash -eo pipefail`
    required: true
  allow:
    description: Network rules, separated by spaces, commas or lines
    default: ""
  secrets:
    description: Variables of the step to keep outside the jail, one `NAME=HOST[,HOST]` a line
    default: ""
  options:
    description: Further options, one a line, as in `--memory=4G`
    default: ""
  working-directory:
    description: Where the script starts
    default: .
  binary:
    description: The path or HTTPS address of agent-sandbox. Without it, Cargo builds the action's own checkout
    default: ""
  sha256:
    description: The binary's SHA-256, which an address needs
    default: ""

# Inputs reach the scripts as variables, so none is ever read as shell code outside the jail.
runs:
  using: composite
  steps:
    - id: install
      shell: bash
      run: '"$GITHUB_ACTION_PATH/install"'
      env:
        INPUT_BINARY: ${{ inputs.binary }}
        INPUT_SHA256: ${{ inputs.sha256 }}
    - shell: bash
      run: 'exec "$GITHUB_ACTION_PATH/step"'
      working-directory: ${{ inputs.working-directory }}
      env:
        INPUT_PROGRAM: ${{ steps.install.outputs.program }}
        INPUT_RUN: ${{ inputs.run }}
        INPUT_ALLOW: ${{ inputs.allow }}
        INPUT_SECRETS: ${{ inputs.secrets }}
        INPUT_OPTIONS: ${{ inputs.options }}
