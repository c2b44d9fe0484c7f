# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""The first step of verification: trees become jobs. It checks every index for the later steps."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from draftgram.kernels.sampling import state
from draftgram.kernels.status import Status
from draftgram.kernels.triton.operands import load_index, pointer, runtime_int
from draftgram.kernels.triton.sampling.jobs import (
    BAN_COUNT,
    BANNED,
    BANS,
    CHOICE,
    DEPTH,
    IN_QUADS,
    KIND,
    LOGITS,
    MARKS,
    MASK,
    NODES,
    PARENT,
    PATH,
    SAMPLE_SLOT,
    SAMPLING,
    SCAN_SCALE,
    SLOT_ADJUSTED,
    SLOT_BAD_WORDS,
    SLOT_CONSTRAINED,
    SLOT_LENGTH,
    SLOT_LOGPROBS,
    SLOT_MAX_TOKENS,
    SLOT_MIN_TOKENS,
    SLOT_RECENT,
    SLOT_SAMPLED_LOGPROBS,
    SLOT_SCALE,
    SLOT_STATUS,
    SLOT_TOP_K,
    SLOT_WORD_GROUPS,
    SUMMING_UP,
    TOKEN,
    WORK,
    job_at,
)
from draftgram.kernels.triton.sampling.tiles import BLOCK, FLOAT32, allows_quads

# Which nodes get guesses.
NO_NODES = tl.constexpr(0)
SAMPLED_NODES = tl.constexpr(1)
ALL_NODES = tl.constexpr(2)

_SLOT_TILE = tl.constexpr(256)
_NODE_TILE = tl.constexpr(16)
_SLOT_BYTES = tl.constexpr(state.SAMPLE_SLOT.itemsize)
_MARK_STOP = tl.constexpr(state.MARK_STOP)
_MISSING = tl.constexpr(state.MISSING)
_FREE = tl.constexpr(state.FREE)

_RUNNING = tl.constexpr(Status.RUNNING.value)
_GRAMMAR_FAILED = tl.constexpr(Status.GRAMMAR_FAILED.value)
_SKIPPED = tl.constexpr(Status.SKIPPED.value)
_BAD_SLOT = tl.constexpr(Status.BAD_SLOT.value)
_BAD_TREE = tl.constexpr(Status.BAD_TREE.value)


class Tables(NamedTuple):
    """A sampler's own buffers, and its sizes."""

    jobs: int
    slot_states: int
    marks: int
    vocab_size: int
    token_count: int
    max_requests: int
    max_nodes: int


class Indices(NamedTuple):
    """An `index_operand` of one or two dimensions."""

    address: int
    item: int
    row_stride: int
    column_stride: int = 0


class Logits(NamedTuple):
    """The strides count elements."""

    address: int
    kind: int
    rows: int
    length: int
    row_stride: int
    node_stride: int


class MaskTable(NamedTuple):
    """The addresses of a step's `Masks`, and the table's length. Zeros where it has none."""

    table: int = 0
    rows: int = 0
    length: int = 0


@triton.jit
def _load(indices, row, column, mask):
    offsets = row * indices.row_stride + column * indices.column_stride
    return load_index(indices.address, indices.item, offsets, mask)


@triton.jit
def _find_slot(slots, row, max_requests):
    """The row's slot, and whether it is served: only the first row that holds a slot is."""
    slot = _load(slots, row, 0, row >= 0)
    served = (slot >= 0) & (slot < max_requests)
    start = runtime_int(0)
    while start < row:
        earlier = start + tl.arange(0, _SLOT_TILE)
        others = _load(slots, earlier, 0, earlier < row)
        served &= tl.sum(((others == slot) & (earlier < row)).to(tl.int32)) == 0
        start += _SLOT_TILE
    return slot, served


@triton.jit
def _repeats_a_sibling(parent, token, size):
    """Whether an earlier node has the same parent and token."""
    node = tl.arange(0, NODES)
    edge = tl.where(parent >= 0, token * NODES + parent, -1)
    earliest = node
    first = runtime_int(0)
    while first < size:
        others = first + tl.arange(0, _NODE_TILE)
        equal = tl.gather(edge, others, 0)[:, None] == edge[None, :]
        earliest = tl.minimum(earliest, tl.min(tl.where(equal, others[:, None], NODES), 0))
        first += _NODE_TILE
    return earliest < node


@triton.jit
def _trace_paths(job, parent, token, width):
    """Every node climbs to the root, and notes its way. Returns the depths, and who arrived."""
    node = tl.arange(0, NODES)
    depth = tl.zeros([NODES], tl.int32)
    above = tl.where(node < width, node, -1)
    while tl.max(above) > 0:
        climbing = above > 0
        at = tl.maximum(above, 0)
        above = tl.where(climbing, tl.gather(parent, at, 0), above)
        edge = (above.to(tl.int64) << 32) | tl.gather(token, at, 0).to(tl.int64)
        tl.store(job + PATH + depth, edge, climbing)
        depth += climbing.to(tl.int32)
    return depth, above == 0


@triton.jit
def _claim_masks(mask_rows, slot, served, max_nodes):
    """Each node's row of the mask table. The masks serve this step alone."""
    node = tl.arange(0, NODES)
    places = pointer(mask_rows, tl.int32) + slot * max_nodes + node
    has_place = node < tl.where(served & (mask_rows != 0), max_nodes, 0)
    mask = tl.load(places, has_place, other=_MISSING)
    tl.debug_barrier()
    tl.store(places, _MISSING, has_place)
    return mask


@triton.jit
def _halve(words, low, high, age, token):
    """A step of the search for the first group that has at least `token` at `age`."""
    middle, searching = (low + high) // 2, low < high
    start = tl.load(words + 2 * middle, searching, other=0)
    below = searching & (tl.load(words + start + age, searching, other=0) < token)
    return tl.where(below, middle + 1, low), tl.where(below, high, middle)


@triton.jit
def _match_bad_words(job, slot_state, groups, depth, active):
    """Notes each group whose words lack only their last token at a node. Returns their counts.

    The groups are sorted, so those that agree with a node's newest tokens form a range, which each
    older token narrows. One group at most ends at each age, and it is the first of the range.
    """
    words = slot_state + SLOT_BAD_WORDS
    found = tl.zeros([NODES], tl.int32)
    low, high = found, tl.where(active, groups, 0)
    age, widest = runtime_int(0), groups
    while widest > 0:
        drafted = tl.load(job + PATH + age, age < depth, other=0).to(tl.int32)
        emitted = tl.load(slot_state + SLOT_RECENT + age - depth, age >= depth, other=0)
        token = drafted | emitted
        # The searches for the two new ends share their waits.
        low_limit, high_start = high, low
        while widest > 0:
            low, low_limit = _halve(words, low, low_limit, age, token)
            high_start, high = _halve(words, high_start, high, age, token + 1)
            widest //= 2
        age += 1
        start = tl.load(words + 2 * low, low < high, other=0)
        bans = tl.load(words + 2 * low + 1, low < high, other=0)
        end = tl.load(words + 2 * low + 2, low < high, other=0)
        ended = bans - start == age
        tl.store(job + BANS + found, (bans.to(tl.int64) << 32) | end.to(tl.int64), ended)
        found += ended.to(tl.int32)
        low += ended.to(tl.int32)
        widest = tl.max(high - low)
    return found


@triton.jit
def plan_jobs(
    tables: Tables, slots: Indices, tokens: Indices, parents: Indices, sizes: Indices,
    offsets: Indices, logits: Logits, masks: MaskTable,
    width: tl.int64, guessed: tl.int64, out_status: tl.int64,
):  # fmt: skip
    """One program a batch row."""
    row = tl.program_id(0).to(tl.int64)
    node = tl.arange(0, NODES)
    column = node.to(tl.int64)
    vocab_size, packed = tables.vocab_size, offsets.address != 0

    # 1. The slot.
    slot, served = _find_slot(slots, row, tables.max_requests)
    status = tl.where(slot == -1, _SKIPPED, _BAD_SLOT)
    slot = tl.where(served, slot, 0)
    slot_address = tables.slot_states + slot * _SLOT_BYTES
    slot_state = pointer(slot_address, tl.int32)
    status = tl.where(served, tl.load(slot_state + SLOT_STATUS), status)

    # 2. The tree. Without one, each row is a lone root.
    size = tl.where(sizes.address != 0, _load(sizes, row, 0, sizes.address != 0), 1)
    first = _load(offsets, row, 0, packed)
    drafted = (node > 0) & (node < size) & (node < width)
    parent = _load(parents, row, column, drafted)
    token = _load(tokens, row, column, drafted)
    parent = tl.where(drafted, parent, -1)
    wrong = (parent < -1) | (parent >= node)
    wrong |= (parent >= 0) & ((token < 0) | (token >= vocab_size))
    broken = (tl.sum(wrong.to(tl.int32)) > 0) | (size < 1) | (size > width)
    broken |= packed & ((first < 0) | (first > logits.rows - size))
    status = tl.where((status == _RUNNING) & broken, _BAD_TREE, status)
    tl.store(pointer(out_status, tl.int32) + row, status)
    size = tl.where(status == _RUNNING, size, 0)
    parent = tl.where(node < size, parent, -1).to(tl.int32)
    token = tl.where(parent >= 0, token, 0).to(tl.int32)

    # 3. The paths. The later of two equal siblings is cut off, so one node at most is reached at
    # each depth.
    parent = tl.where(_repeats_a_sibling(parent, token, size), -1, parent)
    job = job_at(tables.jobs, row * width + node)
    depth, rooted = _trace_paths(job, parent, token, width)
    position = tl.load(slot_state + SLOT_LENGTH) + depth
    active = rooted & (node < size) & (position < tl.load(slot_state + SLOT_MAX_TOKENS))

    # 4. The bans. The masks' barrier also publishes the paths.
    mask = _claim_masks(masks.rows, slot, served, tables.max_nodes)
    mask = tl.where(tl.load(slot_state + SLOT_CONSTRAINED) != 0, mask, _FREE).to(tl.int64)
    masked = (mask >= 0) & (mask < masks.length)
    active &= masked | (mask == _FREE)
    groups = tl.where(size > 0, tl.load(slot_state + SLOT_WORD_GROUPS), 0)
    ban_count = _match_bad_words(job, slot_state, groups, depth, active)
    banned = tl.where(position < tl.load(slot_state + SLOT_MIN_TOKENS), _MARK_STOP, 0)
    marked = (ban_count | banned | tl.load(slot_state + SLOT_ADJUSTED)) != 0

    # 5. The jobs. One that never runs keeps the choice that a missing mask calls for.
    logprobs = tl.load(slot_state + SLOT_LOGPROBS) >= 0
    raw_logprobs = logprobs & (tl.load(slot_state + SLOT_SAMPLED_LOGPROBS) == 0)
    work = tl.where(raw_logprobs | (guessed != NO_NODES), SUMMING_UP, 0) + SAMPLING
    guessed_size = tl.where(guessed == ALL_NODES, size, 0)
    work = tl.where(active, work, tl.where(node < guessed_size, SUMMING_UP, 0))
    offset = tl.where(packed, first, row) * logits.row_stride + column * logits.node_stride
    address = logits.address + offset * tl.where(logits.kind == FLOAT32, 4, 2)
    in_quads = allows_quads(address, logits.kind, logits.length, tables.token_count)
    marks_address = tables.marks + slot * ((vocab_size + BLOCK - 1) // BLOCK * BLOCK * 4)
    mask_address = masks.table + mask * ((vocab_size + 31) // 32 * 4)
    scale = tl.where(tl.load(slot_state + SLOT_TOP_K) != 0, 0, tl.load(slot_state + SLOT_SCALE))
    used = node < width
    tl.store(job + WORK, work, used)
    tl.store(job + LOGITS, address, used)
    tl.store(job + KIND, logits.kind, used)
    tl.store(job + IN_QUADS, in_quads, used)
    tl.store(job + SAMPLE_SLOT, slot_address, used)
    tl.store(job + MARKS, tl.where(marked & active, marks_address, 0), used)
    tl.store(job + MASK, tl.where(masked, mask_address, 0), used)
    tl.store(job + BANNED, banned, used)
    tl.store(job + BAN_COUNT, ban_count, used)
    tl.store(job + DEPTH, depth, used)
    tl.store(job + SCAN_SCALE, scale, used)
    tl.store(job + TOKEN, token, used)
    tl.store(job + PARENT, parent, used)
    tl.store(job + CHOICE, -_GRAMMAR_FAILED, used)
