# Not run yet: this project has no public host. actionlint checks the file, in .ci/run. Its two
# commands have run by hand on x86-64, and never on aarch64.
name: Wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    strategy:
      fail-fast: false
      matrix:
        include:
          - processor: x86_64
            runner: ubuntu-24.04
          - processor: aarch64
            runner: ubuntu-24.04-arm
    name: ${{ matrix.processor }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.10" # The oldest that the package serves.
      - uses: mamba-org/setup-micromamba@v2
      - run: python/build-wheel
      - run: tests/python/run dist/*.whl
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.processor }}
          path: dist/*.whl
          if-no-files-found: error
