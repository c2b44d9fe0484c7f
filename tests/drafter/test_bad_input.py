"""Bad input names its cause, and leaves other requests as they were."""

import dataclasses

import pytest
import torch

import draftgram as dg
from draftgram import Status
from tests.drafter.tools import VOCAB, commit, ints, propose, small_drafter, unique_text

TEXT = unique_text(40)


@pytest.fixture
def drafter(device):
    """Its request in slot 0 must draft the same after the test as before."""
    drafter = small_drafter(device, max_context=64)
    drafter.add_request(0, TEXT + TEXT[:9])
    before = propose(drafter, [0])
    yield drafter
    assert propose(drafter, [0]) == before


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("vocab_size", value) for value in (0, 2**20 + 1, 5.0, True)],
        *[("max_requests", value) for value in (0, 10**9)],
        *[("max_context", value) for value in (0, 2**40, None)],
        *[("max_nodes", value) for value in (0, 65)],
        *[("history_bytes", value) for value in (100, 2**60)],
        ("max_corpus_tokens", -1),
        ("max_corpora", 257),
        ("device", "tpu"),
        ("token_buffer", torch.zeros(2, 2, dtype=torch.int32)),
    ],
)
def test_bad_sizes_fail_at_construction(name, value):
    with pytest.raises(dg.InputError, match=name):
        dg.Drafter(**{"vocab_size": 100, "device": "cpu", name: value})


def test_sizes_that_fit_no_memory_are_refused(device):
    with pytest.raises(dg.InputError, match=r"max_requests.*max_context"):
        dg.Drafter(100, max_requests=8192, max_context=2**24, device=device)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"slot": 4}, "slot must be from 0 to 3"),
        ({"slot": -1}, "slot"),
        ({"prompt_ids": []}, "empty"),
        ({"prompt_ids": [1] * 65}, "max_context"),
        ({"output_ids": [1] * 64}, "max_context"),
        ({"prompt_ids": [1, -1]}, "negative"),
        ({"prompt_ids": [1.5]}, "integers"),
        ({"prompt_ids": [2**64]}, "integers"),
        ({"prompt_ids": [[1]]}, "flat"),
        ({"prompt_ids": "text"}, "flat"),
        ({"output_ids": [VOCAB]}, "outside the vocabulary"),
        ({"corpora": "docs"}, "list of corpus ids"),
        ({"corpora": [str(number) for number in range(65)]}, "max_corpora"),
        ({"namespace": 7}, "namespace"),
        ({"namespace": None}, "namespace"),
    ],
)
def test_a_bad_request_does_not_replace_the_old_one(drafter, arguments, cause):
    with pytest.raises(dg.InputError, match=cause):
        drafter.add_request(**{"slot": 0, "prompt_ids": [1]} | arguments)


def test_bad_step_arguments_are_named(drafter):
    slots, tokens = ints(drafter, [0]), ints(drafter, [[1, 2]])
    out = dg.DraftTree.empty(1, 4, device=drafter.device)
    calls = {
        "slots must have dtype": lambda: drafter.propose(slots.float()),
        "slots must have shape": lambda: drafter.propose(tokens),
        "slots must be on device": lambda: drafter.propose(slots.to("meta")),
        "slots must be a torch tensor": lambda: drafter.propose([0]),
        "more than max_requests": lambda: drafter.propose(slots.repeat(5)),
        "width must be from 1 to 16": lambda: drafter.propose(slots, width=17),
        "sizes must have shape": lambda: drafter.propose(slots, sizes=tokens[0]),
        "budget": lambda: drafter.propose(slots, budget=-1),
        "cost must be": lambda: drafter.propose(slots, cost=[1.0]),
        "hints.lengths": lambda: drafter.propose(slots, hints=dg.GrammarHints(*[slots] * 4)),
        "out has 1 rows": lambda: drafter.propose(slots.repeat(2), out=out),
        "out.probs": lambda: drafter.propose(slots, out=dataclasses.replace(out, probs=None)),
        "tokens must have shape": lambda: drafter.commit(slots, slots, slots),
        "tokens must have dtype": lambda: drafter.commit(slots, tokens.short(), slots),
        "counts must have shape": lambda: drafter.commit(slots, tokens, tokens[0]),
        "guesses must have shape": lambda: drafter.recycle(out, tokens),
        "token_buffer": lambda: drafter.commit(slots, None, slots),
        "needs a drafter with": lambda: drafter.attach_request(0, 1),
        "slot 1 is not in use": lambda: drafter.finish_request(1),
    }
    for cause, call in calls.items():
        with pytest.raises(dg.InputError, match=cause):
            call()


def test_bad_slots_get_a_status_and_no_tree(drafter):
    for slots, statuses in [
        ([4, -2, 1, -1], [Status.BAD_SLOT] * 3 + [Status.SKIPPED]),
        ([2**32, 0, 0], [Status.BAD_SLOT, Status.RUNNING, Status.BAD_SLOT]),
    ]:
        slots = ints(drafter, slots, torch.int64)
        sizes = drafter.propose(slots).sizes.tolist()
        assert drafter.row_status.tolist() == statuses
        assert [size > 0 for size in sizes] == [status == Status.RUNNING for status in statuses]
        drafter.commit(slots, slots[:, None] * 0, (slots != 0).long())
        assert drafter.row_status.tolist() == statuses


@pytest.mark.parametrize(
    ("tokens", "count"), [([1, 2], 3), ([1, 2], -1), ([1, VOCAB], 2), ([-1, 1], 1), ([2**32, 1], 1)]
)
def test_a_bad_commit_changes_nothing(drafter, tokens, count):
    drafter.commit(ints(drafter, [0]), ints(drafter, [tokens], torch.int64), ints(drafter, [count]))
    assert drafter.row_status.tolist() == [Status.BAD_TREE]


def test_every_call_takes_zero_rows(drafter):
    none = ints(drafter, [])
    curve = dg.CostCurve([1], [1.0])
    tree = drafter.propose(none, sizes=none, budget=0, cost=curve)
    drafter.commit(none, tree.tokens, none)
    assert tree.tokens.shape == (0, 16) and len(drafter.row_status) == 0
    assert curve.best_width(tree) == 1


def test_a_full_context_decodes_on_without_drafts(device):
    drafter = small_drafter(device, max_context=64)
    drafter.add_request(0, TEXT + TEXT[:22])
    drafter.add_request(1, TEXT + TEXT[:9])
    commit(drafter, {0: TEXT[22:24]})
    assert len(propose(drafter, [0])[0]) == 16
    for token in (7, 8):
        commit(drafter, {0: [1, token]})
        assert drafter.status.tolist()[:3] == [Status.CONTEXT_FULL, Status.RUNNING, Status.BAD_SLOT]
        full, neighbour = propose(drafter, [0, 1])
        assert full == [(token, -1, 1.0)] and neighbour[1][0] == TEXT[9]


@pytest.mark.parametrize("finish", [False, True])
def test_a_reused_slot_drafts_like_a_fresh_one(device, finish):
    drafter = small_drafter(device, max_context=64)
    drafter.corpora.add("docs", [TEXT[::-1]])
    drafter.add_request(0, TEXT, corpora=[], namespace="old")
    commit(drafter, {0: TEXT[:20]})
    commit(drafter, {0: TEXT[:20]})
    if finish:
        drafter.finish_request(0)
    for slot in (0, 1):
        drafter.add_request(slot, TEXT[:12])
    reused, fresh = propose(drafter, [0, 1])
    assert reused == fresh and len(fresh) == 16


def test_a_closed_drafter_says_so(device):
    with small_drafter(device) as drafter:
        assert drafter.memory_bytes > 1 << 20
    drafter.close()
    assert drafter.memory_bytes == 0
    with pytest.raises(dg.InputError, match="closed"):
        drafter.propose(ints(drafter, []))
