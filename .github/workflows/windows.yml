# The build, the tests and the benchmark on Windows itself.
name: Windows

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  x86-64:
    runs-on: windows-2025
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: pip install ".[test]" -C cmake.define.FASTQ4_WERROR=ON
      - run: fastq4 info
      - run: pytest
      - run: python bench/run.py
