name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest]
    runs-on: ${{ matrix.os }}
    # With a cold cache, etcd is built from source, and so is Kubernetes if conda-forge fails.
    timeout-minutes: 90
    env:
      KCM_BIN_DIR: ${{ github.workspace }}/bin
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-go@v7
        with:
          go-version: stable
      - uses: actions/cache@v6
        with:
          path: bin
          key: kcmenv-${{ runner.os }}-${{ runner.arch }}-1.34
      - uses: mamba-org/setup-micromamba@v3
      - if: runner.os == 'Linux'
        run: sudo apt-get update -qq && sudo apt-get install -y -qq busybox
      - if: runner.os == 'Linux'
        name: Allow the user namespaces that some tests run in
        run: sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
      - if: runner.os == 'macOS'
        name: Add the second loopback address that some tests use
        run: sudo ifconfig lo0 alias 127.0.0.2 up
      - run: bash .ci/run
