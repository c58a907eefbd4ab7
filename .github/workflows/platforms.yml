# The README's two commands on real machines. `.ci/run` has Arm and Windows only under emulation.
name: platforms

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  readme:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-latest, ubuntu-24.04-arm, macos-latest, macos-15-intel, windows-latest, windows-11-arm]
        command: [conformance, test]
    name: make ${{ matrix.command }} on ${{ matrix.runner }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 120
    # An Intel Mac has only older releases of both runtimes, on which each of their faults is a new finding.
    continue-on-error: ${{ matrix.runner == 'macos-15-intel' }}
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v7

      - uses: actions/setup-python@v6
        with:
          python-version: "3.12" # PyYAML has no wheel for 3.11 on Windows for Arm

      - name: Install make
        if: runner.os == 'Windows'
        run: choco install make --no-progress

      - name: Let an Intel Mac have the last releases that were built for it
        if: matrix.runner == 'macos-15-intel'
        run: sed -i '' -E '/^(onnxruntime|openvino)/d' constraints.txt

      - run: make ${{ matrix.command }} PYTHON=python

      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() && matrix.command == 'conformance' }}
        with:
          name: report-${{ matrix.runner }}
          path: opconform-out
