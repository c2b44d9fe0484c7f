"""Sorts tokens by how they move a grammar of data, and knows which punctuation follows which.

Grammars mostly treat all prose alike, all digits alike and all whitespace alike. So one question
about a single token of such a kind stands for the whole kind.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from draftgram.sampler.hints.spelling import PROSE_TEXT, Spelling
from draftgram.sampler.masks.matcher import allows

Symbol: TypeAlias = int
"""A token's kind, or for punctuation and control tokens the token itself."""
Followers: TypeAlias = dict[Symbol, dict[Symbol, float]]
"""How much speaks for each symbol after another."""

WORD, SPACED_WORD, DIGITS, SPACE, PROSE, START = range(-1, -7, -1)
"""No token's symbol is PROSE, which covers the other kinds inside free text, or START."""

_FEW_WORDS = 32
_CACHED_MASKS = 1024
_NUMBER = re.compile(r" ?-?[0-9]+|\.")
_EVERY_JUNCTION = {
    "a": "b",
    "c": 1,
    "d": True,
    "e": [{"f": "g", "h": 1}, {"i": 1, "j": "k"}],
    "l": ["m", "n"],
    "o": [1, 2],
    "p": {"q": "r"},
    "s": {"t": 1},
    "u": "v.",
    "w": "x",
}
_LAYOUTS: tuple[tuple[float, dict[str, Any]], ...] = (
    (1.0, {}),
    (0.4, {"indent": 2}),
    (0.3, {"separators": (",", ":")}),
)
"""Roughly how usual each is. What a request's own draft shows soon outweighs them."""


class TokenKinds:
    """Takes about a second to build for a large vocabulary."""

    def __init__(self, spelling: Spelling, vocab_size: int) -> None:
        self.texts = texts = spelling.texts()
        self.symbols = [_symbol(token, text) for token, text in enumerate(texts)]
        symbols = np.array(self.symbols)
        members = {kind: symbols == kind for kind in (DIGITS, SPACE)}
        members[WORD] = np.isin(symbols, (WORD, SPACED_WORD))
        members[PROSE] = np.array([PROSE_TEXT.fullmatch(text) is not None for text in texts])
        self.masks = {kind: _packed(flags, vocab_size) for kind, flags in members.items()}
        usual = {DIGITS: "1", SPACE: " "}
        self.examples = {kind: texts.index(text) for kind, text in usual.items() if text in texts}
        """The token that is asked about for its kind."""
        self._usual: Followers = {}
        for weight, layout in _LAYOUTS:
            for value in (_EVERY_JUNCTION, {"a": 1}, {"a": {"b": "c"}}):
                tokens = spelling.run(json.dumps(value, **layout)).tokens
                pairs = pairwise([START, *(self.symbols[token] for token in tokens)])
                count_pairs(self._usual, pairs, weight)
        self.usual_after = lru_cache(_CACHED_MASKS)(self._usual_after)
        self.few_words = lru_cache(_CACHED_MASKS)(self._few_words)

    def allowed(self, weights: Mapping[Symbol, float], mask: bytes) -> dict[Symbol, float]:
        """Keeps the symbols that a mask allows. Words stay, since no example stands for them."""
        tokens = (self.examples.get(symbol, symbol) for symbol in weights)
        return {
            symbol: weight
            for (symbol, weight), token in zip(weights.items(), tokens, strict=True)
            if symbol in (WORD, SPACED_WORD) or (token >= 0 and allows(mask, token))
        }

    def _usual_after(self, before: Symbol, mask: bytes) -> Mapping[Symbol, float]:
        return self.allowed(self._usual.get(before, {}), mask)

    def _few_words(self, mask: bytes) -> Sequence[int]:
        """The likeliest words of a mask that allows few: those that begin no other."""
        bits = np.frombuffer(mask, np.uint8) & np.frombuffer(self.masks[WORD], np.uint8)
        places = np.flatnonzero(bits)[: _FEW_WORDS + 1]
        rows, columns = np.unpackbits(bits[places, None], axis=1, bitorder="little").nonzero()
        if len(rows) > _FEW_WORDS:
            return ()
        words = sorted(
            (self.texts[token], token) for token in (8 * places[rows] + columns).tolist()
        )
        pairs = pairwise([*words, ("", -1)])
        return [token for (text, token), (after, _) in pairs if not after.startswith(text)]


def count_pairs(
    followers: Followers, pairs: Iterable[tuple[Symbol, Symbol]], weight: float
) -> None:
    for before, symbol in pairs:
        weights = followers.setdefault(before, {})
        weights[symbol] = weights.get(symbol, 0) + weight


def _symbol(token: int, text: str) -> Symbol:
    if text.isspace():
        return SPACE
    if _NUMBER.fullmatch(text):
        return DIGITS
    if re.search(r"\w", text):
        return SPACED_WORD if text[0] == " " else WORD
    return token


def _packed(flags: NDArray[np.bool_], vocab_size: int) -> bytes:
    return np.packbits(np.pad(flags, (0, -vocab_size % 32)), bitorder="little").tobytes()
