name: Sanitizers

on:
  push:
    branches: [main]
  pull_request:
    paths: ["csrc/**", "tests/cpp/**", "tests/mock_gpu/**"]

permissions:
  contents: read

jobs:
  sanitize:
    runs-on: ubuntu-latest
    container:
      image: debian:12
      # LeakSanitizer uses ptrace, and ThreadSanitizer needs addresses that are not randomized.
      options: --cap-add SYS_PTRACE --security-opt seccomp=unconfined
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        command: [scripts/sanitize, scripts/sanitize thread]
    steps:
      - name: Install git and Python
        run: apt-get update && apt-get install -y git python3 python3-venv ca-certificates
      - uses: actions/checkout@v4
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: scripts/setup
      - run: setarch --addr-no-randomize ${{ matrix.command }}
