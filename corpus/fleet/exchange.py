"""The thread between a drafter and its history store. No step ever waits for the store."""

from __future__ import annotations

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from draftgram.corpus.fleet.backend import POLL_SECONDS, TIMEOUT_SECONDS, StoreFault
from draftgram.corpus.fleet.delivery import Answer, Delivery
from draftgram.corpus.fleet.history_store import HistoryStore, Vocabulary
from draftgram.corpus.fleet.inbox import Inbox
from draftgram.corpus.fleet.location import Location
from draftgram.corpus.fleet.receiver import Receiver
from draftgram.corpus.fleet.sender import Sender
from draftgram.corpus.fleet.tally import Tally
from draftgram.corpus.history import History
from draftgram.corpus.store.store import CorpusStore
from draftgram.kernels.errors import CorpusError, DraftgramError

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    from draftgram.corpus.fleet.relay import Relay

# While a caller of `synchronize` waits.
_HURRIED_SECONDS = 0.002
_FOLLOW_SECONDS = 0.02
_RETRY_SECONDS = 0.5
_TRIM_SECONDS = 10.0
_IDLE_AFTER_SECONDS = 1.0
_WARN_SECONDS = 60.0

_logger = logging.getLogger("draftgram")


class _Call(NamedTuple):
    """Of `synchronize`."""

    number: int
    deadline: float


class Exchange:
    """Only a group's first rank uses the store. It relays what it reads to the others."""

    def __init__(
        self,
        location: Location,
        vocabulary: Vocabulary,
        history: History,
        corpora: CorpusStore,
        group: ProcessGroup | None,
    ) -> None:
        self._location, self._history, self._corpora = location, history, corpora
        self._store, self._tally = HistoryStore(location), Tally()
        self._sender = Sender(self._store, history, self._tally)
        self._receiver = Receiver(self._store, vocabulary, self._tally)
        self._writer = self._receiver.writer
        self._leads = group is None or group.rank() == 0
        self._relay: Relay | None = None
        if group is not None and group.size() > 1:
            from draftgram.corpus.fleet import relay

            self._relay = relay.Relay(group)
        self._faults: dict[str, Exception] = {}
        self._retry_at: dict[str, float] = {}
        self._warned_at = -math.inf
        self._check_store(vocabulary)
        self.inbox = Inbox(history)
        self.nbytes = self.inbox.nbytes
        self._call: _Call | None = None
        self._calls = self._answered = 0
        self._goal: tuple[int, str, int] | None = None
        self._last_step = 0, -math.inf
        self._trim_at = 0.0
        self._read_to_end: deque[tuple[int, float]] = deque([(0, time.monotonic())])
        self._wake, self._stopping = threading.Event(), False
        self._thread = threading.Thread(target=self._run, name="draftgram-history", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def synchronize(self, timeout: float | None) -> None:
        self._calls += 1
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        self._call = _Call(self._calls, deadline)
        self._wake.set()
        # Ranks must stop at the same delivery, so the first one's clock decides for all.
        last_moment = deadline + (self._corpora.rank_timeout if self._relay else 0)
        try:
            while not (answer := self.inbox.take_until_answer(self._calls, POLL_SECONDS)):
                if not self._thread.is_alive():
                    raise CorpusError(f"this drafter has left {self._store.label}{self._cause()}")
                if time.monotonic() > last_moment:
                    raise TimeoutError(self._too_slow())
        finally:
            self._call = None
        if answer.refusal:
            raise CorpusError(answer.refusal)
        if answer.timeout:
            raise TimeoutError(answer.timeout)

    def stats(self) -> dict[str, float]:
        inbox, marks = self.inbox, list(self._read_to_end)
        settled = inbox.taken_tokens + inbox.discarded_tokens
        waiting = sum(int(d.spans["count"].sum()) for d in list(self._receiver.waiting))
        fresh_at = max((at for tokens, at in marks if tokens <= settled), default=marks[0][1])
        return asdict(self._tally) | {
            "taken_tokens": inbox.taken_tokens,
            "lag_tokens": self._receiver.unread_tokens + waiting + inbox.scheduled_tokens - settled,
            "lag_seconds": time.monotonic() - fresh_at if self._leads else 0.0,
            "connected": int(not self._faults),
        }

    def close(self) -> None:
        """Sends what is left, unless the store keeps it waiting."""
        self._stopping = True
        self._wake.set()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(2 * TIMEOUT_SECONDS)

    def _check_store(self, vocabulary: Vocabulary) -> None:
        """Every rank looks, so that all of them refuse a store that does not fit."""
        try:
            if self._leads:
                self._receiver.receive()
            elif header := self._store.read()[0]:
                self._store.check(header, vocabulary)
        except StoreFault as fault:
            if self._leads:
                self._note_fault("read", fault)
        finally:
            self._store.backend.close()

    def _run(self) -> None:
        with self._store:
            try:
                while not self._stopping:
                    self._wake.clear()
                    if pause := self._lead() if self._leads else self._follow():
                        self._wake.wait(pause)
            except Exception as error:
                # The group's key-value store or the device has failed. Drafting goes on alone.
                self._note_fault("deliver", error)
            if self._leads and "read" not in self._faults:
                with suppress(Exception):
                    self._send_the_rest()

    def _lead(self) -> float:
        """One turn. Returns the seconds until the next."""
        call, receiver = self._call, self._receiver
        if time.monotonic() >= self._trim_at and receiver.header:
            self._attempt("trim", self._trim)
        has_sent_all = "read" not in self._faults and self._attempt("append", self._send)
        has_read = self._attempt("read", self._receive)
        receiver.keep_up(self._is_decoding() and has_read and not call)
        while receiver.waiting and self._deliver(receiver.waiting[0]):
            receiver.waiting.popleft()
        if has_read and receiver.is_at_end and not receiver.waiting:
            self._mark_end()
        if call and call.number > self._answered:
            answer = self._answer(call, has_sent_all and has_read)
            if answer and self._deliver(Delivery(answer=answer)):
                self._answered = call.number
        has_more_to_send = not has_sent_all and "append" not in self._faults
        if has_read and (has_more_to_send or not (receiver.is_at_end or receiver.waiting)):
            return 0
        return _HURRIED_SECONDS if call and receiver.waiting else POLL_SECONDS

    def _follow(self) -> float:
        assert self._relay is not None
        if delivery := self._relay.fetch():
            if delivery.erases:
                self._history.retire_log()
            while not self._stopping and not self.inbox.stage(delivery):
                time.sleep(_HURRIED_SECONDS)
            self._schedule(delivery)
        return _HURRIED_SECONDS if self._call else _FOLLOW_SECONDS

    def _send(self) -> bool:
        header = self._receiver.header
        is_erasing = self.inbox.is_erasing or any(d.erases for d in self._receiver.waiting)
        if header is None or not self._sender.send(header.epoch, self._writer):
            return False
        if not is_erasing:
            self._writer = self._receiver.writer
        return True

    def _send_the_rest(self) -> None:
        # The last commit's tokens are read only once the log has no others.
        for _ in range(2):
            while not self._send():
                self._receive()

    def _receive(self) -> bool:
        if self._receiver.receive():
            self._sender.skip_to(self._history.retire_log())
            # What is generated until the table has been emptied must come back like another's.
            self._writer = 0
        return True

    def _trim(self) -> bool:
        """Appends trim too. This is for a fleet that has fallen silent."""
        self._store.backend.trim(retention := self._store.retention)
        self._trim_at = time.monotonic() + min(_TRIM_SECONDS, retention.seconds / 4)
        return True

    def _deliver(self, delivery: Delivery) -> bool:
        if self._stopping or not self.inbox.stage(delivery):
            return False
        if self._relay:
            self._relay.post(delivery)
        return self._schedule(delivery)

    def _schedule(self, delivery: Delivery) -> bool:
        number = self._relay.number if self._relay else 0
        try:
            self._corpora.agree_on_intake(number, partial(self.inbox.schedule, delivery))
        except CorpusError as error:
            if not self._stopping:
                self._note_fault("deliver", error)
                if self._relay and not self._leads:
                    # The first rank will post anew. Its failed post would keep us one behind.
                    self._relay.skip()
                self._wake.wait(_RETRY_SECONDS)
            return False
        self._faults.pop("deliver", None)
        return True

    def _answer(self, call: _Call, is_sent_and_read: bool) -> Answer | None:
        receiver, fault = self._receiver, self._faults.get("read")
        if is_sent_and_read and (header := receiver.header):
            # A busy fleet never lets the reader reach the end, so the end at this moment will do.
            if not self._goal or self._goal[:2] != (call.number, header.epoch):
                self._goal = call.number, header.epoch, header.total
            has_read_all = receiver.passed is not None and receiver.passed >= self._goal[2]
            if has_read_all and not receiver.waiting:
                return Answer(call.number)
        if isinstance(fault, CorpusError) and not isinstance(fault, StoreFault):
            return Answer(call.number, refusal=str(fault))
        return Answer(call.number, self._too_slow()) if time.monotonic() > call.deadline else None

    def _attempt(self, what: str, action: Callable[[], bool]) -> bool:
        if what in self._faults and time.monotonic() < self._retry_at[what]:
            return False
        try:
            result = action()
        except Exception as error:
            self._note_fault(what, error)
            return False
        if self._faults.pop(what, None) and not self._faults:
            _logger.info("the history store %s works again", self._store.label)
        return result

    def _note_fault(self, what: str, error: Exception) -> None:
        if not isinstance(error, DraftgramError):
            cause = self._location.redacted(f"{type(error).__name__}: {error}").partition("\n")[0]
            error = StoreFault(f"{self._store.label}: {cause}")
        now = time.monotonic()
        self._faults[what], self._retry_at[what] = error.with_traceback(None), now + _RETRY_SECONDS
        self._tally.errors += 1
        if now - self._warned_at > _WARN_SECONDS:
            self._warned_at = now
            _logger.warning("drafting goes on, but the history store fails: %s", str(error))

    def _is_decoding(self) -> bool:
        if self._corpora.steps != self._last_step[0]:
            self._last_step = self._corpora.steps, time.monotonic()
        return time.monotonic() - self._last_step[1] < _IDLE_AFTER_SECONDS

    def _mark_end(self) -> None:
        """Notes that all that is stored by now will be in, once the inbox's tokens are."""
        marks, inbox = self._read_to_end, self.inbox
        marks.append((inbox.scheduled_tokens, time.monotonic()))
        if marks[-2][0] == inbox.scheduled_tokens:
            del marks[-2]
        while len(marks) > 1 and marks[1][0] <= inbox.taken_tokens + inbox.discarded_tokens:
            marks.popleft()

    def _too_slow(self) -> str:
        return f"the history is not yet in step with {self._store.label}{self._cause()}"

    def _cause(self) -> str:
        return "".join(f" ({fault})" for fault in list(self._faults.values())[:1])
