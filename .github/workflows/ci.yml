name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  gate:
    strategy:
      fail-fast: false
      matrix:
        stages: [lint docs, quick-3.11, quick-3.12]
    uses: ./.github/workflows/stages.yml
    with:
      stages: ${{ matrix.stages }}

  full:
    needs: gate
    strategy:
      fail-fast: false
      matrix:
        stages: [slow-3.11, slow-3.12, cuda, trainers, tpu, card ship]
    uses: ./.github/workflows/stages.yml
    with:
      stages: ${{ matrix.stages }}
