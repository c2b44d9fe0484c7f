"""What a grammar tells the drafter, as plain tensors."""

from __future__ import annotations

from typing import NamedTuple

import torch


class GrammarHints(NamedTuple):
    """Per slot, a small tree of continuations that the grammar has been asked about.

    Hint node 0 is the request's state when it had `lengths[slot]` tokens, prompt included. The
    drafter walks the tokens committed since then down the tree, then follows it beside its own.
    Off the tree it drafts as if there were no grammar. All tensors are int32 and contiguous, on
    the drafter's device; S is `max_requests` and H is at most 256.
    """

    lengths: torch.Tensor
    """[S]"""
    sizes: torch.Tensor
    """[S] hint nodes in use; 0 where the request has no hints."""
    nodes: torch.Tensor
    """[S, H, 4]: token, parent (-1 at node 0), forced token or -1, row of `masks` or -1.

    The forced token is the tokenizer's first for the text that the grammar forces after the node.
    """
    masks: torch.Tensor
    """[rows, ceil(vocab_size / 32)] bitmasks of the tokens allowed after a node."""
