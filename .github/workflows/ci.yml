name: CI
on: [push, pull_request]
permissions:
  contents: read
jobs:
  check:
    # Ubuntu's own Chromium is a snap, so the tests run in Debian.
    runs-on: ubuntu-latest
    container:
      image: python:${{ matrix.python }}-bookworm
      options: --security-opt seccomp=unconfined # the thread sanitizer turns address randomisation off
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        python: ["3.10", "3.14"]
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
          micromamba-binary-path: /usr/local/bin/micromamba
      - run: .ci/run
