"""Makes a change happen on every rank or on none, at the same step.

Each rank writes to a shared log that it has begun a change, and then its vote. Once all have voted
for it, each writes a step that it promises not to pass undecided; the change is published at the
latest of those. A rank that finds another silent writes that, too. Outcomes follow from the log
alone, and all ranks read it in one order, so no race can give two ranks different answers.
"""

from __future__ import annotations

import itertools
import queue
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist

from draftgram.corpus.pacing import is_decoding
from draftgram.corpus.store.catalog import Catalog
from draftgram.corpus.store.change import CANCELLED, CLOSED, Change
from draftgram.corpus.store.publisher import Publisher
from draftgram.corpus.store.ranks.log import Message, RankLog

# A busy rank promises a step this far ahead, so that the outcome is known before it gets there.
_MAX_SLACK_STEPS = 8
# After one rank has failed, the others have this long to find faults of their own to report.
_GRACE_SECONDS = 1.0
_POLL_SECONDS = (0.0005, 0.005)
_WATCH_SECONDS = 0.25


@dataclass(eq=False)
class _Call:
    """This rank's part in a change."""

    change: Change
    serial: int
    timeout: float
    first_step: int
    begun: float = field(default_factory=time.monotonic)
    cause: BaseException | None = None
    promised: bool = False


@dataclass(eq=False)
class _Proposal:
    """A change as the log tells it. Keys are ranks in the group."""

    kind: str
    corpus_id: str
    serials: dict[int, int] = field(default_factory=dict)
    votes: dict[int, Message] = field(default_factory=dict)
    failures: dict[int, str] = field(default_factory=dict)
    steps: dict[int, int] = field(default_factory=dict)
    failed_at: float = float("inf")


class RankReferee:
    """A thread does the talking, and only while this rank has a change open."""

    def __init__(
        self, catalog: Catalog, publisher: Publisher, group: dist.ProcessGroup, vocab_size: int
    ) -> None:
        self._catalog = catalog
        self._publisher = publisher
        self._log = RankLog(group)
        self._rank = group.rank()
        self._names = dist.get_process_group_ranks(group)
        self._settings = [vocab_size, catalog.max_tokens, catalog.max_corpora, catalog.evict]
        self._serials = itertools.count()
        self._outbox: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        # Guards the open calls. It is held while one is settled, so that happens only once.
        self._lock = threading.RLock()
        self._calls: dict[Change, _Call] = {}
        self._ended: str | None = None
        self._closed = threading.Event()
        self._turns = 0
        # The rest belongs to the talking thread.
        self._proposals: list[_Proposal] = []
        self._heard = [0.0] * len(self._names)
        self._talker = threading.Thread(target=self._talk, name="draftgram-ranks", daemon=True)
        self._talker.start()
        threading.Thread(target=self._watch, name="draftgram-ranks-watch", daemon=True).start()

    def begin(self, change: Change, timeout: float) -> None:
        with self._lock:
            if self._ended:
                self._catalog.reject(change, self._ended)
                return
            call = _Call(change, next(self._serials), timeout, self._publisher.steps)
            self._calls[change] = call
            self._send(change, "begin", kind=change.kind, id=change.corpus_id)

    def ready(self, change: Change) -> None:
        content = [change.tokens, change.checksum, change.pinned]
        terms = {"content or pinning": content, "drafter settings": self._settings}
        self._send(change, "vote", terms=terms, eviction_order=change.eviction_order)

    def fail(self, change: Change, reason: str, cause: BaseException | None = None) -> None:
        with self._lock:
            if change in self._calls:
                self._calls[change].cause = self._calls[change].cause or cause
                self._send(change, "vote", failure=reason)

    def close(self) -> None:
        with self._lock:
            for change in self._calls:
                self.fail(change, CLOSED)
            self._end(CLOSED)
        self._talker.join(_GRACE_SECONDS)

    def _send(self, change: Change, what: str, **fields: Any) -> None:
        with self._lock:
            if change in self._calls:
                self._outbox.put({"what": what, "serial": self._calls[change].serial, **fields})

    def _end(self, reason: str) -> None:
        with self._lock:
            self._ended = self._ended or reason
            for change in self._calls:
                self._catalog.reject(change, reason)
            self._calls.clear()
        self._outbox.put(None)
        self._closed.set()

    def _lose_store(self, cause: str) -> None:
        reason = f"the process group's store, which rank 0 usually hosts, is lost ({cause})"
        with self._lock:
            if any(call.promised for call in self._calls.values()):
                self._publisher.halt(f"other ranks may have changed their corpora: {reason}")
            self._end(reason)

    def _open_calls(self) -> list[_Call]:
        with self._lock:
            return list(self._calls.values())

    def _watch(self) -> None:
        """A store whose host has frozen never answers. Counts ticks, as we may be frozen too."""
        turns, stalled = -1, 0.0
        while not self._closed.wait(_WATCH_SECONDS):
            calls = self._open_calls()
            stalled = stalled + _WATCH_SECONDS if calls and turns == self._turns else 0.0
            turns = self._turns
            if any(stalled >= call.timeout for call in calls):
                self._lose_store(f"no answer within {stalled:g} s")

    def _talk(self) -> None:
        try:
            while True:
                try:
                    message = self._outbox.get(timeout=self._poll_interval())
                except queue.Empty:
                    self._follow(self._log.read())
                    self._keep_time()
                else:
                    if message is None:
                        return
                    self._follow(self._log.append(message))
        except Exception as error:
            self._lose_store(str(error).partition("\n")[0])

    def _poll_interval(self) -> float | None:
        if not self._open_calls():
            return None
        shortest, longest = _POLL_SECONDS
        return min(max((time.monotonic() - max(self._heard)) / 8, shortest), longest)

    def _keep_time(self) -> None:
        now = time.monotonic()
        for call in self._open_calls():
            proposal = self._proposal(self._rank, call.serial)
            if proposal is None:
                continue
            silent = [
                rank
                for rank, heard in enumerate(self._heard)
                if rank != self._rank
                and now - max(call.begun, heard if rank in proposal.serials else 0) > call.timeout
            ]
            if silent:
                self._send(call.change, "timeout", silent=silent, seconds=call.timeout)
            elif now - proposal.failed_at > _GRACE_SECONDS and self._rank not in proposal.votes:
                self._send(call.change, "vote")
            elif now - self._heard[self._rank] > call.timeout / 4:
                self._send(call.change, "alive")

    def _follow(self, messages: Iterable[Message]) -> None:
        self._turns += 1
        for message in messages:
            rank, what = message["rank"], message["what"]
            self._heard[rank] = time.monotonic()
            if what == "begin":
                self._join(message)
            elif proposal := self._proposal(rank, message["serial"]):
                if what == "vote":
                    self._count_vote(proposal, message)
                elif what == "step":
                    self._count_step(proposal, message)
                elif what == "timeout":
                    for silent in message["silent"]:
                        proposal.failures[silent] = f"no answer within {message['seconds']:g} s"
                    self._reject(proposal)

    def _proposal(self, rank: int, serial: int) -> _Proposal | None:
        return next((p for p in self._proposals if p.serials.get(rank) == serial), None)

    def _own_call(self, proposal: _Proposal) -> _Call | None:
        serial = proposal.serials.get(self._rank)
        return next((call for call in self._open_calls() if call.serial == serial), None)

    def _join(self, message: Message) -> None:
        """Calls pair up by kind and id, in order; those on other ids may come in any order."""
        rank, key = message["rank"], (message["kind"], message["id"])
        for proposal in self._proposals:
            if (proposal.kind, proposal.corpus_id) == key and rank not in proposal.serials:
                break
        else:
            proposal = _Proposal(*key)
            self._proposals.append(proposal)
        proposal.serials[rank] = message["serial"]

    def _count_vote(self, proposal: _Proposal, vote: Message) -> None:
        proposal.votes.setdefault(vote["rank"], vote)
        if "failure" in vote:
            proposal.failures.setdefault(vote["rank"], vote["failure"])
            proposal.failed_at = min(proposal.failed_at, time.monotonic())
        if len(proposal.votes) < len(self._names):
            return
        if not proposal.failures:
            for name, first in proposal.votes[0]["terms"].items():
                for rank, other in proposal.votes.items():
                    if other["terms"][name] != first:
                        proposal.failures[rank] = f"{name} not as on rank {self._names[0]}"
        if proposal.failures:
            self._reject(proposal)
            return
        with self._lock:
            if call := self._own_call(proposal):
                call.promised = True
                slack = min(self._publisher.steps - call.first_step, _MAX_SLACK_STEPS)
                # These come many times a second, so no step should have to wait for one.
                if proposal.kind == "extend" and is_decoding():
                    slack = _MAX_SLACK_STEPS
                self._send(call.change, "step", step=self._publisher.hold(call.change, slack))

    def _count_step(self, proposal: _Proposal, message: Message) -> None:
        proposal.steps[message["rank"]] = message["step"]
        if len(proposal.steps) < len(self._names):
            return
        step = max(proposal.steps.values())
        with self._lock:
            call = self._conclude(proposal)
            if call is None:
                return
            if call.change.schedule:
                self._catalog.change_history(call.change, step)
                return
            if proposal.kind != "remove":
                self._catalog.commit(call.change, proposal.votes[0]["eviction_order"], step)
                return
            loads = [
                load
                for load in self._proposals
                if load.corpus_id == proposal.corpus_id
                and load.kind != "remove"
                and len(load.serials) == len(self._names)
            ]
            for load in loads:
                self._reject(load, CANCELLED)
            self._catalog.remove(call.change, bool(loads), step)

    def _reject(self, proposal: _Proposal, reason: str | None = None) -> None:
        with self._lock:
            if call := self._conclude(proposal):
                self._catalog.reject(call.change, reason or self._merged(proposal), call.cause)

    def _conclude(self, proposal: _Proposal) -> _Call | None:
        self._proposals.remove(proposal)
        call = self._own_call(proposal)
        return self._calls.pop(call.change) if call else None

    def _merged(self, proposal: _Proposal) -> str:
        ranks_by_reason: dict[str, list[str]] = {}
        for rank, reason in sorted(proposal.failures.items()):
            ranks_by_reason.setdefault(reason, []).append(str(self._names[rank]))
        return "; ".join(
            f"{'ranks' if len(ranks) > 1 else 'rank'} {', '.join(ranks)}: {reason}"
            for reason, ranks in ranks_by_reason.items()
        )
