"""What each request gained in a replay, and the figures that follow from it."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from itertools import accumulate, groupby
from typing import NamedTuple


class Outcome(NamedTuple):
    """Each array has an entry for each step of one request."""

    gains: array[int]
    sizes: array[int]
    """The nodes that the step verified, root included."""
    mean_sizes: array[float]
    """The same, over all rows of that step."""


def count_tokens(outcomes: Sequence[Outcome]) -> int:
    return sum(sum(outcome.gains) for outcome in outcomes)


def tokens_per_step(outcomes: Sequence[Outcome]) -> float:
    return count_tokens(outcomes) / sum(len(outcome.gains) for outcome in outcomes)


def split(outcomes: Sequence[Outcome], parts: int) -> list[list[Outcome]]:
    """Up to so many stretches of whole requests, with about as many tokens in each."""
    total = count_tokens(outcomes)
    starts = accumulate((sum(outcome.gains) for outcome in outcomes), initial=0)
    return [list(part) for _, part in groupby(outcomes, lambda _: next(starts) * parts // total)]


def warm_part(outcomes: Sequence[Outcome]) -> list[Outcome]:
    """The second half of the log, which has the first in its history."""
    return split(outcomes, 2)[-1]
