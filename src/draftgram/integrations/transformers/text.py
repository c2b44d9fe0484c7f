"""Turns tokens into text as they arrive."""

from __future__ import annotations

from typing import Any

_BROKEN = "\ufffd"


class TextStream:
    """Holds back a character until the token that brings its last byte."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        # Tokenizers treat the start of a text specially, so the last piece is decoded again.
        self._shown: list[int] = []
        self._held: list[int] = []

    def push(self, token: int, *, last: bool = False) -> str:
        """Returns the text that `token` completes. A character cut off by the end is dropped."""
        if self._tokenizer is None:
            return ""
        self._held.append(token)
        text = self._decode(self._shown + self._held)
        if text.endswith(_BROKEN) and not last:
            return ""
        piece = text[len(self._decode(self._shown)) :].rstrip(_BROKEN)
        if piece:
            self._shown, self._held = self._held, []
        return piece

    def _decode(self, tokens: list[int]) -> str:
        text: str = self._tokenizer.decode(
            tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        return text
