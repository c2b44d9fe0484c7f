"""The accounts: which corpora exist, what the loads have reserved, and what makes way."""

from __future__ import annotations

import threading
from collections.abc import Sequence

from draftgram.corpus.index.trie import Trie
from draftgram.corpus.store.change import CANCELLED, CLOSED, Change, Stage
from draftgram.corpus.store.publisher import Corpus, Publisher
from draftgram.kernels.errors import CorpusError


class Catalog:
    """Safe from any thread. The same commits in the same order give the same rows and evictions."""

    def __init__(self, publisher: Publisher, max_tokens: int, max_corpora: int, evict: bool):
        self._lock = threading.RLock()
        self.max_tokens = max_tokens
        self.max_corpora = max_corpora
        self.evict = evict
        self.closed = False
        self._publisher = publisher
        self._corpora: dict[str, Corpus] = {}
        self._loads: dict[str, Change] = {}

    def corpora(self) -> dict[str, Corpus]:
        with self._lock:
            return dict(self._corpora)

    def free_tokens(self) -> int:
        with self._lock:
            return self.max_tokens - sum(self._claims(evicting=False).values())

    def admit(self, load: Change) -> bool:
        """Gives a load its id and a row. Returns False if it has been settled meanwhile."""
        with self._lock:
            if load.outcome.done():
                return False
            if load.corpus_id in self._loads:
                raise CorpusError("it is already being loaded")
            self._check_existence(load)
            claims = self._claims(self.evict)
            if load.corpus_id not in claims and len(claims) >= self.max_corpora:
                raise CorpusError(f"all {self.max_corpora} places (max_corpora) are taken")
            self._loads[load.corpus_id] = load
            return True

    def advance(self, load: Change, stage: Stage, trie: Trie | None = None) -> None:
        """Moves a load on, unless it has been stopped. Its last stage brings the trie."""
        with self._lock:
            if load.stopped:
                raise CorpusError(CANCELLED)
            load.stage, load.trie = stage, trie

    def reserve(self, load: Change, tokens: int) -> None:
        with self._lock:
            if load.stopped:
                raise CorpusError(CANCELLED)
            claims = self._claims(self.evict)
            room = self.max_tokens - sum(claims.values()) + claims[load.corpus_id]
            if load.tokens + tokens > room:
                # At once, so that the loads that compete with this one can still finish.
                self._forget(load)
                raise CorpusError(
                    f"it is over the token budget: at least {load.tokens + tokens:,} tokens, with "
                    f"room for {room:,} of {self.max_tokens:,} (max_corpus_tokens)"
                )
            load.tokens += tokens

    def commit(self, load: Change, eviction_order: Sequence[str], step: int) -> None:
        """Enters a finished load. It cannot fail: the reservation has kept its room."""
        with self._lock:
            if load.outcome.done():
                return
            assert load.trie is not None
            old = self._corpora.pop(load.corpus_id, None)
            rows: dict[int, Corpus | None] = {}
            for victim in self._victims(load.tokens, eviction_order):
                rows[self._corpora.pop(victim.corpus_id).row] = None
            taken = {corpus.row for corpus in self._corpora.values()}
            row = old.row if old else min(set(range(self.max_corpora)) - taken)
            pinned = bool(old and old.pinned) if load.pinned is None else load.pinned
            corpus = Corpus(load.corpus_id, load.tokens, pinned, load.trie, row)
            self._corpora[load.corpus_id] = rows[row] = corpus
            self._publisher.schedule(step, rows)
            self._settle(load, None)

    def remove(self, removal: Change, cancelled_a_load: bool, step: int) -> None:
        with self._lock:
            if removal.outcome.done():
                return
            corpus = self._corpora.pop(removal.corpus_id, None)
            if corpus:
                self._publisher.schedule(step, {corpus.row: None})
            if corpus or cancelled_a_load:
                self._settle(removal, None)
            else:
                self.reject(removal, "it does not exist")

    def cancel_and_remove(self, removal: Change, step: int) -> None:
        """Like `remove`, but first cancels any load of that id."""
        with self._lock:
            load = self._loads.get(removal.corpus_id)
            if load:
                self.reject(load, CANCELLED)
            self.remove(removal, load is not None, step)

    def change_history(self, change: Change, step: int) -> None:
        assert change.schedule is not None
        with self._lock:
            if not change.outcome.done():
                change.schedule(step or self._publisher.steps + 1)
                self._settle(change, None)

    def reject(self, change: Change, reason: str, cause: BaseException | None = None) -> None:
        subject = "the history" if change.schedule else f"corpus {change.corpus_id!r}"
        error = CorpusError(f"cannot {change.kind} {subject}: {reason}")
        error.__cause__ = cause
        with self._lock:
            if not change.outcome.done():
                self._settle(change, error)

    def close(self) -> None:
        with self._lock:
            self.closed = True
            for load in list(self._loads.values()):
                self.reject(load, CLOSED)
            self._corpora.clear()

    def _check_existence(self, load: Change) -> None:
        exists = load.corpus_id in self._corpora
        if load.kind == "add" and exists:
            raise CorpusError("it already exists")
        if load.kind == "replace" and not exists:
            raise CorpusError("it does not exist")

    def _claims(self, evicting: bool) -> dict[str, int]:
        """Tokens by id that no other load may take. A replace claims the larger version."""
        claims = {
            corpus_id: corpus.tokens
            for corpus_id, corpus in self._corpora.items()
            if corpus.pinned or not evicting
        }
        for corpus_id, load in self._loads.items():
            claims[corpus_id] = max(claims.get(corpus_id, 0), load.tokens)
        return claims

    def _victims(self, tokens: int, order: Sequence[str]) -> list[Corpus]:
        excess = sum(corpus.tokens for corpus in self._corpora.values()) + tokens - self.max_tokens
        needs_row = len(self._corpora) >= self.max_corpora
        place = {corpus_id: index for index, corpus_id in enumerate(order)}
        unpinned = [corpus for corpus in self._corpora.values() if not corpus.pinned]
        victims: list[Corpus] = []
        for corpus in sorted(unpinned, key=lambda c: place.get(c.corpus_id, len(order))):
            if excess <= 0 and (victims or not needs_row):
                break
            victims.append(corpus)
            excess -= corpus.tokens
        # A later, larger victim may have made an earlier one needless.
        for corpus in reversed(victims[:-1]):
            if excess + corpus.tokens <= 0:
                victims.remove(corpus)
                excess += corpus.tokens
        return victims

    def _forget(self, change: Change) -> None:
        change.stopped = True
        change.trie = None
        if self._loads.get(change.corpus_id) is change:
            del self._loads[change.corpus_id]

    def _settle(self, change: Change, error: CorpusError | None) -> None:
        self._forget(change)
        self._publisher.release(change)
        if error is None:
            change.stage = "done"
            change.outcome.set_result(change.tokens)
        else:
            change.stage = "failed"
            change.outcome.set_exception(error)
