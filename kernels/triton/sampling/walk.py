# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""The last step of verification: the jobs' tokens become a path, and the slot advances."""

from __future__ import annotations

import triton
import triton.language as tl

from draftgram.kernels.sampling import state
from draftgram.kernels.status import Status
from draftgram.kernels.triton.operands import compiled_once, not_a_number, pointer, runtime_int
from draftgram.kernels.triton.sampling.jobs import (
    CHOICE,
    JOB_WORDS,
    MARKS,
    NODES,
    PARENT,
    SAMPLE_SLOT,
    SLOT_ADJUSTED,
    SLOT_LENGTH,
    SLOT_LOGPROBS,
    SLOT_MAX_TOKENS,
    SLOT_RECENT,
    SLOT_STATUS,
    SLOT_STOPS,
    SLOT_WORD_GROUPS,
    TOKEN,
    job_at,
)
from draftgram.kernels.triton.sampling.tiles import COUNT_SHIFT, MAX_COUNT

_MAX_STOPS = tl.constexpr(state.MAX_STOP_TOKENS)
_RECENT_TOKENS = tl.constexpr(state.MAX_BAD_WORD_LENGTH)
_CLEARED_TILE = tl.constexpr(128)
_RUNNING = tl.constexpr(Status.RUNNING.value)
_STOPPED = tl.constexpr(Status.STOPPED.value)
_TOO_LONG = tl.constexpr(Status.LENGTH.value)


@triton.jit
def _count_in_marks(marks_address, emitted):
    # Lanes that hold the same token store the same word.
    places = pointer(marks_address, tl.int32) + emitted
    marks = tl.load(places, emitted >= 0, other=0)
    times = tl.sum((emitted[:, None] == emitted[None, :]).to(tl.int32), 1)
    counts = marks >> COUNT_SHIFT
    times = tl.minimum(counts + times, MAX_COUNT) - counts
    tl.debug_barrier()
    tl.store(places, marks + (times << COUNT_SHIFT), emitted >= 0)


@triton.jit
def _push_recent(recent, emitted, count):
    ages = tl.arange(0, _RECENT_TOKENS)
    older = tl.load(recent + ages - count, ages >= count, other=0)
    newer = tl.gather(emitted, tl.maximum(count - 1 - ages, 0), 0)
    tl.debug_barrier()
    tl.store(recent + ages, tl.where(ages < count, newer, older))


@triton.jit
def _clear_top(tokens, logprobs, width, top, reported, wanted):
    """Clears a row's [width, top] entries, but for the first `wanted` of the first `reported`."""
    start = runtime_int(0)
    while start < width * top:
        places = start + tl.arange(0, _CLEARED_TILE)
        unused = (places < width * top) & ((places >= reported * top) | (places % top >= wanted))
        tl.store(tokens + places, -1, unused)
        tl.store(logprobs + places, not_a_number(), unused)
        start += _CLEARED_TILE


@compiled_once
def walk_trees(
    jobs: tl.int64, width: tl.int32,
    out_tokens: tl.int64, out_counts: tl.int64, out_nodes: tl.int64, out_status: tl.int64,
    out_logprobs: tl.int64, out_top_tokens: tl.int64, out_top_logprobs: tl.int64,
    out_stride: tl.int32, out_top: tl.int32,
):  # fmt: skip
    """One program a batch row: follows the chosen tokens down the tree."""
    row = tl.program_id(0).to(tl.int64)
    lane = tl.arange(0, NODES)
    used = lane < width
    root = job_at(jobs, row * width)
    emitted = tl.full([NODES], -1, tl.int32)
    visited = tl.full([NODES], -1, tl.int32)
    count = runtime_int(0)
    wanted = runtime_int(-1)
    status = tl.load(pointer(out_status, tl.int32) + row)
    if status == _RUNNING:
        job = root + lane * JOB_WORDS
        choices = tl.load(job + CHOICE, used, other=0).to(tl.int32)
        drafts = tl.load(job + TOKEN, used, other=0).to(tl.int32)
        parents = tl.load(job + PARENT, used, other=-1).to(tl.int32)
        slot_state = pointer(tl.load(root + SAMPLE_SLOT), tl.int32)
        stops = tl.load(slot_state + SLOT_STOPS + tl.arange(0, _MAX_STOPS))
        length = tl.load(slot_state + SLOT_LENGTH)
        room = tl.load(slot_state + SLOT_MAX_TOKENS) - length
        wanted = tl.load(slot_state + SLOT_LOGPROBS)

        node = runtime_int(0)
        while (node < NODES) & (status == _RUNNING):
            token = tl.sum(tl.where(lane == node, choices, 0))
            if token < 0:
                status = -token
            else:
                emitted = tl.where(lane == count, token, emitted)
                visited = tl.where(lane == count, node, visited)
                count += 1
                status = tl.where(count >= room, _TOO_LONG, status)
                status = tl.where(tl.sum((stops == token).to(tl.int32)) > 0, _STOPPED, status)
                node = tl.min(tl.where((parents == node) & (drafts == token), lane, NODES))

        if tl.load(slot_state + SLOT_ADJUSTED) != 0:
            _count_in_marks(tl.load(root + MARKS), emitted)
        if tl.load(slot_state + SLOT_WORD_GROUPS) != 0:
            _push_recent(slot_state + SLOT_RECENT, emitted, count)
        tl.debug_barrier()
        tl.store(slot_state + SLOT_LENGTH, length + count)
        tl.store(slot_state + SLOT_STATUS, status)
        tl.store(pointer(out_status, tl.int32) + row, status)

    first = row * out_stride
    tl.store(pointer(out_counts, tl.int32) + row, count)
    tl.store(pointer(out_tokens, tl.int32) + first + lane, emitted, used)
    tl.store(pointer(out_nodes, tl.int32) + first + lane, visited, used)
    reported = tl.where(wanted >= 0, count, 0)
    logprobs = pointer(out_logprobs, tl.float32) + first + lane
    tl.store(logprobs, not_a_number(), used & (lane >= reported))
    top_tokens = pointer(out_top_tokens, tl.int32) + first * out_top
    top_logprobs = pointer(out_top_logprobs, tl.float32) + first * out_top
    _clear_top(top_tokens, top_logprobs, width, out_top, reported, wanted)
