"""Times a model's decode steps by batch size and token count, for `draftgram replay`."""

from __future__ import annotations

import time
from collections.abc import Generator, Sequence
from contextlib import closing
from itertools import islice
from typing import Any

import numpy as np
import torch

from draftgram.drafter.cost import CostCurve
from draftgram.drafter.drafter import Drafter
from draftgram.integrations.transformers import support
from draftgram.integrations.transformers.decoder import Decoder
from draftgram.integrations.transformers.drafts.speculator import Drafting
from draftgram.integrations.transformers.forward import Forward
from draftgram.integrations.transformers.row import Row
from draftgram.integrations.transformers.tree_batch import StepLogits, chains
from draftgram.kernels.checks import check_int
from draftgram.kernels.drafting.recycle import MAX_GUESSES
from draftgram.kernels.errors import InputError
from draftgram.kernels.limits import MAX_NODES, MAX_REQUESTS
from draftgram.kernels.runtime.device import resolve_device
from draftgram.kernels.tree import DraftTree
from draftgram.sampler.params import SamplingParams
from draftgram.sampler.sampler import Sampler

_MOST_REPEATS = 4
_MOST_STEPS = 32_768
"""Each step adds a token to the drafter's contexts, and a full one would get no drafts."""


def measure_step_times(
    model: Any,
    batches: Sequence[int] = (1, 8),
    *,
    context: int = 256,
    max_nodes: int = 16,
    rounds: int = 5,
) -> dict[str, Any]:
    """Returns the median seconds of whole steps, as `Generator` takes them, drafting included.

    `batches` of the result holds `tokens` and `seconds` for each batch size. The same two keys at
    the top join those curves, each from where the smaller batches' end.

    Args:
        model: A causal language model that can verify drafts.
        batches: The numbers of rows to time.
        context: The tokens that each row holds before its step.
        max_nodes: The most nodes for a row.
        rounds: Each times every size. The sizes take turns, so that noise falls on all alike.
    """
    support.check_model(model)
    forward = Forward(model)
    support.check_no_dropout(forward)
    sizes = sorted({check_int("a batch size", rows, 1, MAX_REQUESTS) for rows in batches})
    if not sizes:
        raise InputError("batches is empty")
    check_int("max_nodes", max_nodes, 1, MAX_NODES)
    check_int("context", context, 1, support.tree_limit(forward.config) - max_nodes)
    check_int("rounds", rounds, 1, 1000)
    if obstacle := support.examine(forward).obstacle:
        raise InputError(f"{type(model).__name__} cannot verify drafts: {obstacle}")

    curves = {}
    for rows in sizes:
        with closing(timed_rounds(forward, rows, context, max_nodes)) as timings:
            curves[rows] = typical_seconds(list(islice(timings, rounds)))
    joined: dict[int, float] = {}
    for curve in curves.values():
        reached = max(joined, default=0)
        joined |= {tokens: seconds for tokens, seconds in curve.items() if tokens > reached}
    return as_lists(joined) | {"batches": {str(rows): as_lists(c) for rows, c in curves.items()}}


def as_lists(curve: dict[int, float]) -> dict[str, Any]:
    """The form in which `draftgram replay` reads step times."""
    return {"tokens": list(curve), "seconds": list(curve.values())}


def typical_seconds(rounds: Sequence[dict[int, float]]) -> dict[int, float]:
    """Each size's median, with every round first scaled to the usual pace.

    A shared machine changes pace for seconds at a time. Plain medians would then come from a fast
    spell for one size and a slow one for the next, and estimates rest on their ratio.
    """
    sizes = sorted(rounds[0])
    seconds = np.array([[timings[size] for size in sizes] for timings in rounds])
    paces = np.median(seconds / np.median(seconds, axis=0), axis=1, keepdims=True)
    return dict(zip(sizes, np.median(seconds / paces, axis=0).tolist(), strict=True))


def timed_rounds(
    forward: Forward, count: int, context: int, max_nodes: int
) -> Generator[dict[int, float], None, None]:
    """Yields without end the seconds of a step of each size, by its tokens, for `count` rows."""
    vocab_size, device = forward.config.vocab_size, resolve_device(forward.device)
    form = support.examine(forward)
    rng = np.random.default_rng(0)
    prompt = rng.integers(vocab_size, size=context).tolist()
    rows = [Row(list(prompt), 0) for _ in range(count)]
    shared: dict[str, Any] = {"max_nodes": max_nodes, "device": device}
    with (
        Drafter(
            vocab_size, count, context + _MOST_STEPS, chain=form.chains_only, **shared
        ) as drafter,
        Sampler(vocab_size, count, **shared) as sampler,
    ):
        flat = CostCurve([1, 2], [1, 1])
        decoder = Decoder(forward, Drafting(drafter, flat, MAX_GUESSES), rows, count)
        chooser = _RandomChains(sampler)
        decoder.start(chooser)

        def step(sizes: list[int]) -> float:
            chooser.draw(sizes)
            with decoder.batch.tentatively():
                started = _now(device)
                decoder.step(chooser, draining=False)
                return _now(device) - started

        shapes = _shapes(count, min(max_nodes, decoder.batch.widest()), form.packed)
        tokens = np.sum(shapes, axis=1)
        # Narrow steps are cheap to repeat, and the small gaps between them decide whether to draft.
        repeats = np.clip(tokens[-1] // (_MOST_REPEATS * tokens), 1, _MOST_REPEATS)
        step(shapes[0])
        while True:
            # In a fixed order, the narrowest step would always pay for what the widest evicted.
            order = rng.permutation(np.arange(len(shapes)).repeat(repeats))
            seconds = np.array([step(shapes[index]) for index in order])
            yield {int(n): float(np.median(seconds[tokens[order] == n])) for n in tokens}


class _RandomChains:
    """A `Chooser` that verifies chains of given sizes in place of drafts, and keeps the roots."""

    starts_together, in_lockstep = True, False
    sampler: Sampler | None = None

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._rng = np.random.default_rng(1)

    def draw(self, sizes: list[int]) -> None:
        """Random tokens, so that a mixture of experts spreads them as it would real ones."""
        tokens = [self._rng.integers(self._sampler.vocab_size, size=n).tolist() for n in sizes]
        self._tree = chains(tokens, self._sampler.device)

    def start(self, rows: list[Row], slots: torch.Tensor, logits: torch.Tensor) -> list[list[int]]:
        for row in rows:
            self._sampler.add_request(row.slot, row.context, SamplingParams(temperature=0))
        return [[] for _ in rows]

    def prepare(self, rows: list[Row], slots: torch.Tensor, tree: DraftTree) -> DraftTree:
        return self._tree

    def walk(
        self, rows: list[Row], slots: torch.Tensor, tree: DraftTree, logits: StepLogits
    ) -> tuple[list[list[int]], list[list[int]]]:
        starts = slots.new_tensor(logits.starts)
        out = self._sampler.verify(slots, tree, logits.values, row_offsets=starts)
        return [[0]] * len(rows), out.tokens[:, :1].clamp(min=0).tolist()

    def is_done(self, row: Row) -> bool:
        return False


def _shapes(rows: int, widest: int, packed: bool) -> list[list[int]]:
    """The rows' sizes in each step to time. Packed rows are uneven, as real drafts are."""
    means = {mean for mean in (1, 1.5, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48) if mean < widest}
    shapes = {}
    for mean in sorted({*means, widest}):
        spread = min(mean - 1, widest - mean) if packed and rows > 1 else 0
        sizes = np.linspace(mean - spread, mean + spread, rows).round().astype(int).tolist()
        shapes[sum(sizes)] = sizes
    return list(shapes.values())


def _now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()
