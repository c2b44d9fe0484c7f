"""`python -m sglang.launch_server` on a CPU without AMX. SGLang's subprocesses import this too."""

import runpy

import torch

# torchvision's own ops do not load beside a CPU build of torch, and its import needs these two.
for op in ("nms", "qnms"):
    torch.library.define(f"torchvision::{op}", "(Tensor boxes, Tensor scores, float iou) -> Tensor")

from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS  # noqa: E402

# Only the AMX back end verifies trees on a CPU. Its kernels come from sgl_kernel/.
ATTENTION_BACKENDS["torch_native"] = ATTENTION_BACKENDS["intel_amx"]

if __name__ == "__main__":
    runpy.run_module("sglang.launch_server", run_name="__main__")
