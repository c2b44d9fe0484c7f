"""A request's prediction, on its way from the API to the drafter."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any

from draftgram.kernels.errors import InputError

FIELD = "draftgram_prediction"

_CHARACTERS_PER_TOKEN = 16
"""More than text has on average. What lies beyond would be dropped, so it is not tokenized."""

_logger = logging.getLogger("draftgram")


def is_in(fields: Any) -> bool:
    return isinstance(fields, Mapping) and FIELD in fields


def text_ids(text: str, tokenizer: Any, max_tokens: int) -> list[int]:
    # JSON can carry half a surrogate pair, which tokenizers refuse.
    text = text[: max_tokens * _CHARACTERS_PER_TOKEN].encode(errors="replace").decode()
    return list(tokenizer.encode(text, add_special_tokens=False)[:max_tokens])


def encoded(fields: Mapping[str, Any], tokenizer: Any, max_tokens: int) -> dict[str, Any]:
    """Runs in the API's process, where a long text holds up no decoding."""
    prediction = fields[FIELD]
    if isinstance(prediction, str) and tokenizer is not None:
        prediction = text_ids(prediction, tokenizer, max_tokens)
    return {**fields, FIELD: prediction[:max_tokens] if _is_list(prediction) else prediction}


def check(fields: Mapping[str, Any], vocab_size: int) -> None:
    """Follows `encoded`. There an error fails one request, and tells its client why."""
    if fields[FIELD] is not None and not _are_ids(fields[FIELD], vocab_size):
        raise InputError(
            f"{FIELD} must be a list of token ids below {vocab_size}, or text where the server "
            "has a tokenizer"
        )


def prediction_ids(fields: Mapping[str, Any], vocab_size: int, max_tokens: int) -> list[int] | None:
    """Runs in a worker, where an error would end the server. Some front ends check nothing."""
    prediction = fields.get(FIELD)
    if prediction is None:
        return None
    if not _are_ids(prediction, vocab_size):
        _logger.warning("a request's %s is ignored: it is not a list of token ids", FIELD)
        return None
    return list(prediction[:max_tokens]) or None


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple)


def _are_ids(ids: Any, vocab_size: int) -> bool:
    if not (_is_list(ids) and set(map(type, ids)) <= {int}):
        return False
    return bool(min(ids, default=0) >= 0 and max(ids, default=0) < vocab_size)
