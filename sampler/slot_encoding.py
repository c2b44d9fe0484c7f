"""Turns a request into the slot state and the marks that the sampling kernels read."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from draftgram.kernels.checks import TokenIds, check_int, token_array
from draftgram.kernels.errors import InputError
from draftgram.kernels.sampling.state import (
    MARK_BIAS_SHIFT,
    MARK_COUNT_SHIFT,
    MARK_MAX_COUNT,
    MARK_PROMPT,
    MARK_STOP,
    MAX_BAD_WORD_LENGTH,
    MAX_LENGTH,
    SAMPLE_SLOT,
    SampleState,
    word_of,
)
from draftgram.kernels.status import Status
from draftgram.sampler.params import SamplingParams

_GOLDEN = 0x9E3779B97F4A7C15
_MAX_SCALE = 1e30
"""An infinite scale would make the best logit 0 * inf."""
_MARK_BANNED = 1 << MARK_BIAS_SHIFT

_STOPS, _BIASES, _RECENT, _BAD_WORDS = map(word_of, ("stops", "biases", "recent", "bad_words"))
_SCALAR_NAMES = [name for name in SAMPLE_SLOT.names or () if word_of(name) < _STOPS]
_SCALARS = np.dtype(
    {
        "names": _SCALAR_NAMES,
        "formats": [SAMPLE_SLOT[name] for name in _SCALAR_NAMES],
        "offsets": [4 * word_of(name) for name in _SCALAR_NAMES],
    }
)


def check_seed(seed: int) -> int:
    return check_int("seed", seed, -(2**63), 2**64 - 1)


def _scramble(value: int) -> int:
    """SplitMix64's output function, which the kernels' noise uses too."""
    value %= 2**64
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    value = (value ^ value >> 27) * 0x94D049BB133111EB % 2**64
    return value ^ value >> 31


def seed_word(seed: int) -> int:
    """The stored seed. The offset keeps the common seed 0 off the function's fixed point."""
    return _scramble(seed + _GOLDEN)


def child_seed(seed: int, index: int) -> int:
    """The seed of a sampler's admission, or of a request's fork, number `index`."""
    return _scramble(_scramble(~seed) + (index + 1) * _GOLDEN)


class Marks(NamedTuple):
    """A slot's marks, as the few that differ from the rest."""

    usual: int
    ids: NDArray[np.int64]
    values: NDArray[np.int32]


def encode_request(
    params: SamplingParams,
    prompt_ids: TokenIds,
    output_ids: TokenIds,
    seed: int,
    state: SampleState,
    max_logprobs: int,
) -> tuple[NDArray[np.int32], Marks | None]:
    """Returns the used words of the slot state, and the marks if the request needs any."""
    prompt, output = token_array("prompt_ids", prompt_ids), token_array("output_ids", output_ids)
    if not prompt.size:
        raise InputError("prompt_ids is empty")
    _check_against_sampler(params, output, state, max_logprobs)

    bias, stops = params.logit_bias or {}, params.stop_token_ids
    banned = [word[0] for word in params.bad_words if len(word) == 1]
    groups = _group_words(params.bad_words)
    penalties = (params.repetition_penalty, params.frequency_penalty, params.presence_penalty)
    biased = bool(bias or banned or params.allowed_token_ids)
    adjusted = biased or penalties != (1, 0, 0)
    min_tokens = params.min_tokens if stops else 0
    max_tokens = min(params.max_tokens or MAX_LENGTH, MAX_LENGTH)
    status = Status.LENGTH if len(output) >= max_tokens else Status.RUNNING
    if output.size and output[-1] in stops:
        status = Status.STOPPED
    temperature = params.temperature

    scalars = {
        "status": status,
        "length": len(output),
        "min_tokens": min_tokens,
        "max_tokens": max_tokens,
        "top_k": params.top_k if 0 < params.top_k < state.token_count else 0,
        "logprobs": -1 if params.logprobs is None else params.logprobs,
        "sampled_logprobs": params.logprobs_mode == "sampled",
        "constrained": params.grammar is not None,
        "adjusted": adjusted,
        "word_groups": len(groups),
        "seed": seed_word(seed),
        "scale": min(math.log2(math.e) / temperature, _MAX_SCALE) if temperature else 0,
        "top_p": params.top_p,
        "min_p_gap": temperature * math.log(params.min_p) if params.min_p else -math.inf,
        "repetition": params.repetition_penalty,
        "damping": 1 / params.repetition_penalty,
        "frequency": params.frequency_penalty,
        "presence": params.presence_penalty,
        "biased": biased or min_tokens > 0,
    }
    biases, table = [0, -math.inf, *bias.values()], _lay_out_groups(groups)
    words = np.full(_BAD_WORDS + len(table) if groups else _BIASES + len(biases), -1, np.int32)
    words[:_STOPS].view(_SCALARS)[0] = tuple(scalars[name] for name in _SCALAR_NAMES)
    words[_STOPS : _STOPS + len(stops)] = stops
    words[_BIASES : _BIASES + len(biases)].view(np.float32)[:] = biases
    if groups:
        recent = output[::-1][:MAX_BAD_WORD_LENGTH]
        words[_RECENT : _RECENT + len(recent)] = recent
        words[_BAD_WORDS:] = table
    if not (adjusted or groups or min_tokens > len(output)):
        return words, None
    return words, _encode_marks(params, prompt, output, banned, state)


def _check_against_sampler(
    params: SamplingParams, output: NDArray[np.int64], state: SampleState, max_logprobs: int
) -> None:
    marker = () if isinstance(params.grammar_after, str) else params.grammar_after
    named: dict[str, Iterable[int]] = {
        "output_ids": [output.max()] if output.size else (),
        "stop_token_ids": params.stop_token_ids,
        "grammar_after": marker,
        "logit_bias": params.logit_bias or (),
        "allowed_token_ids": params.allowed_token_ids or (),
        "bad_words": [max(word) for word in params.bad_words],
    }
    for name, ids in named.items():
        if ids and (largest := max(ids)) >= state.vocab_size:
            raise InputError(
                f"{name} holds the token id {largest}, but vocab_size is {state.vocab_size}"
            )
    if params.logprobs is not None and params.logprobs > max_logprobs:
        raise InputError(f"logprobs is {params.logprobs}, but max_logprobs is {max_logprobs}")


def _group_words(words: Iterable[Sequence[int]]) -> dict[tuple[int, ...], list[int]]:
    """Maps what must come before, newest token first, to the sorted tokens that it bans."""
    groups: dict[tuple[int, ...], list[int]] = {}
    for word in sorted(words, key=tuple):
        if len(word) > 1:
            groups.setdefault(tuple(word[-2::-1]), []).append(word[-1])
    return groups


def _lay_out_groups(groups: dict[tuple[int, ...], list[int]]) -> list[int]:
    """`SampleSlot.bad_words`: where each run of tokens starts, and then the runs."""
    runs: list[Sequence[int]] = list(chain.from_iterable(sorted(groups.items())))
    return [*accumulate(map(len, runs), initial=len(runs) + 1), *chain.from_iterable(runs)]


def _encode_marks(
    params: SamplingParams,
    prompt: NDArray[np.int64],
    output: NDArray[np.int64],
    banned: list[int],
    state: SampleState,
) -> Marks:
    """A ban is a bias of -inf, so the kernels need nothing more for it."""
    bias = params.logit_bias or {}
    marks = np.zeros(state.vocab_size, np.int32)
    if output.size:
        seen, counts = np.unique(output, return_counts=True)
        marks[seen] = np.minimum(counts, MARK_MAX_COUNT) << MARK_COUNT_SHIFT
    if params.repetition_penalty != 1:
        marks[prompt[prompt < state.vocab_size]] |= MARK_PROMPT
    marks[list(params.stop_token_ids)] |= MARK_STOP
    marks[list(bias)] |= np.arange(2, len(bias) + 2, dtype=np.int32) << MARK_BIAS_SHIFT
    marks[banned] = marks[banned] & MARK_STOP | _MARK_BANNED
    usual = 0
    if params.allowed_token_ids is not None:
        usual, allowed = _MARK_BANNED, token_array("allowed_token_ids", params.allowed_token_ids)
        kept = marks[allowed]
        if not ((allowed < state.token_count) & (kept & ~MARK_STOP != _MARK_BANNED)).any():
            raise InputError("allowed_token_ids holds only bad_words, or ids past the tokenizer's")
        marks = marks & MARK_STOP | _MARK_BANNED
        marks[allowed] = kept
    ids = np.flatnonzero(marks != usual)
    return Marks(usual, ids, marks[ids])
