"""Asks a grammar for the text that it forces, which may have no end.

xgrammar returns that text whole: `root ::= "a" root` would never return, and a count of millions
takes seconds. So a walk along the masks first makes sure that a choice is near.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from draftgram.sampler.hints.spelling import Spelling
from draftgram.sampler.masks.matcher import Path, Scratch

_LONGEST_WALK = 32


class Lookahead(Protocol):
    """What hints ask of a grammar. `Matcher` explains each member."""

    length: int
    stop_ids: frozenset[int]
    may_run_on: bool

    def mask(self, path: Path, scratch: Scratch) -> bytes: ...

    def forced_text(self, path: Path) -> str: ...

    def forced_tokens(self, path: Path) -> Sequence[int]: ...


def forced_text(grammar: Lookahead, path: Path, spelling: Spelling, scratch: Scratch) -> str:
    walked = _without_choice(grammar, path, spelling, scratch)
    return grammar.forced_text(path) if walked is None else spelling.text(walked)


def first_forced_token(
    grammar: Lookahead, path: Path, spelling: Spelling, scratch: Scratch
) -> Sequence[int]:
    """By the grammar's own split of the text. Empty if none is forced."""
    walked = _without_choice(grammar, path, spelling, scratch)
    return (grammar.forced_tokens(path) if walked is None else walked)[:1]


def _without_choice(
    grammar: Lookahead, path: Path, spelling: Spelling, scratch: Scratch
) -> Path | None:
    """The tokens of a walk that met neither a choice nor the grammar's end, or else None."""
    if not grammar.may_run_on:
        return None
    walked: Path = ()
    # No token is allowed before a byte that the vocabulary lacks, but the forced text goes on.
    while len(walked) < _LONGEST_WALK and (
        (mask := grammar.mask(path + walked, scratch)) != scratch.nothing
    ):
        token = spelling.only_way(mask)
        if token is None or token in grammar.stop_ids:
            return None
        walked += (token,)
    return walked
