# Runs some stages of .ci/run on a new machine, for the other workflows.
name: Stages

on:
  workflow_call:
    inputs:
      stages:
        description: The arguments of .ci/run.
        type: string
        required: true

permissions:
  contents: read

jobs:
  run:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: |
            3.11
            3.12
            3.13
      - name: Make room for the GPU's compiler, which takes 4 GB
        if: contains(inputs.stages, 'cuda')
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - uses: mamba-org/setup-micromamba@v2
        if: contains(inputs.stages, 'cuda')
        with:
          init-shell: none
      - run: .ci/run ${{ inputs.stages }}
