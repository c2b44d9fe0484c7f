"""A compiled grammar."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import xgrammar


@dataclass(frozen=True, eq=False)
class Grammar:
    """What `sampler.grammars.compile` returns. Any number of requests may share one.

    Attributes:
        unenforced: The JSON pointer of every schema keyword that the masks cannot guarantee.
    """

    compiled: xgrammar.CompiledGrammar = field(repr=False)
    unenforced: tuple[str, ...] = ()

    def __deepcopy__(self, memo: dict[int, object]) -> Grammar:
        return self  # Engines copy a request's parameters; this part is large and immutable.
