"""`python -m sglang.launch_server` on a CPU without AMX. SGLang's subprocesses import this too."""

import os
import runpy

import torch

# torchvision's own ops do not load beside a CPU build of torch, and its import needs these two.
for op in ("nms", "qnms"):
    torch.library.define(f"torchvision::{op}", "(Tensor boxes, Tensor scores, float iou) -> Tensor")

from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS  # noqa: E402

# Only the AMX back end verifies trees on a CPU. Its kernels come from sgl_kernel/.
ATTENTION_BACKENDS["torch_native"] = ATTENTION_BACKENDS["intel_amx"]

if os.environ.get("OVERLAP_ON_CPU"):
    from sglang.srt.arg_groups import speculative_hook

    # SGLang turns its overlap scheduler off here, though it runs. On a GPU it is the default.
    speculative_hook._disable_overlap_schedule_for_cpu = lambda server_args: None

if __name__ == "__main__":
    runpy.run_module("sglang.launch_server", run_name="__main__")
