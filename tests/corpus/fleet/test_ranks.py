"""Two ranks on gloo beside a lone drafter. Each `on_...` function is what one rank runs."""

import time
import zlib

import numpy as np
import pytest
import torch.distributed as dist

import draftgram as dg
from draftgram.corpus.fleet.delivery import Delivery
from draftgram.corpus.fleet.inbox import Inbox
from draftgram.kernels.drafting.state import SPAN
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
from tests.corpus.store.test_ranks import anyone, outcome, run_ranks, the_same
from tests.corpus.store.tools import wait_until
from tests.drafter.tools import respond, small_drafter

OWN = [*TEXTS[0], *TEXTS[1], *TEXTS[2][:10]]


def rank_drafter(store):
    return small_drafter("cpu", history_store=store, process_group=dist.group.WORLD)


def table(drafter):
    return zlib.crc32(drafter.history.sets.numpy())


def on_traffic(rank, store):
    drafter, tables, seen = rank_drafter(store), [], {}
    other = small_drafter("cpu", history_store=store) if rank else None
    texts = random_texts(30, 300)

    def step():
        # One rank is always ahead of the other, and no collective holds it back.
        time.sleep(0.002 * ((len(tables) // 7 + rank) % 2))
        tables.append(table(drafter))

    for text, _ in zip(texts, decode(drafter, OWN), strict=True):
        if other:
            respond(other, text)
        step()
    while anyone(stat(drafter, "taken_tokens") < 9000):
        drafter.sync()
        step()
    seen["recites"] = recites(drafter, texts[-1])
    synchronize(drafter)
    seen["own"] = stored(store).count(OWN)

    dist.barrier()
    if other:
        erase(store)
    while anyone(recites(drafter, texts[-1])):
        step()
    if other:
        synchronize(other)
        respond(other, TEXTS[5])
        synchronize(other)
    dist.barrier()
    time.sleep(0.2 * rank)
    synchronize(drafter)
    step()
    seen["after synchronize"] = recites(drafter, TEXTS[5])
    drafter.corpora.add("docs", [TEXTS[6]])
    dist.barrier()
    drafter.close()
    return seen, tables


def test_ranks_hold_the_same_table_at_every_step_and_send_once(store):
    seen, tables = the_same(run_ranks(on_traffic, 2, store))
    assert seen == {"recites": True, "own": 1, "after synchronize": True}
    assert len(set(tables)) > 30


def on_a_warm_start(rank, store):
    drafter = rank_drafter(store)
    synchronize(drafter)
    return stat(drafter, "taken_tokens"), table(drafter)


def test_ranks_start_warm_from_more_than_their_inboxes_hold(file_store, replica):
    with replica(file_store, history_bytes=1 << 26) as before:
        for text in random_texts(1500, 500):
            respond(before, text)
        synchronize(before)
    assert the_same(run_ranks(on_a_warm_start, 2, file_store))[0] == 750_000


def test_a_rank_that_synchronizes_late_counts_in_the_same_launches():
    """It finds several deliveries waiting, which an earlier rank has taken one by one."""
    tables = []
    for is_late in (False, True):
        with small_drafter("cpu") as drafter:
            inbox = Inbox(drafter.history)
            for text in TEXTS:
                spans = np.zeros(1, SPAN)
                spans["salt"], spans["count"] = 1, len(text)
                delivery = Delivery(spans=spans, text=np.array(text, np.int32))
                inbox.stage(delivery)
                inbox.schedule(delivery, 1)
                if not is_late or text is TEXTS[-1]:
                    inbox.take_until_answer(1, 0)
            tables.append((inbox.taken_tokens, table(drafter)))
    assert the_same(tables)[0] == 400


def on_a_rank_that_answers_too_late(rank, store):
    drafter = rank_drafter(store)
    drafter.corpora.rank_timeout = 0.5
    inbox = drafter.history.sharing.inbox
    stage = inbox.stage

    def stage_late(delivery):
        inbox.stage = stage
        time.sleep(1.2)
        return stage(delivery)

    if rank:
        inbox.stage = stage_late
    dist.barrier()
    if not rank:
        with small_drafter("cpu", history_store=store) as other:
            respond(other, TEXTS[0])
    wait_until(lambda: inbox.scheduled_tokens)
    dist.barrier()
    return stat(drafter, "errors") > 0, recites(drafter, TEXTS[0])


def test_ranks_agree_again_after_one_has_missed_a_delivery(file_store):
    assert the_same(run_ranks(on_a_rank_that_answers_too_late, 2, file_store)) == (True, True)


def on_a_store_that_is_down(rank, store):
    drafter = rank_drafter(store)
    list(decode(drafter, TEXTS[0]))
    with pytest.raises(TimeoutError) as caught:
        drafter.history.synchronize(0.2 + 100 * rank)
    dist.barrier()
    return str(caught.value)


def test_the_first_ranks_timeout_ends_the_wait_on_all(server):
    server.kill()
    assert server.url in the_same(run_ranks(on_a_store_that_is_down, 2, server.url))


def on_a_store_that_does_not_fit(rank, store):
    return outcome(rank_drafter, store)


def test_every_rank_refuses(file_store):
    dg.Drafter(77, 1, 8, device="cpu", history_bytes=1 << 16, history_store=file_store).close()
    assert "vocab_size is 77" in the_same(run_ranks(on_a_store_that_does_not_fit, 2, file_store))
