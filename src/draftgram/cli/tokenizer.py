"""Loads the tokenizer that a command line names."""

from __future__ import annotations

from typing import Any

from draftgram.kernels.errors import InputError


def load_tokenizer(name: str | None) -> Any:
    if name is None:
        return None
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot load the tokenizer {name}: {error}") from None
