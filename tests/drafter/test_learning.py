"""No traffic leaves the drafter worse for long, and small inputs are ranked with sense."""

import numpy as np
import pytest
import torch

import draftgram as dg
from draftgram.replay.players import DrafterPlayer
from draftgram.replay.run import Replay
from draftgram.replay.trace import Conversation, Request
from tests.drafter.tools import (
    VOCAB,
    best_path,
    commit,
    drafted,
    ints,
    natural_text,
    propose,
    respond,
    small_drafter,
    unique_text,
)

ROWS = 8


def play(drafter, texts, prompt_length, **options):
    """Returns tokens per step, and the share of them that `probs` promised."""
    requests = [Request(np.array(t[:prompt_length]), t[prompt_length:]) for t in texts]
    player = DrafterPlayer(drafter, **options)
    replay = Replay(player, [Conversation([request], None) for request in requests], ROWS).run()
    return replay.tokens_per_step, player.predicted_tokens / replay.tokens


def flood(drafter, texts, steps, tokens_a_step):
    """Commits the texts' ends in even pieces, which is far quicker than a replay."""
    slots, counts = ints(drafter, list(range(ROWS))), ints(drafter, [tokens_a_step] * ROWS)
    start = texts.shape[1] - steps * tokens_a_step
    for slot, text in enumerate(texts):
        drafter.add_request(slot, text[:start], namespace="flood")
    for piece in ints(drafter, texts[:, start:]).split(tokens_a_step, 1):
        drafter.propose(slots)
        drafter.commit(slots, piece, counts)


def test_phases_of_odd_traffic_leave_it_as_good_as_a_fresh_one(device):
    rng = np.random.default_rng(0)
    fresh, used = (small_drafter(device, max_requests=ROWS, max_context=4096) for _ in range(2))

    def ordinary(count):
        return [natural_text(rng, 300, alphabet=VOCAB) for _ in range(count)]

    def noise(length):
        return rng.integers(VOCAB, size=(ROWS, length))

    phases = {
        "looping": lambda: flood(used, np.tile(noise(1), 1605), 100, 16),
        "copying": lambda: flood(used, np.tile(noise(1600), 2), 100, 16),
        "random": lambda: flood(used, noise(105), 100, 1),
        "ordinary": lambda: play(used, ordinary(ROWS), 100, history=False),
    }
    for name, times in [
        ("looping", 6),
        ("ordinary", 1),
        ("copying", 6),
        ("random", 6),
        ("looping", 2),
    ]:
        for _ in range(times):
            phases[name]()
    texts = ordinary(120)
    (expected, _), (gained, promised) = play(fresh, texts, 100), play(used, texts, 100)
    assert gained >= 0.985 * expected
    assert promised == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("stem_length", [1, 3, 10, 30])
@pytest.mark.parametrize("times", [2, 3, 10])
def test_the_commoner_and_later_continuation_comes_first(device, stem_length, times):
    drafter, stem = small_drafter(device, max_nodes=2), list(range(100, 100 + stem_length))
    for ending in [500] + [600] * times:
        respond(drafter, [*stem, ending, 2])
    drafter.add_request(0, [0, *stem])
    assert best_path(drafter, 0) == [600]


@pytest.mark.parametrize("length", [2, 3, 5, 20])
def test_corpora_that_match_the_whole_context_beat_mere_guesses(device, length):
    drafter, context = small_drafter(device, max_nodes=4), list(range(100, 100 + length))
    for name, ending in (("one", [80, 81]), ("two", [90, 91])):
        drafter.corpora.add(name, [context + ending])
    drafter.add_request(0, context)
    assert {80, 90} <= drafted(drafter, 0)


def test_a_pipelined_engine_teaches_it_too(device):
    drafter = small_drafter(device, max_requests=16)
    before = drafter._network.weights.clone()
    for slot in (0, 8):
        drafter.add_request(slot, [1, 2, 3, 1])
    propose(drafter, [0])
    for waiting, answered in ((8, 0), (0, 8)):
        propose(drafter, [waiting])
        commit(drafter, {answered: [3]})
    assert not torch.equal(drafter._network.weights, before)


@pytest.mark.parametrize("owns_tokens", [True, False])
def test_a_late_update_survives_its_slot_and_takes_nothing_from_the_next_request(
    device, owns_tokens
):
    text, secret = unique_text(80)[:40], unique_text(80)[40:]
    buffer = None if owns_tokens else torch.zeros(4, 512, dtype=torch.int32, device=device)
    drafter = small_drafter(device, token_buffer=buffer)

    def admit(slot, tokens, length, **options):
        if owns_tokens:
            return drafter.add_request(slot, tokens[:length], **options)
        buffer[slot, : len(tokens)] = ints(drafter, tokens)
        return drafter.attach_request(slot, length, **options)

    def step(slot, tokens):
        propose(drafter, [slot])
        given = ints(drafter, [tokens]) if owns_tokens else None
        drafter.commit(ints(drafter, [slot]), given, ints(drafter, [len(tokens)]))

    admit(0, text, 25)
    step(0, text[25:])
    admit(0, secret, 39, namespace="other")
    step(0, secret[39:])
    admit(1, text, 26)
    assert best_path(drafter, 1)[:5] == text[26:31]
    admit(1, secret, 26)
    assert not drafted(drafter, 1) & set(secret[26:])


def test_a_step_that_admits_a_request_is_still_remembered_late(device):
    drafter = small_drafter(device)
    drafter.add_request(0, [1])
    propose(drafter, [0])
    drafter.add_request(1, [2])
    commit(drafter, {0: [3], 1: [4]})
    assert not drafter.history.sets.any()
    commit(drafter, {0: [5]})
    assert drafter.history.sets.any()


@pytest.mark.parametrize(
    ("calls", "rows", "width", "is_late"),
    [
        ("", 2, 1, False),
        ("propose", 1, 1, True),
        ("propose commit", 2, 1, False),
        ("propose add", 1, 1, False),
        ("propose add", 2, 1, True),
        ("propose add add", 2, 1, False),
        ("propose add propose", 1, 1, True),
        ("propose", 1, 110, True),
        ("propose", 1, 111, False),
    ],
)
def test_only_a_narrow_commit_that_answers_a_propose_is_remembered_late(
    device, calls, rows, width, is_late
):
    drafter = small_drafter(device)
    for slot in (0, 1):
        drafter.add_request(slot, [1])
    actions = {
        "propose": lambda: propose(drafter, [0, 1]),
        "add": lambda: drafter.add_request(0, [2]),
        "commit": lambda: commit(drafter, {0: []}),
    }
    for call in calls.split():
        actions[call]()
    commit(drafter, dict.fromkeys(range(rows), unique_text(width)))
    assert bool(drafter.history.sets.any()) != is_late


@pytest.mark.parametrize("proposes", [False, True])
@pytest.mark.parametrize(
    ("defer_learning", "width", "is_late"),
    [(True, 30, True), (False, 30, False), (True, 111, False)],
)
def test_a_caller_chooses_when_other_requests_see_a_commit(
    device, proposes, defer_learning, width, is_late
):
    drafter, text = small_drafter(device), unique_text(1 + width)
    drafter.add_request(0, text[:1])
    if proposes:
        propose(drafter, [0])
    commit(drafter, {0: text[1:]}, defer_learning=defer_learning)
    drafter.add_request(1, text[:20])
    assert (text[20] in drafted(drafter, 1)) != is_late
    commit(drafter, {0: []})
    assert best_path(drafter, 1)[:4] == text[20:24]


@pytest.mark.parametrize(("defer_learning", "remembered"), [(True, 110), (False, 300)])
def test_deferring_limits_what_the_history_takes_from_a_token_buffer(
    device, tmp_path, defer_learning, remembered
):
    buffer = torch.tensor([unique_text(512)] * 4, dtype=torch.int32, device=device)
    drafter = small_drafter(device, token_buffer=buffer)
    drafter.attach_request(0, 1)
    propose(drafter, [0])
    drafter.commit(ints(drafter, [0]), None, ints(drafter, [300]), defer_learning=defer_learning)
    assert drafter.history.save(tmp_path / "history") == remembered


def test_a_save_has_the_last_commit_and_changes_no_draft(device, tmp_path):
    text, trees = unique_text(40), []
    for saves in (0, 2):
        drafter = small_drafter(device)
        drafter.add_request(0, text[:5])
        drafter.add_request(1, text[:9])
        propose(drafter, [0])
        commit(drafter, {0: text[5:20]})
        assert [drafter.history.save(tmp_path / "history") for _ in range(saves)] == [15] * saves
        trees.append(propose(drafter, [0, 1]))
        commit(drafter, {0: text[20:22]})
        assert drafter.history.save(tmp_path / "history") == 17
    assert trees[0] == trees[1]


def test_clearing_forgets_late_updates_and_recycled_guesses(device):
    text, drafter = unique_text(40), small_drafter(device)
    drafter.add_request(0, text[:5])
    drafter.recycle_prompt(0, ints(drafter, [[900]] * 5))
    assert 900 in drafted(drafter, 0)
    commit(drafter, {0: text[5:]})
    drafter.history.clear()
    drafter.add_request(1, text[:5])
    propose(drafter, [1])
    commit(drafter, {1: text[5:6]})
    drafter.add_request(1, text[:5])
    assert drafted(drafter, 1) <= set(text[:6])


def test_bad_guesses_are_named(device):
    drafter = small_drafter(device)
    drafter.add_request(0, [1, 2])
    guesses = ints(drafter, [[1, 2]])
    calls = {
        "slot 1 is not in use": (1, guesses),
        "guesses must have shape": (0, guesses[0]),
        "guesses for a place": (0, guesses.repeat(1, 5)),
        "probs must have dtype": (0, guesses, guesses),
        "start": (0, guesses, None, -1),
    }
    for cause, arguments in calls.items():
        with pytest.raises(dg.InputError, match=cause):
            drafter.recycle_prompt(*arguments)
