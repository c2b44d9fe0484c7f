# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""Chooses each job's token from the scan's summary, and cancels the jobs that it rules out.

A job is one node of one request's tree (jobs.py), and its row is that node's logits. scan.py has
cut the row into blocks and left a summary: each block's largest key and, where a draw needs it,
its mass, the sum of its weights. So most of the row need not be read again. A key is an integer
that sorts as a logit does, and a rank is a key and an id in one integer (tiles.py).

A greedy job reads its best block. Any other makes a draw by the rules in race.py: from a shortlist
if its top-k is small, or else from the whole row. Start reading at `pick_tokens`.
"""

from __future__ import annotations

import triton
import triton.language as tl

from draftgram.kernels.status import Status
from draftgram.kernels.triton.operands import (
    aligned_pointer,
    compiled_once,
    pointer,
    runtime_bool,
    runtime_int,
)
from draftgram.kernels.triton.sampling.draw import draw_from_row
from draftgram.kernels.triton.sampling.jobs import (
    BANNED,
    CHOICE,
    DEPTH,
    JOB_WORDS,
    NODES,
    PATH,
    SAMPLE_SLOT,
    SAMPLING,
    SCAN_SCALE,
    SLOT_SCALE,
    SLOT_TOP_K,
    WARPS,
    WORK,
    job_at,
    load_float,
    summary_of,
)
from draftgram.kernels.triton.sampling.lanes import QUAD, ids_of, load_by_quad, quad_offsets
from draftgram.kernels.triton.sampling.passes import (
    lane_leaders,
    quads_of,
    summarize_tile,
    tile_places,
)
from draftgram.kernels.triton.sampling.race import BAD_LOGITS_CHOICE, open_draw
from draftgram.kernels.triton.sampling.shortlist import MAX_LISTED_K, draw_from_shortlist, list_best
from draftgram.kernels.triton.sampling.tiles import (
    BLOCK,
    BLOCK_QUADS,
    INFINITE_KEY,
    LOWEST_FINITE_KEY,
    blocks_of,
    id_of,
    key_in,
    key_of,
    load_allowed,
    load_block,
    load_tile,
    open_row,
)
from draftgram.kernels.triton.sampling.top_k import top_k_floor

_GRAMMAR_FAILED = tl.constexpr(Status.GRAMMAR_FAILED.value)

# What a mask allows. They rise, so that the maximum over the tokens tells it for the row.
_NOTHING = tl.constexpr(0)
_ONLY_BANNED = tl.constexpr(1)  # the stop tokens, while min_tokens holds
_UNBANNED = tl.constexpr(2)  # so the logits, or an option such as bad words, emptied the row


@triton.jit
def _what_mask_allows(row):
    """Tells why a masked row has no finite logit, from the mask and min_tokens' ban alone."""
    banned_marks = tl.load(row.job + BANNED).to(tl.int32)
    # In each turn, each warp takes one block, and each thread a quad of its tokens.
    found = tl.full([1, QUAD, WARPS, BLOCK_QUADS], _NOTHING, tl.int32)
    first = runtime_int(0)
    while first < blocks_of(row):
        quads = quads_of(first + tile_places(1))
        ids = ids_of(quads)
        legal = load_allowed(row, quads * QUAD, quad_offsets()) & (ids < row.token_count)
        # Without a ban the row may have no marks, so none are loaded.
        needed = quads * QUAD < tl.where(banned_marks != 0, row.token_count, 0)
        marks = load_by_quad(aligned_pointer(row.marks, tl.int32), quads, needed, 0)
        allowed = tl.where((marks & banned_marks) == 0, _UNBANNED, _ONLY_BANNED)
        found = tl.maximum(found, tl.where(legal, allowed, _NOTHING))
        first += WARPS
    return tl.max(found)


@triton.jit
def _scan_without_ban(row, summary):
    """Lifts the ban on stop tokens and summarises the row again.

    A grammar that has ended allows nothing else, and wins over min_tokens.
    """
    tl.store(row.job + BANNED, 0)
    tl.debug_barrier()  # All threads must see that the ban is lifted.
    scale = load_float(row.job + SCAN_SCALE)
    first = runtime_int(0)
    while first < blocks_of(row):
        blocks = first + tile_places(1)
        summarize_tile(summary, blocks, load_tile(row, quads_of(blocks)), scale)
        first += WARPS
    tl.debug_barrier()  # And all must see the new summary.


@triton.jit
def _pick_greedily(row, leader):
    """The first token with the largest key. The leader's id tells only that token's block."""
    ids, values = load_block(row, id_of(leader) // BLOCK)
    token = tl.min(tl.where(key_of(values) == key_in(leader), ids, row.token_count))
    return tl.where(token < row.token_count, token, BAD_LOGITS_CHOICE)


@triton.jit
def _pick_randomly(row, summary, leaders, top):
    """`top` is the row's largest key. A k of 0 means no top-k."""
    k = tl.load(pointer(tl.load(row.job + SAMPLE_SLOT), tl.int32) + SLOT_TOP_K)
    choice, listed = runtime_int(BAD_LOGITS_CHOICE), runtime_bool(False)
    if (k != 0) & (k <= MAX_LISTED_K):
        shortlist = list_best(row, summary, leaders, k)
        # Many ties can overflow the list, and then the whole row decides after all.
        listed = shortlist.complete
        if listed:
            choice = draw_from_shortlist(row, summary, shortlist, open_draw(row.job, top))
    if not listed:
        floor = runtime_int(LOWEST_FINITE_KEY)
        if k != 0:
            floor = top_k_floor(row, summary, top, k)
        choice = draw_from_row(row, summary, floor, open_draw(row.job, top))
    return choice


@triton.jit
def _cancel_unreachable(root_job, node, choice, width, wave_end):
    """Takes the work from the later waves' nodes whose path leaves this node by another token.

    Verification cannot reach them, so their logits are never read. A failed choice is negative
    and equals no token, so it cancels all of them below this node. sample.py explains waves.
    """
    others = tl.arange(0, NODES)
    later = (others >= wave_end) & (others < width)
    jobs = root_job + others * JOB_WORDS
    # A path lists its edges upwards. This is the place of the one that starts at this node's depth.
    step = tl.load(jobs + DEPTH, later, other=0) - tl.load(root_job + node * JOB_WORDS + DEPTH) - 1
    # It is negative for a node that is not later or not deeper, which so gets no edge.
    edge = tl.load(jobs + PATH + step, step >= 0, other=-1)
    starts_here = (edge >> 32) == node
    token = edge.to(tl.int32)
    tl.store(jobs + WORK, 0, starts_here & (token != choice))


@compiled_once
def pick_tokens(
    jobs: tl.int64, scratch: tl.int64, area: tl.int32, token_count: tl.int32,
    width: tl.int32, wave_start: tl.int32, wave_end: tl.int32,
):  # fmt: skip
    """Stores each job's CHOICE: a token, or minus the status that ends the request.

    One program a job. The grid is `(wave_end - wave_start, requests)`. `jobs` and `scratch` are
    addresses, `area` sizes a job's share of the scratch memory, `token_count` is the length of a
    row, and `width` the number of nodes in a tree.
    """
    node = wave_start + tl.program_id(0)
    index = tl.program_id(1) * width + node
    job = job_at(jobs, index)
    if (tl.load(job + WORK) & SAMPLING) != 0:
        # 1. Find the best block. Each thread, or lane, has a leader: the rank of its own best.
        row = open_row(job, token_count, raw=False)
        summary = summary_of(scratch, index, area, raw=False)
        leaders = lane_leaders(row, summary)
        leader = tl.max(leaders)
        choice = runtime_int(BAD_LOGITS_CHOICE)

        # 2. If every logit is -inf under a mask, the grammar may have failed, or have ended early.
        if (key_in(leader) < LOWEST_FINITE_KEY) & (row.mask != 0):
            allowed = _what_mask_allows(row)
            choice = tl.where(allowed == _NOTHING, -_GRAMMAR_FAILED, choice)
            if allowed == _ONLY_BANNED:
                _scan_without_ban(row, summary)
                leaders = lane_leaders(row, summary)
                leader = tl.max(leaders)

        # 3. Choose, unless all is still -inf, or the row is broken by a NaN or +inf.
        top = key_in(leader)
        if (top >= LOWEST_FINITE_KEY) & (top < INFINITE_KEY):
            slot_state = tl.load(job + SAMPLE_SLOT)
            # The scale is log2(e) over the temperature, or 0 for a greedy request.
            if tl.load(pointer(slot_state, tl.float32) + SLOT_SCALE) > 0:
                choice = _pick_randomly(row, summary, leaders, top)
            else:
                choice = _pick_greedily(row, leader)
        tl.store(job + CHOICE, choice)

        # 4. Spare the later waves what this choice rules out.
        if wave_end < width:
            _cancel_unreachable(job - node * JOB_WORDS, node, choice, width, wave_end)
