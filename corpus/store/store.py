"""Named corpora that can change while decoding goes on: `drafter.corpora`."""

from __future__ import annotations

import atexit
import builtins
import logging
import os
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from draftgram.corpus.history import History
from draftgram.corpus.side_stream import SideStream
from draftgram.corpus.store.catalog import Catalog
from draftgram.corpus.store.change import CANCELLED, CLOSED, Change, CorpusLoad, Kind
from draftgram.corpus.store.loader import CorpusInput, Loader, RootedPath
from draftgram.corpus.store.publisher import Intake, Publisher
from draftgram.corpus.store.referee import Referee, SoloReferee
from draftgram.corpus.store.table import CorpusTable
from draftgram.kernels.checks import check_int
from draftgram.kernels.errors import CorpusError, DraftgramError, InputError, is_out_of_memory

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

MAX_ID_LENGTH = 256
_JOIN_SECONDS = 5.0

_logger = logging.getLogger("draftgram")
_stores: weakref.WeakSet[CorpusStore] = weakref.WeakSet()


@dataclass(frozen=True)
class CorpusInfo:
    """`offered` and `accepted` count draft tokens since this version was loaded."""

    tokens: int
    nbytes: int
    pinned: bool
    offered: int
    accepted: int


class CorpusStore:
    """Safe from any thread, except `sync` and `close`, which belong to the decode thread.

    A source is an iterable of token-id sequences, or the path of a corpus file, a directory or a
    ready index. A change that raises CorpusError has changed nothing, on any rank.
    """

    def __init__(
        self,
        table: CorpusTable,
        vocab_size: int,
        max_tokens: int,
        *,
        evict: bool = False,
        tokenizer: Any = None,
        process_group: ProcessGroup | None = None,
        history: History | None = None,
    ) -> None:
        max_tokens = check_int("max_corpus_tokens", max_tokens, 0, 2**63 - 1)
        self.tokenizer = tokenizer
        self._rank_timeout = 60.0
        side_stream = SideStream(table.keys.device)
        self._fixed_bytes = table.nbytes + side_stream.nbytes
        self._publisher = Publisher(table, side_stream, history)
        self._catalog = Catalog(self._publisher, max_tokens, len(table.keys), bool(evict))
        self._loader = Loader(self._catalog, side_stream, vocab_size, tokenizer)
        # Changes begin one at a time, so that the referee and the catalog see them in one order.
        self._lock = threading.RLock()
        self._threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self._referee: Referee = SoloReferee(self._catalog)
        if process_group is not None and _checked_group(process_group).size() > 1:
            from draftgram.corpus.store.ranks.referee import RankReferee

            self._referee = RankReferee(self._catalog, self._publisher, process_group, vocab_size)
        _stores.add(self)

    def add(self, corpus_id: str, source: CorpusInput, *, pinned: bool = False) -> int:
        """Loads a new corpus on this thread, and returns its tokens."""
        return self._run("add", corpus_id, source, pinned)

    def replace(self, corpus_id: str, source: CorpusInput, *, pinned: bool | None = None) -> int:
        """Loads a new version, and swaps it in between two steps. By default, a pin stays."""
        return self._run("replace", corpus_id, source, pinned)

    def submit(
        self,
        corpus_id: str,
        source: CorpusInput,
        *,
        replace: bool = False,
        pinned: bool | None = None,
    ) -> CorpusLoad:
        """Starts `add` or `replace` in the background. Every CorpusError comes from `result()`."""
        _check_source(source)
        change, admitted = self._begin("replace" if replace else "add", corpus_id, pinned)
        change.outcome.add_done_callback(_log_failure)
        if admitted:
            thread = threading.Thread(
                target=self._load, args=(change, source), name="draftgram-load", daemon=True
            )
            try:
                thread.start()
            except RuntimeError as error:
                self._referee.fail(change, str(error), error)
            else:
                with self._lock:
                    self._threads.add(thread)
        return CorpusLoad(change, lambda: self._referee.fail(change, CANCELLED))

    def remove(self, corpus_id: str) -> None:
        """Removes a corpus, cancels a load of that id, and frees their budget."""
        change, _ = self._begin("remove", corpus_id, None)
        self._referee.ready(change)
        change.outcome.result()

    def clear_history(self) -> None:
        """Has the history cleared between two steps, the same ones on every rank. Corpora stay."""
        self._change_history(Change("clear", "", None, schedule=self._publisher.schedule_clearing))

    def agree_on_intake(self, number: int, schedule: Callable[[int], None]) -> None:
        """Calls `schedule` with a step, on all ranks or on none. Their `number` must agree."""
        self._change_history(Change("extend", "", None, checksum=number, schedule=schedule))

    def take_from(self, intake: Intake) -> None:
        """Has every `sync` take in what is due."""
        self._publisher.intake = intake

    @property
    def steps(self) -> int:
        """The calls of `sync` so far."""
        return self._publisher.steps

    def list(self) -> dict[str, int]:
        """Tokens by id, without the loads under way."""
        return {name: corpus.tokens for name, corpus in self._catalog.corpora().items()}

    def info(self) -> dict[str, CorpusInfo]:
        """Size and use by id. Never waits for the decode stream, so it may lag a step."""
        corpora = self._catalog.corpora()
        usage = self._publisher.usage(corpora.values())
        return {
            name: CorpusInfo(c.tokens, c.trie.nbytes, c.pinned, *usage.get(c, (0, 0)))
            for name, c in corpora.items()
        }

    @property
    def max_tokens(self) -> int:
        return self._catalog.max_tokens

    @property
    def free_tokens(self) -> int:
        """The budget that neither corpora nor loads have taken."""
        return max(self._catalog.free_tokens(), 0)

    @property
    def rank_timeout(self) -> float:
        """The seconds for which a rank may be silent before a change fails. Set all ranks alike."""
        return self._rank_timeout

    @rank_timeout.setter
    def rank_timeout(self, seconds: float) -> None:
        if not isinstance(seconds, int | float) or not seconds > 0:
            raise InputError(f"rank_timeout must be a positive number of seconds, not {seconds!r}")
        self._rank_timeout = seconds

    @property
    def nbytes(self) -> int:
        """Indexes, table and staging. A removed index counts until the next `sync`."""
        return self._fixed_bytes + self._publisher.nbytes

    def sync(self) -> None:
        """Makes finished changes visible to the kernels queued after it on the current stream."""
        self._publisher.sync()

    def close(self) -> None:
        """Cancels the loads and frees the corpora."""
        self._stop_threads()
        self._publisher.close()

    def _run(self, kind: Kind, corpus_id: str, source: CorpusInput, pinned: bool | None) -> int:
        _check_source(source)
        change, admitted = self._begin(kind, corpus_id, pinned)
        try:
            if admitted:
                self._load(change, source)
            return change.outcome.result()
        finally:
            if not change.outcome.done():
                self._referee.fail(change, CANCELLED)

    def _change_history(self, change: Change) -> None:
        self._admit(change)
        self._referee.ready(change)
        change.outcome.result()

    def _begin(self, kind: Kind, corpus_id: str, pinned: bool | None) -> tuple[Change, bool]:
        _check_id(corpus_id)
        change = Change(kind, corpus_id, None if pinned is None and kind != "add" else bool(pinned))
        return change, self._admit(change)

    def _admit(self, change: Change) -> bool:
        """Returns whether the change may go on. Other ranks must hear of a refusal too."""
        with self._lock:
            if self._catalog.closed:
                self._catalog.reject(change, CLOSED)
            else:
                self._referee.begin(change, self._rank_timeout)
            if change.outcome.done():
                return False
            try:
                return change.kind not in ("add", "replace") or self._catalog.admit(change)
            except CorpusError as error:
                self._referee.fail(change, str(error))
                return False

    def _load(self, change: Change, source: CorpusInput) -> None:
        try:
            self._loader.load(change, source)
            if self._catalog.evict:
                change.eviction_order = self._least_useful_first()
        except BaseException as error:
            # The error may be kept for long, and its frames hold the corpus.
            traceback.clear_frames(error.__traceback__)
            self._referee.fail(change, _reason(error), error)
            if not isinstance(error, Exception):
                raise
        else:
            self._referee.ready(change)

    def _least_useful_first(self) -> builtins.list[str]:
        """By accepted drafts per step; among equals, the oldest first."""
        corpora = self._catalog.corpora()
        rates = {
            corpus.corpus_id: accepted / (self._publisher.steps - corpus.first_step + 1)
            for corpus, (_, accepted) in self._publisher.usage(corpora.values()).items()
        }
        return sorted(corpora, key=lambda corpus_id: rates.get(corpus_id, 0.0))

    def _stop_threads(self) -> None:
        self._referee.close()
        with self._lock:
            self._catalog.close()
            threads = set(self._threads) - {threading.current_thread()}
        # A source that blocks cannot be interrupted, and its thread can no longer change anything.
        deadline = time.monotonic() + _JOIN_SECONDS
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))


@atexit.register
def _stop_all() -> None:
    """A thread that is still in native code when the interpreter ends may abort the process."""
    for store in list(_stores):
        store._stop_threads()


def _check_id(corpus_id: Any) -> None:
    if not isinstance(corpus_id, str):
        raise InputError(f"a corpus id must be a string, not {type(corpus_id).__name__}")
    if not 0 < len(corpus_id) <= MAX_ID_LENGTH or not corpus_id.isprintable():
        raise InputError(
            f"a corpus id must have 1 to {MAX_ID_LENGTH} printable characters, "
            f"not {corpus_id[:MAX_ID_LENGTH]!r}"
        )


def _check_source(source: Any) -> None:
    # Data sets often offer indexing alone, which iteration falls back on.
    known = isinstance(source, Iterable | os.PathLike | RootedPath) or hasattr(
        source, "__getitem__"
    )
    if isinstance(source, bytes) or not known:
        raise InputError(
            "a corpus source must be a path or an iterable of token-id sequences, "
            f"not {type(source).__name__}"
        )


def _checked_group(group: Any) -> ProcessGroup:
    if not isinstance(group, torch.distributed.ProcessGroup):
        raise InputError(f"process_group must be a group that this rank is in, not {group!r}")
    return group


def _reason(error: BaseException) -> str:
    if is_out_of_memory(error):
        return "out of memory"
    if isinstance(error, DraftgramError | OSError):
        return str(error)
    return f"{type(error).__name__}: {error}"


def _log_failure(outcome: Future[int]) -> None:
    if error := outcome.exception():
        _logger.warning("%s", error)
