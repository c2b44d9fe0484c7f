"""Runs a model over a batch of draft trees, and keeps the accepted paths in its KV cache."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from transformers.cache_utils import get_layer_types_and_kwargs

from draftgram.integrations.transformers.forward import Forward
from draftgram.integrations.transformers.kv_cache import RaggedCache
from draftgram.kernels.tree import DraftTree


def layer_types(config: Any) -> list[str]:
    types: list[str] = get_layer_types_and_kwargs(config)[0]
    return types


class TreeBatch:
    """The live requests fill the cache's first rows, with no gaps."""

    def __init__(self, forward: Forward, max_rows: int) -> None:
        types = layer_types(forward.config)
        self.lengths: list[int] = []
        """Each row's cached tokens: all but its last, which is the next tree's root."""
        self.cache = RaggedCache(len(types), max_rows)
        self._forward = forward
        self._dtype = forward.model.dtype
        self._window: int | None = (
            forward.config.sliding_window if "sliding_attention" in types else None
        )
        self._mixed = self._window is not None and "full_attention" in types
        name = "cache" if "cache" in forward.parameters else "past_key_values"
        self._cache_inputs = {name: self.cache, "use_cache": True}

    def add(self, prompt: Sequence[int]) -> torch.Tensor:
        """Prefills a new last row, alone and so without padding. Returns [1, vocab] logits."""
        cursor, device = self.cache.cursor, self._forward.device
        cursor.row, cursor.columns, cursor.past = len(self.lengths), None, 0
        logits: torch.Tensor = self._forward(
            input_ids=torch.tensor([prompt], device=device),
            position_ids=torch.arange(len(prompt), device=device)[None],
            **self._cache_inputs,
            **self._forward.last_logits_only,
        ).logits
        self.lengths.append(len(prompt))
        return logits[:, -1].to(device)

    def step(self, tree: DraftTree) -> torch.Tensor:
        """Returns [B, N, vocab] logits. `keep` must follow."""
        return self.run(self.inputs(tree))

    def inputs(self, tree: DraftTree) -> dict[str, Any]:
        cursor, device = self.cache.cursor, self._forward.device
        lengths = torch.tensor(self.lengths, device=device)
        cursor.columns = lengths[:, None] + torch.arange(tree.tokens.shape[1], device=device)
        cursor.past = max(self.lengths)
        positions = tree.positions(lengths)
        return {
            "input_ids": tree.tokens.long(),
            "position_ids": positions,
            "attention_mask": self._masks(tree, cursor.columns, positions),
        }

    def run(self, inputs: dict[str, Any]) -> torch.Tensor:
        with self._forward.grouped_attention():
            logits: torch.Tensor = self._forward(**inputs, **self._cache_inputs).logits
        return logits.to(self._forward.device)

    @torch.inference_mode()
    def keep(self, paths: Sequence[Sequence[int]]) -> None:
        """Keeps each row's path of nodes. Only those that follow a rejected node are moved."""
        moves = [
            (row, length + node, length + depth)
            for row, (length, path) in enumerate(zip(self.lengths, paths, strict=True))
            for depth, node in enumerate(path)
            if node != depth
        ]
        if moves:
            self.cache.move_columns(torch.tensor(moves, device=self._forward.device).t())
        self.lengths = [length + len(p) for length, p in zip(self.lengths, paths, strict=True)]

    @torch.inference_mode()
    def remove(self, row: int) -> None:
        """The last row takes its place."""
        last = len(self.lengths) - 1
        if row != last:
            self.cache.replace_row(row, last)
            self.lengths[row] = self.lengths[last]
        self.lengths.pop()

    def _masks(
        self, tree: DraftTree, columns: torch.Tensor, positions: torch.Tensor
    ) -> torch.Tensor | dict[str, torch.Tensor] | None:
        batch, width = columns.shape
        past = self.cache.cursor.past
        window = self._window if self._window and past + width > self._window else None
        if width == 1 and min(self.lengths) == past and window is None:
            return None
        every_column = torch.arange(past + width, device=columns.device)
        visible = (every_column < columns[:, :1, None]).repeat(1, width, 1)
        visible.scatter_(2, columns[:, None].expand(-1, width, -1), tree.attention_mask())
        if window is None:
            return self._additive(visible)
        key_positions = every_column.repeat(batch, 1).scatter_(1, columns, positions)
        sliding = self._additive(visible & (key_positions[:, None] > positions[..., None] - window))
        if self._mixed:
            return {"full_attention": self._additive(visible), "sliding_attention": sliding}
        return sliding

    def _additive(self, visible: torch.Tensor) -> torch.Tensor:
        """Eager attention adds its mask to the scores, so a bool mask would hide nothing."""
        mask = torch.zeros_like(visible, dtype=self._dtype)
        return mask.masked_fill_(~visible, torch.finfo(self._dtype).min)[:, None]
