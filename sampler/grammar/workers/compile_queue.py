"""Runs compilations, each on a thread with a worker process, and caches the results."""

from __future__ import annotations

import atexit
import contextlib
import math
import os
import re
import threading
import weakref
from collections import deque
from concurrent.futures import Future, InvalidStateError
from typing import Any, TypeAlias

from cachetools import LRUCache

from draftgram.kernels.errors import GrammarError
from draftgram.sampler.grammar.compiled import Grammar
from draftgram.sampler.grammar.formats import GrammarSpec
from draftgram.sampler.grammar.vocabulary import Vocabulary, read_vocabulary
from draftgram.sampler.grammar.workers.builder import Builder
from draftgram.sampler.grammar.workers.client import Worker, WorkerLostError

_LEAST_COUNT = re.compile(r"\{([1-9]\d{0,9})[,}]")
# Counts, which may be nested, can force a text so long that asking for it takes seconds.
_MOST_REPEATS = 1000

GrammarFuture: TypeAlias = "Future[Grammar | None]"

_CLOSED = "the grammar compiler is closed"
_MAX_RULE_CACHE = 96 << 20
# xgrammar counts its arrays, but not the hash tables, names and objects around them.
_ENTRY_OVERHEAD = 4096


class CompileQueue:
    """Worker processes stay between grammars, for their warm rule caches.

    The threads are not an executor's, which refuses work once the main thread has returned.
    """

    def __init__(
        self, tokenizer: Any, vocab_size: int, cache_bytes: int, deadline: float, workers: int
    ) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._deadline = deadline
        self._max_threads = workers
        self._builder: Builder | None = None
        self._vocabulary: Vocabulary | None = None
        self._rule_cache_bytes = min(cache_bytes // 4, _MAX_RULE_CACHE)
        self._cache = LRUCache[bytes, Grammar](cache_bytes - self._rule_cache_bytes, _size)
        self._closed = False
        self.forget_work()
        _queues.add(self)

    def forget_work(self) -> None:
        """Also for a forked child, where the threads are gone and the workers are the parent's."""
        self._vocabulary_lock = threading.Lock()
        self._lock = threading.RLock()  # The garbage collector may call `close` while it is held.
        self._threads: set[threading.Thread] = set()
        self._jobs: deque[tuple[bytes, GrammarSpec]] = deque()
        self._waiting: dict[bytes, list[GrammarFuture]] = {}
        self._idle: list[Worker] = []
        self._busy: set[Worker] = set()

    @property
    def nbytes(self) -> int:
        with self._lock:
            return int(self._cache.currsize) + (self._builder.nbytes if self._builder else 0)

    def cached(self, key: bytes) -> Grammar | None:
        with self._lock:
            return self._cache.get(key)

    def add(self, key: bytes, spec: GrammarSpec, future: GrammarFuture) -> None:
        with self._lock:
            if self._closed:
                raise GrammarError(_CLOSED)
            if grammar := self._cache.get(key):
                future.set_result(grammar)
            elif key in self._waiting:
                self._waiting[key].append(future)
            else:
                if len(self._threads) < self._max_threads:
                    thread = threading.Thread(target=self._drain, name="dg-grammar", daemon=True)
                    try:
                        thread.start()
                    except RuntimeError as error:  # The interpreter is exiting, or out of threads.
                        raise GrammarError(f"{spec.field} cannot be compiled: {error}") from error
                    self._threads.add(thread)
                self._jobs.append((key, spec))
                self._waiting[key] = [future]

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._jobs.clear()
            self._cache.clear()
            waiting, self._waiting = self._waiting, {}
            while self._idle:
                self._idle.pop().close()
            for worker in self._busy:
                worker.stop()
        for futures in waiting.values():
            _settle(futures, GrammarError(_CLOSED))

    def join(self) -> None:
        """After `close`, waits for the threads, so that none is in native code at exit."""
        with self._lock:
            threads = list(self._threads)
        # A future's callback may close the compiler, and two such threads would wait for ever.
        if threading.current_thread() not in threads:
            for thread in threads:
                thread.join()
        self._builder = None

    def _drain(self) -> None:
        while True:
            with self._lock:
                if not self._jobs:
                    self._threads.discard(threading.current_thread())
                    return
                job = self._jobs.popleft()
            self._run(*job)

    def _run(self, key: bytes, spec: GrammarSpec) -> None:
        with self._lock:
            if all(future.cancelled() for future in self._waiting.get(key, ())):
                _settle(self._waiting.pop(key, []), GrammarError("cancelled"))
                return
        outcome: Grammar | GrammarError
        try:
            outcome = self._compile(spec)
        except GrammarError as error:
            outcome = error
        except Exception as error:  # Whatever happens, no request waits for ever.
            outcome = GrammarError(f"{spec.field}: {error!r}")
        with self._lock:
            futures = self._waiting.pop(key, [])
            if isinstance(outcome, Grammar) and not self._closed:
                with contextlib.suppress(ValueError):  # It is larger than the whole cache.
                    self._cache[key] = outcome
        _settle(futures, outcome)

    def _compile(self, spec: GrammarSpec) -> Grammar:
        worker = self._take_worker()
        reusable = False
        try:
            # A new nursery imports xgrammar while this process does the same.
            vocabulary, builder = self._load_vocabulary()
            if not worker.is_ready:
                worker.load(vocabulary, self._rule_cache_bytes)
            translation = worker.try_out(spec, self._deadline)
            reusable = True
        except GrammarError as error:
            reusable = not isinstance(error, WorkerLostError)
            raise
        finally:
            with self._lock:
                self._busy.remove(worker)
                if reusable and not self._closed:
                    self._idle.append(worker)
                else:
                    worker.close()
        compiled = builder.build(translation)
        ebnf, unenforced, control_tokens = translation
        is_ours = spec.kind in ("json_schema", "choice") or (
            spec.kind == "regex" and not unenforced
        )
        repeats = math.prod(map(int, _LEAST_COUNT.findall(ebnf)))
        may_grow_slow = not is_ours or repeats > _MOST_REPEATS
        return Grammar(compiled, unenforced, control_tokens, vocabulary, may_grow_slow)

    def _take_worker(self) -> Worker:
        with self._lock:
            while self._idle and self._idle[-1].has_died():
                self._idle.pop().close()
            worker = self._idle.pop() if self._idle else None
        worker = worker or Worker()
        with self._lock:
            if self._closed:
                worker.close()
                raise GrammarError(_CLOSED)
            self._busy.add(worker)
        return worker

    def _load_vocabulary(self) -> tuple[Vocabulary, Builder]:
        with self._vocabulary_lock:
            vocabulary, builder = self._vocabulary, self._builder
            if vocabulary is None or builder is None:
                vocabulary = read_vocabulary(self._tokenizer, self._vocab_size)
                builder = Builder(vocabulary.tokenizer_info(), self._rule_cache_bytes)
                self._vocabulary, self._builder = vocabulary, builder
            return vocabulary, builder


_queues: weakref.WeakSet[CompileQueue] = weakref.WeakSet()


def _after_fork() -> None:
    for compile_queue in _queues:
        compile_queue.forget_work()


def _at_exit() -> None:
    for compile_queue in list(_queues):
        compile_queue.close()
        compile_queue.join()


os.register_at_fork(after_in_child=_after_fork)
atexit.register(_at_exit)


def _size(grammar: Grammar) -> int:
    pointers = sum(map(len, grammar.unenforced))
    return int(grammar.compiled.memory_size_bytes) + pointers + _ENTRY_OVERHEAD


def _settle(futures: list[GrammarFuture], outcome: Grammar | GrammarError) -> None:
    for future in futures:
        with contextlib.suppress(InvalidStateError):
            if not future.set_running_or_notify_cancel():
                continue
            if isinstance(outcome, Grammar):
                future.set_result(outcome)
            else:
                future.set_exception(GrammarError(*outcome.args))
