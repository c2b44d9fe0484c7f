"""Attention masks, positions and links of draft trees, in Triton.

Each kernel compiles once: sizes, strides and the width of the input integers are run-time values.
"""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl

from draftgram.kernels.limits import MAX_NODES

_NODES = tl.constexpr(MAX_NODES)
_BLOCK = tl.constexpr(1024)
_MAX_LENGTH = tl.constexpr(2**31 - 1)

# An index tensor travels as a pointer to 32-bit words, its strides, and the words in an element.
_TREE = (
    *("parents", "parents_row", "parents_column", "parents_words"),
    *("sizes", "sizes_row", "sizes_words", "width"),
)
_LENGTHS = ("lengths", "lengths_row", "lengths_words")


def _compiled_once(*arguments: str) -> Any:
    return triton.jit(do_not_specialize=arguments, do_not_specialize_on_alignment=arguments)


@triton.jit
def _load_index(pointer, offsets, words, mask):
    """Loads int32 (1 word) or int64 (2 words) elements. A tensor of 0 words is all zeros."""
    words = tl.zeros_like(offsets) + words
    low = tl.load(pointer + offsets * words, mask & (words > 0), other=0).to(tl.int64)
    high = tl.load(pointer + offsets * words + 1, mask & (words > 1), other=0).to(tl.int64)
    return tl.where(words > 1, (high << 32) | (low & 0xFFFFFFFF), low)


@triton.jit
def _load_lengths(lengths, offsets, words, mask):
    return tl.minimum(tl.maximum(_load_index(lengths, offsets, words, mask), 0), _MAX_LENGTH)


@triton.jit
def _row_and_size(sizes, stride, words, width):
    """This program's row, and that row's nodes in use, once for each node."""
    row = tl.zeros([_NODES], tl.int64) + tl.program_id(0)
    return row, tl.minimum(_load_index(sizes, row * stride, words, row >= 0), width)


@triton.jit
def _parent_of(node, size, parents, start, stride, words):
    """-1 for the root, for padding, for -1, and for a node whose parent is out of range."""
    used = (node > 0) & (node < size)
    parent = _load_index(parents, start + node * stride, words, used)
    return tl.where(used & (parent >= 0) & (parent < node), parent, -1)


@_compiled_once(*_TREE, *_LENGTHS, "mask", "capacity")
def _mask_kernel(
    parents, parents_row: tl.int64, parents_column: tl.int64, parents_words,
    sizes, sizes_row: tl.int64, sizes_words, width,
    lengths, lengths_row: tl.int64, lengths_words,
    mask, capacity: tl.int64,
):  # fmt: skip
    """One program writes one node's line."""
    row, size = _row_and_size(sizes, sizes_row, sizes_words, width)
    nodes = tl.arange(0, _NODES).to(tl.int64)
    block = tl.arange(0, _BLOCK).to(tl.int64)
    this_row, this_node = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)

    # 1. Find the row's block. Offsets are 64-bit: 64 nodes of 33M tokens in all pass 2**31.
    columns_before = this_row * width
    start = tl.zeros([], tl.int64)
    while start < this_row * tl.minimum(lengths_words, 1):
        rows = start + block
        earlier = _load_lengths(lengths, rows * lengths_row, lengths_words, rows < this_row)
        columns_before += tl.sum(earlier)
        start += _BLOCK
    length = tl.max(_load_lengths(lengths, row * lengths_row, lengths_words, row >= 0))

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
                ancestor, size, parents, row * parents_row, parents_column, parents_words
            )
            seen |= nodes == ancestor
        tl.store(line + length + nodes, seen.to(tl.uint8), nodes < width)


@_compiled_once(*_TREE, *_LENGTHS, "positions")
def _positions_kernel(
    parents, parents_row: tl.int64, parents_column: tl.int64, parents_words,
    sizes, sizes_row: tl.int64, sizes_words, width,
    lengths, lengths_row: tl.int64, lengths_words,
    positions,
):  # fmt: skip
    row, size = _row_and_size(sizes, sizes_row, sizes_words, width)
    nodes = tl.arange(0, _NODES).to(tl.int64)
    position = _load_lengths(lengths, row * lengths_row, lengths_words, row >= 0)
    ancestor = nodes
    while tl.max(ancestor) > 0:
        ancestor = _parent_of(
            ancestor, size, parents, row * parents_row, parents_column, parents_words
        )
        position += (ancestor >= 0).to(tl.int64)
    tl.store(positions + row * width + nodes, position, nodes < width)


@triton.jit
def _first_match(matches):
    """The first true column of each line, or -1."""
    first = tl.min(tl.where(matches, tl.arange(0, _NODES)[None, :], _NODES), axis=1)
    return tl.where(first < _NODES, first, -1).to(tl.int64)


@_compiled_once(*_TREE, "index", "first_child", "next_sibling")
def _links_kernel(
    parents, parents_row: tl.int64, parents_column: tl.int64, parents_words,
    sizes, sizes_row: tl.int64, sizes_words, width,
    index, first_child, next_sibling,
):  # fmt: skip
    row, size = _row_and_size(sizes, sizes_row, sizes_words, width)
    nodes = tl.arange(0, _NODES)
    parent = _parent_of(nodes, size, parents, row * parents_row, parents_column, parents_words)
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
    _mask_kernel[tuple(parents.shape)](
        *_tree(parents, sizes), *_lengths(lengths, sizes), mask.view(torch.uint8), mask.numel()
    )


def write_positions(
    parents: torch.Tensor,
    sizes: torch.Tensor,
    lengths: torch.Tensor | None,
    positions: torch.Tensor,
) -> None:
    _positions_kernel[(len(sizes),)](
        *_tree(parents, sizes), *_lengths(lengths, sizes), positions, num_warps=2
    )


def write_links(
    parents: torch.Tensor,
    sizes: torch.Tensor,
    index: torch.Tensor,
    first_child: torch.Tensor,
    next_sibling: torch.Tensor,
) -> None:
    _links_kernel[(len(sizes),)](*_tree(parents, sizes), index, first_child, next_sibling)


def _indices(tensor: torch.Tensor) -> tuple[Any, ...]:
    return triton.reinterpret(tensor, tl.int32), *tensor.stride(), tensor.element_size() // 4


def _tree(parents: torch.Tensor, sizes: torch.Tensor) -> tuple[Any, ...]:
    return *_indices(parents), *_indices(sizes), parents.shape[1]


def _lengths(lengths: torch.Tensor | None, unread: torch.Tensor) -> tuple[Any, ...]:
    return (_indices(unread)[0], 0, 0) if lengths is None else _indices(lengths)
