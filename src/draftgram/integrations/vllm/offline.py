"""Corpora and metrics of the drafter inside vLLM's offline `LLM`."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

from draftgram.corpus.paths import PathLike
from draftgram.integrations.reports import CorpusReport
from draftgram.integrations.vllm.plugin import drafts_with_us
from draftgram.integrations.vllm.routes.corpus_calls import WORKER_METHOD
from draftgram.kernels.checks import TokenIds, token_array
from draftgram.kernels.errors import CorpusError, InputError


class LLMDrafter:
    """Each call runs between two steps, on all ranks or none, and returns when it is done."""

    def __init__(self, llm: Any) -> None:
        if not drafts_with_us(llm.llm_engine.vllm_config.speculative_config):
            raise InputError('this LLM has no speculative_config with "method": "draftgram"')
        self._llm = llm

    def add_corpus(
        self,
        corpus_id: str,
        source: PathLike | Iterable[str | TokenIds],
        *,
        replace: bool = False,
        pinned: bool | None = None,
    ) -> int:
        """Loads a file or folder, or documents that are texts or token ids. Returns the tokens."""
        plain: str | list[list[int]]
        if isinstance(source, str | os.PathLike):
            plain = os.path.abspath(source)  # The workers may have another working directory.
        else:
            plain = [self._ids(document) for document in source]
        return int(self._call("load", corpus_id, plain, replace, pinned))

    def remove_corpus(self, corpus_id: str) -> None:
        self._call("remove", corpus_id)

    def report(self) -> CorpusReport:
        """The corpora, and in `drafts` the counts by source, the totals and the memory."""
        return CorpusReport.from_json(self._call("report"))

    def _ids(self, document: str | TokenIds) -> list[int]:
        if isinstance(document, str):
            document = self._llm.get_tokenizer().encode(document, add_special_tokens=False)
        ids: list[int] = token_array("a document", document).tolist()
        return ids

    def _call(self, name: str, *arguments: Any) -> Any:
        ranks = self._llm.collective_rpc(WORKER_METHOD, args=(name, list(arguments)))
        answers = [answer for answer in ranks if answer is not None]
        for answer in answers:
            if "error" in answer:
                raise CorpusError(answer["error"])
        return answers[0]["value"]
