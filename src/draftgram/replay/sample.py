"""The part of a log that is played again and again, to compare sizes of draft.

A sample is a few short spans of a server's time. Each plays what all requests in flight generate
then, and has in its history only what was generated before it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from draftgram.replay.outcomes import (
    Outcome,
    Steps,
    count_tokens,
    start_clocks,
    steps_of,
    tokens_per_step,
    warm_part,
)
from draftgram.replay.run import Player, Replay
from draftgram.replay.trace import Conversation

_SPAN = 256
"""Tokens of each request. A span's end cuts a step short, so shorter ones understate the gain."""
_FEWEST_SPANS = 2
_TRIED_SHIFTS = 64


class Sample:
    """Evenly spaced spans with about `tokens` in all, or the whole of a log near that size.

    Args:
        outcomes: From a replay of the whole log. The spans are placed where they gained most
            nearly what the whole did.
    """

    def __init__(
        self, log: Iterable[Conversation], outcomes: Sequence[Outcome], tokens: int
    ) -> None:
        self._log, self._outcomes, self._tokens = log, outcomes, tokens
        self._lengths = [outcome.tokens for outcome in outcomes]
        self._spans = cache(self._place_spans)

    def is_whole(self, batch: int) -> bool:
        return not self._spans(batch)

    def play(
        self,
        player: Player,
        batch: int,
        remember: Callable[[list[list[int]]], None] | None = None,
    ) -> Steps:
        """`remember` gets the text between the spans, as if it had been played too."""
        if self.is_whole(batch):
            return steps_of(Replay(player, self._log, batch).run().outcomes, batch)
        cutter = _Cutter(self._log, self._lengths, batch)
        played = []
        for start in self._spans(batch):
            for skipped in cutter.until(start):
                if remember:
                    remember([request.response for request in skipped.requests])
            if outcomes := Replay(player, cutter.until(start + _SPAN), batch).run().outcomes:
                played.append(steps_of(outcomes, batch))
        return np.concatenate(played)

    def _place_spans(self, batch: int) -> list[int]:
        """The clocks at which they start."""
        period = sum(self._lengths) // max(self._tokens, _FEWEST_SPANS * _SPAN * batch)
        if period < 2:
            return []
        steps = steps_of(self._outcomes, batch)
        numbers = steps["clock"] // _SPAN
        places = numbers % period

        def paces(part: Steps) -> NDArray[np.float64]:
            return np.array([tokens_per_step(part), tokens_per_step(warm_part(part))])

        def misfit(shift: int) -> float:
            part = steps[places == shift]
            # The last spans of a log are thin, and may fit by chance.
            is_thin = 2 * period * count_tokens(part) < total
            return np.inf if is_thin else float(np.abs(paces(part) / whole - 1).sum())

        total, whole = count_tokens(steps), paces(steps)
        shift = min(np.unique(np.linspace(0, period - 1, _TRIED_SHIFTS).astype(int)), key=misfit)
        return [_SPAN * number for number in range(shift, numbers[-1] + 1, period)]


class _Cutter:
    """Hands out a log by the clock of plain decoding, and holds only what is in flight."""

    def __init__(self, log: Iterable[Conversation], lengths: Sequence[int], batch: int) -> None:
        self._waiting = zip(start_clocks(lengths, batch), lengths, log, strict=True)
        self._held: list[tuple[int, int, Conversation]] = []
        self._clock = 0

    def until(self, end: int) -> Iterator[Conversation]:
        """What is generated from the last call's `end` to this one."""
        begin, self._clock = self._clock, end
        held, self._held = self._held, []
        for start, length, conversation in chain(held, self._waiting):
            if start + length > end:
                self._held.append((start, length, conversation))
            if start >= end:
                break
            if (part := _between(conversation, begin - start, end - start)).requests:
                yield part


def _between(conversation: Conversation, begin: int, end: int) -> Conversation:
    """Its response tokens from `begin` to `end`, counted over all turns."""
    requests = []
    for request in conversation.requests:
        skipped = max(begin, 0)
        if part := request.response[skipped : max(end, 0)]:
            requests.append(request._replace(response=part, begun=request.response[:skipped]))
        begin, end = begin - len(request.response), end - len(request.response)
    return conversation._replace(requests=requests)
