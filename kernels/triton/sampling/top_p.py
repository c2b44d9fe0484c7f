# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""Top-p without a sort. A draw only asks whether one token is kept; logprobs need the threshold."""

from __future__ import annotations

import triton
import triton.language as tl

from draftgram.kernels.triton.operands import runtime_bool, runtime_float, runtime_int
from draftgram.kernels.triton.sampling.jobs import LANES, WARPS
from draftgram.kernels.triton.sampling.passes import (
    TILE_BLOCKS,
    WARP_BLOCKS,
    by_lane,
    choose,
    choose_reaching,
    list_blocks,
    listed_blocks,
    load_bounds,
    quads_of,
    row_at,
    sums,
    weigh_blocks,
)
from draftgram.kernels.triton.sampling.tiles import (
    INFINITY,
    LOG2_E,
    blocks_of,
    grain_of,
    key_of,
    load_tile,
    value_of,
    weight_of,
)

_BLOCKS_BETWEEN_CHECKS = tl.constexpr(128)
_PIVOTS = tl.constexpr(8)


@triton.jit
def _bound_unread(row, summary, top, floor, scale, limit):
    """The least and the most that the blocks of at most `limit` doubt weigh, and their doubts."""
    least = tl.zeros([LANES], tl.float32)
    most = least
    doubts = least
    first = runtime_int(0)
    while first < blocks_of(row):
        _reaching, lower, upper = load_bounds(row, summary, first, top, floor, scale)
        unread = upper - lower <= limit
        least += tl.where(unread, lower, 0.0)
        most += tl.where(unread, upper, 0.0)
        doubts = tl.maximum(doubts, tl.where(unread, upper - lower, 0.0))
        first += LANES
    all_least, all_most, any_doubt, _again = sums(least, most, doubts, doubts)
    return all_least, all_most, any_doubt > 0, doubts


@triton.jit
def _choose_doubtful(row, summary, top, floor, scale, above, limit):
    chosen = tl.zeros([LANES], tl.int32)
    first = runtime_int(0)
    while first < blocks_of(row):
        _reaching, lower, upper = load_bounds(row, summary, first, top, floor, scale)
        chosen = choose(chosen, (upper - lower > above) & (upper - lower <= limit), first)
        first += LANES
    return chosen


@triton.jit
def _add_weights(row, summary, top, floor, scale, count, known, budget):
    """Adds the listed blocks' weights to `known`, and stops once that reaches the budget."""
    start = runtime_int(0)
    while (start < count) & (known < budget):
        end = tl.minimum(start + _BLOCKS_BETWEEN_CHECKS, count)
        weights = tl.zeros([WARP_BLOCKS, 1, WARPS, 1], tl.float32)
        while start < end:
            blocks = listed_blocks(summary, start)
            keys, mass = weigh_blocks(row, blocks, floor, scale)
            weights += mass * weight_of(keys, top, scale)
            start += TILE_BLOCKS
        known += tl.sum(tl.sum(weights, 0))
    return known


@triton.jit
def weighs_less(row, summary, top, floor, scale, budget):
    """Whether the tokens from `floor` up weigh less than the budget.

    A block that reaches the floor gives at least its top and at most its mass. The most doubtful
    blocks are read until the bounds agree, which on a peaked row takes few, or none.
    """
    known, limit = runtime_float(0), runtime_float(INFINITY)
    fits = runtime_bool(False)
    undecided = known < budget
    while undecided:
        least, most, in_doubt, doubts = _bound_unread(row, summary, top, floor, scale, limit)
        fits = known + most < budget
        undecided = (fits == 0) & in_doubt & (known + least < budget)
        if undecided:
            lower_limit = tl.max(doubts) * (1 / 64)
            chosen = _choose_doubtful(row, summary, top, floor, scale, lower_limit, limit)
            count = list_blocks(row, summary, chosen)
            known = _add_weights(row, summary, top, floor, scale, count, known, budget)
            limit = lower_limit
            undecided = known < budget
    return fits


@triton.jit
def _weigh_from(row, summary, top, scale, pivots, low, high):
    """The weight from each pivot up, and the outermost keys from `low` to `high`."""
    count = list_blocks(row, summary, choose_reaching(row, summary, low))
    thresholds = value_of(pivots)[:, None]
    totals = tl.zeros([_PIVOTS, LANES], tl.float32)
    lowest = tl.full([LANES], INFINITY, tl.float32)
    highest = -lowest
    start = runtime_int(0)
    while start < count:
        values = by_lane(load_tile(row, quads_of(listed_blocks(summary, start))))
        for depth in tl.static_range(values.shape[0]):
            value = row_at(values, depth)
            weight = tl.exp2((value - value_of(top)) * scale)
            totals = tl.fma((value >= thresholds).to(tl.float32), weight, totals)
        lowest = tl.minimum(lowest, tl.min(tl.where(values >= value_of(low), values, INFINITY), 0))
        below = tl.where(values <= value_of(high), values, -INFINITY)
        highest = tl.maximum(highest, tl.max(below, 0))
        start += TILE_BLOCKS
    return tl.sum(totals, 1), tl.min(key_of(lowest)), tl.max(key_of(highest))


@triton.jit
def top_p_floor(row, summary, top, floor, scale, total, top_p):
    """The lowest key from `floor` up that top-p keeps, where top-k keeps a weight of `total`.

    Each pass weighs the keys from several pivots up, and goes on between two of them.
    """
    # Lighter tokens than this weigh less, all together, than what top-p drops.
    lightest = (1 - top_p) * total / (2 * row.token_count).to(tl.float32)
    low = tl.maximum(floor, key_of(value_of(top) + tl.log(lightest) * LOG2_E / scale))
    high = top
    grain = grain_of(row)
    while low < high:
        # Evenly spaced values, since nearly all keys lie close to zero and few logits do.
        shares = (tl.arange(0, _PIVOTS) + 1).to(tl.float32) * (1 / (_PIVOTS + 1))
        pivots = key_of(value_of(low) * (1 - shares) + value_of(high) * shares)
        pivots = tl.minimum(tl.maximum(pivots, low + 1), high)
        totals, lowest, highest = _weigh_from(row, summary, top, scale, pivots, low, high)
        enough = (totals >= top_p * total) & (totals > 0)
        # The range shrinks to keys that can exist, which ends the search when one is left.
        low = (tl.maximum(tl.max(tl.where(enough, pivots, low)), lowest) + grain - 1) & -grain
        high = tl.minimum(tl.min(tl.where(enough, high, pivots - 1)), highest) & -grain
    return low
