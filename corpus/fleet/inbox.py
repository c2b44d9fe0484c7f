"""Holds deliveries in device memory until the step at which they are counted in the history."""

from __future__ import annotations

import sys
import threading
from collections import deque
from typing import NamedTuple

import numpy as np
import torch

from draftgram.corpus.fleet.delivery import MAX_SPANS, MAX_WORDS, Answer, Delivery
from draftgram.corpus.history import History
from draftgram.corpus.side_stream import beside_decoding
from draftgram.kernels.drafting.remember import SpanCounter
from draftgram.kernels.drafting.state import SPAN, structs
from draftgram.kernels.runtime.staging import Staging

STEP_TOKENS = 8192
"""The most that one step takes in. Only a drafter that is behind comes near it."""
PIECE_TOKENS = 384
"""What a step takes in while a poll brings at most six times that. No fragment is longer."""
_SPREAD_STEPS = 6
_HALF_SPANS, _HALF_WORDS = 2 * MAX_SPANS + 1, 2 * MAX_WORDS
_NEVER = sys.maxsize


class _Piece(NamedTuple):
    step: int
    first_row: int
    rows: int = 0
    tokens: int = 0
    erases: bool = False
    answer: Answer | None = None
    opens_delivery: bool = False


class Inbox:
    """The exchange's thread fills one half of the buffers while steps may still read the other.

    What a step takes depends only on the deliveries and their steps, so ranks agree.
    """

    def __init__(self, history: History) -> None:
        self._history = history
        self._device = device = history.sets.device
        self._spans = structs(SPAN, 2 * _HALF_SPANS, device=device)
        self._text = self._spans.new_zeros(2 * _HALF_WORDS)
        self._counter = SpanCounter(history.sets, self._text, self._spans)
        self._staging = Staging(device, 4 * MAX_WORDS + SPAN.itemsize * MAX_SPANS)
        self.nbytes = self._spans.nbytes + self._text.nbytes + self._staging.nbytes
        self._half = self._row = self._word = 0
        self._lock = threading.Lock()
        self._arrived = threading.Event()
        self._pieces: deque[_Piece] = deque()
        self._erasure_steps: deque[int] = deque()
        self.due = _NEVER
        """The first step that has something to take."""
        self.scheduled_tokens = self.taken_tokens = self.discarded_tokens = 0

    @property
    def is_erasing(self) -> bool:
        return bool(self._erasure_steps)

    def stage(self, delivery: Delivery) -> bool:
        """Uploads the tokens if there is room, which is theirs only once they are scheduled."""
        rows, words = len(delivery.spans), len(delivery.text)
        if not rows:
            return True
        row, word = self._place(delivery)
        with beside_decoding(self._device):
            # Once a launch has begun on this half, none reads the other any more.
            is_other_half = row // _HALF_SPANS != self._half
            if is_other_half and int(self._counter.reached) // _HALF_SPANS != self._half:
                return False
            spans = delivery.spans.copy()
            spans["text"] += word
            self._staging.upload(
                self._spans[row : row + rows], spans.view(np.int32).reshape(rows, -1)
            )
            self._staging.upload(self._text[word : word + words], delivery.text)
            if self._device.type == "cuda":
                torch.cuda.current_stream(self._device).synchronize()
        return True

    def schedule(self, delivery: Delivery, step: int) -> None:
        """Spreads the delivery that was staged last over a few steps, from `step` on."""
        row, word = self._place(delivery)
        pieces = [_Piece(step, row, erases=delivery.erases, answer=delivery.answer)]
        if rows := len(delivery.spans):
            totals = np.cumsum(delivery.spans["count"])
            pieces, first, before = [], 0, 0
            parts = -(-int(totals[-1]) // PIECE_TOKENS)
            while first < rows:
                end = int(np.searchsorted(totals, before + PIECE_TOKENS, "right"))
                delay = len(pieces) * min(parts, _SPREAD_STEPS) // parts
                tokens = int(totals[end - 1]) - before
                pieces.append(
                    _Piece(step + delay, row + first, end - first, tokens, opens_delivery=not first)
                )
                first, before = end, before + tokens
            self._half, self._row, self._word = (
                row // _HALF_SPANS,
                row + rows,
                word + len(delivery.text),
            )
            self.scheduled_tokens += before
        with self._lock:
            self._pieces += pieces
            self.due = min(self.due, step)
            if delivery.erases:
                self._erasure_steps.append(step)
        self._arrived.set()

    def take(self, step: int) -> None:
        """Counts what is due, on the current stream. Belongs to the decode thread."""
        pieces = self._pieces
        with self._lock:
            while self._erasure_steps and self._erasure_steps[0] <= step:
                self._erase()
            self._count(step)
            self.due = pieces[0].step if pieces else _NEVER
            if self._erasure_steps:
                self.due = min(self.due, self._erasure_steps[0])

    def take_until_answer(self, call: int, seconds: float) -> Answer | None:
        """Takes what has come, due or not, after waiting that long for it."""
        self._arrived.wait(seconds)
        self._arrived.clear()
        while self._pieces:
            with self._lock:
                piece = self._pieces[0]
                if piece.erases:
                    self._erase()
                elif piece.rows:
                    # A launch's bounds shape the table, and a late rank finds more deliveries.
                    self._count(_NEVER, one_delivery=True)
                elif (answer := self._pieces.popleft().answer) and answer.call == call:
                    return answer
        return None

    def _place(self, delivery: Delivery) -> tuple[int, int]:
        """Its first row and word: after the last delivery, or at the start of the other half."""
        end, other = self._half + 1, 1 - self._half
        # A half's last row stays free, so the row after a delivery is always in the same half.
        has_rows = self._row + len(delivery.spans) < end * _HALF_SPANS
        if has_rows and self._word + len(delivery.text) <= end * _HALF_WORDS:
            return self._row, self._word
        return other * _HALF_SPANS, other * _HALF_WORDS

    def _count(self, step: int, *, one_delivery: bool = False) -> None:
        """One launch, for as many pieces as lie side by side."""
        pieces = self._pieces
        if not pieces or pieces[0].step > step:
            return
        _, first_row, rows, tokens, *_ = pieces.popleft()
        while rows and pieces and (piece := pieces[0]).step <= step:
            is_next = piece.rows and piece.first_row == first_row + rows
            if not is_next or tokens + piece.tokens > STEP_TOKENS:
                break
            if one_delivery and piece.opens_delivery:
                break
            pieces.popleft()
            rows, tokens = rows + piece.rows, tokens + piece.tokens
        if rows:
            self._counter(first_row, rows)
            self.taken_tokens += tokens

    def _erase(self) -> None:
        while not (piece := self._pieces.popleft()).erases:
            self.discarded_tokens += piece.tokens
        self._history.erase()
        # It counts nothing, but frees the room of what was discarded.
        self._counter(piece.first_row, 0)
        self._erasure_steps.popleft()
