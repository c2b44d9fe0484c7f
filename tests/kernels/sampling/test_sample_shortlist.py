"""A small top-k is drawn from a list of 256 tokens, or from the whole row if they do not fit."""

import numpy as np
import pytest

import draftgram as dg
from tests.kernels.sampling.tools import GRAMMAR, on_all_backends
from tests.reference import sample as reference

V = 33_000
"""Just over 256 blocks, so that some lanes have two."""


def noise():
    return np.random.default_rng(0).normal(size=V).astype(np.float32)


def tied_at_fifth(count):
    """A row in which top_k=5 keeps `count` tokens."""
    logits, ids = noise(), np.random.default_rng(1).permutation(V)
    logits[ids[:count]] = 6
    logits[ids[:4]] = 6.5
    return logits


def assert_draws_as_reference(backend, logits, options, allowed=None):
    """The sampled logprob tells whether exactly the right tokens were kept."""
    count = backend.scaled(40, 2)
    sampler = backend.sampler(V, count, 1, max_logprobs=0)
    options = {**options, "logprobs": 0, "logprobs_mode": "sampled"}
    masks = legal = None
    if allowed is not None:
        options["grammar"], legal = GRAMMAR, np.isin(np.arange(V), allowed)
        masks = backend.masks(sampler, {(slot, 0): allowed for slot in range(count)})
    requests = [dg.SamplingParams(seed=seed, **options) for seed in range(count)]
    for slot, params in enumerate(requests):
        sampler.add_request(slot, range(0, V, 3), params)
    given = backend.logits(logits).expand(count, -1)
    out = sampler.run(backend.tensor(range(count)), given, masks=masks)

    values = reference.adjust(logits, requests[0], range(0, V, 3), [], legal)
    tokens = [reference.choose(values, params, 0) for params in requests]
    assert out.tokens[:, 0].tolist() == tokens
    expected = np.log(reference.probabilities(values, requests[0])[tokens])
    np.testing.assert_allclose(out.logprobs[:, 0].cpu(), expected, atol=1e-4)


@on_all_backends
@pytest.mark.parametrize("k", [1, 128, 129])
def test_either_side_of_the_largest_listed_k(backend, k):
    assert_draws_as_reference(backend, noise(), {"top_k": k})


@on_all_backends
@pytest.mark.parametrize("count", [255, 256, 257, 2000])
def test_ties_that_fill_the_list_or_overflow_it(backend, count):
    assert_draws_as_reference(backend, tied_at_fifth(count), {"top_k": 5})


@on_all_backends
@pytest.mark.parametrize("shape", ["crowded", "falling", "rising"])
def test_best_tokens_that_share_a_few_blocks(backend, shape):
    logits = {
        "crowded": noise() + 6 * (np.arange(V) < 700),
        "falling": -np.sort(noise()),
        "rising": np.sort(noise()),
    }[shape]
    assert_draws_as_reference(backend, logits.astype(np.float32), {"top_k": 50, "top_p": 0.8})


@on_all_backends
@pytest.mark.parametrize(
    "options", [{"top_p": 0.1}, {"min_p": 0.6}, {"top_p": 0.5, "repetition_penalty": 1.2}], ids=str
)
def test_refused_draws_weigh_the_blocks_again(backend, options):
    logits = noise() + np.float32(3) * (np.arange(V) < 400)
    assert_draws_as_reference(backend, logits, {"top_k": 60, **options})


@on_all_backends
def test_draws_after_a_refusal_use_the_masses_that_are_left(backend):
    """Top-p refuses most draws here, and the refusals shift the blocks' shares."""
    logits = (0.3 * (noise()[:1024] + (np.arange(1024) < 128))).astype(np.float32)
    requests = [dg.SamplingParams(seed=seed, top_k=100, top_p=0.2) for seed in range(6)]
    sampler = backend.sampler(len(logits), len(requests), 1)
    for slot, params in enumerate(requests):
        sampler.add_request(slot, [0], params)
    out = sampler.run(backend.tensor(range(6)), backend.logits(logits).expand(6, -1))
    assert out.tokens[:, 0].tolist() == [reference.choose(logits, params, 0) for params in requests]


@on_all_backends
@pytest.mark.parametrize("allowed", [[0], [0, 1, V - 1], list(range(300))], ids=len)
def test_a_mask_that_leaves_fewer_blocks_than_k(backend, allowed):
    assert_draws_as_reference(backend, noise(), {"top_k": 20}, allowed)
