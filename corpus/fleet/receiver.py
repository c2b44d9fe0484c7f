"""Reads the store, from its oldest record on, and turns what others wrote into deliveries."""

from __future__ import annotations

import secrets
import time
from collections import deque

from draftgram.corpus.fleet.backend import START, Entry
from draftgram.corpus.fleet.delivery import Delivery, deliveries_of
from draftgram.corpus.fleet.history_store import Header, HistoryStore, Vocabulary
from draftgram.corpus.fleet.records import Fragments, Record, unpack
from draftgram.corpus.fleet.tally import Tally
from draftgram.corpus.pacing import paced

# redis-py holds the GIL while it parses a page, so a step could wait for a long one.
PAGE_RECORDS = 64
_PAGES_AT_ONCE = 8
_OVERRUN_SECONDS = 5.0


class Receiver:
    """The store is the queue: nothing is read while `waiting` holds a delivery."""

    def __init__(self, store: HistoryStore, vocabulary: Vocabulary, tally: Tally) -> None:
        self._store, self._vocabulary, self._tally = store, vocabulary, tally
        self.header: Header | None = None
        self.waiting: deque[Delivery] = deque()
        self.writer = _new_writer()
        """Marks the records whose tokens this drafter has counted already."""
        self.passed: int | None = None
        """The tokens ever appended, up to the position. None before the first record."""
        self.is_at_end = False
        self._position = START
        self._behind_since: tuple[float, int] | None = None

    @property
    def unread_tokens(self) -> int:
        header, passed = self.header, self.passed
        return max(header.total - passed, 0) if header and passed is not None else 0

    def receive(self) -> bool:
        """Returns whether it has found an erasure."""
        records: list[Record] = []
        try:
            for _ in range(_PAGES_AT_ONCE):
                limit = 0 if self.waiting else PAGE_RECORDS
                header, entries = self._store.read(self._position, limit)
                known = self.header
                if not (header and known and header.epoch == known.epoch):
                    self._start_over()
                    if known and self.header and self.header.identity == known.identity:
                        records.clear()
                        self._erase()
                        return True
                    break
                self._store.check(header, self._vocabulary)
                self.header = header
                if header.total < known.total:
                    # The database has gone back to a snapshot, all of which has been here.
                    self._position, self.passed = header.last, header.total
                    break
                records += self._records_of_others(entries, header)
                self.is_at_end = (limit > 0 and not entries) or self._position == header.last
                if self.is_at_end:
                    self._pass_to(header.total)
                if self.is_at_end or not limit:
                    break
        finally:
            self._queue(records)
        return False

    def keep_up(self, is_decoding: bool) -> None:
        """Skips to the end if the fleet outruns a drafter that takes in all that it can."""
        if self.is_at_end or not is_decoding or self.header is None:
            self._behind_since = None
        elif self._behind_since is None:
            self._behind_since = time.monotonic(), self.unread_tokens
        elif time.monotonic() - self._behind_since[0] > _OVERRUN_SECONDS:
            if self.unread_tokens > self._behind_since[1]:
                self._position = self.header.last
                self._pass_to(self.header.total)
            self._behind_since = None

    def _start_over(self) -> None:
        self.header = self._store.join(self._vocabulary)
        self._position, self.passed, self.is_at_end = START, None, False

    def _erase(self) -> None:
        """The table cannot forget one namespace, so it forgets all and fills again."""
        self.writer = _new_writer()
        self.waiting = deque([Delivery(erases=True)])

    def _records_of_others(self, entries: list[Entry], header: Header) -> list[Record]:
        records = []
        for position, first, data in paced(entries):
            self._position, record = position, unpack(data)
            if record is None:
                self._tally.damaged_records += 1
                continue
            if first is not None and first + record.tokens <= header.total:
                self._pass_to(first)
                self.passed = max(self.passed or 0, first + record.tokens)
            if record.writer != self.writer:
                records.append(record)
        return records

    def _pass_to(self, total: int) -> None:
        """Tokens up to here that never came were trimmed, damaged or skipped."""
        if self.passed is not None:
            self._tally.dropped_incoming_tokens += max(total - self.passed, 0)
        self.passed = max(self.passed or 0, total)

    def _queue(self, records: list[Record]) -> None:
        if records:
            fragments, unfit = Fragments.of(records, self._vocabulary.size)
            self._tally.damaged_records += len(unfit)
            self._tally.dropped_incoming_tokens += sum(record.tokens for record in unfit)
            self.waiting += deliveries_of(fragments)


def _new_writer() -> int:
    return 1 + secrets.randbits(63)
