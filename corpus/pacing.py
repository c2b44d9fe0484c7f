"""Keeps a loading thread from holding up the thread that decodes."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

_T = TypeVar("_T")

_STRETCH_SECONDS = 0.0005
# A real sleep: after a mere release, this thread would win the GIL back at once.
_IDLE_PAUSE_SECONDS = 1e-6
# A step drops the GIL at every native call. This lets it get through many of them undisturbed.
_BUSY_PAUSE_SECONDS = 0.0015
_BUSY_AFTER_STEP_SECONDS = 0.1


class _Stretch(threading.local):
    """Shared by a thread's nested loops, so that one pause serves them all."""

    end = 0.0


_stretch = _Stretch()
_last_step = float("-inf")


def note_step() -> None:
    """Makes the loads of this process pause for longer, for as long as steps keep coming."""
    global _last_step
    _last_step = time.perf_counter()


def is_decoding() -> bool:
    """Whether this process has just taken a step."""
    return time.perf_counter() - _last_step < _BUSY_AFTER_STEP_SECONDS


def paced(items: Iterable[_T]) -> Iterator[_T]:
    """Yields the items, and hands over the GIL between them after each short stretch of work.

    Left alone, Python would make a decode step wait 5 ms each time that it wants the GIL back.
    """
    for item in items:
        yield item
        if time.perf_counter() > _stretch.end:
            time.sleep(_BUSY_PAUSE_SECONDS if is_decoding() else _IDLE_PAUSE_SECONDS)
            _stretch.end = time.perf_counter() + _STRETCH_SECONDS
