"""Keeps a loading thread from holding up the thread that decodes."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

_T = TypeVar("_T")

_STRETCH_SECONDS = 0.0005


class _Stretch(threading.local):
    """Shared by a thread's nested loops, so that one pause serves them all."""

    end = 0.0


_stretch = _Stretch()


def paced(items: Iterable[_T]) -> Iterator[_T]:
    """Yields the items, and hands over the GIL between them after each short stretch of work.

    Left alone, Python would make a decode step wait 5 ms each time that it wants the GIL back.
    """
    for item in items:
        yield item
        if time.perf_counter() > _stretch.end:
            # A real sleep: after a mere release, this thread would win the GIL back at once.
            time.sleep(1e-6)
            _stretch.end = time.perf_counter() + _STRETCH_SECONDS
