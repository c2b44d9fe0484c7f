"""Launches csrc/drafting/remember.cu."""

from __future__ import annotations

from typing import Any

import torch

from draftgram.kernels.checks import check_buffer, check_int
from draftgram.kernels.drafting.state import SPAN, history_fields
from draftgram.kernels.runtime.layout import constants
from draftgram.kernels.runtime.module import load_kernel

_FILE = "drafting/remember.cu"


def sharing_blocks(device: torch.device) -> int:
    """How many blocks share the history's sets, and likewise the weights. A power of two."""
    return 64 if device.type == "cuda" else 1


def intake_blocks(device: torch.device) -> int:
    """Likewise for a launch that has the GPU to itself."""
    return 128 if device.type == "cuda" else 1


def log_fields(log: torch.Tensor, logged: torch.Tensor) -> dict[str, Any]:
    # Tokens that are logged at once must not overwrite each other.
    least = constants(_FILE)["kListedTokens"]
    return {
        "entries": check_buffer("log", log, torch.int64, (None, 2), log.device),
        "logged": check_buffer("logged", logged, torch.int64, (1,), log.device),
        "capacity": check_int("the log's size", len(log), least, 2**62),
    }


def remember(
    sets: torch.Tensor, log: dict[str, Any], texts: torch.Tensor, spans: torch.Tensor
) -> None:
    """Counts and logs the tokens of `spans`, which point into `texts`."""
    device = sets.device
    check_buffer("spans", spans, torch.int32, (None, SPAN.itemsize // 4), device)
    fields = {"history": history_fields(sets), "log": log, "texts": texts, "spans": spans}
    kernel = load_kernel(_FILE, "remember", device, **fields, rows=len(spans))
    kernel.args.set(order_zero_tokens=constants(_FILE)["kOrderZeroTokens"])
    kernel.launch(1 + intake_blocks(device))


class SpanCounter:
    """Counts stretches of a fleet's `spans`, which point into `texts`, and logs nothing."""

    def __init__(self, sets: torch.Tensor, texts: torch.Tensor, spans: torch.Tensor) -> None:
        device = sets.device
        check_buffer("spans", spans, torch.int32, (None, SPAN.itemsize // 4), device)
        self.reached = torch.zeros(1, dtype=torch.int64, device=device)
        """The first row of the latest launch that has begun."""
        fields = {"history": history_fields(sets), "texts": texts, "spans": spans}
        self._args, self._launch = load_kernel(
            _FILE, "remember", device, **fields, reached=self.reached
        )
        self._args.set(order_zero_tokens=constants(_FILE)["kFleetOrderZeroTokens"])
        self._blocks = 1 + intake_blocks(device)

    def __call__(self, first_row: int, rows: int) -> None:
        raw = self._args.raw
        raw.first_row, raw.rows = first_row, rows
        self._launch(self._blocks)
