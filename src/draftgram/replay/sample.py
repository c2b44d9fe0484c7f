"""The part of a log that is played again and again, to compare sizes of draft."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import compress, groupby

import numpy as np
from numpy.typing import NDArray

from draftgram.replay.outcomes import Outcome, count_tokens, tokens_per_step, warm_part
from draftgram.replay.run import Player, Replay
from draftgram.replay.trace import Conversation

_STRETCHES = 4
_TRIED_SHIFTS = 64


class Sample:
    """Evenly spaced stretches with about `tokens` in all, or the whole of a log near that size.

    Args:
        outcomes: From a replay of the whole log. The stretches are placed where they gained most
            nearly what the whole did.
    """

    def __init__(
        self, log: Iterable[Conversation], outcomes: Sequence[Outcome], tokens: int
    ) -> None:
        self._log = log
        period = math.ceil(len(outcomes) / _STRETCHES)
        length = max(round(period * tokens / count_tokens(outcomes)), 1)
        self._is_played = np.ones(len(outcomes), bool)
        if 2 * length < period:
            places = np.arange(len(outcomes)) % period
            starts = np.unique(np.linspace(0, period - length, _TRIED_SHIFTS).astype(int))
            choices = ((start <= places) & (places < start + length) for start in starts)
            whole = _paces(outcomes)
            self._is_played = min(
                choices, key=lambda mask: np.abs(_paces(_of(outcomes, mask)) / whole - 1).sum()
            )
        self.is_whole = bool(self._is_played.all())
        self.tokens = count_tokens(_of(outcomes, self._is_played))

    def play(
        self,
        player: Player,
        batch: int,
        remember: Callable[[list[list[int]]], None] | None = None,
    ) -> list[Outcome]:
        """`remember` gets the responses between the stretches, as if they had been played too."""
        outcomes: list[Outcome] = []
        for is_played, group in groupby(self._parts(), key=lambda part: part[0]):
            conversations = (conversation for _, conversation in group)
            if is_played:
                outcomes += Replay(player, conversations, batch).run().outcomes
            elif remember:
                for conversation in conversations:
                    remember([request.response for request in conversation.requests])
        return outcomes

    def _parts(self) -> Iterator[tuple[bool, Conversation]]:
        """Conversations, cut where a stretch starts or ends."""
        flags = iter(self._is_played.tolist())
        for conversation in self._log:
            for is_played, requests in groupby(conversation.requests, key=lambda _: next(flags)):
                yield is_played, conversation._replace(requests=list(requests))


def _of(outcomes: Sequence[Outcome], mask: NDArray[np.bool_]) -> list[Outcome]:
    return list(compress(outcomes, mask))


def _paces(outcomes: Sequence[Outcome]) -> NDArray[np.float64]:
    return np.array([tokens_per_step(outcomes), tokens_per_step(warm_part(outcomes))])
