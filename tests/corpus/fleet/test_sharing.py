"""Drafters that share a healthy store."""

import gc
import math
import threading
import time

import pytest
import torch

import draftgram as dg
from draftgram.corpus.fleet import inbox, receiver
from draftgram.corpus.history import namespace_salt
from tests.corpus.fleet.tools import (
    TEXTS,
    decode,
    erase,
    random_texts,
    recites,
    stat,
    stored,
    synchronize,
)
from tests.corpus.store.tools import wait_until
from tests.corpus.test_history_save import saved_responses
from tests.drafter.tools import VOCAB, commit, ints, propose, respond, small_drafter
from tests.gpu.graphs import captured, recordable_kernels
from tests.gpu.test_step_rules import allocations, waits_for_the_device
from tests.reference.history import History


def test_one_drafts_what_another_generated_and_nothing_is_sent_back(store, replica):
    first, second = replica(store), replica(store)
    assert not recites(second, TEXTS[0])
    respond(first, TEXTS[0])
    synchronize(first, second, first)
    assert recites(second, TEXTS[0])
    assert stored(store) == [TEXTS[0]]
    counts = [(stat(each, "sent_tokens"), stat(each, "taken_tokens")) for each in (first, second)]
    assert counts == [(40, 0), (0, 40)]
    assert (stat(second, "lag_tokens"), stat(second, "connected")) == (0, 1)


def test_a_restart_is_warm_without_any_call(store, replica):
    with replica(store) as before:
        list(decode(before, TEXTS[0]))
    after = replica(store)
    wait_until(lambda: recites(after, TEXTS[0]))
    assert stored(store) == [TEXTS[0]]


def test_fragments_give_the_counts_of_the_whole_response(file_store, replica, device):
    first, second = replica(file_store, max_context=1024), replica(file_store, device)
    for _ in decode(first, TEXTS[0]):
        synchronize(first, second)
    reference, salt = History(len(second.history.sets)), namespace_salt("")
    for start in range(0, 40, 3):
        places = range(start, min(start + 3, 40))
        reference.remember([(salt, TEXTS[0][:place], TEXTS[0][place]) for place in places])
    (long,) = random_texts(1, 700)
    respond(first, long)
    synchronize(first, second)
    reference.remember([(salt, long[:place], long[place]) for place in range(700)], 8)
    assert (second.history.sets.long() % 2**32).tolist() == reference.words()


@pytest.mark.parametrize("has_token_buffer", [False, True])
def test_the_last_commit_is_sent_though_no_call_follows(
    file_store, replica, device, has_token_buffer
):
    buffer = torch.zeros(4, 512, dtype=torch.int32, device=device) if has_token_buffer else None
    drafter = replica(file_store, device, token_buffer=buffer)
    for slot in range(3):
        options = {"namespace": str(slot), "history": slot != 1}
        if has_token_buffer:
            buffer[slot, 1:41] = ints(drafter, TEXTS[slot])
            drafter.attach_request(slot, 1, **options)
        else:
            drafter.add_request(slot, [0], **options)
    for start in range(0, 40, 10):
        propose(drafter, [0, 1, 2])
        tokens = (
            None if has_token_buffer else ints(drafter, [t[start : start + 10] for t in TEXTS[:3]])
        )
        drafter.commit(ints(drafter, [0, 1, 2]), tokens, ints(drafter, [10] * 3))
        wait_until(lambda: stat(drafter, "sent_tokens") == 2 * start + 20)  # noqa: B023
    synchronize(drafter)
    assert [stored(file_store, name) for name in "012"] == [[TEXTS[0]], [], [TEXTS[2]]]


def test_a_commit_under_way_is_not_read():
    drafter = small_drafter("cpu")
    next(decode(drafter, TEXTS[0]))
    assert len(drafter.history.writer.backlog_entries(0)) == 3
    drafter._state.clock += 1
    assert len(drafter.history.writer.backlog_entries(0)) == 0


def test_namespaces_stay_apart_and_prompts_and_private_requests_stay_out(store, replica):
    first, second = replica(store), replica(store)
    respond(first, TEXTS[0], namespace="a")
    respond(first, TEXTS[1], history=False)
    first.add_request(0, TEXTS[2], output_ids=TEXTS[3][:10])
    commit(first, {0: TEXTS[3][10:]})
    synchronize(first, second)
    assert stored(store) == [TEXTS[0], TEXTS[3][10:]]
    assert [recites(second, TEXTS[0], namespace=name) for name in ("b", "", "a")] == [0, 0, 1]
    assert not recites(second, TEXTS[0], namespace="a", history=False)


def test_a_loaded_file_is_not_sent_and_a_save_holds_nothing_of_the_store(
    file_store, replica, tmp_path
):
    with small_drafter("cpu") as source:
        for text in random_texts(10, 100):
            respond(source, text)
        source.history.save(tmp_path / "saved")
    first, second = replica(file_store, history_bytes=1 << 15), replica(file_store)
    respond(first, TEXTS[0])
    synchronize(first)
    assert first.history.load(tmp_path / "saved") > len(first.history.log)
    respond(first, TEXTS[1])
    respond(second, TEXTS[2])
    synchronize(first, second)
    assert sorted(stored(file_store)) == sorted(TEXTS[:3])
    assert stat(first, "dropped_outgoing_tokens") == 0
    second.history.save(tmp_path / "saved")
    assert saved_responses(tmp_path / "saved") == [TEXTS[2]]


def test_a_cache_flush_erases_nothing(file_store, replica):
    drafter = replica(file_store)
    respond(drafter, TEXTS[0])
    drafter.history.clear()
    drafter.corpora.clear_history()
    drafter.sync()
    synchronize(drafter)
    assert stored(file_store) == [TEXTS[0]]
    assert recites(drafter, TEXTS[0])


def test_a_large_store_comes_in_bounded_steps_through_a_bounded_inbox(file_store, replica, device):
    first, texts = replica(file_store, history_bytes=1 << 26), random_texts(1500, 500)
    for text in texts:
        respond(first, text)
    synchronize(first)
    second = replica(file_store, device, history_bytes=1 << 26)
    wait_until(lambda: second.history.sharing._receiver.waiting)
    memory, taken = second.memory_bytes, [0]

    def step():
        second.sync()
        taken.append(stat(second, "taken_tokens"))
        return taken[-1] == 750_000

    wait_until(step)
    assert torch.tensor(taken).diff().max() <= inbox.STEP_TOKENS
    assert (second.memory_bytes, stat(second, "dropped_incoming_tokens")) == (memory, 0)
    assert all(recites(second, text) for text in texts[::25])


def test_a_poll_of_sixteen_replicas_is_spread_over_steps(file_store, replica):
    with replica(file_store, history_bytes=1 << 20) as first:
        for text in random_texts(400, 4):
            respond(first, text)
    second, taken = replica(file_store), [0]
    wait_until(lambda: second.history.sharing.inbox.scheduled_tokens == 1600)
    for _ in range(7):
        second.sync()
        taken.append(stat(second, "taken_tokens"))
    assert (taken[-1], int(torch.tensor(taken).diff().max())) == (1600, 384)


def test_an_idle_drafter_takes_many_small_deliveries_in_its_first_step(file_store, replica):
    first, second = replica(file_store), replica(file_store)
    for _ in decode(first, TEXTS[0][:24]):
        synchronize(first)
        wait_until(
            lambda: second.history.sharing.inbox.scheduled_tokens == stat(first, "sent_tokens")
        )
    assert stat(second, "lag_tokens") == 24
    assert stat(second, "lag_seconds") > 0.1
    assert recites(second, TEXTS[0])


def test_a_drafter_that_is_outrun_skips_to_the_end_and_counts_it(file_store, replica, monkeypatch):
    monkeypatch.setattr(receiver, "_OVERRUN_SECONDS", 0.2)
    monkeypatch.setattr(inbox, "STEP_TOKENS", 1)
    first, second = replica(file_store, history_bytes=1 << 26), replica(file_store)
    texts = random_texts(100, 500)
    while not stat(second, "dropped_incoming_tokens"):
        assert stat(first, "sent_tokens") < 30_000_000
        for text in texts:
            respond(first, text)
        synchronize(first)
        second.sync()
    synchronize(second)
    accounted = stat(second, "taken_tokens") + stat(second, "dropped_incoming_tokens")
    assert accounted == stat(first, "sent_tokens")


def test_a_graph_needs_no_new_capture(file_store, replica, device):
    with recordable_kernels():
        first, second = replica(file_store), replica(file_store, device)
    slots = ints(second, [0])
    second.add_request(0, TEXTS[0][:20])
    second.propose(slots)
    replay = captured(lambda: second.propose(slots), device)
    assert TEXTS[0][20] not in replay().tokens[0].tolist()
    respond(first, TEXTS[0])
    wait_until(lambda: second.sync() or TEXTS[0][20] in replay().tokens[0].tolist())


@pytest.mark.cuda
def test_intake_neither_waits_nor_allocates(file_store, replica):
    first, second = replica(file_store), replica(file_store, "cuda")
    # The driver may wait for the device when it first loads a kernel.
    for number, text in enumerate(TEXTS[:2], 1):
        respond(first, text)
        wait_until(lambda: second.history.sharing.inbox.scheduled_tokens == 40 * number)  # noqa: B023
        assert allocations(second.sync) == 0
    respond(first, TEXTS[2])
    wait_until(lambda: second.history.sharing.inbox.scheduled_tokens == 120)
    assert not waits_for_the_device(second.sync)
    assert stat(second, "taken_tokens") == 120


def test_retention_by_tokens_keeps_the_latest(store, replica):
    drafter = replica(f"{store}?max_tokens=130")
    for text in TEXTS:
        respond(drafter, text)
        synchronize(drafter)
    assert stored(store) == TEXTS[-3:]


def test_retention_by_age_needs_no_new_tokens(store, replica):
    with replica(store) as first:
        respond(first, TEXTS[0])
    assert stored(store) == [TEXTS[0]]
    time.sleep(2.1)
    second = replica(f"{store}?max_age=1s")
    synchronize(second)
    assert (stored(store), stat(second, "taken_tokens")) == ([], 0)


@pytest.mark.parametrize("namespace", ["a", None])
def test_erasing_reaches_running_drafters(store, replica, namespace, tmp_path):
    drafters = first, second = replica(store), replica(store)
    respond(first, TEXTS[0], namespace="a")
    respond(first, TEXTS[1], namespace="b")
    synchronize(first, second)
    assert erase(store, namespace) == (40 if namespace else 80)
    wait_until(lambda: not any(recites(each, TEXTS[0], namespace="a") for each in drafters))
    synchronize(first)
    respond(first, TEXTS[2], namespace="a")
    synchronize(first, second)
    assert stored(store) == [TEXTS[1], TEXTS[2]][not namespace :]
    for drafter in drafters:
        known = [recites(drafter, TEXTS[i], namespace=name) for i, name in enumerate("aba")]
        assert known == [False, bool(namespace), True]
    first.history.save(tmp_path / "saved")
    assert saved_responses(tmp_path / "saved") == [TEXTS[2]]


def test_an_idle_drafter_never_drafts_erased_text_and_keeps_what_follows(
    file_store, replica, device
):
    first, second = replica(file_store), replica(file_store, device)
    respond(first, TEXTS[0])
    wait_until(lambda: second.history.sharing.inbox.scheduled_tokens)
    erase(file_store)
    wait_until(lambda: second.history.sharing.inbox.is_erasing)
    respond(second, TEXTS[1])
    assert not recites(second, TEXTS[0])
    synchronize(second)
    assert (stat(second, "lag_tokens"), stored(file_store)) == (0, [TEXTS[1]])
    assert recites(second, TEXTS[1])


def test_a_dropped_drafter_sends_the_rest_and_ends_its_thread(file_store):
    drafter = small_drafter("cpu", history_store=file_store)
    thread = drafter.history.sharing._thread
    list(decode(drafter, TEXTS[0]))
    del drafter
    gc.collect()
    wait_until(lambda: thread not in threading.enumerate())
    assert stored(file_store) == [TEXTS[0]]


def test_without_a_store_there_is_nothing_to_wait_for():
    history = dg.Drafter(VOCAB, 1, 8, device="cpu", history_bytes=1 << 16).history
    assert (history.synchronize(0), history.store_stats()) == (None, {})
    for timeout in (-1, "1", math.nan):
        with pytest.raises(dg.InputError, match="timeout must be"):
            history.synchronize(timeout)
