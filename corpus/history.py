"""What other requests have generated, live or finished, in a fixed number of bytes."""

from __future__ import annotations

import hashlib
import os
from typing import Any

import numpy as np
import torch

from draftgram.kernels.drafter_state import SET_WORDS
from draftgram.kernels.errors import InputError
from draftgram.kernels.remember import Rememberer

MIN_HISTORY_BYTES = 1 << 15
MAX_HISTORY_BYTES = 1 << 36
# A new token takes eight table entries of 8 bytes, and 16 bytes of the log.
_BYTES_PER_TOKEN = 80


def namespace_salt(namespace: str) -> int:
    """The non-zero int64 that keeps a namespace's contexts apart from all others."""
    if not isinstance(namespace, str):
        raise InputError(f"namespace must be a string, not {namespace!r}")
    digest = hashlib.blake2b(namespace.encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True) | 1


class History:
    """Call it between steps, from the thread and stream that decode."""

    def __init__(self, nbytes: int, vocab_size: int, tokenizer: Any, device: torch.device) -> None:
        self._vocab_size = vocab_size
        self._tokenizer = tokenizer
        tokens = nbytes // _BYTES_PER_TOKEN
        self._sets = _aligned_zeros(tokens // 2, SET_WORDS, device)
        self._log = _aligned_zeros(tokens, 4, device).view(torch.int64)
        self._logged = torch.zeros(1, dtype=torch.int64, device=device)

    @property
    def nbytes(self) -> int:
        return self._sets.nbytes + self._log.nbytes + self._logged.nbytes

    def clear(self) -> None:
        """Forgets every namespace. Corpora and the live requests' own contexts stay."""
        for tensor in (self._sets, self._log, self._logged):
            tensor.zero_()

    def _rememberer(self, contexts: torch.Tensor, spans: torch.Tensor) -> Rememberer:
        return Rememberer(self._sets, self._log, self._logged, contexts, spans)


def _aligned_zeros(rows: int, words: int, device: torch.device) -> torch.Tensor:
    if device.type == "cuda":
        return torch.zeros(rows, words, dtype=torch.int32, device=device)
    # NumPy asks for huge pages, and leaves them untouched until they are used.
    memory = np.zeros(rows * words + SET_WORDS, dtype=np.int32)
    start = -memory.ctypes.data // 4 % SET_WORDS
    return torch.from_numpy(memory[start : start + rows * words].reshape(rows, words))
