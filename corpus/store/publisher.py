"""Brings committed changes into the kernels' table, between steps."""

from __future__ import annotations

import sys
import threading
from collections import deque
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Protocol

import torch

from draftgram.corpus.history import History
from draftgram.corpus.index.trie import Trie
from draftgram.corpus.pacing import note_step
from draftgram.corpus.side_stream import SideStream
from draftgram.corpus.store.host_memory import release_pages_soon, wait_for_releases
from draftgram.corpus.store.table import CorpusTable, Counter
from draftgram.kernels.errors import CorpusError
from draftgram.kernels.runtime.device import is_capturing

_NEVER = sys.maxsize
_FREED_IN_PASSING_BYTES = 1 << 22


@dataclass(eq=False)
class Corpus:
    corpus_id: str
    tokens: int
    pinned: bool
    trie: Trie
    row: int
    first_step: int = 0
    written: torch.cuda.Event | None = None
    """Until the stream has passed this, the row's counters are those of its last holder."""


class Intake(Protocol):
    """Tokens from a history store, which wait for their step."""

    due: int

    def take(self, step: int) -> None: ...


class Publisher:
    """`sync` belongs to the decode thread; the rest is safe from any."""

    def __init__(
        self, table: CorpusTable, side_stream: SideStream, history: History | None
    ) -> None:
        self.steps = 0
        self.intake: Intake | None = None
        self._history = history
        self._table = table
        self._device = table.keys.device
        self._side_stream = side_stream
        self._changed = threading.Condition()
        self._due = _NEVER
        self._published: dict[int, Corpus] = {}
        self._scheduled: deque[tuple[int, dict[int, Corpus | None]]] = deque()
        self._clearings: set[int] = set()
        self._holds: dict[Hashable, int] = {}
        self._doubt: str | None = None

    def sync(self) -> None:
        self.steps += 1
        note_step()
        if self._history is not None:
            self._history.note_decode_thread()
        if self.steps >= self._due and not is_capturing(self._device):
            with self._changed:
                self._changed.wait_for(lambda: all(h > self.steps for h in self._holds.values()))
                if self._doubt:
                    raise CorpusError(self._doubt)
                while self._scheduled and self._scheduled[0][0] <= self.steps:
                    self._write(self._scheduled[0][1])
                    self._scheduled.popleft()
                if due := {step for step in self._clearings if step <= self.steps}:
                    self._clearings -= due
                    if self._history is not None:
                        self._history.clear()
                self._update_due()
        intake = self.intake
        if intake is not None and self.steps >= intake.due and not is_capturing(self._device):
            intake.take(self.steps)

    def schedule(self, step: int, rows: dict[int, Corpus | None]) -> None:
        """Has the first sync from number `step` on write `rows`, after those scheduled before."""
        with self._changed:
            if self._scheduled and step <= self._scheduled[-1][0]:
                # A corpus that is superseded here was never read, so an idle server frees it now.
                waiting = self._scheduled[-1][1]
                self._dispose(corpus for row in rows if (corpus := waiting.get(row)))
                waiting.update(rows)
            else:
                self._scheduled.append((step, rows))
            self._update_due()

    def schedule_clearing(self, step: int) -> None:
        """Has the first sync from number `step` on clear the history."""
        with self._changed:
            self._clearings.add(step)
            self._update_due()

    def hold(self, holder: Hashable, slack: int) -> int:
        """Returns the number of a sync that has not begun, and will wait for `release`."""
        with self._changed:
            # `sync` counts and then reads `_due`, without the lock. So write first, then read.
            self._due = 0
            step = self._holds[holder] = self.steps + 1 + slack
            self._update_due()
            return step

    def release(self, holder: Hashable) -> None:
        with self._changed:
            if self._holds.pop(holder, None) is not None:
                self._update_due()
                self._changed.notify_all()

    def halt(self, reason: str) -> None:
        """Makes every sync fail: ranks that may draft differently would hang instead."""
        with self._changed:
            self._doubt = reason
            self._update_due()

    @property
    def nbytes(self) -> int:
        with self._changed:
            held = [corpus for _, rows in self._scheduled for corpus in rows.values() if corpus]
            return sum(corpus.trie.nbytes for corpus in (*held, *self._published.values()))

    def usage(self, corpora: Iterable[Corpus]) -> dict[Corpus, tuple[int, int]]:
        """Drafts offered and accepted, for those of `corpora` that kernels have seen."""
        seen = [
            corpus
            for corpus in corpora
            if self._is_published(corpus) and self._side_stream.has_passed(corpus.written)
        ]
        counters = self._side_stream.download(self._table.counters) if seen else []
        return {
            corpus: (counters[corpus.row][Counter.OFFERED], counters[corpus.row][Counter.ACCEPTED])
            for corpus in seen
            if self._is_published(corpus)
        }

    def close(self) -> None:
        with self._changed:
            self._history = self.intake = None
            self._scheduled.clear()
            self._write(dict.fromkeys(self._published))
            self._update_due()
        wait_for_releases()

    def _is_published(self, corpus: Corpus) -> bool:
        with self._changed:
            return self._published.get(corpus.row) is corpus

    def _update_due(self) -> None:
        first = self._scheduled[0][0] if self._scheduled else _NEVER
        self._due = 0 if self._doubt else min([first, *self._clearings, *self._holds.values()])

    def _write(self, rows: dict[int, Corpus | None]) -> None:
        retired = [self._published[row] for row in rows if row in self._published]
        for row, corpus in rows.items():
            if corpus is not None:
                self._table.publish(row, corpus.corpus_id, corpus.trie)
                corpus.first_step = self.steps
                if self._device.type == "cuda":
                    corpus.written = torch.cuda.current_stream(self._device).record_event()
                self._published[row] = corpus
            elif self._published.pop(row, None):
                self._table.withdraw(row)
        if self._device.type == "cuda":
            # The allocator then holds the memory back until this stream's kernels have finished.
            # New corpora too, since a drafter may be dropped without `close`.
            stream = torch.cuda.current_stream(self._device)
            for corpus in (*retired, *filter(None, rows.values())):
                for array in corpus.trie:
                    array.record_stream(stream)
        self._dispose(retired)

    def _dispose(self, corpora: Iterable[Corpus]) -> None:
        for corpus in corpora:
            if self._device.type == "cpu" and corpus.trie.nbytes > _FREED_IN_PASSING_BYTES:
                release_pages_soon(corpus.trie)
