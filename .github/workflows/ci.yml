# Runs what must pass for every change. This workflow has been linted, but has not run yet.
name: CI

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          # The first gets the oldest JAX that we support, and the second the newest.
          python-version: |
            3.11
            3.13
      # The script would install it, but does not run as root here.
      - run: sudo apt-get update && sudo apt-get install -y ccache
      - run: .ci/run
