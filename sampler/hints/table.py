"""Every slot's hints, as the tensors that the drafter reads."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeAlias

import numpy as np

from draftgram.kernels.hints import GrammarHints
from draftgram.sampler.hints.ahead import HintGraph
from draftgram.sampler.hints.tree import NODE_WORDS, HintTree, Stem
from draftgram.sampler.masks.table import MaskTable
from draftgram.sampler.masks.transfer import Upload

SlotHints: TypeAlias = HintTree | Stem | HintGraph


class HintTable:
    """A slot's hints pin their masks in the mask table until they are replaced or dropped."""

    def __init__(self, max_requests: int, capacity: int, masks: MaskTable, upload: Upload) -> None:
        self._masks = masks
        self._upload = upload
        self._heads = masks.tensor.new_zeros((2, max_requests))
        self._host_heads = np.zeros((2, max_requests), np.int32)
        nodes = masks.tensor.new_zeros((max_requests, capacity, NODE_WORDS))
        self._words = nodes.view(max_requests, -1)
        self.tensors = GrammarHints(self._heads[0], self._heads[1], nodes, masks.tensor)
        self.nbytes = self._heads.nbytes + nodes.nbytes
        self._pinned: dict[int, tuple[SlotHints, list[int]]] = {}

    def __len__(self) -> int:
        return len(self._pinned)

    def publish(self, trees: Mapping[int, SlotHints]) -> None:
        """Writes new or grown hints, by slot."""
        if not trees:
            return
        table, held, slots = self._masks, self._pinned, list(trees)
        stale: list[int] = []
        for slot, tree in trees.items():
            if slot in held and held[slot][0] is not tree:
                stale += held.pop(slot)[1]
        table.unpin(stale)
        words: list[int] = []
        sizes = []
        for slot, tree in trees.items():
            pinned = held.setdefault(slot, (tree, []))[1]
            pinned += tree.pin(table)
            words += tree.nodes
            sizes.append(len(tree.nodes) // NODE_WORDS)
        heads = np.array(([tree.length for tree in trees.values()], sizes), np.int32)
        self._host_heads[:, slots] = heads
        width = NODE_WORDS * max(1, *sizes)
        padded = np.zeros((len(slots), width), np.int32)
        padded[np.arange(width) < NODE_WORDS * heads[1, :, None]] = np.fromiter(words, np.int32)
        table.flush()
        self._upload.rows(self._words[:, :width], slots, padded)
        self._upload.whole(self._heads, self._host_heads)

    def drop(self, slot: int) -> None:
        if slot in self._pinned:
            self._masks.unpin(self._pinned.pop(slot)[1])
            self._host_heads[1, slot] = 0
            self.tensors.sizes[slot].zero_()
