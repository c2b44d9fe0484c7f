"""What each step of a replay gained, in the order in which a server would have come to its text."""

from __future__ import annotations

import heapq
from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Steps = NDArray[Any]
"""A record for each step of each request, with the fields of `_STEP`."""

_STEP = np.dtype(
    [
        # When plain decoding would reach the step's first token, counted in its steps.
        ("clock", np.int64),
        ("gain", np.int16),
        # The nodes that the step verified for this request, and for the mean request of its batch.
        ("size", np.int16),
        ("mean_size", np.float32),
    ]
)


class Outcome:
    """The steps of one conversation."""

    def __init__(self) -> None:
        self.gains, self.sizes, self.mean_sizes = array("h"), array("h"), array("f")
        self.tokens = 0

    def add(self, gain: int, size: int, mean_size: float) -> None:
        self.gains.append(gain)
        self.sizes.append(size)
        self.mean_sizes.append(mean_size)
        self.tokens += gain


def start_clocks(lengths: Iterable[int], batch: int) -> Iterator[int]:
    """When plain decoding starts each conversation, with `batch` of them in flight."""
    free_at = [0] * batch
    for length in lengths:
        yield heapq.heapreplace(free_at, free_at[0] + length)


def steps_of(outcomes: Sequence[Outcome], batch: int) -> Steps:
    """The replay's own order would put predictable text first, since that is passed sooner."""
    lengths = np.array([outcome.tokens for outcome in outcomes])
    counts = [len(outcome.gains) for outcome in outcomes]
    steps = np.zeros(sum(counts), _STEP)
    for name in ("gain", "size", "mean_size"):
        steps[name] = np.concatenate([getattr(outcome, f"{name}s") for outcome in outcomes])
    shifts = np.fromiter(start_clocks(lengths.tolist(), batch), int) - (lengths.cumsum() - lengths)
    steps["clock"] = _tokens_before(steps) + shifts.repeat(counts)
    return steps[np.argsort(steps["clock"], kind="stable")]


def count_tokens(steps: Steps) -> int:
    return int(steps["gain"].sum())


def tokens_per_step(steps: Steps) -> float:
    return count_tokens(steps) / len(steps)


def split(steps: Steps, parts: int) -> list[Steps]:
    """Up to so many stretches, with about as many tokens in each."""
    numbers = _tokens_before(steps) * parts // count_tokens(steps)
    return np.split(steps, np.flatnonzero(np.diff(numbers)) + 1)


def warm_part(steps: Steps) -> Steps:
    """The second half, which has the first in its history."""
    return split(steps, 2)[-1]


def _tokens_before(steps: Steps) -> NDArray[np.int64]:
    return np.asarray(steps["gain"].cumsum() - steps["gain"])
