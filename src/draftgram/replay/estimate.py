"""Turns replays and step times into the speed-up of decoding on a steadily loaded server.

A replay's batch drains at the end of its log, and a server's does not. So a replay gives only what
a request gains in a step, and the nodes that it brings. A step is priced as a full batch.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from draftgram import CostCurve
from draftgram.replay.engines import Engine
from draftgram.replay.outcomes import Steps, tokens_per_step, warm_part
from draftgram.replay.players import DrafterPlayer, OtherAlone, PromptLookup
from draftgram.replay.sample import Sample
from draftgram.replay.step_times import StepTimes

Progress = Callable[[Sequence[int], str], Iterable[int]]

_LOOKUP_WIDTHS = (2, 3, 4, 6, 9)
_LOOKUP_BATCH = 8
"""Any will do, since its requests learn nothing from each other."""
_DIGITS = 9
"""Rounding errors must not decide between equal speeds."""


class OpenPlayer(Protocol):
    def __call__(
        self, batch: int, nodes: int, *, chain: bool, cost: Callable[[int], CostCurve] | None
    ) -> AbstractContextManager[DrafterPlayer]: ...


class OwnDrafter(NamedTuple):
    """The neural drafter that the server already runs. The default is none."""

    guesses: int = 0
    seconds: float = 0.0
    """What it adds to a step."""
    tokens_per_step: float | None = 1.0
    """Alone. None if the players merge its guesses, so that it can be replayed."""


class _Load(NamedTuple):
    """The steps of a full batch."""

    rows: int
    width: int
    nodes: NDArray[Any]
    shares: NDArray[np.float64] | None = None
    """How often each entry of `nodes` occurs, if not equally."""


class _Speed(NamedTuple):
    speed_up: float
    tokens_per_step: float
    load: _Load


def merged_tokens_per_step(steps: Steps, guesses: int, alone: float) -> float:
    """A cautious figure for our drafts, merged with those of a drafter that gains `alone`.

    Both drafters do best on the same easy text. So wherever we gain a long run, the other is taken
    to guess it without fault, and merging saves only the further steps that it needs for that.
    """
    gains = steps["gain"]
    saved = np.maximum(gains / (guesses + 1) - 1, 0).sum()
    return float(max(gains.sum() / (gains.sum() / alone - saved), gains.mean()))


class Estimator:
    def __init__(
        self,
        sample: Sample,
        open_player: OpenPlayer,
        engine: Engine,
        times: StepTimes,
        own: OwnDrafter,
    ) -> None:
        self._sample, self._open_player = sample, open_player
        self._engine, self._times, self._own = engine, times, own
        self._ours, self._lookup = cache(self._play_ours), cache(self._play_lookup)
        self._own_alone = cache(self._play_own_alone)

    def estimate(self, concurrencies: Sequence[int], progress: Progress) -> list[dict[str, Any]]:
        # Tokens per step depend little on concurrency, so one replay of each width ranks them.
        widths = sorted({max(width, self._own.guesses + 1) for width in self._engine.widths})
        for width in progress(widths, "Sizes of draft"):
            self._ours(max(concurrencies), width)
        return [
            self._at(concurrency, widths, max(concurrencies))
            for concurrency in progress(concurrencies, "Concurrencies")
        ]

    def assumptions(self) -> Iterator[str]:
        own = self._own
        yield "drafting n-grams adds nothing to the step times that you gave"
        if not own.guesses:
            return
        yield f"your drafter guesses a greedy chain of {own.guesses}, not a tree"
        if own.tokens_per_step:
            yield (
                f"it gains {own.tokens_per_step:.2f} tokens a step on this log, and "
                "never errs where n-grams find a long run, which is cautious"
            )
        if own.seconds:
            yield f"it adds {1e3 * own.seconds:g} ms to a step, at every concurrency"
        else:
            yield (
                "it takes no time, which overstates both speed-ups and understates the gain: "
                "set --draft-seconds"
            )

    def _at(self, concurrency: int, widths: Sequence[int], ranked_at: int) -> dict[str, Any]:
        own = self._own

        def best(part: Callable[[Steps], Steps]) -> dict[str, Any]:
            def speed(batch: int, width: int) -> _Speed:
                return self._our_speed(concurrency, part(self._ours(batch, width)), width)

            width = _best([speed(ranked_at, width) for width in widths]).load.width
            alone = own.tokens_per_step or tokens_per_step(part(self._own_alone(concurrency)))
            today = self._speed(alone, _padded(concurrency, own.guesses + 1), own.seconds)
            ours = _best([today, speed(concurrency, width)])
            figures: dict[str, Any] = {
                "speed_up": ours.speed_up,
                "tokens_per_step": ours.tokens_per_step,
                "drafts": ours.load.width - 1,
                "flags": None if ours is today else self._engine.flags(width, own.guesses),
                "extrapolated": round(float(ours.load.nodes.max())) > self._times.most_tokens,
            }
            if own.guesses:
                figures["own_drafter"] = {"speed_up": today.speed_up, "tokens_per_step": alone}
                figures["gain"] = ours.speed_up / today.speed_up
            return figures

        lookups = (self._lookup_speed(concurrency, width) for width in _LOOKUP_WIDTHS)
        lookup = _best([_Speed(1.0, 1.0, _padded(concurrency, 1)), *lookups])
        return {
            "concurrency": concurrency,
            "mean_batch": float(concurrency),
            **best(np.asarray),
            "warm": best(warm_part),
            "prompt_lookup": {"speed_up": lookup.speed_up, "drafts": lookup.load.width - 1},
            "sampled": not all(map(self._sample.is_whole, (concurrency, _LOOKUP_BATCH))),
        }

    def _our_speed(self, concurrency: int, played: Steps, width: int) -> _Speed:
        own, gained = self._own, tokens_per_step(played)
        if own.guesses and own.tokens_per_step:
            gained = merged_tokens_per_step(played, own.guesses, own.tokens_per_step)
        if self._engine.packs:
            return self._speed(gained, _packed(concurrency, width, played), own.seconds)
        return self._speed(gained, _padded(concurrency, width), own.seconds)

    def _lookup_speed(self, concurrency: int, width: int) -> _Speed:
        played = self._lookup(width)
        return self._speed(tokens_per_step(played), _independent(concurrency, width, played))

    def _speed(self, gained: float, load: _Load, extra_seconds: float = 0) -> _Speed:
        curve = self._times.curve(load.rows)
        plain = float(curve(load.rows))
        # Noise in the timings must not make a step with drafts the cheaper one.
        seconds = np.average(np.maximum(curve(load.nodes), plain), weights=load.shares)
        return _Speed(gained * round(plain / float(seconds + extra_seconds), _DIGITS), gained, load)

    def _play_ours(self, batch: int, width: int) -> Steps:
        engine = self._engine
        # Beside a drafter that guesses a chain, a server verifies a chain.
        chain = engine.chain or (self._own.guesses > 0 and not engine.packs)
        cost = cache(partial(self._times.share_of, batch)) if engine.packs else None
        with self._open_player(batch, width, chain=chain, cost=cost) as player:
            return self._sample.play(player, batch, player.remember)

    def _play_lookup(self, width: int) -> Steps:
        return self._sample.play(PromptLookup(width - 1), _LOOKUP_BATCH)

    def _play_own_alone(self, batch: int) -> Steps:
        with self._open_player(batch, 1, chain=True, cost=None) as player:
            assert player.other is not None
            return self._sample.play(OtherAlone(player.other), batch)


def _best(speeds: Sequence[_Speed]) -> _Speed:
    """The first of the fastest, which has the fewest drafts."""
    return max(speeds, key=lambda speed: speed.speed_up)


def _padded(rows: int, width: int) -> _Load:
    return _Load(rows, width, np.array([rows * width]))


def _packed(rows: int, width: int, steps: Steps) -> _Load:
    """Rows that share a budget."""
    return _Load(rows, width, rows * steps["mean_size"])


def _independent(rows: int, width: int, steps: Steps) -> _Load:
    """Rows that each bring what they find. The shares of their sum are a repeated convolution."""
    sizes = steps["size"]
    length = rows * width + 1
    shares = np.fft.irfft(np.fft.rfft(np.bincount(sizes) / len(sizes), length) ** rows, length)
    return _Load(rows, width, np.arange(length), shares)
