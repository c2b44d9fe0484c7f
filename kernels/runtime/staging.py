"""Stream-ordered uploads through a fixed amount of pinned memory."""

from __future__ import annotations

from collections import deque
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from draftgram.kernels.errors import InputError
from draftgram.kernels.runtime.device import is_capturing

_ALIGNMENT = 16


class Staging:
    """A ring of pinned bytes. It waits only if the stream is a whole ring behind the host."""

    def __init__(self, device: torch.device, nbytes: int) -> None:
        self._device = device
        self.nbytes = _aligned(max(nbytes, 1)) if device.type == "cuda" else 0
        # Engines build their workers with a GPU as torch's default device.
        self._ring = torch.empty(
            self.nbytes, dtype=torch.uint8, device="cpu", pin_memory=self.nbytes > 0
        )
        self._written = 0
        self._in_flight: deque[tuple[int, Any]] = deque()  # (start, CUDA event)

    def upload(self, destination: torch.Tensor, values: NDArray[Any]) -> None:
        """Copies `values` into a contiguous tensor of the same shape, on the current stream."""
        # Refused on the CPU too, so that tests there find it.
        if not destination.is_contiguous():
            raise InputError("an upload's destination must be contiguous")
        if not self.nbytes:
            destination.numpy()[...] = values
            return
        if is_capturing(self._device):
            raise InputError(
                "requests and corpora cannot change while a CUDA graph is being captured; "
                "make the call between replays"
            )
        flat = destination.view(-1)
        source = np.broadcast_to(values, destination.shape).reshape(-1)
        step = self.nbytes // flat.element_size()
        for start in range(0, flat.numel(), step):
            self._upload_piece(flat[start : start + step], source[start : start + step])

    def _upload_piece(self, destination: torch.Tensor, values: NDArray[Any]) -> None:
        size = _aligned(destination.nbytes)
        if self._written % self.nbytes + size > self.nbytes:
            self._written += -self._written % self.nbytes
        start, self._written = self._written, self._written + size
        while self._in_flight and (
            self._in_flight[0][0] < self._written - self.nbytes or self._in_flight[0][1].query()
        ):
            event = self._in_flight.popleft()[1]
            if not event.query():
                event.synchronize()
        offset = start % self.nbytes
        pinned = self._ring[offset : offset + destination.nbytes].view(destination.dtype)
        pinned.numpy()[...] = values
        destination.copy_(pinned, non_blocking=True)
        self._in_flight.append((start, torch.cuda.current_stream(self._device).record_event()))


def _aligned(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT
