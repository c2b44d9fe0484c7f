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
    except Exception as error:  # A bad name or a damaged file raises from several libraries.
        raise InputError(f"cannot load the tokenizer {name}: {error}") from None
