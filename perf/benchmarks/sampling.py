"""Times `verify`, `sample` and `top_tokens` beside their peers.

python -m perf.benchmarks.sampling [--device cuda] [--quick] [--out FILE]
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch

import draftgram as dg
from perf.benchmarks.cases import Case, dtype_name, run_cases
from perf.peers.roster import OURS
from perf.peers.samplers import sampling_peers
from perf.peers.vllm_verifier import VllmVerifier

VOCAB = 128_256
NODES = 16
ACCEPTED = 2
"""Drafts accepted in a typical verify. The host's time grows with them, so all 15 are timed too."""
GUESSES = 8
MAX_SORTED_ROWS = 512
"""Beyond this, the peers that sort every row would take tens of gigabytes."""

OPTIONS = {
    "greedy": {"temperature": 0.0},
    "temperature": {},
    "top-p": {"top_p": 0.9},
    "top-k+top-p": {"top_k": 50, "top_p": 0.9},
}
HARD_OPTIONS = {
    "top-k 1,000": {"top_k": 1000},
    "top-k 64,000+top-p": {"top_k": 64_000, "top_p": 0.9},
    "top-p 0.05": {"top_p": 0.05},
    "min-p": {"min_p": 0.1},
}
"""Settings that keep many tokens or refuse many draws, where a sampler is apt to have a cliff."""


def make_logits(shape: str, rows: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """`flat` is unit noise: most tokens are in top-p. `peaked` has Zipf's law in random order."""
    generator = torch.Generator(device).manual_seed(0)
    noise = torch.randn(rows, VOCAB, generator=generator, device=device)
    if shape == "flat":
        return noise.to(dtype)
    ranks = torch.randperm(VOCAB, generator=generator, device=device) + 1
    return (noise / 2 - 1.5 * ranks.log()).to(dtype)


def sampling_case(
    device: torch.device,
    batch: int,
    option: str,
    shape: str,
    dtype: torch.dtype,
    accepted: int | None = None,
) -> Case:
    """Times `sample`, or with `accepted` the verification of a chain with so many right drafts."""
    params = dg.SamplingParams(seed=0, **(OPTIONS | HARD_OPTIONS)[option])
    nodes = 1 if accepted is None else NODES
    rows = make_logits(shape, batch * nodes, dtype, device)
    logits, slots = rows.view(batch, nodes, VOCAB), torch.arange(batch, device=device)
    sampler = dg.Sampler(VOCAB, max_requests=batch, max_nodes=nodes, device=device)
    seeds = np.random.default_rng(0)

    def admit(seed: int) -> None:
        for slot in range(batch):
            seeded = dg.SamplingParams(seed=seed + slot, **(OPTIONS | HARD_OPTIONS)[option])
            sampler.add_request(slot, [0], seeded)

    labels = {"batch": batch, "options": option, "logits": shape, "dtype": dtype_name(dtype)}
    if accepted is None:
        admit(0)
        runs = {OURS: partial(sampler.sample, slots, rows)}
        return Case({"kernel": "sample", **labels}, runs | sampling_peers(rows, params))

    tokens = torch.zeros(batch, nodes, dtype=torch.int32, device=device)
    parents = torch.arange(-1, nodes - 1, device=device).expand(batch, -1)
    tree = dg.DraftTree(tokens, parents, None, torch.full_like(slots, nodes))

    def draft_the_truth() -> None:
        """Drafts are right at one position only, and a call moves on: each needs new requests."""
        seed = int(seeds.integers(2**62))
        admit(seed)
        for node in range(accepted):
            tokens[:, node + 1] = sampler.sample(slots, logits[:, node]).tokens[:, 0]
        admit(seed)

    runs = {OURS: partial(sampler.verify, slots, tree, logits)}
    if device.type == "cuda":
        runs["vllm"] = VllmVerifier(tokens, logits, params)
    if len(rows) <= MAX_SORTED_ROWS:
        runs |= sampling_peers(rows, params)
    admit(0)
    return Case({"kernel": "verify", **labels, "accepted": accepted}, runs, draft_the_truth)


def top_tokens_case(device: torch.device, batch: int, dtype: torch.dtype) -> Case:
    logits = make_logits("peaked", batch * NODES, dtype, device).view(batch, NODES, VOCAB)
    probs = torch.empty(batch, NODES, GUESSES, device=device)
    tokens = torch.empty_like(probs, dtype=torch.int32)
    runs = {
        OURS: partial(dg.top_tokens, logits, GUESSES, out=tokens, probs=probs),
        "torch": lambda: logits.softmax(-1, dtype=torch.float32).topk(GUESSES),
    }
    labels = {"kernel": "top_tokens", "batch": batch, "k": GUESSES, "dtype": dtype_name(dtype)}
    return Case(labels, runs)


def headline_cases(device: torch.device, dtype: torch.dtype) -> Iterator[Case]:
    batch, *larger = (32, 256) if device.type == "cuda" else (1,)
    yield sampling_case(device, batch, "top-k+top-p", "flat", dtype, ACCEPTED)
    for size in (batch, *larger):
        for option in ("top-k+top-p", "greedy"):
            yield sampling_case(device, size, option, "peaked", dtype, ACCEPTED)
    yield top_tokens_case(device, batch, dtype)


def cases(device: torch.device, quick: bool) -> Iterator[Case]:
    cuda = device.type == "cuda"
    usual = torch.bfloat16 if cuda else torch.float32
    # First alone, so that these figures are kept however long a peer takes to compile.
    yield from map(Case.without_peers, headline_cases(device, usual))
    yield from headline_cases(device, usual)
    for option in ("top-k+top-p", "top-p") if quick else OPTIONS:
        for shape in ("peaked", "flat") if "top" in option else ("peaked",):
            for batch in [1] if quick else [1, 32, 256] if cuda else [1, 32]:
                yield sampling_case(device, batch, option, shape, usual)
            for batch in [1, 32] if cuda else [1]:
                for dtype in [usual] if quick else [torch.float32, torch.bfloat16]:
                    yield sampling_case(device, batch, option, shape, dtype, ACCEPTED)
            if not cuda:
                yield sampling_case(device, 1, option, shape, usual, NODES - 1)
    for option in ("top-k 1,000",) if quick else HARD_OPTIONS:
        for shape in ("peaked", "flat"):
            yield sampling_case(device, 32 if cuda else 1, option, shape, usual)


if __name__ == "__main__":
    run_cases(cases, __doc__)
