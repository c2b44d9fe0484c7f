"""Follows the history's log, and appends what this drafter generates to the store."""

from __future__ import annotations

import itertools
import secrets

import numpy as np
from numpy.typing import NDArray

from draftgram.corpus.fleet.backend import Append, StoreFull
from draftgram.corpus.fleet.history_store import HistoryStore
from draftgram.corpus.fleet.records import (
    LEAD_IN,
    MAX_FRAGMENT_TOKENS,
    MAX_RECORD_TOKENS,
    RecordBuilder,
)
from draftgram.corpus.fleet.tally import Tally
from draftgram.corpus.history import History, responses_of
from draftgram.corpus.pacing import paced
from draftgram.kernels.limits import MAX_REQUESTS

_SENT_AT_ONCE = 1 << 14
# The log does not say when a response ends, so those that have been silent longest are forgotten.
_OPEN_RESPONSES = 2 * MAX_REQUESTS


class Sender:
    """The log is the queue: while the store takes nothing, its oldest tokens are overwritten."""

    def __init__(self, store: HistoryStore, history: History, tally: Tally) -> None:
        self._store, self._history, self._tally = store, history, tally
        self._number = secrets.randbits(63)
        self._receipts = itertools.count()
        self._cursor = 0
        self._unsent: list[tuple[int, bytes]] = []
        self._receipt = self._number, 0
        self._tails: dict[int, tuple[int, int, bytes]] = {}
        """By serial: a response's salt, its length so far, and its next lead-in."""

    def send(self, epoch: str, writer: int) -> bool:
        """Makes one append at most. Returns whether that leaves nothing to send."""
        is_all = False
        if not self._unsent:
            start = self._cursor
            entries, self._cursor, lost = self._history.generated(start, _SENT_AT_ONCE)
            if lost:
                self._tally.dropped_outgoing_tokens += lost
                self._tails.clear()
            is_all = self._cursor - start == len(entries) < _SENT_AT_ONCE
            if not len(entries):
                return is_all
            self._unsent = self._records(entries, writer)
            self._receipt = self._number, next(self._receipts)
        tokens = sum(count for count, _ in self._unsent)
        append = Append(self._unsent, epoch, self._receipt)
        try:
            if not self._store.backend.append(append, self._store.retention):
                return False
        except StoreFull:
            self._make_room()
            raise
        self._tally.sent_tokens += tokens
        self._unsent = []
        return is_all

    def skip_to(self, position: int) -> None:
        """Drops all that was generated before this position of the log."""
        unsent = sum(count for count, _ in self._unsent)
        self._tally.dropped_outgoing_tokens += unsent + max(position - self._cursor, 0)
        self._cursor, self._unsent = max(position, self._cursor), []
        self._tails.clear()

    def _records(self, entries: NDArray[np.int64], writer: int) -> list[tuple[int, bytes]]:
        """A record holds one namespace, so that erasing it never touches another."""
        tokens, offsets, salts, serials = responses_of(entries)
        data = tokens.astype("<i4").tobytes()
        builders: list[RecordBuilder] = []
        filling: dict[int, RecordBuilder] = {}
        rows = zip(
            serials.tolist(), salts.tolist(), itertools.pairwise(offsets.tolist()), strict=True
        )
        for serial, salt, (begin, end) in paced(rows):
            known_salt, start, lead_in = self._tails.pop(serial, (0, 0, b""))
            if known_salt != salt:
                start, lead_in = 0, b""
            for first in range(begin, end, MAX_FRAGMENT_TOKENS):
                count = min(end - first, MAX_FRAGMENT_TOKENS)
                if salt not in filling or filling[salt].tokens + count > MAX_RECORD_TOKENS:
                    filling[salt] = RecordBuilder(writer, salt)
                    builders.append(filling[salt])
                text = lead_in + data[4 * first : 4 * (first + count)]
                filling[salt].add(self._number + serial, start, count, text)
                start, lead_in = start + count, text[-4 * LEAD_IN :]
            self._tails[serial] = salt, start, lead_in
        if len(self._tails) > 2 * _OPEN_RESPONSES:
            self._tails = dict(list(self._tails.items())[-_OPEN_RESPONSES:])
        return [(builder.tokens, builder.pack()) for builder in builders]

    def _make_room(self) -> None:
        """A full store gives up its oldest records, or else it would stay as it is."""
        if held := self._store.held_tokens():
            self._store.backend.trim(self._store.retention._replace(tokens=held - held // 64 - 1))
