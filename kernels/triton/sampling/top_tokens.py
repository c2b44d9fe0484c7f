# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""The best tokens of rows that no sampler reads, in one pass and without scratch memory."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from draftgram.kernels.runtime.triton_kernel import TritonKernel
from draftgram.kernels.sampling.state import LOGIT_KINDS
from draftgram.kernels.triton.operands import compiled_once, pointer, runtime_int
from draftgram.kernels.triton.sampling.jobs import LANES, WARPS
from draftgram.kernels.triton.sampling.lanes import QUAD
from draftgram.kernels.triton.sampling.passes import next_best, quads_of, tile_places
from draftgram.kernels.triton.sampling.tiles import (
    ABOVE_ALL_RANKS,
    BLOCK,
    BLOCK_QUADS,
    FLOAT32,
    INFINITY,
    LAST_ID,
    LOG2_E,
    bare_row,
    key_of,
    load_quads,
    nan_to_infinity,
    rank_of,
    unrank,
)

# Lane i watches the quads that are i modulo LANES, so the pass needs no exchange between threads.
_DEPTH = tl.constexpr(8)
"""The quads that a lane loads at once."""
_LOWEST_FLOAT = tl.constexpr(-3.4e38)


@triton.jit
def _scan_row(row, weighing):
    """The rank of each lane's best quad, by its first id. If weighing, also the row's weight."""
    lanes = tl.reshape(tl.arange(0, LANES), (1, 1, WARPS, BLOCK_QUADS))
    best = tl.full([1, 1, WARPS, BLOCK_QUADS], -INFINITY, tl.float32)
    best_quads = lanes
    totals = tl.zeros([1, 1, WARPS, BLOCK_QUADS], tl.float32)
    first = runtime_int(0)
    while first * BLOCK < row.token_count:
        quads = quads_of(first + tile_places(_DEPTH))
        values = nan_to_infinity(load_quads(row, quads))
        tops = tl.max(values, 1, keep_dims=True)
        top = tl.max(tops, 0, keep_dims=True)
        top_quads = tl.min(tl.where(tops == top, quads, LAST_ID), 0, keep_dims=True)
        best_quads = tl.where(top > best, top_quads, best_quads)
        higher = tl.maximum(best, top)
        if weighing:
            weights = tl.sum(_weights(values, higher), 1, keep_dims=True)
            totals = totals * _weights(best, higher) + tl.sum(weights, 0, keep_dims=True)
        best = higher
        first += _DEPTH * WARPS
    best, totals = tl.reshape(best, [LANES]), tl.reshape(totals, [LANES])
    peak = tl.max(best)
    leaders = rank_of(key_of(best), tl.reshape(best_quads, [LANES]) * QUAD)
    return leaders, peak, tl.sum(totals * _weights(best, peak))


@triton.jit
def _weights(values, top):
    return tl.exp2((values - tl.maximum(top, _LOWEST_FLOAT)) * LOG2_E)


@compiled_once
def find_top_tokens(
    out: tl.int64, probs: tl.int64, count: tl.int32,
    logits: tl.int64, kind: tl.int32, row_stride: tl.int64, node_stride: tl.int64,
    width: tl.int32, token_count: tl.int32,
):  # fmt: skip
    index = tl.program_id(0).to(tl.int64)
    offset = index // width * row_stride + index % width * node_stride
    address = logits + offset * tl.where(kind == FLOAT32, 4, 2)
    row = bare_row(address, kind, token_count)
    leaders, peak, total = _scan_row(row, probs != 0)
    rank = tl.full([], ABOVE_ALL_RANKS, tl.int64)
    place = index * count
    while place < (index + 1) * count:
        rank, leaders = next_best(row, leaders, rank, QUAD)
        token, value = unrank(rank)
        tl.store(pointer(out, tl.int32) + place, token)
        prob = tl.where((token >= 0) & (peak < INFINITY), _weights(value, peak) / total, 0.0)
        tl.store(pointer(probs, tl.float32) + place, prob, probs != 0)
        place += 1


FIND_TOP_TOKENS = TritonKernel(find_top_tokens, num_warps=WARPS.value)


def launch_top_tokens(logits: torch.Tensor, out: torch.Tensor, probs: torch.Tensor | None) -> None:
    """`logits` is [B, N, V], and the others are contiguous [B, N, k]."""
    rows, width, token_count = logits.shape
    FIND_TOP_TOKENS.on(logits.device)(
        (rows * width,),
        *(out.data_ptr(), 0 if probs is None else probs.data_ptr(), out.shape[-1]),
        *(logits.data_ptr(), LOGIT_KINDS[logits.dtype], logits.stride(0), logits.stride(1)),
        *(width, token_count),
    )
