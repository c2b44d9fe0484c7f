"""Drafts, asks the grammars about the drafts, and drafts again."""

from __future__ import annotations

from collections.abc import Callable
from itertools import count

from draftgram.kernels.tree import DraftTree


def propose_refined(
    propose: Callable[[], DraftTree],
    refine: Callable[[DraftTree], bool],
    rounds: int | None = None,
) -> DraftTree:
    """`refine` adds a tree's nodes to the hints that `propose` reads, and says if any were new."""
    tree = propose()
    for _ in count() if rounds is None else range(rounds):
        if not refine(tree):
            break
        tree = propose()
    return tree
