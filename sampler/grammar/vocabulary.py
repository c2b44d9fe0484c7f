"""A tokenizer's tokens as grammars see them: their bytes, and which of them are not text."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from draftgram.kernels.errors import GrammarError

if TYPE_CHECKING:
    import xgrammar

# No UTF-8 text holds this byte, so only a rule that names a token's id can take one behind it.
_NOT_TEXT = b"\xff"


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """What a worker needs to know of a tokenizer.

    Attributes:
        token_bytes: The text of each id. Ids that the tokenizer lacks have none.
        control_ids: The tokens that decoders drop from the text, stop tokens among them.
        prefix_space: Whether a text's first token begins with a space, as in SentencePiece.
    """

    token_bytes: tuple[bytes, ...]
    control_ids: frozenset[int]
    stop_ids: tuple[int, ...]
    prefix_space: bool = False

    def tokenizer_info(self, *, control_as_text: bool = False) -> xgrammar.TokenizerInfo:
        import xgrammar

        pieces = list(self.token_bytes)
        for token in () if control_as_text else self.control_ids:
            pieces[token] = _NOT_TEXT + pieces[token]
        return xgrammar.TokenizerInfo(pieces, stop_token_ids=list(self.stop_ids))

    def token_id(self, text: str) -> int | None:
        """The token with exactly that text. A control token comes before one that spells it."""
        if text.encode() not in self.token_bytes:
            return None
        return self.controls.get(text, self.token_bytes.index(text.encode()))

    @cached_property
    def longest_token(self) -> int:
        """No token of text touches more characters than this."""
        pieces = enumerate(self.token_bytes)
        return max((len(p) for token, p in pieces if token not in self.control_ids), default=1)

    @cached_property
    def without_stops(self) -> Vocabulary:
        """For formats that describe the text alone, of which a stop token is no part."""
        return replace(self, control_ids=self.control_ids - set(self.stop_ids))

    @cached_property
    def controls(self) -> dict[str, int]:
        """The id of each control token, by its text."""
        ids = sorted(self.control_ids, reverse=True)
        return {self.token_bytes[i].decode(errors="replace"): i for i in ids if self.token_bytes[i]}

    @cached_property
    def control_pattern(self) -> re.Pattern[str]:
        """Finds the text of a control token, the longest first, as its only group."""
        texts = sorted(self.controls, key=len, reverse=True)
        return re.compile("(" + ("|".join(map(re.escape, texts)) or "(?!)") + ")")


def read_vocabulary(tokenizer: Any, vocab_size: int) -> Vocabulary:
    """Takes a transformers tokenizer, or an `xgrammar.TokenizerInfo`."""
    import xgrammar

    controls: dict[int, str] = {}
    if isinstance(tokenizer, xgrammar.TokenizerInfo):
        if tokenizer.vocab_size != vocab_size:
            raise GrammarError(f"tokenizer has vocab_size {tokenizer.vocab_size}, not {vocab_size}")
        info = tokenizer
    else:
        try:
            info, controls = _read_tokenizer(tokenizer, vocab_size)
        except (ValueError, RuntimeError) as error:
            raise GrammarError(f"tokenizer cannot serve for grammars: {error}") from error
    pieces: list[bytes] = info.decoded_vocab
    pieces += [b""] * (vocab_size - len(pieces))
    if info.add_prefix_space and info.vocab_type is xgrammar.VocabType.RAW:
        # xgrammar knows SentencePiece's sign for a space only beside byte fallback.
        pieces = [piece.replace("\u2581".encode(), b" ") for piece in pieces]
    controls = {token: text for token, text in controls.items() if token < vocab_size}
    for token, text in controls.items():
        pieces[token] = text.encode()
    stop_ids = tuple(info.stop_token_ids)
    return Vocabulary(
        tuple(pieces), frozenset([*controls, *stop_ids]), stop_ids, bool(info.add_prefix_space)
    )


def _read_tokenizer(
    tokenizer: Any, vocab_size: int
) -> tuple[xgrammar.TokenizerInfo, dict[int, str]]:
    """Returns the tokens, and the text of each control token."""
    import xgrammar

    mistral = getattr(getattr(tokenizer, "tokenizer", None), "instruct_tokenizer", None)
    if mistral is not None:
        return _read_mistral(mistral.tokenizer, vocab_size)
    info = xgrammar.TokenizerInfo.from_huggingface(tokenizer, vocab_size=vocab_size)
    named = zip(tokenizer.all_special_ids, tokenizer.all_special_tokens, strict=True)
    controls = {i: text for i, text in named if i is not None}
    added = tokenizer.added_tokens_decoder
    return info, controls | {i: token.content for i, token in added.items() if token.special}


def _read_mistral(tokenizer: Any, vocab_size: int) -> tuple[xgrammar.TokenizerInfo, dict[int, str]]:
    """Reads mistral-common's own tokenizer: its wrapper spells partial characters as U+FFFD."""
    import xgrammar

    ids = range(min(tokenizer.n_words, vocab_size))
    controls = {i: tokenizer.id_to_piece(i) for i in (*tokenizer.special_ids, tokenizer.unk_id)}
    is_tekken = hasattr(tokenizer, "id_to_byte_piece")
    spell = tokenizer.id_to_byte_piece if is_tekken else tokenizer.id_to_piece
    info = xgrammar.TokenizerInfo(
        [controls[i] if i in controls else spell(i) for i in ids],
        xgrammar.VocabType.RAW if is_tekken else xgrammar.VocabType.BYTE_FALLBACK,
        vocab_size=vocab_size,
        stop_token_ids=[tokenizer.eos_id],
        add_prefix_space=not is_tekken,
    )
    return info, controls
