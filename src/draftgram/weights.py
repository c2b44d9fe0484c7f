"""The starting values of the network that weighs the draft sources. perf/refit.py makes them."""

from __future__ import annotations

import os
from pathlib import Path

import torch
from safetensors.torch import load_file

from draftgram.kernels.drafter_state import FEATURES, HIDDEN, WEIGHT_BITS

WEIGHTS_FILE = Path(__file__).with_name("weights.safetensors")


def starting_weights(device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the fixed-point weights, and how much evidence stands behind each row."""
    path = os.environ.get("X_WEIGHTS", str(WEIGHTS_FILE))
    if not os.path.exists(path):
        g = torch.Generator().manual_seed(0)
        saved = {
            "weights": torch.randn(FEATURES, HIDDEN, generator=g) * 0.05,
            "energies": torch.full((FEATURES,), 0.5),
        }
        saved["weights"][:, 0] = -0.5
    else:
        saved = load_file(path)
    weights = (saved["weights"].float() * 2**WEIGHT_BITS).to(torch.int32)
    return weights.to(device), saved["energies"].to(device, copy=True)
