"""The index of one corpus."""

from __future__ import annotations

from typing import NamedTuple

import torch


class Trie(NamedTuple):
    """Contiguous int32 tensors, laid out as kernels/csrc/trie_format.cuh describes."""

    text: torch.Tensor
    nodes: torch.Tensor
    edges: torch.Tensor
    successors: torch.Tensor

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self)
