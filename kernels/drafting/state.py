"""The tensors behind csrc/drafting/state.cuh, which the drafting kernels share."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from draftgram.kernels.checks import check_buffer
from draftgram.kernels.errors import InputError
from draftgram.kernels.hints import GrammarHints
from draftgram.kernels.runtime.layout import constants, struct_dtype

_STATE, _TRAINING = "drafting/state.cuh", "drafting/training_sample.cuh"

MAX_CONTEXT: int = 1 << constants(_STATE)["kPositionBits"]
DRAFT_SLOT = struct_dtype(_STATE, "DraftSlot")
SPAN = struct_dtype(_STATE, "Span")
SET_WORDS = struct_dtype(_STATE, "HistorySet").itemsize // 4
TUNING = struct_dtype(_STATE, "Tuning")
_RECYCLED_ENTRY = struct_dtype(_STATE, "RecycledEntry")
# Another drafter is taken to be a good one until it shows otherwise.
_FIRST_TUNING = {"discount": 1.0, "merged_trust": 0.6}


def structs(dtype: np.dtype[np.void], *shape: int, device: torch.device) -> torch.Tensor:
    """Zeroed memory for an array of C structs, as int32 words."""
    return torch.zeros(*shape, dtype.itemsize // 4, dtype=torch.int32, device=device)


def download(memory: torch.Tensor, dtype: np.dtype[np.void]) -> Any:
    """The structs in `memory`, as NumPy records. On CUDA this waits for the device."""
    return memory.cpu().numpy().view(dtype)[..., 0]


@dataclass(frozen=True)
class Sizes:
    vocab_size: int
    max_requests: int
    max_context: int
    max_prediction: int
    max_nodes: int
    recycled_bytes: int


class DrafterState:
    """Allocates what is the drafter's own, and points the C structs at all of it.

    `corpora` has the fields of a `CorpusTable`, and `token_buffer` stands in for the contexts.
    """

    def __init__(
        self,
        sizes: Sizes,
        weights: torch.Tensor,
        history_sets: torch.Tensor,
        corpora: dict[str, Any],
        token_buffer: torch.Tensor | None,
    ) -> None:
        self.sizes, self.weights = sizes, weights
        self.device = device = weights.device
        slots = sizes.max_requests

        def empty(*shape: int) -> torch.Tensor:
            return torch.empty(shape, dtype=torch.int32, device=device)

        def zeros(*shape: int) -> torch.Tensor:
            return torch.zeros(shape, dtype=torch.int64, device=device)

        if token_buffer is not None:
            check_buffer("token_buffer", token_buffer, torch.int32, (slots, None), device)
            if token_buffer.shape[1] < sizes.max_context:
                raise InputError("token_buffer must be at least max_context wide")
        self.contexts = empty(slots, sizes.max_context) if token_buffer is None else token_buffer
        self.requests = structs(DRAFT_SLOT, slots, device=device)
        self.predictions = empty(slots, sizes.max_prediction)
        self.chosen_corpora = zeros(slots, corpora["capacity"])
        self.row_status = empty(slots).zero_()
        tuning = np.zeros(1, TUNING)
        for name, value in _FIRST_TUNING.items():
            tuning[name] = value
        self.tuning = torch.from_numpy(tuning.view(np.int32)).to(device)
        levels = constants(_STATE)["kRecycledLevels"]
        entries = max(sizes.recycled_bytes // (levels * _RECYCLED_ENTRY.itemsize), 1)
        self.recycled = structs(_RECYCLED_ENTRY, levels, entries, device=device)
        self.training = _training_buffers(device)
        self.clock = zeros(1)

        own = {
            "requests": self.requests,
            "predictions": self.predictions,
            "chosen_corpora": self.chosen_corpora,
            "drafts": zeros(slots, sizes.max_nodes),
            "row_status": self.row_status,
            "weights": weights,
            "tuning": self.tuning,
            "clock": self.clock,
        }
        held = [*own.values(), self.recycled, *self.training.values()]
        self.nbytes = sum(tensor.nbytes for tensor in held)
        self.nbytes += self.contexts.nbytes if token_buffer is None else 0
        self.fields = {
            **own,
            "contexts": self.contexts,
            "context_stride": self.contexts.shape[1],
            "history": history_fields(history_sets),
            "recycled": {"entries": self.recycled, "entry_count": entries},
            "corpora": corpora,
            "max_requests": slots,
            "max_context": sizes.max_context,
            "max_prediction": sizes.max_prediction,
            "max_nodes": sizes.max_nodes,
            "vocab_size": sizes.vocab_size,
        }

    def hint_fields(self, hints: GrammarHints | None) -> dict[str, Any]:
        if hints is None:
            return dict.fromkeys(GrammarHints._fields)
        if not isinstance(hints, GrammarHints):
            raise InputError(f"hints must be GrammarHints, not {type(hints).__name__}")
        slots, words = self.sizes.max_requests, math.ceil(self.sizes.vocab_size / 32)
        shapes = ((slots,), (slots,), (slots, None, 4), (None, words))
        for name, tensor, shape in zip(GrammarHints._fields, hints, shapes, strict=True):
            check_buffer(f"hints.{name}", tensor, torch.int32, shape, self.device)
        return {**hints._asdict(), "capacity": hints.nodes.shape[1], "mask_count": len(hints.masks)}


def history_fields(sets: torch.Tensor) -> dict[str, Any]:
    check_buffer("history sets", sets, torch.int32, (max(len(sets), 1), SET_WORDS), sets.device)
    return {"sets": sets, "set_count": len(sets)}


def check_rows(rows: int, max_requests: int) -> None:
    if rows > max_requests:
        raise InputError(f"slots has {rows} rows, more than max_requests ({max_requests})")


def _training_buffers(device: torch.device) -> dict[str, Any]:
    known = constants(_TRAINING)
    samples, examples = known["kTrainingSamples"], known["kMaxTasks"]
    return {
        "samples": structs(struct_dtype(_TRAINING, "TrainingSample"), samples, device=device),
        "examples": structs(struct_dtype(_TRAINING, "Example"), samples, examples, device=device),
    }
