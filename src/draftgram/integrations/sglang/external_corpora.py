"""SGLang's calls on external corpora, with its token counts and error types, over a store."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from draftgram.corpus.store.store import CorpusStore
from draftgram.kernels.errors import CorpusError, InputError


class ExternalCorpora:
    """Checks run inside the store's calls, so that every rank hears of one rank's refusal."""

    def __init__(self, store: CorpusStore, *, evicts: bool = False) -> None:
        self._store, self._evicts = store, evicts
        self.external_corpus_max_tokens = store.max_tokens
        # SGLang counts the separators between documents, and the store does not.
        self._counts: dict[str, int] = {}

    @property
    def remaining_token_budget(self) -> int:
        return self.external_corpus_max_tokens - sum(self.list_external_corpora().values())

    def load_external_corpus_named(
        self, corpus_id: str, chunks: Iterable[Sequence[int]], *, pinned: bool = False
    ) -> int:
        """Loads chunks of token ids, in which -2**31 separates documents. Safe from any thread."""
        room = self._store.max_tokens if self._evicts else self.remaining_token_budget
        text = _Text(chunks, room)
        try:
            self._store.add(corpus_id, text, pinned=pinned)
        except CorpusError as error:
            if text.failure is not None:
                raise text.failure from None
            if corpus_id in self._store.list():
                raise InputError(f"External corpus {corpus_id!r} already exists.") from None
            raise RuntimeError(str(error)) from error
        self._counts[corpus_id] = text.tokens
        return text.tokens

    def commit_external_corpus_load(self, corpus_id: str, loaded_token_count: int) -> None:
        """Has nothing left to do: a load takes its share of the budget as it finishes."""

    def remove_external_corpus(self, corpus_id: str) -> None:
        """Like SGLang's, it passes over an unknown id."""
        try:
            self._store.remove(corpus_id)
        except (CorpusError, InputError) as error:
            if corpus_id in self._store.list():
                raise RuntimeError(str(error)) from error
        self._counts.pop(corpus_id, None)

    def list_external_corpora(self) -> dict[str, int]:
        return {name: self._counts.get(name, tokens) for name, tokens in self._store.list().items()}


class _Text:
    """The chunks as one sequence, since a document may go on in the next chunk."""

    def __init__(self, chunks: Iterable[Sequence[int]], budget: int) -> None:
        self._chunks, self._budget = chunks, budget
        self.tokens = 0
        self.failure: Exception | None = None

    def __iter__(self) -> Iterator[NDArray[np.int64]]:
        try:
            text = self._read()
        except Exception as error:
            self.failure = error
            raise
        yield text

    def _read(self) -> NDArray[np.int64]:
        pieces = []
        for chunk in self._chunks:
            pieces.append(np.fromiter(chunk, np.int64))
            self.tokens += len(pieces[-1])
            if self.tokens > self._budget:
                raise InputError(
                    f"The corpus exceeds the remaining token budget ({self._budget}): "
                    f"it has at least {self.tokens} tokens."
                )
        if not self.tokens:
            raise RuntimeError("The corpus is empty.")
        return np.concatenate(pieces)
