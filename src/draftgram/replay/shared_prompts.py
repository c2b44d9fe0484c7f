"""Keeps the growing prompts of a conversation in one array, as far as each continues the last."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


class SharedPrompts:
    def __init__(self) -> None:
        self.last = self._buffer = np.zeros(0, np.int32)

    def add(self, shared: int, rest: Sequence[int] | NDArray[np.int32]) -> NDArray[np.int32]:
        """The prompt that has the first `shared` tokens of the last one, and then `rest`."""
        length, continues = shared + len(rest), shared == len(self.last)
        if not continues or length > len(self._buffer):
            self._buffer = np.empty(length + shared * continues, np.int32)
            self._buffer[:shared] = self.last[:shared]
        self._buffer[shared:length] = rest
        self.last = self._buffer[:length]
        return self.last


def shared_length(a: Sequence[Any] | NDArray[Any], b: Sequence[Any] | NDArray[Any]) -> int:
    """The length of the start that both have."""
    low, high = 0, min(len(a), len(b))
    if isinstance(a, np.ndarray):
        differs = a[:high] != b[:high]
        return int(differs.argmax()) if differs.any() else high
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if a[low:middle] == b[low:middle] else (low, middle - 1)
    return low
