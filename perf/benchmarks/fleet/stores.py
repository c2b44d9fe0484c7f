"""Empty stores on either back end, and a stand-in for a fleet that writes to one."""

from __future__ import annotations

import itertools
import multiprocessing
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.synchronize import Event

import numpy as np

from draftgram.corpus.fleet.backend import POLL_SECONDS, Append
from draftgram.corpus.fleet.history_store import HistoryStore, Vocabulary
from draftgram.corpus.fleet.location import parse_location
from draftgram.corpus.fleet.records import LEAD_IN, RecordBuilder
from draftgram.corpus.history import namespace_salt
from tests.redis_server import PROGRAM, RedisServer

BACKENDS = ("sqlite", "redis") if PROGRAM else ("sqlite",)
VOCAB = 128_256
TOKENS_A_SECOND = 2000
"""Of one replica, from five responses at once."""
_RESPONSES = 5
_FRAGMENT_TOKENS = int(TOKENS_A_SECOND * POLL_SECONDS) // _RESPONSES


@contextmanager
def empty_store(backend: str) -> Iterator[str]:
    if backend == "redis":
        with RedisServer() as server:
            yield server.url
    else:
        with tempfile.TemporaryDirectory() as folder:
            yield f"{folder}/history.db"


class Writer:
    """Appends what one replica would in one poll, of random tokens with a natural skew."""

    def __init__(self, store: str, namespaces: int = 1) -> None:
        self.store = HistoryStore(parse_location(store))
        self._epoch = self.store.join(Vocabulary(VOCAB)).epoch
        self._salts = [namespace_salt(str(number)) for number in range(namespaces)]
        self._rng, self._numbers = np.random.default_rng(0), itertools.count()

    def append(self) -> None:
        shape = _RESPONSES, LEAD_IN + _FRAGMENT_TOKENS
        texts = (self._rng.zipf(1.2, shape) % VOCAB).astype("<i4")
        builders = [RecordBuilder(0, salt) for salt in self._salts]
        for response, (text, builder) in enumerate(zip(texts, itertools.cycle(builders))):
            builder.add(response, LEAD_IN, _FRAGMENT_TOKENS, text.tobytes())
        records = [(builder.tokens, builder.pack()) for builder in builders]
        append = Append(records, self._epoch, (0, next(self._numbers)))
        self.store.backend.append(append, self.store.retention)


@contextmanager
def writing_fleet(store: str, replicas: int) -> Iterator[None]:
    processes = multiprocessing.get_context("spawn")
    begun, ended = processes.Event(), processes.Event()
    process = processes.Process(target=_write, args=(store, replicas, begun, ended), daemon=True)
    process.start()
    try:
        if not begun.wait(120):
            raise SystemExit("the fleet's writer did not start")
        yield
    finally:
        ended.set()
        process.join()


def _write(store: str, replicas: int, begun: Event, ended: Event) -> None:
    writer, start = Writer(store), time.monotonic()
    begun.set()
    for number in itertools.count() if replicas else ():
        if ended.wait(max(start + number * POLL_SECONDS / replicas - time.monotonic(), 0)):
            return
        writer.append()
