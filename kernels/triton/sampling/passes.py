# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""Passes over a row's summary and over chosen blocks, by a program of LANES threads.

Lane i looks after the blocks that are i modulo LANES. A pass keeps its totals by lane, and gives a
warp whole blocks, so threads meet at a barrier only when it ends. Summaries stay in memory, so the
work grows with the vocabulary and the registers do not.
"""

from __future__ import annotations

import triton
import triton.language as tl

from draftgram.kernels.limits import MAX_VOCAB
from draftgram.kernels.sampling import state
from draftgram.kernels.triton.operands import runtime_int
from draftgram.kernels.triton.sampling.jobs import LANE_DEPTH, LANES, WARPS
from draftgram.kernels.triton.sampling.lanes import store_by_lane
from draftgram.kernels.triton.sampling.tiles import (
    BLOCK,
    BLOCK_QUADS,
    INFINITE_KEY,
    INFINITY,
    NO_RANK,
    blocks_of,
    fixed_weights,
    id_of,
    key_of,
    load_tile,
    load_tokens,
    mass_of,
    rank_of,
    value_of,
    weight_of,
)

WARP_BLOCKS = tl.constexpr(4)
"""A tile is [WARP_BLOCKS, QUAD, WARPS, BLOCK_QUADS]: a thread holds the first two dimensions."""
TILE_BLOCKS = tl.constexpr(WARP_BLOCKS.value * WARPS.value)
NO_BLOCK = tl.constexpr(MAX_VOCAB // state.BLOCK)


@triton.jit
def _stack(a, b, c, d):
    rows = tl.arange(0, 4)[:, None]
    upper = tl.where(rows == 0, a[None, :], b[None, :])
    return tl.where(rows < 2, upper, tl.where(rows == 2, c[None, :], d[None, :]))


@triton.jit
def _unstack(results):
    even, odd = tl.split(tl.reshape(results, (2, 2)))
    a, c = tl.split(even)
    b, d = tl.split(odd)
    return a, b, c, d


@triton.jit
def sums(a, b, c, d):
    """Four sums over the lanes, for the barriers of one."""
    return _unstack(tl.sum(_stack(a, b, c, d), 1))


@triton.jit
def maxima(a, b, c, d):
    return _unstack(tl.max(_stack(a, b, c, d), 1))


@triton.jit
def lane_leaders(row, summary):
    """The rank of each lane's best block, with the block's first id for that of its top."""
    leaders = tl.full([LANES], NO_RANK, tl.int64)
    first = runtime_int(0)
    while first < blocks_of(row):
        # This is the first look at the tops, so several loads share the wait for them.
        blocks = first + tl.arange(0, 4)[:, None] * LANES + tl.arange(0, LANES)[None, :]
        keys = tl.load(summary.tops + blocks, blocks < blocks_of(row), other=-INFINITE_KEY)
        leaders = tl.maximum(leaders, tl.max(rank_of(keys, blocks * BLOCK), 0))
        first += 4 * LANES
    return leaders


@triton.jit
def next_best(row, leaders, last, RUN: tl.constexpr):
    """The best rank below `last`, and the leaders without it.

    The lanes take turns to own RUN ids. All threads read those of the lane with the best leader.
    """
    lanes = tl.arange(0, LANES)
    lane = id_of(tl.max(leaders)) // RUN % LANES
    places = tl.arange(0, 2)[:, None] * LANES + lanes[None, :]
    best = tl.full([LANES], NO_RANK, tl.int64)
    second = best
    first = runtime_int(0)
    while first < row.token_count:
        ids = first + (places // RUN * LANES + lane) * RUN + places % RUN
        ranks = rank_of(key_of(load_tokens(row, ids)), ids)
        ranks = tl.where(ranks < last, ranks, NO_RANK)
        upper, lower = tl.max(ranks, 0), tl.min(ranks, 0)
        second = tl.maximum(tl.maximum(second, lower), tl.minimum(best, upper))
        best = tl.maximum(best, upper)
        first += places.numel * LANES
    rank = tl.max(best)
    following = tl.max(tl.where(best == rank, second, best))
    return rank, tl.where(lanes == lane, following, leaders)


@triton.jit
def load_tops(row, summary, first):
    """The tops of LANES blocks."""
    blocks = first + tl.arange(0, LANES)
    return tl.load(summary.tops + blocks, blocks < blocks_of(row), other=-INFINITE_KEY)


@triton.jit
def load_bounds(row, summary, first, top, floor, scale):
    """Whether each of LANES blocks reaches the floor, and the least and most that it weighs there.

    The least is its top alone. The most is exact if its mass was last taken at this floor.
    """
    keys = load_tops(row, summary, first)
    reaching = keys >= floor
    mass = tl.load(summary.masses + first + tl.arange(0, LANES), reaching, other=0.0)
    height = tl.where(reaching, weight_of(keys, top, scale), 0.0)
    return reaching, height, mass * height


@triton.jit
def total_weight(row, summary, top, floor, scale):
    total = tl.zeros([LANES], tl.float32)
    first = runtime_int(0)
    while first < blocks_of(row):
        _reaching, _least, most = load_bounds(row, summary, first, top, floor, scale)
        total += most
        first += LANES
    return tl.sum(total)


@triton.jit
def choose(chosen, wanted, first):
    """Adds some of LANES blocks to a choice, which has a word a lane and a bit a block."""
    return chosen | (wanted.to(tl.int32) << (first // LANES))


@triton.jit
def choose_reaching(row, summary, floor):
    chosen = tl.zeros([LANES], tl.int32)
    first = runtime_int(0)
    while first < blocks_of(row):
        chosen = choose(chosen, load_tops(row, summary, first) >= floor, first)
        first += LANES
    return chosen


@triton.jit
def list_blocks(row, summary, chosen):
    """Stores the numbers of the chosen blocks, padded to whole tiles. Returns their count."""
    lanes = tl.arange(0, LANES)
    counts = tl.sum((chosen[None, :] >> tl.arange(0, LANE_DEPTH)[:, None]) & 1, 0)
    # No thread leaves this sum before all have entered it, and so left the last list.
    count = tl.sum(counts)
    place = tl.cumsum(counts, 0)
    tl.store(summary.listed + count + lanes, NO_BLOCK, lanes < (-count & (TILE_BLOCKS - 1)))
    first = runtime_int(0)
    while first < blocks_of(row):
        wanted = (chosen >> (first // LANES)) & 1
        place -= wanted
        tl.store(summary.listed + place, first + lanes, wanted != 0)
        first += LANES
    tl.debug_barrier()
    return count


@triton.jit
def tile_places(COUNT: tl.constexpr, WARP_COUNT: tl.constexpr = WARPS):
    """[COUNT, WARP_COUNT]"""
    return tl.arange(0, COUNT)[:, None] * WARP_COUNT + tl.arange(0, WARP_COUNT)[None, :]


@triton.jit
def quads_of(blocks):
    """[COUNT, 1, WARPS, BLOCK_QUADS], from [COUNT, WARPS]."""
    return blocks[:, None, :, None] * BLOCK_QUADS + tl.arange(0, BLOCK_QUADS)[None, None, None, :]


@triton.jit
def listed_blocks(summary, start):
    return tl.load(summary.listed + start + tile_places(WARP_BLOCKS))


@triton.jit
def by_lane(tile):
    """The tile with a column for each lane."""
    return tl.reshape(tile, (tile.numel // LANES, LANES))


@triton.jit
def row_at(values, INDEX: tl.constexpr):
    """`values[INDEX : INDEX + 1]`, which Triton lacks. The sum of one term costs no instruction."""
    wanted = tl.arange(0, values.shape[0])[:, None] == INDEX
    bits = tl.sum(tl.where(wanted, values.to(tl.int32, bitcast=True), 0), 0, keep_dims=True)
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def count_by_lane(flags):
    """Counts in floats, which a comparison gives directly and another pipe adds."""
    # Short sums keep older compilers from packing the flags into bits, at twice the instructions.
    fours = tl.reshape(flags.to(tl.float32), (flags.shape[0] // 4, 4, LANES))
    return tl.sum(tl.sum(fours, 1), 0)


@triton.jit
def block_tops(values):
    """A tile's largest keys. A warp finds the largest of its integers in one instruction."""
    return tl.max(key_of(tl.max(values, 1, keep_dims=True)), 3, keep_dims=True)


@triton.jit
def block_masses(values, tops, scale):
    """Takes a tile and its blocks' tops. Like those, the masses keep the tile's four dimensions."""
    by_thread = tl.sum(fixed_weights(values, tops, scale), 1, keep_dims=True)
    return mass_of(tl.sum(by_thread, 3, keep_dims=True))


@triton.jit
def store_by_block(start, blocks, values):
    """Each warp stores for its own blocks. A store of the small shape would need barriers."""
    threads = tl.arange(0, BLOCK_QUADS)
    blocks = blocks[:, None, :, None]
    store_by_lane(start, blocks + threads, values, (blocks != NO_BLOCK) & (threads == 0))


@triton.jit
def summarize_tile(summary, blocks, values, scale):
    """Stores the blocks' largest keys, and their masses unless the scale is 0."""
    keys = block_tops(values)
    store_by_block(summary.tops, blocks, keys)
    if scale > 0:
        store_by_block(summary.masses, blocks, block_masses(values, value_of(keys), scale))


@triton.jit
def weigh_blocks(row, blocks, floor, scale):
    """The blocks' tops, and their masses from `floor` up."""
    values = load_tile(row, quads_of(blocks))
    keys = block_tops(values)
    kept = tl.where(values >= value_of(floor), values, -INFINITY)
    return keys, block_masses(kept, value_of(keys), scale)


@triton.jit
def narrow(row, summary, chosen, floor, scale):
    """Sets the chosen blocks' masses to what they have from `floor` up."""
    count = list_blocks(row, summary, chosen)
    start = runtime_int(0)
    while start < count:
        blocks = listed_blocks(summary, start)
        _keys, mass = weigh_blocks(row, blocks, floor, scale)
        store_by_block(summary.masses, blocks, mass)
        start += TILE_BLOCKS
    tl.debug_barrier()
