"""The shape, size and probabilities of proposed trees."""

import numpy as np
import pytest
import torch

import draftgram as dg
from draftgram.kernels.drafting.state import TUNING, download
from draftgram.kernels.runtime import module
from draftgram.replay.players import DrafterPlayer
from draftgram.replay.run import Replay
from draftgram.replay.trace import Conversation, Request
from tests.drafter.tools import (
    VOCAB,
    best_path,
    commit,
    ints,
    natural_text,
    propose,
    respond,
    small_drafter,
    unique_text,
)


def busy_drafter(device, **options):
    rng = np.random.default_rng(0)
    drafter = small_drafter(device, **options)
    drafter.corpora.add("docs", [natural_text(rng, 500)])
    for slot in range(drafter.max_requests):
        drafter.add_request(slot, natural_text(rng, 100))
    commit(drafter, {slot: natural_text(rng, 30) for slot in range(drafter.max_requests)})
    return drafter


@pytest.mark.parametrize("chain", [False, True])
def test_trees_of_every_width_come_best_first(device, chain):
    drafter = busy_drafter(device, max_nodes=64, chain=chain)
    for width in range(1, 65):
        for nodes in propose(drafter, [0, 1, 2, 3], width=width):
            _, parents, probs = zip(*nodes, strict=True)
            assert all(0 <= parent < node for node, parent in enumerate(parents) if node)
            assert probs[0] == 1 and list(probs) == sorted(probs, reverse=True)
            assert len({node[:2] for node in nodes}) == len(nodes)
            if chain:
                assert list(parents) == list(range(-1, len(nodes) - 1))
                assert min(width, 4) <= len(nodes) <= width
            else:
                assert len(nodes) == width
    sizes = ints(drafter, [5, -3, 99, 1], torch.int64)
    expected = [propose(drafter, [slot], width=w)[0] for slot, w in enumerate((5, 1, 64, 1))]
    assert propose(drafter, [0, 1, 2, 3], sizes=sizes) == expected


@pytest.mark.parametrize("source", ["context", "history", "corpus", "corpus twice", "prediction"])
def test_a_sure_copy_fills_the_widest_chain(device, source):
    drafter, text = small_drafter(device, max_nodes=64, chain=True), unique_text(100)
    if source == "history":
        respond(drafter, text)
    if source.startswith("corpus"):
        drafter.corpora.add("docs", [text] * len(source.split()))
    prompt = text * (source == "context") + text[:20]
    drafter.add_request(0, prompt, prediction=text[20:] * (source == "prediction"))
    assert best_path(drafter, 0) == text[20:83]


def test_a_batch_equals_its_rows_alone(device):
    drafter = busy_drafter(device)
    alone = [propose(drafter, [slot])[0] for slot in range(4)]
    assert propose(drafter, [2, -1, 0, -1]) == [alone[2], [], alone[0], []]


def test_padding_holds_valid_tokens_and_no_probability(device):
    drafter = busy_drafter(device)
    tree = drafter.propose(ints(drafter, [0, -1, 1]), budget=7)
    padding = torch.arange(16, device=device) >= tree.sizes[:, None]
    assert tree.sizes.sum() == 7
    assert tree.tokens.min() >= 0 and tree.tokens.max() < VOCAB
    assert (tree.parents[padding] == -1).all() and (tree.probs[padding] == 0).all()


def test_out_receives_the_tree_and_survives_the_next_call(device):
    drafter = busy_drafter(device)
    out = dg.DraftTree.empty(4, 5, device=device)
    expected = drafter.propose(ints(drafter, [1, 0]), width=5).tokens.clone()
    tree = drafter.propose(ints(drafter, [1, 0]), out=out)
    drafter.propose(ints(drafter, [2, 3]))
    assert torch.equal(tree.tokens, expected) and torch.equal(out.tokens[:2], expected)


def test_drafts_shrink_with_load_down_to_none(device):
    drafter = busy_drafter(device, max_requests=64)
    # Bound by memory up to 32 tokens, and by arithmetic from there.
    curve = dg.CostCurve([1, 32, 1024], [0.01, 0.01, 0.32])
    sizes, widths = [], []
    for rows in (1, 8, 64):
        slots = ints(drafter, list(range(rows)))
        widths.append(curve.best_width(drafter.propose(slots)))
        sizes.append(drafter.propose(slots, cost=curve).sizes.float().mean().item())
    assert sizes == widths == [16, 4, 1]


def test_a_cost_curve_interpolates_and_extends():
    assert dg.CostCurve([8, 2], [4.0, 1.0])([1, 2, 4, 10]).tolist() == [1, 1, 2, 5]
    assert dg.CostCurve([2], [1.0])([6]).tolist() == [3]


@pytest.mark.parametrize(
    ("tokens", "seconds"),
    [([], []), ([1], [1, 2]), ([1, 1], [1, 2]), ([1], [0]), ([1], [np.nan]), ("a", "b")],
)
def test_a_bad_cost_curve_is_refused(tokens, seconds):
    with pytest.raises(dg.InputError, match=r"tokens|seconds"):
        dg.CostCurve(tokens, seconds)


def conversations_unlike_any_language(count):
    """The next token follows from the one before the last, nine times in ten."""
    rng = np.random.default_rng(1)
    rule = np.roll(range(97), 30).tolist()
    for _ in range(count):
        text = rng.integers(97, size=2).tolist()
        while len(text) < 200:
            text.append(rule[text[-2]] if rng.random() < 0.9 else int(rng.integers(97)))
        yield Conversation([Request(np.array(text[:2]), text[2:])], None)


def test_probabilities_learn_to_mean_what_they_say(device):
    drafter = small_drafter(device, max_requests=8)
    conversations = list(conversations_unlike_any_language(200))
    Replay(DrafterPlayer(drafter), conversations[:100], 8).run()
    player = DrafterPlayer(drafter, calibrates=True)
    replay = Replay(player, conversations[100:], 8).run()
    assert player.predicted_tokens == pytest.approx(replay.tokens, rel=0.03)
    drafts, predicted, accepted = player.calibration[:, player.calibration[0] > 1000]
    assert accepted / drafts == pytest.approx(predicted / drafts, abs=0.05)


def test_an_engine_that_cuts_trees_short_does_not_skew_their_probabilities(device):
    discounts = []
    for tokens_a_step in (1, 8):
        drafter = small_drafter(device, max_nodes=8, chain=True, max_context=2000)
        drafter.add_request(0, list(range(40)) * 2)
        for start in range(0, 200 * tokens_a_step, tokens_a_step):
            propose(drafter, [0])
            commit(drafter, {0: [(start + i) % 40 for i in range(tokens_a_step)]})
        discounts.append(download(drafter._state.tuning, TUNING)["discount"])
    assert discounts == pytest.approx([1, 1], abs=0.01)


def test_replicas_agree_to_the_bit_whatever_their_threads(device):
    threads, states = torch.get_num_threads(), []
    try:
        for count in (1, 2):
            torch.set_num_threads(count)
            drafter = small_drafter(device, max_requests=40, history_bytes=1 << 15)
            player = DrafterPlayer(drafter, nodes_per_request=5)
            Replay(player, conversations_unlike_any_language(40), 40).run()
            states.append((drafter.totals(), drafter._network.weights.tolist(), drafter.stats()))
    finally:
        torch.set_num_threads(threads)
    assert states[0] == states[1]


def test_no_step_builds_or_loads_anything(device, monkeypatch):
    drafter = busy_drafter(device, max_requests=9)
    monkeypatch.setattr(module, "_load", None)
    for rows in (9, 1, 5):
        trees = propose(drafter, list(range(rows)), width=rows, budget=20)
        commit(drafter, {slot: [1] * rows for slot in range(rows)})
        assert len(trees) == rows
