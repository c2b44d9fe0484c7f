name: Engines

# Real servers on a CPU take too long for every push.
on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency: engines

jobs:
  test-engines:
    # `make test-engines`, with a runner for each half: one disk does not hold both environments.
    strategy:
      fail-fast: false
      matrix:
        engine: [sglang, vllm]
    runs-on: ubuntu-24.04
    timeout-minutes: 300
    env:
      PIP_NO_CACHE_DIR: "1" # The runner's disk has no room for more copies of torch.
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface
          key: SmolLM2-135M-and-360M-Instruct
      - run: sudo apt-get update && sudo apt-get install -y redis-server
      - run: make test-${{ matrix.engine }}
