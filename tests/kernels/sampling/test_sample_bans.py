"""`allowed_token_ids`, `bad_words`, and the logprobs of the distribution that options leave."""

import numpy as np
import pytest
import torch

import draftgram as dg
from tests.kernels.sampling.tools import (
    GRAMMAR,
    HOST,
    emitted,
    on_all_backends,
    on_fast_backends,
    peaked,
    statuses,
)
from tests.reference import sample as reference

V = 150


def greedy(**options):
    return dg.SamplingParams(temperature=0, **options)


def preferring(backend, first, second):
    return backend.logits(peaked(first, V) + peaked(second, V) / 2)


@on_all_backends
def test_a_bad_word_is_followed_along_each_nodes_own_path(backend):
    sampler = backend.sampler(V)
    sampler.add_request(0, [1], greedy(bad_words=[[4, 5, 6, 7], [9, 6], [3, 5]]), [4])
    # The dead branch would start [9, 6]. The path completes the first word but for its last token.
    tokens, parents = backend.tensor([[4, 9, 5, 6]]), backend.tensor([[-1, 0, 0, 2]])
    tree = dg.DraftTree(tokens, parents, None, backend.tensor([4]))
    logits = preferring(backend, [[5, 6, 6, 7]], [[2, 2, 2, 3]])
    assert emitted(sampler.run(backend.tensor([0]), logits, tree)) == [[5, 6, 3]]
    sampler.copy(0, 1, seed=0)
    out = sampler.run(backend.tensor([1, 0]), preferring(backend, [5, 7], [2, 2]))
    assert emitted(out) == [[2], [7]]


@on_all_backends
def test_bad_words_at_their_limits_and_never_in_the_prompt(backend):
    longest = list(range(64))
    many = [[a, b, 100] for a in range(32) for b in range(42)]
    sampler = backend.sampler(V)
    sampler.add_request(0, [1], greedy(bad_words=[longest, *many]), longest[:-1])
    sampler.add_request(1, [1], greedy(bad_words=[longest, *many]), [31, 41])
    sampler.add_request(2, [31, 41], greedy(bad_words=many[-1:]))
    out = sampler.run(backend.tensor(range(3)), preferring(backend, [63, 100, 100], [2] * 3))
    assert emitted(out) == [[2], [2], [100]]


@on_all_backends
@pytest.mark.parametrize("count", [4, 5, 9, 140])
def test_many_bad_words_that_differ_only_in_their_last_token(backend, count):
    last = np.random.default_rng(count).permutation(max(count + 5, 12))[:count].tolist()
    words = [[7, token] for token in [*last, V - 1]]
    sampler = backend.sampler(V, 1, 1)
    # All tokens are equally likely, so the logprob counts them.
    params = dg.SamplingParams(bad_words=words, top_p=0.999, logprobs=0, logprobs_mode="sampled")
    sampler.add_request(0, [1], params, [7])
    out = sampler.run(backend.tensor([0]), backend.logits(np.zeros((1, V))))
    assert round(np.exp(-out.logprobs.item())) == V - count - 1
    assert int(out.tokens) not in last


@on_all_backends
@pytest.mark.parametrize("output", [[], [0], [2], [3], [2, 2, 2], [1, 0, 2, 0]], ids=str)
def test_bad_words_that_end_alike_ban_by_their_whole_start(backend, output):
    starts = [start for size in (1, 2, 3) for start in np.ndindex(*[3] * size)]
    words = [[*start, 10 + index] for index, start in enumerate(starts)][::-1]
    sampler = backend.sampler(V, 1, 1, max_logprobs=4)
    params = dg.SamplingParams(bad_words=words, logprobs=4, logprobs_mode="sampled")
    sampler.add_request(0, [1], params, output)
    # Each token has a weight of its own, so the total tells which are left.
    logits = np.where(np.arange(V) < 50, np.arange(V) / 20, -9).astype(np.float32)
    out = sampler.run(backend.tensor([0]), backend.logits(logits[None]))
    expected = reference.log_softmax(reference.adjust(logits, params, [1], output))
    assert out.top_tokens[0, 0].tolist() == reference.best_tokens(expected, 4)
    assert out.logprobs.item() == pytest.approx(expected[int(out.tokens)], abs=1e-4)


@on_all_backends
def test_bans_win_over_a_bias_and_meet_the_grammar(backend):
    sampler = backend.sampler(V)
    for slot, options in enumerate(
        [
            {"allowed_token_ids": {2, 9}, "logit_bias": {5: 99.0}},
            {"bad_words": [[5]], "logit_bias": {5: 99.0}},
            {"allowed_token_ids": [5, 9], "grammar": GRAMMAR},
            {"allowed_token_ids": [5], "grammar": GRAMMAR},
        ]
    ):
        sampler.add_request(slot, [1], greedy(**options))
    masks = backend.masks(sampler, {(2, 0): [2, 9], (3, 0): [2, 9]})
    out = sampler.run(backend.tensor(range(4)), preferring(backend, [5] * 4, [2] * 4), masks=masks)
    assert (emitted(out), statuses(out)[3]) == ([[2], [2], [9], []], "BAD_LOGITS")


@on_fast_backends
def test_allowed_token_ids_of_any_size_leave_nothing_for_the_slots_next_request(backend):
    size = 50_000
    sampler, logits = backend.sampler(size, 1, 1), backend.logits(np.arange(size)[None])
    for options, expected in [
        ({"allowed_token_ids": [*range(size - 1)] * 2}, size - 2),
        ({"bad_words": [[token] for token in range(45_000, size)]}, 44_999),
        ({"presence_penalty": 0.1}, size - 1),
    ]:
        sampler.add_request(0, [1], greedy(**options))
        assert emitted(sampler.run(backend.tensor([0]), logits)) == [[expected]]


def test_bans_that_this_sampler_cannot_serve_name_their_field():
    for options, message in [
        ({"allowed_token_ids": [V]}, "allowed_token_ids holds the token id 150"),
        ({"bad_words": [[V, 1]]}, "bad_words holds the token id 150"),
        ({"allowed_token_ids": [3, 149], "bad_words": [[3]]}, "allowed_token_ids holds only"),
    ]:
        with pytest.raises(dg.InputError, match=message):
            HOST.sampler(V, token_count=140).add_request(0, [1], greedy(**options))


@on_all_backends
@pytest.mark.parametrize("tied", [False, True])
def test_sampled_logprobs_are_those_of_what_the_filters_keep(backend, tied):
    options = [
        {"temperature": 0},
        {"temperature": 0.7, "logit_bias": {5: 9.0}},
        {"top_k": 3, "min_p": 0.001},
        {"top_p": 0.9, "temperature": 1.3},
        {"top_p": 0.2, "top_k": 400, "temperature": 3.0},
        {"top_p": 0.0},
        {"top_p": 0.99, "min_p": 0.05},
    ]
    logits = np.random.default_rng(3).normal(size=backend.scaled(50_001, 700)) * 2
    logits = (logits.round(1) if tied else logits).astype(np.float32)
    sampler = backend.sampler(len(logits), max_nodes=1, max_logprobs=4)
    requests = [
        dg.SamplingParams(seed=1, logprobs=4, logprobs_mode="sampled", **option)
        for option in options
    ]
    for slot, params in enumerate(requests):
        sampler.add_request(slot, [1], params)
    out = sampler.run(backend.tensor(range(7)), backend.logits(logits).expand(7, -1))
    for row, params in enumerate(requests):
        probs = reference.probabilities(reference.adjust(logits, params, [1], []), params)
        best = reference.best_tokens(np.where(probs > 0, probs, -np.inf), 4)
        assert out.top_tokens[row, 0].tolist() == best
        found = [out.logprobs[row, 0].item(), *out.top_logprobs[row, 0].tolist()]
        expected = np.append(probs, np.nan)[[int(out.tokens[row]), *best]]
        np.testing.assert_allclose(found, np.log(expected), atol=1e-4)


@on_all_backends
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_top_p_ends_between_the_closest_logits_of_any_type(backend, dtype):
    rising = [torch.tensor(-1, dtype=dtype)]
    while len(rising) < 20:
        rising.append(torch.nextafter(rising[-1], torch.tensor(1, dtype=dtype)))
    values = np.array([*map(float, rising), -0.0, 0.0, 1e-6, -3e4])
    logits = backend.logits(values, dtype)
    sampler = backend.sampler(len(values), max_nodes=1)
    shares = [0.05, 0.15, 0.5, 0.75, 0.99]
    requests = [dg.SamplingParams(top_p=p, logprobs=0, logprobs_mode="sampled") for p in shares]
    for slot, params in enumerate(requests):
        sampler.add_request(slot, [1], params)
    out = sampler.run(backend.tensor(range(5)), logits.expand(5, -1))
    for row, params in enumerate(requests):
        probs = reference.probabilities(logits.double().cpu().numpy(), params)
        expected = np.log(probs[int(out.tokens[row])])
        assert out.logprobs[row].item() == pytest.approx(expected, abs=1e-4)


@on_all_backends
def test_logprobs_end_with_the_row_and_with_the_request_that_wanted_them(backend):
    sampler, slots = backend.sampler(V), backend.tensor([0])
    logits, tree = backend.logits(peaked([[5, 6, 7]], V)), backend.chains([[5, 6]])
    for params, count in [(greedy(logprobs=2, stop_token_ids=[6]), 2), (greedy(), 0)]:
        sampler.add_request(0, [1], params)
        out = sampler.run(slots, logits, tree)
        assert int(out.logprobs.isfinite().sum()) == count
        assert int((out.top_tokens >= 0).sum()) == int(out.top_logprobs.isfinite().sum())
        assert int((out.top_tokens >= 0).sum()) == 2 * count
