"""torch's and FlashInfer's samplers, which sample every row that they are given."""

from __future__ import annotations

import importlib.util
from functools import partial

import torch

import draftgram as dg
from perf.gpu.cold_timer import Run


def torch_sample(logits: torch.Tensor, params: dg.SamplingParams) -> torch.Tensor:
    """Sort, softmax and multinomial. Options that need no sort get none."""
    if params.temperature == 0:
        return logits.argmax(-1)
    if params.top_p == 1 and params.top_k:
        values, ids = logits.float().topk(params.top_k, sorted=False)
        return ids.gather(1, _multinomial(values.softmax(-1)))
    if params.top_p == 1:
        probs = logits.float().softmax(-1)
        if params.min_p:
            probs = probs.masked_fill(probs < params.min_p * probs.amax(-1, keepdim=True), 0)
        return _multinomial(probs)
    values, ids = logits.float().sort(descending=True)
    probs = values[:, : params.top_k or None].softmax(-1)
    return ids.gather(
        1, _multinomial(probs.masked_fill(probs.cumsum(-1) - probs > params.top_p, 0))
    )


def _multinomial(probs: torch.Tensor) -> torch.Tensor:
    if probs.is_cuda:  # what torch.multinomial does, without the checks that a graph may not hold
        return (probs / torch.empty_like(probs).exponential_()).argmax(-1, keepdim=True)
    return torch.multinomial(probs, 1)


def sampling_peers(logits: torch.Tensor, params: dg.SamplingParams) -> dict[str, Run]:
    """Each samples every row of [rows, vocabulary] logits."""
    peers: dict[str, Run] = {"torch": partial(torch_sample, logits, params)}
    if logits.is_cuda and params.temperature and importlib.util.find_spec("flashinfer"):
        peers["flashinfer"] = partial(_flashinfer_sample, logits, params)
    return peers


def _flashinfer_sample(logits: torch.Tensor, params: dg.SamplingParams) -> torch.Tensor:
    from flashinfer import sampling  # Here, where a failure only skips this peer.

    if params.top_k:
        return sampling.top_k_top_p_sampling_from_logits(logits, params.top_k, params.top_p)
    if params.top_p == 1 and not params.min_p:
        return sampling.sampling_from_logits(logits)
    probs = logits.softmax(-1, dtype=torch.float32)
    if params.top_p < 1:
        return sampling.top_p_sampling_from_probs(probs, params.top_p)
    return sampling.min_p_sampling_from_probs(probs, params.min_p)
