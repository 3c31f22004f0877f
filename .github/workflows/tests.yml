# Checked with actionlint. It has not yet been run.
name: Tests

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
  test:
    strategy:
      fail-fast: false
      matrix:
        system: [ubuntu-24.04, ubuntu-24.04-arm, windows-2025, macos-15, macos-15-intel]
    runs-on: ${{ matrix.system }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      - run: python tasks.py demo
      - run: python tasks.py test
      - name: Build the Metal binding, which has no wheel for Intel
        if: ${{ !cancelled() && runner.os == 'macOS' && runner.arch == 'X64' }}
        run: .venv/bin/pip install "metalcompute>=0.2.9,<0.3"
      - name: Check the Metal device
        if: ${{ !cancelled() && runner.os == 'macOS' }}
        run: .venv/bin/gingham check --device metal --json
