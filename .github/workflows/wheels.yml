# Builds and checks wheels, and publishes nothing. pyproject.toml has cibuildwheel's settings.
# This workflow has been linted, but has not run yet.
name: Wheels

on:
  workflow_dispatch:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  wheels:
    strategy:
      fail-fast: false
      matrix:
        # Linux on x86-64 and aarch64, and macOS on arm64.
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-26]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - if: runner.os == 'Linux'
        uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-root-path: /tmp/cuda
          environment-name: nvcc
          create-args: cuda-nvcc-impl=12.9 cuda-cudart-static=12.9
      - run: python -m pip install "cibuildwheel==3.*"
      - run: python -m cibuildwheel --output-dir dist
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.os }}
          path: dist/*.whl
