"""What a grammar tells the drafter, as plain tensors."""

from __future__ import annotations

from typing import NamedTuple

import torch

JUMP = -1
"""In the place of a hint node's token."""


class GrammarHints(NamedTuple):
    """Per slot, a small tree of continuations that the grammar has been asked about.

    Hint node 0 is the request's state when it had `lengths[slot]` tokens, prompt included. The
    drafter walks the tokens committed since then down the tree, then follows it beside its own.
    Off the tree, or over 128 tokens after node 0, it drafts as if there were no grammar. All
    tensors are int32 and contiguous, on the drafter's device; S is `max_requests`, and H is at
    most 256.
    """

    lengths: torch.Tensor
    """[S]"""
    sizes: torch.Tensor
    """[S] hint nodes in use; 0 where the request has no hints."""
    nodes: torch.Tensor
    """[S, H, 4]: token, parent (-1 at node 0), forced token or -1, row of `masks` or -1.

    The forced token is the tokenizer's first for the text that the grammar forces after the node.
    A jump is `JUMP, parent, target, row`. A token that no child of `parent` holds, but that mask
    allows, leads to the node `target`.
    """
    masks: torch.Tensor
    """[rows, ceil(vocab_size / 32)] bitmasks of the tokens allowed after a node."""
