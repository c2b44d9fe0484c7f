"""The draft tree that passes from a drafter to the model and the sampler."""

from __future__ import annotations

from dataclasses import dataclass

import torch


@dataclass(frozen=True, slots=True)
class DraftTree:
    """A batch of trees of candidate tokens.

    Node 0 is the request's last token, with parent -1, and `parents[i] < i`. Draftgram's nodes
    come in falling order of `probs`, so every prefix is the best smaller tree. Past `sizes`,
    `tokens` holds a valid token id, `parents` -1 and `probs` 0.
    """

    tokens: torch.Tensor
    """int32 [B, N]"""
    parents: torch.Tensor
    """int32 [B, N]"""
    probs: torch.Tensor | None
    """float32 [B, N]: the chance that verification reaches the node."""
    sizes: torch.Tensor
    """int32 [B]: nodes in use, the root included. 0 for a padding row or a bad slot."""
