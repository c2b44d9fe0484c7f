name: GPU

# Not on pull requests: a stranger's code must not reach a self-hosted runner.
on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

# One run at a time, or the timings would be wrong.
concurrency: gpu

jobs:
  gpu-check:
    runs-on: [self-hosted, linux, cuda]
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - run: make env
      - name: Fetch the model, since the check runs offline
        run: >-
          .venv/bin/hf download HuggingFaceTB/SmolLM2-135M-Instruct
          --exclude 'onnx/*' --exclude 'runs/*'
      - name: Check, with a skip as a failure
        run: make gpu-check ARGS=--strict
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: gpu-check
          path: build/gpu-check
