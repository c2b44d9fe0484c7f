"""A KV cache that is written in place, and in which each row has a length of its own."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from transformers.cache_utils import Cache, DynamicLayer

_GROWTH = 1.25
_SPARE_COLUMNS = 128


@dataclass
class Cursor:
    """Where the coming forward pass writes its keys and values."""

    row: int = 0
    """The row of a prompt, which starts at column 0."""
    columns: torch.Tensor | None = None
    """[B, N] columns of a step's nodes, in the first B rows; None for a prompt."""
    past: int = 0
    """The longest row's length before the step."""


class RaggedCache(Cache):  # type: ignore[misc]
    """Holds [rows, heads, columns, dim] per layer. The attention mask hides a row's unused end."""

    def __init__(self, layers: int, rows: int) -> None:
        self.cursor = Cursor()
        super().__init__(layers=[_Layer(self.cursor, rows) for _ in range(layers)])

    def move_columns(self, moves: torch.Tensor) -> None:
        """`moves` is [3, M]: a row, the column to read, and the column to write."""
        for states in self._buffers():
            rows, sources, targets = moves.to(states.device)
            states[rows, :, targets] = states[rows, :, sources]

    def replace_row(self, row: int, source: int) -> None:
        for states in self._buffers():
            states[row] = states[source]

    def _buffers(self) -> Iterator[torch.Tensor]:
        for layer in self.layers:
            if layer.is_initialized:
                yield layer.keys
                yield layer.values


class _Layer(DynamicLayer):  # type: ignore[misc]
    keys: torch.Tensor
    values: torch.Tensor
    is_initialized: bool

    def __init__(self, cursor: Cursor, rows: int) -> None:
        super().__init__()
        self._cursor = cursor
        self._rows = rows

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        end = self._cursor.past + key_states.shape[2]
        if not self.is_initialized or end > self.keys.shape[2]:
            self.keys = self._grown(self.keys, key_states, end)
            self.values = self._grown(self.values, value_states, end)
            self.is_initialized = True
        return self._write(self.keys, key_states, end), self._write(self.values, value_states, end)

    def get_seq_length(self) -> int:
        return self._cursor.past

    def _write(self, buffer: torch.Tensor, states: torch.Tensor, end: int) -> torch.Tensor:
        row, columns = self._cursor.row, self._cursor.columns
        if columns is None:
            buffer[row, :, :end] = states[0]
            buffer[row, :, end:] = 0  # A NaN left by an earlier request would get past the mask.
            return states
        visible = buffer[: len(columns), :, :end]
        index = columns.to(buffer.device)[:, None, :, None].expand_as(states)
        return visible.scatter_(2, index, states)

    def _grown(self, old: torch.Tensor | None, states: torch.Tensor, end: int) -> torch.Tensor:
        _, heads, _, dim = states.shape
        new = states.new_zeros(self._rows, heads, int(end * _GROWTH) + _SPARE_COLUMNS, dim)
        if old is not None:
            new[:, :, : old.shape[2]] = old
        return new
