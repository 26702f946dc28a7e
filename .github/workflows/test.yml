name: test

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
        os: [ubuntu-24.04, macos-15]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - run: make test

  # Set the repository's variable METAL_RUNNER to the label of a real Mac. GitHub's own runners have
  # a virtual GPU without simdgroup matrices, so there the check ends after Apple's compiler has
  # accepted the kernels. Code from a pull request never runs on the real one.
  metal:
    runs-on: ${{ github.event_name == 'push' && vars.METAL_RUNNER || 'macos-15' }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - name: make metal-check
        shell: bash
        run: |
          make metal-check 2>&1 | tee metal-check.log && exit
          [ "$RUNNER_ENVIRONMENT" = github-hosted ]
          [ -s build/metal/kernels.air ]
          grep -q 'Metal needs the GPU of an M1 or later' metal-check.log
          echo "::warning::The kernels compiled, but this runner's GPU cannot run them."

  homebrew:
    runs-on: macos-15
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - run: git checkout -B main
      - run: brew tap gloam/gloam "$PWD"
      - run: brew install --HEAD gloam/gloam/gloam
      - run: brew test --HEAD gloam/gloam/gloam

  # Debian 12 has the versions of clang-format and clang-tidy that the code is held to.
  check:
    runs-on: ubuntu-24.04
    container: debian:12
    timeout-minutes: 45
    steps:
      - run: apt-get update && apt-get install -y --no-install-recommends ca-certificates git make
      - uses: actions/checkout@v4
      - run: make lint
      - run: make sanitize
      - run: make package
