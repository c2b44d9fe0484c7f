"""A compiled grammar."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import xgrammar

    from draftgram.sampler.grammar.vocabulary import Vocabulary


@dataclass(frozen=True, eq=False)
class Grammar:
    """What `sampler.grammars.compile` returns. Any number of requests may share one.

    Attributes:
        unenforced: The JSON pointer of every schema keyword that the masks cannot guarantee.
        control_tokens: The ids of the control tokens that the grammar names. They belong to the
            output's text, so a decoder must keep them. The masks allow no others but stop tokens.
    """

    compiled: xgrammar.CompiledGrammar = field(repr=False)
    unenforced: tuple[str, ...] = ()
    control_tokens: frozenset[int] = frozenset()
    vocabulary: Vocabulary | None = field(default=None, repr=False)
    may_grow_slow: bool = field(default=True, repr=False)
    """False if all its rules are of our making, so never ambiguous, and force no long text."""

    @cached_property
    def token_bytes(self) -> Sequence[bytes]:
        """The text of each token id, control tokens included. Padding ids have none."""
        if self.vocabulary is not None:
            return self.vocabulary.token_bytes
        info = self.compiled.tokenizer_info
        pieces: list[bytes] = info.decoded_vocab
        return pieces + [b""] * (info.vocab_size - len(pieces))

    def __deepcopy__(self, memo: dict[int, object]) -> Grammar:
        return self  # Engines copy a request's parameters; this part is large and immutable.
