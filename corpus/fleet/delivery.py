"""What the store's reader hands to the decode thread, on every rank."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from draftgram.corpus.fleet.records import LEAD_IN, Fragments
from draftgram.kernels.drafting.state import SPAN

MAX_SPANS = 1 << 12
MAX_TOKENS = 1 << 16
MAX_WORDS = MAX_TOKENS + LEAD_IN * MAX_SPANS


class Answer(NamedTuple):
    """Ends a call of `synchronize`."""

    call: int
    timeout: str | None = None
    refusal: str | None = None


@dataclass
class Delivery:
    """An erasure, tokens or an answer."""

    erases: bool = False
    spans: NDArray[Any] = field(default_factory=lambda: np.zeros(0, SPAN))
    text: NDArray[np.int32] = field(default_factory=lambda: np.zeros(0, np.int32))
    answer: Answer | None = None

    def pack(self) -> bytes:
        head = json.dumps([self.erases, len(self.spans), self.answer]).encode()
        return b"".join([head, b"\n", self.spans.tobytes(), self.text.tobytes()])

    @classmethod
    def unpack(cls, data: bytes) -> Delivery:
        head, _, body = data.partition(b"\n")
        erases, rows, answer = json.loads(head)
        spans = np.frombuffer(body, SPAN, rows)
        text = np.frombuffer(body[spans.nbytes :], np.int32)
        return cls(erases, spans, text, Answer(*answer) if answer else None)


def deliveries_of(fragments: Fragments) -> list[Delivery]:
    counts, offsets = fragments.table["count"], fragments.offsets
    totals, deliveries, first = np.cumsum(counts, dtype=np.int64), [], 0
    while first < len(counts):
        limit = totals[first] - counts[first] + MAX_TOKENS
        end = min(int(np.searchsorted(totals, limit, "right")), first + MAX_SPANS)
        spans = np.zeros(end - first, SPAN)
        spans["text"] = offsets[first:end] - offsets[first]
        spans["salt"] = fragments.salts[first:end]
        spans["begin"], spans["count"] = fragments.lead_ins[first:end], counts[first:end]
        deliveries.append(Delivery(spans=spans, text=fragments.text[offsets[first] : offsets[end]]))
        first = end
    return deliveries
