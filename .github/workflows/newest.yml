# Finds the release of a dependency that breaks us, before users do. Fix it, or exclude that
# release in pyproject.toml.
name: Newest releases

on:
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  newest:
    uses: ./.github/workflows/stages.yml
    with:
      stages: newest
