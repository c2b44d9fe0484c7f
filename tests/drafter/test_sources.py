"""What is drafted from where, and what must not be."""

import numpy as np
import pytest
import torch

import draftgram as dg
from tests.drafter.tools import (
    VOCAB,
    best_path,
    commit,
    drafted,
    ints,
    propose,
    respond,
    small_drafter,
    unique_text,
)

TEXT = unique_text(60)


@pytest.mark.parametrize("filler", [0, 4050, 100_000])
def test_a_copy_continues_from_anywhere_in_the_context(device, filler):
    drafter = small_drafter(device, max_context=filler + 100)
    others = np.random.default_rng(0).choice(unique_text(VOCAB)[60:], filler).tolist()
    drafter.add_request(2, TEXT + others + TEXT[:20])
    assert best_path(drafter, 2)[:6] == TEXT[20:26]


def test_a_copy_resumes_after_one_changed_token(device):
    drafter = small_drafter(device)
    drafter.add_request(0, TEXT + TEXT[:20])
    commit(drafter, {0: [unique_text(61)[60]]})
    assert best_path(drafter, 0)[:1] == [TEXT[21]]


@pytest.mark.parametrize("finished", [False, True])
def test_other_requests_responses_are_drafted_but_not_their_prompts(device, finished):
    drafter = small_drafter(device)
    drafter.add_request(0, TEXT[:30])
    commit(drafter, {0: TEXT[30:]})
    if finished:
        drafter.finish_request(0)
    drafter.add_request(1, TEXT[30:50])
    drafter.add_request(2, TEXT[:20])
    assert best_path(drafter, 1)[:5] == TEXT[50:55]
    assert not drafted(drafter, 2) & set(TEXT[20:30])


def test_a_preempted_request_does_not_add_its_output_again(device):
    drafter = small_drafter(device)
    drafter.add_request(0, TEXT[:5], TEXT[5:] + TEXT[5:25])
    drafter.add_request(1, TEXT[5:25])
    assert best_path(drafter, 0)[:3] == TEXT[25:28]
    assert not drafted(drafter, 1) & set(TEXT[25:])


def test_a_corpus_is_drafted_from_while_it_is_loaded(device):
    drafter = small_drafter(device)
    drafter.add_request(0, TEXT[:20])
    assert drafter.corpora.add("docs", [TEXT]) == 60
    assert best_path(drafter, 0)[:5] == TEXT[20:25]
    drafter.corpora.remove("docs")
    assert drafted(drafter, 0) <= set(TEXT[:20])


@pytest.mark.parametrize("copies", [(200, 100), (20, 200)])
def test_repeated_text_keeps_its_weight_when_split_among_corpora(device, copies):
    opening = list(range(100, 130))
    parts = [[[*opening, ending]] * count for ending, count in zip((1, 2), copies, strict=True)]
    trees = []
    for corpora in (parts, [parts[0] + parts[1]]):
        drafter = small_drafter(device, max_nodes=2)
        for number, documents in enumerate(corpora):
            drafter.corpora.add(str(number), documents)
        drafter.add_request(0, opening)
        trees.append(propose(drafter, [0])[0])
    assert trees[0] == trees[1]
    assert trees[0][1][0] == 1 + copies.index(max(copies))


def test_no_draft_crosses_a_document_boundary(device):
    drafter = small_drafter(device, max_nodes=64)
    # Frequency alone offers only the eight commonest tokens, and the filler has those.
    filler = sorted(set(range(VOCAB)) - set(TEXT))[:8] * 5
    drafter.corpora.add("docs", [TEXT[:30], TEXT[30:], filler])
    drafter.add_request(0, TEXT[:28])
    assert best_path(drafter, 0)[:2] == TEXT[28:30]
    assert not drafted(drafter, 0) & set(TEXT[30:])


def test_each_of_64_corpora_is_drafted_from(device):
    drafter = small_drafter(device)
    documents = np.reshape(unique_text(64 * 17), (64, 17)).tolist()
    for number, document in enumerate(documents):
        drafter.corpora.add(str(number), [document])
    for document in documents:
        drafter.add_request(0, document[:16])
        assert best_path(drafter, 0)[0] == document[16]


def test_a_request_drafts_only_from_the_corpora_that_it_names(device):
    drafter = small_drafter(device, max_corpora=1)
    for slot, chosen in enumerate([["mine"], [], None]):
        drafter.add_request(slot, TEXT[:20], corpora=chosen)

    def slots_that_see_it():
        return [slot for slot in range(3) if drafted(drafter, slot) - set(TEXT[:20])]

    drafter.corpora.add("mine", [TEXT])
    assert slots_that_see_it() == [0, 2]
    drafter.corpora.remove("mine")
    drafter.corpora.add("theirs, in the same row", [TEXT])
    assert slots_that_see_it() == [2]


@pytest.mark.parametrize(
    ("writer", "reader", "shared"),
    [
        ({"namespace": "a"}, {"namespace": "a"}, True),
        ({"namespace": "a"}, {"namespace": "b"}, False),
        ({"namespace": "a"}, {}, False),
        ({}, {"namespace": "a"}, False),
        ({"history": False}, {}, False),
        ({}, {"history": False}, False),
        ({"history": False}, {"history": False}, False),
    ],
)
def test_history_stays_within_its_namespace(device, writer, reader, shared):
    drafter = small_drafter(device, history_bytes=1 << 15)
    respond(drafter, TEXT, **writer)
    drafter.add_request(0, TEXT[:20], **reader)
    assert bool(drafted(drafter, 0) - set(TEXT[:20])) == shared


@pytest.mark.parametrize("image", [VOCAB, 1_000_000 + 2**30, 2**62])
def test_placeholders_are_matched_but_never_drafted(device, image):
    drafter = small_drafter(device, max_nodes=64)
    first, second = [image] * 9, [image + 1] * 9
    prompt = [5, *first, 71, 5, *second, 72, 5]
    for slot, ending in enumerate([first, second, []]):
        drafter.add_request(slot, prompt + ending)
    drafter.corpora.add("docs", [prompt])
    assert [best_path(drafter, slot)[0] for slot in (0, 1)] == [71, 72]
    assert set(drafter.propose(ints(drafter, [0, 1, 2])).tokens.flatten().tolist()) <= {
        0,
        5,
        71,
        72,
    }


def test_drafts_are_credited_to_their_sources(device):
    drafter = small_drafter(device, max_nodes=4, chain=True)
    own, shared, quoted = np.reshape(unique_text(120), (3, 40)).tolist()
    respond(drafter, shared)
    drafter.corpora.add("unused", [[1]])
    drafter.corpora.add("docs", [quoted])
    for slot, prompt in enumerate([own + own[:20], shared[:20], quoted[:20]]):
        drafter.add_request(slot, prompt)
    propose(drafter, [0, 1, 2])
    commit(drafter, {0: own[20:24], 1: [*shared[20:22], 0], 2: [quoted[20], 0]})
    accepted = {"context": 3, "history": 2, "corpus": 1}
    accepted |= dict.fromkeys(["grammar", "merged", "prediction", "recycled"], 0)
    assert drafter.stats() == {
        source: {"offered": 3 if count else 0, "accepted": count}
        for source, count in accepted.items()
    }
    infos = drafter.corpora.info()
    assert [(infos[name].offered, infos[name].accepted) for name in ("unused", "docs")] == [
        (0, 0),
        (3, 1),
    ]


def test_an_engines_own_buffer_drafts_like_a_copy(device):
    buffer = torch.full((4, 515), -1, dtype=torch.int32, device=device)
    reading, copying = small_drafter(device, token_buffer=buffer), small_drafter(device)
    prompt = TEXT + TEXT[:9]
    buffer[1, :69] = ints(reading, prompt)
    reading.attach_request(1, 69)
    copying.add_request(1, prompt)
    for start in (9, 12):
        assert propose(reading, [1]) == propose(copying, [1])
        buffer[1, 60 + start : 63 + start] = ints(reading, TEXT[start : start + 3])
        before = buffer.clone()
        reading.commit(ints(reading, [1]), None, ints(reading, [3]))
        commit(copying, {1: TEXT[start : start + 3]})
        assert torch.equal(buffer, before)
    reading.commit(ints(reading, [1]), None, ints(reading, [1]))
    assert reading.row_status.tolist() == [dg.Status.BAD_TREE]
    commit(copying, {1: [VOCAB]})
    assert propose(reading, [1]) == propose(copying, [1])
    assert reading.memory_bytes < copying.memory_bytes


def test_an_engines_buffer_gives_the_root_beyond_max_context(device):
    buffer = torch.arange(40, dtype=torch.int32, device=device).view(4, 10)
    drafter = small_drafter(device, max_context=6, token_buffer=buffer)
    drafter.attach_request(1, 5)
    for root, status in [(16, "CONTEXT_FULL"), (18, "CONTEXT_FULL"), (18, "BAD_TREE")]:
        drafter.commit(ints(drafter, [1]), None, ints(drafter, [2]))
        assert drafter.row_status.tolist() == [dg.Status[status]]
        assert propose(drafter, [1]) == [[(root, -1, 1.0)]]


def test_a_guess_at_a_rejected_node_is_drafted_when_its_path_comes_true(device):
    drafter = small_drafter(device, max_nodes=4)
    for slot, namespace in enumerate(["", "other"]):
        drafter.add_request(slot, TEXT + TEXT[:20], namespace=namespace)
    tree = drafter.propose(ints(drafter, [0]), width=2)
    novel = unique_text(62)[60:]
    logits = torch.eye(VOCAB, device=device)[novel][None]
    commit(drafter, {0: novel[:1]})
    drafter.recycle(tree, dg.top_tokens(logits, 1))
    for slot, namespace in enumerate(["", "other"]):
        drafter.add_request(slot, TEXT[:21], namespace=namespace)
    assert [novel[1] in drafted(drafter, slot) for slot in (0, 1)] == [True, False]
