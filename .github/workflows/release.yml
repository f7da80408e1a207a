name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  versions:
    uses: ./.github/workflows/versions.yml

  wheel:
    runs-on: ubuntu-latest
    container: debian:12
    timeout-minutes: 60
    strategy:
      matrix:
        python: ["3.10", "3.11", "3.12", "3.13", "3.14", "3.15"]
    env:
      PYTHON_VERSION: ${{ matrix.python }}
    steps:
      - name: Install git and Python
        run: apt-get update && apt-get install -y git python3 python3-venv ca-certificates
      - uses: actions/checkout@v4
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - name: Check that the tag names the version
        run: grep -F "tensortap VERSION ${GITHUB_REF_NAME#v} " CMakeLists.txt
      - uses: astral-sh/setup-uv@v6
      - run: uv python install "$PYTHON_VERSION"
      - run: PYTHON="$(uv python find "$PYTHON_VERSION")" scripts/wheel
      - name: Keep only one copy of the sdist
        if: matrix.python != '3.11'
        run: rm dist/*.tar.gz
      - uses: actions/upload-artifact@v4
        with:
          name: dist-${{ matrix.python }}
          path: dist

  publish:
    needs: [versions, wheel]
    runs-on: ubuntu-latest
    environment: pypi
    permissions:
      id-token: write # PyPI trusts this workflow, so the repository holds no token.
    steps:
      - uses: actions/download-artifact@v4
        with:
          pattern: dist-*
          merge-multiple: true
          path: dist
      - uses: pypa/gh-action-pypi-publish@release/v1
