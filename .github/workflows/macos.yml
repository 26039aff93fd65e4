# The Metal back end on Apple's compiler and driver. A hosted runner's GPU is a virtual one, which
# has no SIMD groups, so only the plain kernels run there, and its times say little about a Mac.
name: macOS

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash # with pipefail

jobs:
  apple-silicon:
    runs-on: macos-15
    timeout-minutes: 150
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Build, and load each native module
        id: build
        run: |
          pip install ".[test]"
          python -c "import fastq4._fastq4, fastq4._metal"
          fastq4 info
      # Each later step runs even if the one before failed, so that one run shows every fault.
      - name: Check every kernel on the GPU
        run: fastq4 gpu-check --all | tee gpu-check.txt
      - name: Test
        if: ${{ !cancelled() && steps.build.outcome == 'success' }}
        run: pytest
      - name: Race MLX and llama.cpp
        if: ${{ !cancelled() && steps.build.outcome == 'success' }}
        run: |
          pip install llama-cpp-python || echo "llama.cpp did not build, and is left out"
          python bench/run.py gpu --backend metal --json gpu.json
      - name: Upload the reports
        if: ${{ !cancelled() && steps.build.outcome == 'success' }}
        uses: actions/upload-artifact@v4
        with:
          name: gpu-report
          if-no-files-found: error
          path: |
            gpu-check.txt
            gpu.json
