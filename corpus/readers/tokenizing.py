"""Tokenizes a stream of texts in batches."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from draftgram.corpus.pacing import paced
from draftgram.corpus.readers.fields import Document
from draftgram.kernels.errors import CorpusError

MAX_TEXT_CHARS = 1 << 18
"""Longer texts are split, since a tokenizer needs over a hundred bytes for each character."""

_BATCH_SIZE = 1 << 19
_BATCH_DOCUMENTS = 512


def split_text(blocks: Iterable[str]) -> Iterator[str]:
    """Joins the blocks, and cuts them where needed: at a paragraph, a line or a word if it can."""
    held: list[str] = []
    size = 0
    for block in blocks:
        held.append(block)
        size += len(block)
        if size <= MAX_TEXT_CHARS:
            continue
        text, start = "".join(held), 0
        while (limit := start + MAX_TEXT_CHARS) < len(text):
            cuts = (
                text.rfind(gap, limit - MAX_TEXT_CHARS // 2, limit) for gap in ("\n\n", "\n", " ")
            )
            end = next((cut for cut in cuts if cut >= 0), limit)
            yield text[start:end]
            start = end
        held, size = [text[start:]], len(text) - start
    yield "".join(held)


def tokenize(documents: Iterable[Document], tokenizer: Any) -> Iterator[list[int]]:
    """Encodes the texts, without special tokens, and passes token ids through. Keeps the order.

    The caller paces the work that yields the documents.
    """
    for batch in _batches(documents):
        encoded = _encode([document for document in batch if isinstance(document, str)], tokenizer)
        for document in paced(batch):
            if ids := next(encoded) if isinstance(document, str) else document:
                yield ids


def _batches(documents: Iterable[Document]) -> Iterator[list[Document]]:
    batch: list[Document] = []
    size = 0
    for document in documents:
        if (length := len(document)) > MAX_TEXT_CHARS and isinstance(document, str):
            yield batch
            yield from _batches(paced(split_text([document])))
            batch, size = [], 0
            continue
        batch.append(document)
        size += length
        if size >= _BATCH_SIZE or len(batch) == _BATCH_DOCUMENTS:
            yield batch
            batch, size = [], 0
    yield batch


def _encode(texts: list[str], tokenizer: Any) -> Iterator[list[int]]:
    if tokenizer is None:
        raise CorpusError("text needs a tokenizer")
    backend = getattr(tokenizer, "backend_tokenizer", None)
    # The back end drops the GIL for the whole batch, but obeys the settings of its last caller.
    if backend is None or backend.truncation or backend.padding:
        for text in texts:
            yield tokenizer.encode(text, add_special_tokens=False)
        return
    encodings = backend.encode_batch_fast(texts, add_special_tokens=False)[::-1]
    while encodings:
        yield encodings.pop().ids
