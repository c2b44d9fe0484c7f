name: CPU

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: cpu-${{ github.ref }}
  cancel-in-progress: true

jobs:
  check:
    name: ${{ matrix.command }} on Python ${{ matrix.python }}
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.11", command: .ci/run }
          - { python: "3.13", command: make test }
          - { python: "3.12", command: make test-oldest }
    env:
      PIP_NO_CACHE_DIR: "1" # The runner's disk has no room for two copies of torch.
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface
          key: SmolLM2-135M-Instruct
      - run: sudo apt-get update && sudo apt-get install -y --no-install-recommends redis-server
      - run: ${{ matrix.command }}
