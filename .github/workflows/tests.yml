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

  metal:
    strategy:
      fail-fast: false
      matrix:
        system: [macos-15, macos-15-intel]
    runs-on: ${{ matrix.system }}
    timeout-minutes: 120
    env:
      MTL_DEBUG_LAYER: "1" # Metal then checks each call that the bindings make.
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: pip install --prefer-binary . ./plugins/metal
      - run: gingham devices
      - run: gingham check --device metal --json
      - name: Check the second binding, which is built from source on Intel
        if: ${{ !cancelled() }}
        run: |
          pip install "metalcompute>=0.2.9,<0.3"
          gingham check --device metalcompute --json
      - name: Check the CPU, with Accelerate if that is faster
        if: ${{ !cancelled() }}
        run: gingham check --device llvm_cpu --json
      - name: Time beside keras-mlx, which needs Apple silicon
        if: ${{ !cancelled() && runner.arch == 'ARM64' }}
        env:
          MTL_DEBUG_LAYER: "0"
        run: |
          pip install keras-mlx
          for device in metal llvm_cpu; do
            gingham bench mobilenet --device "$device" --against mlx
            gingham bench imdb_lstm --device "$device" --against mlx --train --batch-size 32
          done

  # constraints.txt pins versions for the oldest Python, so these install as a user would.
  newer-pythons:
    strategy:
      fail-fast: false
      matrix:
        python: ["3.12", "3.13", "3.14", "3.15"]
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: pip install --prefer-binary --editable ".[demo]"
      - run: gingham run examples/digits.py
      - run: gingham check --device llvm_cpu
      - name: Run the quick tests
        if: matrix.python != '3.15' # They need ONNX Runtime, which has no wheel for it.
        run: |
          pip install --prefer-binary --editable ".[test]"
          for recipe in plugins/*/pyproject.toml; do
            pip install --prefer-binary --editable "$(dirname "$recipe")"
          done
          python -m pytest -q --numprocesses auto --dist worksteal -m "not full"
