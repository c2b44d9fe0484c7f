"""Bounds the time that one request's grammar can take from the rest of its batch.

No count of the parser's states foretells what a mask will cost, so the bound reads a clock: the
CPU time of the thread that does the work, which other load on the machine leaves alone.
"""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from draftgram.kernels.errors import InputError
from draftgram.sampler.grammar.compiled import Grammar

MOST_STRIKES = 3
"""A single slow reading may be the garbage collector's, which runs on any thread."""

_DEFAULT_SECONDS = 0.05
_STEADY_SECONDS = 1.0
"""The default for a grammar whose masks do not grow slow. A wide tree of them may take a while."""
_SAVED_STEPS = 10
_BRIEF = 1e-3


class Stopwatch:
    """Times one request's part in one call, and says when its allowance is gone.

    The wall clock is much cheaper to read and never shows less, so it is asked first.
    """

    __slots__ = ("_cpu_start", "_wall_start", "allowance", "ran_out", "spent")

    def __init__(self, allowance: float) -> None:
        self.allowance = allowance
        self.spent = 0.0
        self.ran_out = False
        """Some work was left undone for want of time."""

    def start(self) -> None:
        self._wall_start, self._cpu_start = time.monotonic(), time.thread_time()

    def stop(self) -> None:
        seconds = time.monotonic() - self._wall_start
        self.spent += seconds if seconds < _BRIEF else time.thread_time() - self._cpu_start

    def left(self) -> float:
        return self.allowance - self.spent - (time.thread_time() - self._cpu_start)

    def expired(self) -> bool:
        """Ask only where there is more to do."""
        is_late = time.monotonic() - self._wall_start >= self.allowance - self.spent
        if is_late and self.left() <= 0:
            self.ran_out = True
        return self.ran_out


@dataclass(slots=True)
class Account:
    """One request's time. Each step earns it `per_step` seconds, and it owes what it spends beyond.

    In debt by all that it could have saved, it gets no drafts. What it then still needs is one mask
    a step, which cannot be cut short. So each time that takes over `slow_mask` seconds is a strike.
    """

    per_step: float
    deadline: float
    slow_mask: float
    debt: float = 0.0
    strikes: int = 0

    def stopwatch(self) -> Stopwatch:
        return Stopwatch(min(self.deadline, _SAVED_STEPS * self.per_step - self.debt))

    def charge(self, watch: Stopwatch) -> None:
        self.debt += watch.spent
        if watch.spent > self.slow_mask and watch.spent - watch.allowance > self.slow_mask:
            self.strikes += 1

    def earn(self) -> None:
        self.debt = max(0.0, self.debt - self.per_step)


class Budget:
    """A sampler's limits. The default ones take drafts away, and never end a request."""

    def __init__(self, per_step: Any, deadline: Any, process_group: Any) -> None:
        if process_group is not None and not _serves_the_cpu(process_group):
            raise InputError(f"process_group must be a gloo group, not {process_group!r}")
        self._is_default = False
        if isinstance(per_step, str) and per_step == "auto":
            # Ranks that cannot compare their clocks must not act on them.
            has_peers = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
            self._is_default = deadline is None and not (has_peers and process_group is None)
            per_step = _DEFAULT_SECONDS if self._is_default else None
        self._per_step = _seconds("mask_budget", per_step)
        self._deadline = _seconds("mask_deadline", deadline)
        self.is_bounded = min(self._per_step, self._deadline) < math.inf
        self.process_group = process_group

    def open_account(self, grammar: Grammar) -> Account:
        if not self._is_default:
            return Account(self._per_step, self._deadline, self._per_step)
        per_step = _DEFAULT_SECONDS if grammar.may_grow_slow else _STEADY_SECONDS
        return Account(per_step, self._deadline, slow_mask=math.inf)

    def agree(self, watches: Sequence[Stopwatch]) -> None:
        """Gives every rank the slowest rank's readings, so that all decide alike."""
        if self.process_group is None or not self.is_bounded or not watches:
            return
        readings = torch.tensor(
            [(watch.spent, watch.ran_out) for watch in watches], dtype=torch.float64, device="cpu"
        )
        dist.all_reduce(readings, dist.ReduceOp.MAX, self.process_group)
        for watch, (spent, ran_out) in zip(watches, readings.tolist(), strict=True):
            watch.spent, watch.ran_out = spent, bool(ran_out)


def _serves_the_cpu(group: Any) -> bool:
    is_group = dist.is_available() and isinstance(group, dist.ProcessGroup)
    return is_group and "cpu:" in dist.get_backend_config(group)


def _seconds(name: str, value: Any) -> float:
    if value is None:
        return math.inf
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value <= 3600:
        raise InputError(f"{name} must be above 0 and at most 3600 s, not {value!r}")
    return float(value)
