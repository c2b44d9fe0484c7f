# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""The one pass over all logits. It leaves each block's largest key and its mass."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from draftgram.kernels.triton.operands import aligned_pointer, compiled_once, runtime_float
from draftgram.kernels.triton.sampling.jobs import (
    SAMPLING,
    SCAN_SCALE,
    SUMMING_UP,
    WORK,
    Summary,
    job_at,
    load_float,
    summary_of,
)
from draftgram.kernels.triton.sampling.passes import quads_of, summarize_tile, tile_places
from draftgram.kernels.triton.sampling.tiles import (
    BLOCK,
    FLOAT32,
    LOG2_E,
    apply_options,
    ban,
    blocks_of,
    fixed_weights,
    from_halves,
    key_of,
    load_allowed,
    load_quads,
    mass_of,
    nan_to_infinity,
    open_row,
)

SCAN_WARPS = tl.constexpr(4)
SCAN_BLOCKS = tl.constexpr(32)
_WARP_BLOCKS = tl.constexpr(2)
"""Small tiles keep the rarer path from setting the whole kernel's register count."""


class Task(NamedTuple):
    """What a job wants of the scan, and where."""

    work: tl.tensor
    scale: tl.tensor
    summary: Summary
    raw_summary: Summary


@triton.jit
def _store(summary, blocks, end, values, scale):
    """Stores the blocks' largest keys, and their masses unless the scale is 0."""
    best = tl.max(values, 1)
    tl.store(summary.tops + blocks, key_of(best), blocks < end)
    if scale > 0:
        masses = mass_of(tl.sum(fixed_weights(values, best[:, None], scale), 1))
        tl.store(summary.masses + blocks, masses, blocks < end)


@triton.jit
def _summarize_plainly(row, task, first, end, dtype: tl.constexpr):
    """Whole blocks of an aligned row without marks, all at once and by 16-byte loads."""
    blocks = first + tl.arange(0, SCAN_BLOCKS)
    # The last program repeats its last block, which costs less than a mask on every load.
    starts = tl.minimum(blocks, end - 1)[:, None] * BLOCK
    raw = tl.load(aligned_pointer(row.logits, dtype) + starts + tl.arange(0, BLOCK)[None, :])
    values = nan_to_infinity(raw if dtype == tl.float32 else from_halves(raw, row.kind))
    if (task.work & SUMMING_UP) != 0:
        _store(task.raw_summary, blocks, end, values, runtime_float(LOG2_E))
    if row.mask != 0:
        # Each thread loads the word for its own eight ids.
        firsts = (starts + tl.arange(0, BLOCK // 8)[None, :] * 8)[:, :, None]
        allowed = load_allowed(row, firsts, tl.arange(0, 8)[None, None, :])
        values = ban(values, tl.reshape(allowed, (SCAN_BLOCKS, BLOCK)))
    if (task.work & SAMPLING) != 0:
        _store(task.summary, blocks, end, values, task.scale)


@triton.jit
def _summarize_in_tiles(row, task, first, end):
    """Any blocks of any row."""
    while first < end:
        blocks = first + tile_places(_WARP_BLOCKS, SCAN_WARPS)
        quads = quads_of(blocks)
        values = nan_to_infinity(load_quads(row, quads))
        if (task.work & SUMMING_UP) != 0:
            summarize_tile(task.raw_summary, blocks, values, runtime_float(LOG2_E))
        if (task.work & SAMPLING) != 0:
            summarize_tile(task.summary, blocks, apply_options(row, quads, values), task.scale)
        first += _WARP_BLOCKS * SCAN_WARPS


@compiled_once
def scan_logits(
    jobs: tl.int64, scratch: tl.int64, area: tl.int32, token_count: tl.int32,
    width: tl.int32, wave_start: tl.int32,
):  # fmt: skip
    """The grid is parts of a row, nodes of the wave, and rows. So even one row fills many SMs."""
    index = tl.program_id(2) * width + wave_start + tl.program_id(1)
    job = job_at(jobs, index)
    work, scale = tl.load(job + WORK).to(tl.int32), load_float(job + SCAN_SCALE)
    row = open_row(job, token_count, False)
    if work != 0:
        summary = summary_of(scratch, index, area, False)
        task = Task(work, scale, summary, summary_of(scratch, index, area, True))
        first = tl.program_id(0) * SCAN_BLOCKS
        end = tl.minimum(first + SCAN_BLOCKS, blocks_of(row))
        whole_end = tl.minimum(end, token_count // BLOCK)
        if ((row.logits & 15) == 0) & (row.marks == 0) & (first < whole_end):
            if row.kind == FLOAT32:
                _summarize_plainly(row, task, first, whole_end, tl.float32)
            else:
                _summarize_plainly(row, task, first, whole_end, tl.int16)
            first = whole_end
        _summarize_in_tiles(row, task, first, end)
