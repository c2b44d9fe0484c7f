# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""Attention masks, positions and links of draft trees, in Triton.

Each kernel compiles once: sizes, strides and the width of the input integers are run-time values.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from draftgram.kernels.limits import MAX_NODES
from draftgram.kernels.triton.operands import compiled_once, index_operand, launching_on, load_index

_NODES = tl.constexpr(MAX_NODES)
_BLOCK = tl.constexpr(1024)
_MAX_LENGTH = tl.constexpr(2**31 - 1)


@triton.jit
def _load_lengths(lengths, lengths_item, offsets, mask):
    """Zeros where there are no lengths, whose item size is 0."""
    given = tl.zeros_like(offsets) + lengths_item > 0
    values = load_index(lengths, lengths_item, offsets, mask & given)
    return tl.minimum(tl.maximum(values, 0), _MAX_LENGTH)


@triton.jit
def _row_and_size(sizes, item, stride, width):
    """This program's row, and that row's nodes in use, once for each node."""
    row = tl.zeros([_NODES], tl.int64) + tl.program_id(0)
    return row, tl.minimum(load_index(sizes, item, row * stride, row >= 0), width)


@triton.jit
def _parent_of(node, size, parents, item, start, stride):
    """-1 for the root, for padding, for -1, and for a node whose parent is out of range."""
    used = (node > 0) & (node < size)
    parent = load_index(parents, item, start + node * stride, used)
    return tl.where(used & (parent >= 0) & (parent < node), parent, -1)


@compiled_once
def _mask_kernel(
    parents: tl.int64, parents_item, parents_row: tl.int64, parents_column: tl.int64,
    sizes: tl.int64, sizes_item, sizes_row: tl.int64, width,
    lengths: tl.int64, lengths_item, lengths_row: tl.int64,
    mask, capacity: tl.int64,
):  # fmt: skip
    """One program writes one node's line."""
    row, size = _row_and_size(sizes, sizes_item, sizes_row, width)
    nodes = tl.arange(0, _NODES).to(tl.int64)
    block = tl.arange(0, _BLOCK).to(tl.int64)
    this_row, this_node = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)

    # 1. Find the row's block. Offsets are 64-bit: 64 nodes of 33M tokens in all pass 2**31.
    columns_before = this_row * width
    start = tl.zeros([], tl.int64)
    while start < this_row * tl.minimum(lengths_item, 1):
        rows = start + block
        earlier = _load_lengths(lengths, lengths_item, rows * lengths_row, rows < this_row)
        columns_before += tl.sum(earlier)
        start += _BLOCK
    length = tl.max(_load_lengths(lengths, lengths_item, row * lengths_row, row >= 0))

    if (columns_before + length + width) * width <= capacity:
        line = mask + columns_before * width + this_node * (length + width)

        # 2. Every node sees the whole context.
        column = tl.zeros([], tl.int64)
        while column < length:
            tl.store(line + column + block, tl.full([_BLOCK], 1, tl.uint8), column + block < length)
            column += _BLOCK

        # 3. Of the tree, it sees itself and its ancestors.
        ancestor = tl.zeros_like(nodes) + this_node
        seen = nodes == ancestor
        while tl.max(ancestor) > 0:
            ancestor = _parent_of(
                ancestor, size, parents, parents_item, row * parents_row, parents_column
            )
            seen |= nodes == ancestor
        tl.store(line + length + nodes, seen.to(tl.uint8), nodes < width)


@compiled_once
def _positions_kernel(
    parents: tl.int64, parents_item, parents_row: tl.int64, parents_column: tl.int64,
    sizes: tl.int64, sizes_item, sizes_row: tl.int64, width,
    lengths: tl.int64, lengths_item, lengths_row: tl.int64,
    positions,
):  # fmt: skip
    row, size = _row_and_size(sizes, sizes_item, sizes_row, width)
    nodes = tl.arange(0, _NODES).to(tl.int64)
    position = _load_lengths(lengths, lengths_item, row * lengths_row, row >= 0)
    ancestor = nodes
    while tl.max(ancestor) > 0:
        ancestor = _parent_of(
            ancestor, size, parents, parents_item, row * parents_row, parents_column
        )
        position += (ancestor >= 0).to(tl.int64)
    tl.store(positions + row * width + nodes, position, nodes < width)


@triton.jit
def _first_match(matches):
    """The first true column of each line, or -1."""
    first = tl.min(tl.where(matches, tl.arange(0, _NODES)[None, :], _NODES), axis=1)
    return tl.where(first < _NODES, first, -1).to(tl.int64)


@compiled_once
def _links_kernel(
    parents: tl.int64, parents_item, parents_row: tl.int64, parents_column: tl.int64,
    sizes: tl.int64, sizes_item, sizes_row: tl.int64, width,
    index, first_child, next_sibling,
):  # fmt: skip
    row, size = _row_and_size(sizes, sizes_item, sizes_row, width)
    nodes = tl.arange(0, _NODES)
    parent = _parent_of(nodes, size, parents, parents_item, row * parents_row, parents_column)
    parent = parent.to(tl.int32)
    children = parent[None, :] == nodes[:, None]
    siblings = (parent[None, :] == parent[:, None]) & (parent[None, :] >= 0)
    later = nodes[None, :] > nodes[:, None]
    places = row * width + nodes
    tl.store(index + places, places, nodes < width)
    tl.store(first_child + places, _first_match(children), nodes < width)
    tl.store(next_sibling + places, _first_match(siblings & later), nodes < width)


def write_mask(
    parents: torch.Tensor, sizes: torch.Tensor, lengths: torch.Tensor | None, mask: torch.Tensor
) -> None:
    with launching_on(parents.device):
        _mask_kernel[tuple(parents.shape)](
            *_tree(parents, sizes), *index_operand(lengths), mask.view(torch.uint8), mask.numel()
        )


def write_positions(
    parents: torch.Tensor,
    sizes: torch.Tensor,
    lengths: torch.Tensor | None,
    positions: torch.Tensor,
) -> None:
    with launching_on(parents.device):
        _positions_kernel[(len(sizes),)](
            *_tree(parents, sizes), *index_operand(lengths), positions, num_warps=2
        )


def write_links(
    parents: torch.Tensor,
    sizes: torch.Tensor,
    index: torch.Tensor,
    first_child: torch.Tensor,
    next_sibling: torch.Tensor,
) -> None:
    with launching_on(parents.device):
        _links_kernel[(len(sizes),)](*_tree(parents, sizes), index, first_child, next_sibling)


def _tree(parents: torch.Tensor, sizes: torch.Tensor) -> tuple[int, ...]:
    return *index_operand(parents), *index_operand(sizes), parents.shape[1]
