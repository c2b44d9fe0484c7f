"""Checks that a trie from outside is one that the kernels can walk safely."""

from __future__ import annotations

import numpy as np

from draftgram.corpus.index.trie import Trie
from draftgram.kernels.limits import MAX_VOCAB
from draftgram.kernels.ops.trie_build import BOUNDARY, MAX_COUNT, ORDERS, TOP_SUCCESSORS, Int32Array

_BLOCK_NODES = 1 << 15


class MalformedTrie(ValueError):
    """Says which rule of csrc/common/trie_format.cuh is broken."""


def check_trie(trie: Trie, vocab_size: int) -> None:
    """Proves every offset in range, every walk finite, and every draft inside the vocabulary.

    The arrays are on the CPU, with the right dtype and columns, and nodes come level by level.
    """
    text, nodes, edges, successors = (array.numpy() for array in trie)
    _require(len(text) and text[0] == text[-1] == BOUNDARY, "the text lacks a boundary at an end")
    _require(text.min() >= BOUNDARY, "the text holds a negative id")
    _require(len(nodes) >= 2 and not nodes[0, :2].any(), "the root is missing")
    _require(nodes[-1, :2].tolist() == [len(edges), len(successors)], "the last offsets are wrong")
    begin, end = 0, 1
    for longer_order in (*ORDERS[1:], None):
        next_node = end
        for first in range(begin, end, _BLOCK_NODES):
            rows = nodes[first : min(first + _BLOCK_NODES, end) + 1].astype(np.int64)
            if longer_order is None:
                _count_copied_nodes(rows, successors, text, vocab_size)
            rows[-1, 2] = 0  # The next node's, which is checked in its turn.
            in_range = (rows >= 0) & (rows <= [len(edges), len(successors), len(text)])
            _require(in_range.all(), "a node's offset or count is out of range")
            _require((np.diff(rows[:, :2], axis=0) >= 0).all(), "the nodes' offsets decrease")
            _require(first == 0 or rows[:-1, 2].min() >= 2, "a node has under two occurrences")
            _check_successors(rows, successors[rows[0, 1] : rows[-1, 1]], vocab_size)
            keys, targets = edges[rows[0, 0] : rows[-1, 0]].T
            if longer_order is None:
                _require(not len(keys), "the trie is too deep")
                continue
            _check_keys(rows, keys)
            _check_leaves(~targets[targets < 0], text, longer_order, vocab_size)
            children = targets[targets >= 0]
            expected = np.arange(next_node, next_node := next_node + len(children))
            _require(next_node < len(nodes), "an edge leads past the last node")
            _require((children == expected).all(), "an edge leads to the wrong node")
        begin, end = end, next_node
    _require(end == len(nodes) - 1, "a node is unreachable")


def _count_copied_nodes(
    rows: np.ndarray, successors: Int32Array, text: Int32Array, vocab_size: int
) -> None:
    """Checks the positions that stand in for counts, and puts the counts back."""
    copied = np.flatnonzero(rows[:-1, 2] < 0)
    _check_leaves(~rows[copied, 2], text, ORDERS[-1], vocab_size)
    firsts = rows[copied, 1]
    has_one = (firsts >= 0) & (firsts < len(successors)) & (rows[copied + 1, 1] == firsts + 1)
    _require(has_one.all(), "a node with a position lacks its one successor")
    rows[copied, 2] = successors[firsts].view(np.uint32) // MAX_VOCAB


def _check_successors(rows: np.ndarray, successors: Int32Array, vocab_size: int) -> None:
    sizes, occurrences = np.diff(rows[:, 1]), rows[:-1, 2]
    fits = (sizes <= TOP_SUCCESSORS) & ((sizes > 0) == (occurrences > 0))
    _require(fits.all(), "a node has too many successors, or none")
    counts, tokens = np.divmod(successors.view(np.uint32), MAX_VOCAB)
    _require((tokens < vocab_size).all(), f"a successor is not below vocab_size {vocab_size}")
    totals = np.diff(np.concatenate(([0], counts.cumsum(dtype=np.int64)))[rows[:, 1] - rows[0, 1]])
    # Scaled counts are rounded up to 1.
    possible = np.minimum(occurrences, MAX_COUNT + TOP_SUCCESSORS)
    _require(counts.all() and (totals <= possible).all(), "a successor's count is impossible")


def _check_keys(rows: np.ndarray, keys: Int32Array) -> None:
    unsigned = keys.view(np.uint32)
    rising = np.ones(len(keys) + 1, bool)
    rising[1:-1] = unsigned[1:] > unsigned[:-1]
    rising[rows[:, 0] - rows[0, 0]] = True
    _require(rising.all(), "a node's edges are not sorted")


def _check_leaves(positions: Int32Array, text: Int32Array, order: int, vocab_size: int) -> None:
    inside = (positions > order) & (positions < len(text))
    _require(inside.all(), "an edge points outside the text")
    tokens = text[positions].view(np.uint32)
    _require((tokens < vocab_size).all(), f"an edge's token is not below vocab_size {vocab_size}")


def _require(condition: object, fault: str) -> None:
    if not condition:
        raise MalformedTrie(fault)
