"""The workers' end of the corpus routes.

A call runs on the decode thread, between the same two steps on all ranks of an engine. So a load
is only started here, and polled for. No call raises: after an error on one rank, vLLM leaves the
other ranks' answers in their queues.
"""

from __future__ import annotations

from typing import Any, TypeAlias

import torch

from draftgram.corpus.readers.files import tokenize_documents
from draftgram.corpus.store.change import CorpusLoad
from draftgram.corpus.store.loader import CorpusInput, RootedPath
from draftgram.integrations.serving.drafting import Drafting
from draftgram.kernels.errors import CorpusError, DraftgramError

WORKER_METHOD = "draftgram_corpora"

Answer: TypeAlias = dict[str, Any]
"""Plain values, for vLLM's serialiser: `{"error": text}` or `{"value": ...}`."""

_RESERVED_BYTES_PER_TOKEN = 40


def answer_call(worker: Any, name: str, arguments: list[Any]) -> Answer | None:
    """Becomes a method of every worker. Those of an earlier pipeline stage answer None."""
    corpora = getattr(worker.model_runner.speculator, "corpora", None)
    if corpora is None:
        return None
    try:
        return {"value": getattr(corpora, name)(*arguments)}
    except DraftgramError as error:
        message = str(error)
    except Exception as error:
        message = f"{type(error).__name__}: {error}"
    # A file's name need not be valid Unicode.
    return {"error": message.encode(errors="backslashreplace").decode()}


class WorkerCorpora:
    def __init__(self, drafting: Drafting) -> None:
        self._drafting, self._store = drafting, drafting.drafter.corpora
        self._loads: dict[str, CorpusLoad] = {}
        self._reserved: torch.Tensor | None = None

    def reserve(self, device: torch.device) -> None:
        """Holds the free budget's memory, which vLLM would otherwise give to its KV cache."""
        nbytes = self._store.free_tokens * _RESERVED_BYTES_PER_TOKEN
        self._reserved = torch.empty(nbytes, dtype=torch.uint8, device=device)

    def release(self) -> None:
        if self._reserved is not None:
            self._reserved = None
            torch.cuda.empty_cache()  # Loads allocate on a stream of their own.

    def start(
        self,
        ticket: str,
        corpus_id: str,
        source: dict[str, str] | list[str],
        replace: bool,
        pinned: bool | None,
    ) -> None:
        documents: CorpusInput
        if isinstance(source, dict):
            documents = RootedPath(**source)
        elif self._store.tokenizer is None:
            raise CorpusError("documents cannot be tokenized: the server has no tokenizer")
        else:
            documents = tokenize_documents(source, self._store.tokenizer)
        self.release()
        self._loads[ticket] = self._store.submit(
            corpus_id, documents, replace=replace, pinned=pinned
        )

    def load(
        self, corpus_id: str, source: str | list[list[int]], replace: bool, pinned: bool | None
    ) -> int:
        """For an offline engine, which has no steps to run meanwhile."""
        self.release()
        return self._store.submit(corpus_id, source, replace=replace, pinned=pinned).result()

    def is_loading(self, ticket: str) -> bool:
        return ticket in self._loads and not self._loads[ticket].done()

    def result(self, ticket: str) -> int:
        if ticket not in self._loads:
            raise CorpusError("the load did not start")
        return self._loads[ticket].result(timeout=0)

    def forget(self, ticket: str, undo: bool) -> None:
        """With `undo`, removes what that load added. One that failed leaves its id alone."""
        load = self._loads.pop(ticket, None)
        if undo and load is not None and load.stage == "done":
            self._store.remove(load.corpus_id)

    def remove(self, corpus_id: str) -> None:
        self._store.remove(corpus_id)

    def report(self) -> dict[str, Any]:
        return self._drafting.report().to_json()
