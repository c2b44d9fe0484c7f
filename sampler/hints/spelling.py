"""What the tokens' spelling tells about a grammar's next step, without a question to it."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from draftgram.sampler.masks.matcher import Path

FORCED_CHARACTERS = 128

_CACHED_TEXTS = 16_384
_CACHED_MASKS = 1024
PROSE_TEXT = re.compile(r"[\w .,:;!?'()/@-]+")


class Run(NamedTuple):
    """Forced text, as a model would write it. No token but the first is a control token."""

    tokens: Path
    goes_on: bool
    """More text may be forced after these tokens, or the first is a control token."""


class Spelling:
    """Its answers are cached. Without a transformers tokenizer, it knows nothing."""

    def __init__(self, tokenizer: Any, vocab_size: int) -> None:
        self._tokenizer: Any = tokenizer if hasattr(tokenizer, "convert_ids_to_tokens") else None
        # The wrapper's `encode` resets options that the server's other threads may be using.
        self._codec: Any = getattr(tokenizer, "backend_tokenizer", self._tokenizer)
        self._vocab_size = vocab_size
        self._anchor = self._encode("\n")
        self._anchor_length = len(self._decode(self._anchor))
        ids = {} if self._tokenizer is None else tokenizer.get_vocab()
        self._pieces = sorted(piece for piece, token in ids.items() if token < vocab_size)
        self._ids = np.array([ids[piece] for piece in self._pieces])
        self._piece_of = {token: piece for piece, token in ids.items()}
        added: Any = getattr(tokenizer, "added_tokens_decoder", None)
        if not isinstance(added, Mapping):  # Mistral's classes lack it, or have a method.
            added = getattr(tokenizer, "all_special_ids", ())
        self.control_tokens = frozenset(added)
        self.only_way = lru_cache(_CACHED_MASKS)(self._only_way)
        self.run = lru_cache(_CACHED_TEXTS)(self._run)
        self.rivals = lru_cache(_CACHED_MASKS)(self._rivals)
        self.is_prose = cache(self._is_prose)
        self.is_free_text = lru_cache(_CACHED_MASKS)(_allows_most)

    def texts(self) -> list[str]:
        """Each token's text in mid-line. Control tokens and padding have none."""
        texts = [""] * self._vocab_size
        for token in set(self._ids.tolist()) - self.control_tokens:
            texts[token] = self._decode([*self._anchor, token])[self._anchor_length :]
        return texts

    def text(self, tokens: Sequence[int]) -> str:
        """The tokens' text in mid-line, up to the first broken character."""
        text = self._decode([*self._anchor, *tokens])[self._anchor_length :]
        return text.partition("\ufffd")[0]

    def _only_way(self, mask: bytes) -> int | None:
        """The longest token that a mask allows, unless it shows a choice or an end."""
        if self._codec is None or not mask or self.is_free_text(mask):
            return None
        bits = np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")
        tokens, longest, way = np.flatnonzero(bits).tolist(), "", None
        if self.control_tokens.issuperset(tokens):
            return None
        for token in tokens:
            text = self.text([token])
            if not longest.startswith(text) and not text.startswith(longest):
                return None
            if len(text) >= len(longest):
                longest, way = text, token
        return way

    def _run(self, text: str) -> Run:
        """No tokens if the tokenizer cannot encode the text as it stands."""
        # Behind a line break, the text gets none of the prefix space that opens a document.
        anchor, tokens = self._anchor, self._encode("\n" + text)
        if tokens[: len(anchor)] != anchor:
            anchor, tokens = [], self._encode(text)
        if not tokens or max(tokens) >= self._vocab_size or not self._decode(tokens).endswith(text):
            return Run((), True)
        del tokens[: len(anchor)]
        run = (*tokens[:1], *takewhile(lambda token: token not in self.control_tokens, tokens[1:]))
        is_cut = len(run) < len(tokens) or len(text) == FORCED_CHARACTERS
        return Run(run, is_cut or not run or run[0] in self.control_tokens)

    def _rivals(self, token: int) -> bytes:
        """The mask where a token's text is forced: the tokens that begin it or go on from it."""
        # Mistral's vocabularies list no piece for a token that holds part of a character.
        piece, pieces, ids = self._piece_of.get(token, "\ufffd"), self._pieces, self._ids
        allowed = np.zeros(-(-self._vocab_size // 32) * 32, bool)
        allowed[ids[bisect_left(pieces, piece) : bisect_left(pieces, piece + "\U0010ffff")]] = True
        allowed[token] = True
        for end in range(1, len(piece)):
            place = bisect_left(pieces, piece[:end])
            allowed[ids[place]] |= pieces[place] == piece[:end]
        return np.packbits(allowed, bitorder="little").tobytes()

    def _is_prose(self, token: int) -> bool:
        """Whether the token has only words and punctuation, which seldom end free text."""
        if self._codec is None or token in self.control_tokens:
            return False
        return PROSE_TEXT.fullmatch(self._decode([token])) is not None

    def _encode(self, text: str) -> list[int]:
        try:
            encoded = self._codec.encode(text, add_special_tokens=False)
        except Exception:  # `tokenizers` raises nothing narrower, and a hint may go missing.
            return []
        return list(getattr(encoded, "ids", encoded))

    def _decode(self, tokens: list[int]) -> str:
        try:
            return str(self._codec.decode(tokens, skip_special_tokens=False))
        except Exception:  # Some tokenizers refuse the ids that pad a model's vocabulary.
            return ""


def _allows_most(mask: bytes) -> bool:
    return 2 * int.from_bytes(mask).bit_count() > 8 * len(mask)
