name: Versions of torch and Python

on:
  schedule:
    - cron: "0 3 * * 1"
  workflow_dispatch:
  workflow_call:

permissions:
  contents: read

jobs:
  suite:
    runs-on: ubuntu-latest
    container: debian:12
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.10", torch: 2.11.0 }
          - { python: "3.15", torch: 2.16.0 }
    env:
      PYTHON_VERSION: ${{ matrix.python }}
    steps:
      - name: Install git and Python
        run: apt-get update && apt-get install -y git python3 python3-venv ca-certificates
      - uses: actions/checkout@v4
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - uses: astral-sh/setup-uv@v6
      - run: uv python install "$PYTHON_VERSION"
      - run: scripts/test-versions "$(uv python find "$PYTHON_VERSION")" ${{ matrix.torch }}

  install:
    runs-on: ubuntu-latest
    container: debian:12
    timeout-minutes: 90
    steps:
      - name: Install git and Python
        run: apt-get update && apt-get install -y git python3 python3-venv ca-certificates
      - uses: actions/checkout@v4
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: scripts/test-install
