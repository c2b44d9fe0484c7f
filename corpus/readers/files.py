"""Reads corpus files of every input format as a stream of documents."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any, Literal

from draftgram.corpus.pacing import paced
from draftgram.corpus.paths import PathLike
from draftgram.corpus.readers.decoding import Line
from draftgram.corpus.readers.documents import DocumentFinder
from draftgram.corpus.readers.exchange import listed
from draftgram.corpus.readers.fields import BadRecord, Document, text_fault
from draftgram.corpus.readers.records import NeedsOption, Reader, ReadOptions, Record, reading
from draftgram.corpus.readers.shapes import Fields
from draftgram.corpus.readers.tokenizing import split_text, tokenize
from draftgram.kernels.errors import CorpusError, printable

_NEEDS_TOKENIZER = "it holds text, which needs a tokenizer"


def read_corpus(
    path: PathLike,
    tokenizer: Any = None,
    *,
    format: Literal["json", "text"] | None = None,
    field: str | None = None,
    prompt_field: str | None = None,
    response_field: str | None = None,
    encoding: str | None = None,
    include: Iterable[str] = (),
    exclude: Iterable[str] = (),
    gitignore: bool = True,
    root: PathLike | None = None,
    progress: Callable[[int, int], object] | None = None,
) -> Iterator[list[int]]:
    """Streams the token ids of each document in a file or folder.

    Args:
        tokenizer: A transformers tokenizer. Files of token ids need none.
        format: Overrides the choice by name and content.
        field: The key, or dotted path, of what to read in each JSON object.
        prompt_field: Where a log of another shape keeps its prompts.
        response_field: Where it keeps its responses.
        encoding: For files that are neither UTF-8 nor UTF-16.
        include: Read only those files of a folder that match one of these .gitignore patterns.
        exclude: Leave out those that match one of these.
        gitignore: Obey the .gitignore files inside the folder.
        root: A folder that `path` is relative to, and that no file may lie outside, links resolved.
        progress: Called with the bytes read so far, and the bytes in all.

    Iterating raises a CorpusError that names the file, the line and the cause of any fault. A
    folder's stray files are skipped with a warning.
    """
    options = ReadOptions(
        format, field, prompt_field, response_field, encoding, include, exclude, gitignore, root
    )
    interpreter = _Documents(options.fields, tokenizer)
    reader = Reader(options, interpreter)

    def documents() -> Iterator[list[Document]]:
        empty = True
        for found in paced(reader.read(path, progress)):
            empty = empty and not any(found)
            yield found
        notes = interpreter.notes()
        if empty:
            raise CorpusError("; ".join([f"{path} holds no documents{reader.why_empty()}", *notes]))
        reader.warn()
        for note in notes:
            warnings.warn(printable(f"{path}: {note}"), stacklevel=2)

    return tokenize(filter(None, chain.from_iterable(documents())), tokenizer)


def tokenize_documents(texts: Iterable[str], tokenizer: Any) -> Iterator[list[int]]:
    """Tokenizes in batches. Empty texts are dropped, and very long ones split."""
    if isinstance(texts, str):
        raise CorpusError("documents must be a list of strings, not one string")

    def checked() -> Iterator[str]:
        for number, text in enumerate(paced(texts)):
            if fault := text_fault(text):
                raise CorpusError(f"document {number}: {fault}")
            yield text

    return tokenize(checked(), tokenizer)


class _Documents:
    """Interprets files as a corpus. A record's documents pass through the reader together."""

    def __init__(self, fields: Fields, tokenizer: Any) -> None:
        self._fields = fields
        self._tokenizer, self._has_tokenizer = tokenizer, tokenizer is not None
        self._finder = DocumentFinder(fields, tokenizer)

    def records(self, records: Iterator[Record]) -> Iterator[list[Document]]:
        for record in records:
            try:
                found = self._finder.documents(record.value)
                found = found if isinstance(found, list) else list(paced(found))
                for document in found:
                    if document and isinstance(document, str):
                        if not self._has_tokenizer:
                            raise NeedsOption(f"{record.place}: {_NEEDS_TOKENIZER}")
                        if not document.isascii() and (fault := text_fault(document)):
                            raise BadRecord(fault)
                if found:
                    yield found
            except (BadRecord, RecursionError):
                # Entering this for every record would take longer than parsing a short one.
                with reading(record):
                    raise

    def text(self, name: str, lines: Iterator[Line]) -> Iterator[list[Document]]:
        for part in split_text(text for _, text in lines):
            # Blank lines at either end do not count, but the first line keeps its indentation.
            first_line = part.rfind("\n", 0, len(part) - len(part.lstrip())) + 1
            if text := part[first_line:].rstrip():
                if not self._has_tokenizer:
                    raise NeedsOption(f"{name}: {_NEEDS_TOKENIZER}")
                yield [text]

    def recognises(self, value: Any) -> bool:
        list(DocumentFinder(self._fields, self._tokenizer).documents(value))
        return True

    def notes(self) -> list[str]:
        counts = self._finder.unanswered
        causes = listed(counts, 5)
        unanswered = causes and f"{counts.total():,} request(s) have no response to index: {causes}"
        return [
            *filter(None, (unanswered, *self._finder.left_out.notes(bool(self._fields.response))))
        ]
