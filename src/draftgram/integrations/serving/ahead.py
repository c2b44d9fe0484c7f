"""Finds a batch's grammar hints on the host, while the device runs the step's forward pass."""

from __future__ import annotations

import logging
import math
import statistics
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from itertools import islice

from draftgram.sampler.hints.ahead import HintGraph, Scout
from draftgram.sampler.hints.engine import EngineGrammar

_SHARE_OF_A_STEP = 0.5
"""The masks must reach the device before its forward pass ends, and the hints travel with them."""
_TIMED_STEPS = 5

_logger = logging.getLogger("draftgram")


class HintsAhead:
    """A step puts about `questions` questions, and fewer if the sampler would have to wait.

    Without a `clock` only the count decides, as it must where each rank finds its own hints.
    """

    def __init__(
        self, scout: Scout, questions: int, clock: Callable[[], float] | None = time.monotonic
    ) -> None:
        self._scout, self._questions = scout, questions
        self._clock = clock or (lambda: 0.0)
        self._is_timed = clock is not None
        self._steps: deque[float] = deque(maxlen=_TIMED_STEPS)
        self._began: float | None = None
        self._deadline = math.inf
        self._failed: set[str] = set()

    def begin_step(self) -> None:
        """Call it before the engine fills its masks, which use up the same time."""
        now = self._clock()
        if self._is_timed and self._began is not None:
            self._steps.append(now - self._began)
            self._deadline = now + _SHARE_OF_A_STEP * statistics.median_low(self._steps)
        self._began = now

    def find(
        self, chains: Mapping[str, tuple[EngineGrammar, Sequence[int]]]
    ) -> dict[str, HintGraph]:
        """Each request has its grammar, and its last token followed by the drafts in the step."""
        self._failed &= chains.keys()
        chains = {name: asked for name, asked in chains.items() if name not in self._failed}
        found, started, count = {}, self._clock(), min(len(chains), self._questions)
        for place, (name, (grammar, chain)) in enumerate(islice(chains.items(), count)):
            if (now := self._clock()) >= self._deadline:
                break
            until = now + (self._deadline - now) / (count - place)
            try:
                found[name] = self._search(grammar, chain, self._questions // count, until)
            except Exception:  # In a scheduler it would end every request, for the sake of drafts.
                self._failed.add(name)
                _logger.exception("request %s gets no more grammar hints", name)
        if self._began is not None:
            # Hints that did hold up a step must not earn themselves more time.
            self._began += self._clock() - started
        return found

    def _search(
        self, grammar: EngineGrammar, chain: Sequence[int], questions: int, until: float
    ) -> HintGraph:
        parents = range(-1, len(chain) - 1)
        try:
            return self._scout.search(
                grammar, chain, parents, questions, lambda: self._clock() >= until
            )
        finally:
            grammar.rewind()
