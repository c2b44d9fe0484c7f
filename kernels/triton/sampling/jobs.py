# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""What the sampling kernels hand to each other. A job is one node of one batch row."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from draftgram.kernels.limits import MAX_NODES
from draftgram.kernels.sampling import state
from draftgram.kernels.triton.operands import pointer

# A job's 64-bit words.
WORK = tl.constexpr(0)  # SAMPLING and SUMMING_UP, or 0 if the node's logits are not read
LOGITS = tl.constexpr(1)  # an address
KIND = tl.constexpr(2)
SAMPLE_SLOT = tl.constexpr(3)
MARKS = tl.constexpr(4)  # 0 if nothing is adjusted or banned
MASK = tl.constexpr(5)  # 0 if nothing is constrained
BANNED = tl.constexpr(6)  # MARK_STOP while min_tokens holds
DEPTH = tl.constexpr(7)
SCAN_SCALE = tl.constexpr(8)  # a float's bits; 0 leaves the masses out of the scan
TOKEN = tl.constexpr(9)
PARENT = tl.constexpr(10)
CHOICE = tl.constexpr(11)  # a token, or minus the status that ends the request
TOP_K_FLOOR = tl.constexpr(12)  # the lowest key that top-k keeps
TOP_K_TOTAL = tl.constexpr(13)  # a float's bits: the weight that it keeps, if top-p needs that
BAN_COUNT = tl.constexpr(14)
IN_QUADS = tl.constexpr(15)  # whether the logits can be loaded four at a time
PATH = tl.constexpr(16)  # parent << 32 | token, for the node and then each ancestor but the root
BANS = tl.constexpr(PATH.value + MAX_NODES)  # start << 32 | end, for runs of the slot's bad_words
JOB_WORDS = tl.constexpr(BANS.value + state.MAX_BAD_WORD_LENGTH)

SAMPLING = tl.constexpr(1)
SUMMING_UP = tl.constexpr(2)
"""The scan also summarises the model's own logits, for guesses or raw logprobs."""

NODES = tl.constexpr(MAX_NODES)
WARPS = tl.constexpr(8)
LANES = tl.constexpr(32 * WARPS.value)
"""The threads of a program that works on one job."""
LANE_DEPTH = tl.constexpr(state.MAX_SAMPLED_VOCAB // state.BLOCK // LANES.value)
"""The most blocks, or candidates for top-k, that one lane has."""
_CANDIDATES = tl.constexpr(LANE_DEPTH.value * LANES.value)

# Where a slot state's fields start, in 32-bit words.
SLOT_STATUS = tl.constexpr(state.word_of("status"))
SLOT_LENGTH = tl.constexpr(state.word_of("length"))
SLOT_MIN_TOKENS = tl.constexpr(state.word_of("min_tokens"))
SLOT_MAX_TOKENS = tl.constexpr(state.word_of("max_tokens"))
SLOT_TOP_K = tl.constexpr(state.word_of("top_k"))
SLOT_LOGPROBS = tl.constexpr(state.word_of("logprobs"))
SLOT_SAMPLED_LOGPROBS = tl.constexpr(state.word_of("sampled_logprobs"))
SLOT_CONSTRAINED = tl.constexpr(state.word_of("constrained"))
SLOT_ADJUSTED = tl.constexpr(state.word_of("adjusted"))
SLOT_WORD_GROUPS = tl.constexpr(state.word_of("word_groups"))
SLOT_SEED = tl.constexpr(state.word_of("seed"))
SLOT_SCALE = tl.constexpr(state.word_of("scale"))
SLOT_TOP_P = tl.constexpr(state.word_of("top_p"))
SLOT_MIN_P_GAP = tl.constexpr(state.word_of("min_p_gap"))
SLOT_REPETITION = tl.constexpr(state.word_of("repetition"))
SLOT_DAMPING = tl.constexpr(state.word_of("damping"))
SLOT_FREQUENCY = tl.constexpr(state.word_of("frequency"))
SLOT_PRESENCE = tl.constexpr(state.word_of("presence"))
SLOT_BIASED = tl.constexpr(state.word_of("biased"))
SLOT_STOPS = tl.constexpr(state.word_of("stops"))
SLOT_BIASES = tl.constexpr(state.word_of("biases"))
SLOT_RECENT = tl.constexpr(state.word_of("recent"))
SLOT_BAD_WORDS = tl.constexpr(state.word_of("bad_words"))


class Summary(NamedTuple):
    """Pointers into a job's scratch memory."""

    tops: tl.tensor
    """Each block's largest key."""
    masses: tl.tensor
    """Each block's weight, where that of its top is 1."""
    listed: tl.tensor
    """Room for a list of blocks."""
    spare: tl.tensor
    """The masses' address. Top-k's scan leaves them out, so its candidates can go there."""


def scratch_words(area: int) -> int:
    """A job's share of the scratch memory, where an area has more words than a row has blocks."""
    return int(4 * area + max(area, _CANDIDATES.value))


@triton.jit
def job_at(jobs, index):
    return pointer(jobs, tl.int64) + index.to(tl.int64) * JOB_WORDS


@triton.jit
def summary_of(scratch, index, area, raw):
    """The summary of the model's own logits, if `raw`, or else that of the adjusted ones."""
    start = scratch + 4 * index.to(tl.int64) * (4 * area + tl.maximum(area, _CANDIDATES))
    tops = start + 4 * tl.where(raw, area, 3 * area)
    masses = tops + 4 * area
    return Summary(
        pointer(tops, tl.int32), pointer(masses, tl.float32), pointer(start, tl.int32), masses
    )


@triton.jit
def load_float(word):
    return tl.load(word).to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def store_float(word, value):
    tl.store(word, value.to(tl.int32, bitcast=True))
