"""Rows are read 8 or 16 bytes at a time where their address and length allow it."""

import numpy as np
import pytest
import torch

import draftgram as dg
from tests.kernels.sampling.tools import emitted, on_all_backends
from tests.reference import sample as reference

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


@on_all_backends
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("token_count", "length", "offset"),
    [(384, 384, 0), (381, 384, 0), (381, 381, 0), (386, 392, 4), (384, 384, 1)],
)
def test_nothing_around_a_rows_tokens_is_taken_for_one(backend, dtype, token_count, length, offset):
    values = np.full(offset + length + 8, np.nan)
    values[offset : offset + token_count] = np.random.default_rng(0).normal(size=token_count)
    values[offset + token_count - 1] = 3
    logits = backend.logits(values, dtype)[offset : offset + length]
    known = logits[:token_count].double().cpu().numpy()

    sampler = backend.sampler(length, 2, 1, token_count=token_count, max_logprobs=0)
    requests = [
        dg.SamplingParams(seed=1, logprobs=0, logprobs_mode="sampled", **options)
        for options in ({"top_p": 0.7}, {"top_k": 9, "repetition_penalty": 1.1})
    ]
    for slot, params in enumerate(requests):
        sampler.add_request(slot, [token_count - 1], params)
    out = sampler.run(backend.tensor([0, 1]), logits.expand(2, -1))
    for row, params in enumerate(requests):
        adjusted = reference.adjust(known, params, [token_count - 1], [])
        token = reference.choose(adjusted, params, 0)
        assert emitted(out)[row] == [token]
        expected = np.log(reference.probabilities(adjusted, params)[token])
        assert out.logprobs[row, 0].item() == pytest.approx(expected, abs=1e-4)


@on_all_backends
def test_drafts_with_neighbouring_ids_are_counted_apart(backend):
    sampler = backend.sampler(12, 1, 16)
    params = dg.SamplingParams(temperature=0, frequency_penalty=1.0)
    logits = np.array([0, 0, 0, 12.2, 13.4, 11.6, 12.8, 13.1, 12.3, 0, 0, 0])
    expected, _ = reference.decode(lambda _: logits, None, params, [1], 16)
    sampler.add_request(0, [1], params)
    given = backend.logits(logits).expand(1, 16, -1)
    out = sampler.run(backend.tensor([0]), given, backend.chains([expected[:-1]]))
    assert emitted(out) == [expected]


@on_all_backends
def test_the_first_of_equal_siblings_counts_anywhere_in_a_wide_tree(backend):
    sampler = backend.sampler(40, 1, 34)
    sampler.add_request(0, [1], dg.SamplingParams(temperature=0, logprobs=0))
    tokens = [0, *range(1, 33), 17]
    parents = backend.tensor([[-1] + [0] * 33])
    tree = dg.DraftTree(backend.tensor([tokens]), parents, None, backend.tensor([34]))
    logits = np.zeros((1, 34, 40))
    logits[0, 0, 17] = logits[0, 17, 5] = 50
    out = sampler.run(backend.tensor([0]), backend.logits(logits), tree)
    assert (emitted(out), out.nodes[0, :2].tolist()) == ([[17, 5]], [0, 17])
    assert out.logprobs[0, :2].tolist() == pytest.approx([0, 0], abs=1e-6)
