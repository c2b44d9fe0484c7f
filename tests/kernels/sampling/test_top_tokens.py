"""Each row's likeliest tokens, alone and from the pass that verifies."""

import numpy as np
import pytest
import torch

import draftgram as dg
from draftgram.kernels.sampling.top_tokens import top_tokens
from tests.kernels.sampling.tools import (
    GRAMMAR,
    HOST,
    TRITON_SAMPLE,
    emitted,
    on_all_backends,
    on_triton,
    peaked,
)
from tests.reference import sample as reference


def find(backend, logits, count, probs=None):
    if not backend.interpreted:
        return top_tokens(logits, count, probs=probs)
    from draftgram.kernels.triton.sampling.top_tokens import launch_top_tokens

    found = torch.empty(*logits.shape[:2], count, dtype=torch.int32)
    launch_top_tokens(logits, found, probs)
    return found


def assert_best(row, tokens, probs):
    best = reference.best_tokens(row, len(tokens))
    assert tokens.tolist() == best
    expected = np.append(np.exp(reference.log_softmax(row)), 0)[best]
    np.testing.assert_allclose(probs.cpu(), expected, rtol=1e-4)


@on_all_backends
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_top_tokens_of_every_node(backend, dtype):
    values = np.random.default_rng(0).normal(size=(2, 3, 2200)).round(1)
    values[0, 0, 3:] = -np.inf
    values[1, 0, [7, 1031, 2055]] = 9
    logits = backend.logits(values, dtype)[:, :2, :-1]
    probs = torch.empty(2, 2, 5, device=backend.device)
    found = find(backend, logits, 5, probs)
    for place in np.ndindex(2, 2):
        assert_best(logits[place].double().cpu().numpy(), found[place], probs[place])
    assert torch.equal(find(backend, logits[1:], 5), found[1:])


@on_all_backends
@pytest.mark.parametrize("size", [140_000, 140_001])
def test_tied_best_tokens_that_one_lane_holds_come_by_id(backend, size):
    values = np.random.default_rng(0).normal(size=(1, 1, size)).round(1)
    # A lane has four ids in every 1,024, and reads 131,072 ids' worth at a time.
    values[0, 0, [9, 11, 12, 1032, 8200, 131_080, 131_081, size - 1]] = 7
    values[0, 0, 132_107] = 8
    logits, probs = (
        backend.logits(values, torch.float16),
        torch.empty(1, 1, 11, device=backend.device),
    )
    found = find(backend, logits, 11, probs)
    assert_best(logits[0, 0].double().cpu().numpy(), found[0, 0], probs[0, 0])


@on_all_backends
def test_a_broken_row_has_probabilities_of_zero(backend):
    values = np.array([[[0, np.nan, 1], [-np.inf] * 3]])
    probs = torch.ones(1, 2, 2, device=backend.device)
    assert find(backend, backend.logits(values), 2, probs).tolist() == [[[1, 2], [-1, -1]]]
    assert not probs.any()


def test_packed_rows_fill_the_callers_buffers_and_wrong_ones_are_named():
    logits, out = torch.tensor([[0.0, 2, 1]]), torch.empty(1, 2, dtype=torch.int32)
    assert top_tokens(logits, 2, out=out) is out and out.tolist() == [[1, 2]]
    with pytest.raises(dg.InputError, match="probs must have shape"):
        top_tokens(logits, 2, probs=torch.empty(1, 3))


@on_all_backends
@pytest.mark.parametrize("all_rows", [False, True])
def test_verify_guesses_from_the_models_own_logits(backend, all_rows):
    sampler = backend.sampler(300)
    params = dg.SamplingParams(temperature=0, logit_bias={5: 50.0}, grammar=GRAMMAR)
    sampler.add_request(0, [1], params)
    values = np.random.default_rng(0).normal(size=(2, 4, 300)).round(1)
    values[0, 1, 2:] = values[0, 1, 0] = -np.inf
    tree = backend.chains([[5, 9, 9], [5, 9, 9]])
    tree.sizes[0] = 3
    guesses, probs = backend.tensor(np.ones((2, 4, 3))), backend.logits(np.ones((2, 4, 3)))
    out = sampler.run(
        *(backend.tensor([0, -1]), backend.logits(values), tree),
        masks=backend.masks(sampler, {(0, 0): [5], (0, 1): [1]}),
        guesses=guesses,
        guess_probs=probs,
        all_rows=all_rows,
    )
    assert emitted(out) == [[5, 1], []]
    # Node 2 has no mask, node 3 is padding, and so is the second row.
    for row, node in np.ndindex(2, 4):
        if row == 0 and node < 2 + all_rows:
            assert_best(values[row, node], guesses[row, node], probs[row, node])
        else:
            assert (guesses[row, node].tolist(), probs[row, node].tolist()) == ([-1] * 3, [0] * 3)


@on_triton
def test_a_large_batch_reads_only_the_nodes_that_can_still_be_reached(backend, monkeypatch):
    monkeypatch.setattr(f"{TRITON_SAMPLE}.JOBS_WORTH_A_WAVE", 1)
    sampler = backend.sampler(40)
    sampler.add_request(0, [1], dg.SamplingParams(temperature=0))
    tokens, parents = [[0, 5, 6, 7, 8, 4, 9, 9]], [[-1, 0, 0, 1, 1, 3, 3, 4]]
    tree = dg.DraftTree(backend.tensor(tokens), backend.tensor(parents), None, backend.tensor([8]))
    logits = backend.logits(peaked([[5, 7, 9, 9, 9, 9, 3, 9]], 40))
    guesses = backend.tensor(np.zeros((1, 8, 1)))
    out = sampler.run(backend.tensor([0]), logits, tree, guesses=guesses)
    assert emitted(out) == [[5, 7, 9, 3]]
    # Node 5 is off the path, but in the same wave as its parent.
    assert (guesses.flatten() >= 0).nonzero().flatten().tolist() == [0, 1, 3, 5, 6]
    # The benchmark counts what the kernels do.
    from perf.benchmarks.verify_rows import rows_read, waves

    assert rows_read(parents[0], {1, 3, 6}, waves(1, 8)) == 5


def test_wrong_guess_buffers_are_named():
    sampler, slots, logits = HOST.sampler(9), HOST.tensor([0]), torch.zeros(1, 9)
    guesses = torch.zeros(1, 1, 2, dtype=torch.int32)
    for buffers, message in [
        ({"guesses": guesses[0]}, "guesses must have shape"),
        ({"guesses": guesses[..., :0]}, "number of guesses"),
        ({"guesses": guesses, "guess_probs": torch.zeros(1, 1, 3)}, "guess_probs must have shape"),
        ({"guess_probs": torch.zeros(1, 1, 2)}, "guess_probs needs guesses"),
    ]:
        with pytest.raises(dg.InputError, match=message):
            sampler.run(slots, logits, **buffers)
