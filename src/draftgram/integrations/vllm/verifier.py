"""Our sampling kernels, over vLLM's packed logits."""

from __future__ import annotations

import numpy as np
import torch

from draftgram.kernels.tree import DraftTree
from draftgram.sampler.params import SamplingParams
from draftgram.sampler.rows import RowSampler


class Verifier:
    """Knows no stop tokens and no lengths: vLLM's scheduler ends the requests."""

    def __init__(
        self, vocab_size: int, max_requests: int, max_nodes: int, device: torch.device
    ) -> None:
        self._rows = RowSampler(vocab_size, max_requests, max_nodes, device, max_logprobs=0)
        self._nodes = torch.arange(max_nodes, dtype=torch.int32, device=device)
        self._parents = (self._nodes - 1).repeat(max_requests, 1)

    def add(self, slot: int, params: SamplingParams, generated: int) -> None:
        """Without penalties, only the number of earlier tokens matters: it keys the noise."""
        self._rows.add_request(slot, [0], params, np.zeros(generated, np.int64))

    def sample(self, slots: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        """int64 `[B]`, from `[B, V]` logits."""
        return self._rows.run(slots, logits).tokens[:, 0].clamp(min=0).long()

    def verify(
        self, slots: torch.Tensor, logits: torch.Tensor, inputs: torch.Tensor, starts: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns int64 `[B, N]` tokens and int32 `[B]` counts, in tensors of their own.

        `inputs` `[T]` has the token behind each row of `logits`, or -1 for a placeholder.
        `starts` `[B + 1]` bounds each request's rows.
        """
        places = starts[:-1, None] + self._nodes
        tokens = inputs[places.clamp(max=len(inputs) - 1)].int()
        is_node = (places < starts[1:, None]) & ((tokens >= 0) | (self._nodes == 0))
        sizes = is_node.cumprod(1).sum(1, dtype=torch.int32)
        tree = DraftTree(tokens.clamp(min=0), self._parents[: len(slots)], None, sizes)
        out = self._rows.run(slots, logits, tree, row_offsets=starts)
        # vLLM has no way to fail one request, and would wait for ever on one without a token.
        return out.tokens.clamp(min=0).long(), out.counts.clamp(min=1)
