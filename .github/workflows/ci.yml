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
  systems:
    strategy:
      fail-fast: false
      matrix:
        # The oldest Linux on offer, since a wheel needs the C library that it was built with, or a later one.
        system: [ubuntu-22.04, ubuntu-22.04-arm, macos-latest, windows-latest]
    runs-on: ${{ matrix.system }}
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
        with:
          python-version: "3.12"
      - run: uv build --wheel
      - name: Check that the wheel has the kernels
        run: uv run --no-project python -c "import glob; assert not glob.glob('dist/*-any.whl')"
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.system }}
          path: dist/*.whl
      - run: uv run scripts/launch.py test -m "not slow"
