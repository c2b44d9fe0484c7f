"""What a store holds, for the command line: its responses put together again, and totals."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from draftgram.corpus.fleet.history_store import HistoryStore
from draftgram.corpus.fleet.records import Fragments, unpack


@dataclass
class Contents:
    """One pass over a store, or over one namespace's `salt`. The counts grow as it goes."""

    store: HistoryStore
    salt: int | None = None
    tokens_by_salt: Counter[int] = field(default_factory=Counter)
    nbytes: int = 0
    damaged_records: int = 0

    def fragments(self) -> Iterator[Fragments]:
        vocab_size = self.store.header().vocabulary.size
        for entries in self.store.pages():
            found = [(unpack(entry.record), len(entry.record)) for entry in entries]
            chosen = [(r, size) for r, size in found if r and self.salt in (None, r.salt)]
            fragments, unfit = Fragments.of([record for record, _ in chosen], vocab_size)
            self.damaged_records += sum(record is None for record, _ in found) + len(unfit)
            for record, size in chosen:
                if record not in unfit:
                    self.tokens_by_salt[record.salt] += record.tokens
                    self.nbytes += size
            yield fragments

    def responses(self) -> Iterator[NDArray[np.int32]]:
        """Where a fragment is missing, its response comes in two parts."""
        growing: dict[tuple[int, int], tuple[int, bytearray]] = {}
        for table, salts, lead_ins, offsets, text in self.fragments():
            data = text.tobytes()
            rows = zip(
                table.tolist(), salts.tolist(), (offsets[:-1] + lead_ins).tolist(), strict=True
            )
            for (response, start, count), salt, first in rows:
                end, tokens = growing.get((salt, response), (start, bytearray()))
                if end != start:
                    yield np.frombuffer(tokens, np.int32)
                    tokens = bytearray()
                tokens += data[4 * first : 4 * (first + count)]
                growing[salt, response] = start + count, tokens
        for key in list(growing):
            yield np.frombuffer(growing.pop(key)[1], np.int32)
