"""What both engines get from the serving core: tenants stay apart, and ranks stay together."""

import itertools
from unittest.mock import Mock

import pytest
import torch

import draftgram as dg
from draftgram.integrations.serving.requests import Tenant
from tests.integrations.serving.tools import make_drafting

VOCAB, NODES = 211, 5
TEXT = list(range(100, 140))
TENANTS = [
    Tenant(),
    Tenant("a"),
    Tenant("b"),
    Tenant(None, ("a",)),
    Tenant("a", ("lora", "path")),
    Tenant("b", ("lora", "path")),
    Tenant("a", ("lora", "other path")),
    Tenant("a", ("other", "path")),
    Tenant('["a", "lora", "path"]'),
    Tenant("\ud800"),
]


def core(device="cpu", **options):
    return make_drafting(device, VOCAB, 3, NODES, **options)


def ints(drafting, values):
    return torch.tensor(values, device=drafting.drafter.device)


def generate(drafting, tenant):
    drafting.add(0, [3], (), tenant, None)
    for token in TEXT:
        drafting.commit(ints(drafting, [0]), ints(drafting, [[token]]), ints(drafting, [1]))
    drafting.finish([0])


def continues_text(drafting, tenant, fields=None):
    drafting.add(2, [1, *TEXT[:10]], (), tenant, fields)
    return drafting.drafter.propose(ints(drafting, [2])).tokens[0, 1:].tolist() == TEXT[10:14]


def test_a_step_of_new_requests_alone_defers_learning_too(device):
    drafting = core(device)
    drafting.add(0, [3], (), Tenant(), None)
    for is_remembered in (False, True):
        drafting.commit(ints(drafting, [0]), ints(drafting, [[4]]), ints(drafting, [1]))
        assert bool(drafting.drafter.history.sets.any()) == is_remembered


@pytest.mark.parametrize("writer", TENANTS, ids=ascii)
def test_a_response_is_drafted_for_its_own_salt_and_adapter_alone(device, writer):
    drafting = core(device)
    generate(drafting, writer)
    assert [reader for reader in TENANTS if continues_text(drafting, reader)] == [writer]


def test_a_trainers_server_drafts_across_salts_and_adapters_but_not_for_unknown_tenants():
    drafting = core(keep_history=True)
    generate(drafting, TENANTS[4])
    assert [reader for reader in [*TENANTS, None] if continues_text(drafting, reader)] == TENANTS


def test_a_store_carries_a_response_to_the_same_tenant_of_another_server(tmp_path):
    first, second = (core(history_store=tmp_path / "history.db") for _ in range(2))
    with first.drafter, second.drafter:
        generate(first, TENANTS[4])
        for drafting in (first, second):
            drafting.drafter.history.synchronize(60)
        assert [reader for reader in TENANTS if continues_text(second, reader)] == [TENANTS[4]]
        assert second.report().drafts.history_store["taken_tokens"] == len(TEXT)


def test_an_empty_salt_is_no_salt_and_a_lone_salt_is_its_namespace():
    assert Tenant("").namespace == Tenant().namespace == ""
    assert Tenant("team one").namespace == "team one"


@pytest.mark.parametrize(
    ("history", "writer", "reader"),
    [
        (True, None, Tenant()),
        (True, Tenant(), None),
        (True, None, None),
        (False, Tenant(), Tenant()),
    ],
)
def test_an_unknown_tenant_and_a_server_without_history_share_nothing(history, writer, reader):
    drafting = core(history=history)
    generate(drafting, writer)
    assert not continues_text(drafting, reader)


@pytest.mark.parametrize(
    ("named", "is_drafted"),
    [(None, True), ("text", True), (["other", "text"], True), (["other"], False), ([], False)],
)
def test_a_request_drafts_only_from_the_corpora_that_it_names(device, named, is_drafted):
    drafting = core(device)
    drafting.drafter.corpora.add("text", [TEXT])
    drafting.drafter.corpora.add("other", [[1, 2, 3]])
    assert continues_text(drafting, Tenant(), {"draftgram_corpora": named}) == is_drafted


@pytest.mark.parametrize("named", [7, ["text", 7], {"text": 1}, ["text"] * 3, ["text", "\ud800"]])
def test_a_bad_list_of_corpora_names_none_and_is_logged(named, caplog):
    drafting = core(max_corpora=2)
    drafting.drafter.corpora.add("text", [TEXT])
    assert not continues_text(drafting, Tenant(), {"draftgram_corpora": named})
    assert "draftgram_corpora" in caplog.text


def test_a_request_may_name_as_many_corpora_as_there_can_be():
    drafting = core(max_corpora=1)
    drafting.drafter.corpora.add("text", [TEXT])
    assert continues_text(drafting, Tenant(), {"draftgram_corpora": ["text"]})


def test_a_server_without_history_opens_no_store(tmp_path):
    with core(history=False, history_store=tmp_path / "history.db").drafter as drafter:
        assert not drafter.history.store_stats()


def test_hints_leave_a_slot_with_its_request():
    drafting = core()
    drafting.hints.drop = drop = Mock()
    drafting.add(1, [3], (), Tenant(), None)
    drafting.finish([1])
    assert [call.args[0] for call in drop.call_args_list] == [1, 1]


def test_ranks_free_slots_in_one_order_however_their_sets_are_ordered():
    drafting = core()
    drafting.drafter.finish_request = finish = Mock()
    for order in itertools.permutations(range(3)):
        drafting.finish(order)
    assert [call.args[0] for call in finish.call_args_list] == [0, 1, 2] * 6


def test_ranks_load_and_pin_their_start_up_corpora_in_one_order(tmp_path):
    (tmp_path / "text.jsonl").write_text(str(TEXT))
    for names in ("ab", "ba"):
        drafting = core(corpora=dict.fromkeys(names, str(tmp_path / "text.jsonl")))
        info = drafting.drafter.corpora.info()
        assert list(info) == ["a", "b"] and all(corpus.pinned for corpus in info.values())
        assert continues_text(drafting, Tenant())


def test_a_start_up_corpus_that_does_not_load_stops_the_start(tmp_path):
    with pytest.raises(dg.CorpusError, match=r"'docs'.*absent\.jsonl"):
        core(corpora={"docs": str(tmp_path / "absent.jsonl")})


@pytest.mark.parametrize("sampler", [False, True])
def test_a_steps_guesses_are_recycled_by_its_commit_alone(device, sampler):
    drafting = core(device, recycle=1, sampler=sampler)
    drafting.drafter.recycle = recycle = Mock(wraps=drafting.drafter.recycle)
    drafting.add(0, [5] * 9, (), Tenant(), None)
    slots, logits = ints(drafting, [0]), 20 * torch.eye(VOCAB, device=device)[[5, 5, 5, 5, 9]]
    tree = drafting.drafter.propose(slots)
    assert drafting.lacks_guesses
    if sampler:
        drafting.start_sampling(0, dg.SamplingParams(temperature=0), ())
        assert drafting.verify(slots, tree, logits[None]).tokens.tolist() == [[5, 5, 5, 5, 9]]
    else:
        drafting.read_guesses(tree, logits)
    assert not drafting.lacks_guesses
    for _ in range(2):
        drafting.commit(slots, ints(drafting, [[5]]), ints(drafting, [1]))
    ((_, guesses, _),) = (call.args for call in recycle.call_args_list)
    assert guesses.flatten().tolist() == [5, 5, 5, 5, 9]


def test_the_report_counts_the_memory_of_every_part():
    bare = core(hint_nodes=0)
    bare.add(0, [3], (), Tenant(), None)
    assert not bare.lacks_guesses
    assert bare.report().drafts.memory_bytes == bare.drafter.memory_bytes
    for part in ({"hint_nodes": 1}, {"sampler": True}, {"recycle": 8}):
        assert core(**{"hint_nodes": 0} | part).report().drafts.memory_bytes > bare.memory_bytes
