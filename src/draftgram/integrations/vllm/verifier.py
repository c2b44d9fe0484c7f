"""Our sampling kernels, over vLLM's packed logits."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from draftgram.integrations.serving.drafting import Drafting
from draftgram.kernels.errors import InputError
from draftgram.kernels.tree import DraftTree
from draftgram.sampler.params import SamplingParams


def take_options(
    theirs: Any, vocab_size: int, *, logprobs_are_processed: bool, has_processors: bool
) -> SamplingParams:
    """Moves what our kernels can do out of a copy of vLLM's parameters, and returns it as ours.

    vLLM copies the whole batch's logits as soon as one request leaves it anything to do.
    """
    wants_logprobs = theirs.logprobs is not None or theirs.logprob_token_ids
    if logprobs_are_processed and wants_logprobs:
        # vLLM reports on the logits as it has processed them, so it keeps every option.
        return SamplingParams(temperature=1 if theirs.temperature else 0)
    ours = SamplingParams(top_k=min(theirs.top_k, vocab_size), top_p=theirs.top_p)
    theirs.top_k, theirs.top_p = 0, 1.0
    if theirs.temperature and theirs.min_p and ours.top_p < 1:
        # vLLM applies min-p before top-p, and we after. Its order gives other odds.
        return ours
    ours = replace(ours, temperature=theirs.temperature, min_p=theirs.min_p)
    theirs.temperature, theirs.min_p = 1.0, 0.0
    # A thinking budget overrules the bans, and a custom processor may, so they must come first.
    if not has_processors and theirs.thinking_token_budget is None:
        # Bans beyond our limits stay vLLM's.
        with suppress(InputError):
            ours = replace(
                ours,
                allowed_token_ids=theirs.allowed_token_ids or None,
                bad_words=theirs._bad_words_token_ids or (),
            )
            theirs.allowed_token_ids = theirs._bad_words_token_ids = None
    return ours


class Verifier:
    """Knows no stop tokens and no lengths: vLLM's scheduler ends the requests."""

    def __init__(self, drafting: Drafting) -> None:
        assert drafting.sampler is not None
        self._drafting, self._sampler = drafting, drafting.sampler
        # Beside a zero of this type, `maximum` also widens the tokens, in the same launch.
        self._zero = torch.zeros(1, dtype=torch.int64, device=self._sampler.device)

    def sample(self, slots: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        """int64 `[B, 1]`, from `[B, V]` logits."""
        return torch.maximum(self._sampler.sample(slots, logits).tokens, self._zero)

    def verify(
        self,
        slots: torch.Tensor,
        chains: DraftTree,
        logits: torch.Tensor,
        starts: torch.Tensor,
        is_whole_batch: bool = True,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns int64 `[B, N]` tokens and int32 `[B]` counts, in tensors of their own.

        A placeholder, which vLLM writes as token -1, is never accepted.
        """
        parents = torch.where(chains.tokens < 0, -1, chains.parents)
        chains = DraftTree(chains.tokens, parents, None, chains.sizes)
        out = self._drafting.verify(slots, chains, logits, starts, is_whole_batch=is_whole_batch)
        # vLLM has no way to fail one request, and would wait for ever on one without a token.
        return torch.maximum(out.tokens, self._zero), out.counts.clamp(min=1)
