"""Reads an engine's chains of drafts, side by side or packed end to end, as a `DraftTree`."""

from __future__ import annotations

import torch

from draftgram.kernels.tree import DraftTree


class ChainReader:
    def __init__(self, max_requests: int, width: int, device: torch.device) -> None:
        self.width = width
        self._nodes = torch.arange(width, dtype=torch.int32, device=device)
        self._parents = (self._nodes - 1).repeat(max_requests, 1)
        self._sizes = self._nodes.new_full((max_requests,), width)
        self._shapes: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def full(self, tokens: torch.Tensor, probs: torch.Tensor | None = None) -> DraftTree:
        """Chains that all have the whole width. It launches nothing."""
        rows = tokens.shape[0]
        if rows not in self._shapes:
            self._shapes[rows] = self._parents[:rows], self._sizes[:rows]
        parents, sizes = self._shapes[rows]
        return DraftTree(tokens, parents, probs, sizes)

    def unpack(
        self, inputs: torch.Tensor, starts: torch.Tensor
    ) -> tuple[DraftTree, torch.Tensor | None]:
        """Returns the chains, and each node's place in `inputs` unless all chains are full.

        `inputs` `[T]` has the token behind each row of logits, and `starts` `[B + 1]` bounds each
        request's rows.
        """
        rows, total = starts.shape[0] - 1, inputs.shape[0]
        if total == rows * self.width:
            return self.full(inputs.view(rows, self.width)), None
        places = (starts[:-1, None] + self._nodes).clamp_(max=total - 1)
        return DraftTree(inputs[places], self._parents[:rows], None, starts.diff()), places
