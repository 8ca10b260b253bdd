# Not run yet: this project has no public host. actionlint checks the file, in .ci/run.
name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  check:
    runs-on: ubuntu-24.04
    # Debian 12, because each release of clang-format and clang-tidy has its own opinions.
    container: rust:1.95-bookworm
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
      - name: Prepare the container
        run: |
          git config --global --add safe.directory "$GITHUB_WORKSPACE"
          rustup component add clippy rustfmt
      - run: .ci/run
