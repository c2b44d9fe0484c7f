"""The one reader: from a file, a folder or an archive to the records and texts in it."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO, Generic, Literal, Protocol, TypeVar

from draftgram.corpus.pacing import paced
from draftgram.corpus.paths import PathLike, locate, open_file
from draftgram.corpus.readers.decoding import Line, NotText, text_lines
from draftgram.corpus.readers.events import DONE, server_sent, starts_like_events
from draftgram.corpus.readers.fields import BadRecord, follow, objects
from draftgram.corpus.readers.folders import Selection
from draftgram.corpus.readers.grouping import Record as Record
from draftgram.corpus.readers.grouping import grouped
from draftgram.corpus.readers.json_values import BadJson, json_values
from draftgram.corpus.readers.shapes import Fields, Lines
from draftgram.corpus.readers.streams import stream_of
from draftgram.corpus.readers.unpacking import COMPRESSED_SUFFIXES, Member, Unpacker, import_extra
from draftgram.kernels.errors import CorpusError, InputError, printable

_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson", ".jsonlines")
_PARQUET_SUFFIXES = (".parquet", ".pq")
# Logs that have been rotated end in a number or a date.
_MAYBE_LOG = re.compile(r"\.(json|jsonl|ndjson|log|sse|traj)([.-][-_\d]+)?$")
_PARQUET_ROWS = 32
_MAX_WARNINGS = 20

_T = TypeVar("_T")
_T_co = TypeVar("_T_co", covariant=True)


@dataclass(frozen=True)
class ReadOptions:
    """See `read_corpus`."""

    format: Literal["json", "text"] | None = None
    field: str | None = None
    prompt_field: str | None = None
    response_field: str | None = None
    encoding: str | None = None
    include: Iterable[str] = ()
    exclude: Iterable[str] = ()
    gitignore: bool = True
    root: PathLike | None = None

    def __post_init__(self) -> None:
        if self.format not in (None, "json", "text"):
            raise InputError(f"format must be 'json' or 'text', not {self.format!r}")
        if not all(isinstance(path, str | None) for path in self.fields):
            raise InputError("a field must be a key or a dotted path, such as 'choices.0.text'")
        try:
            b" ".decode(self.encoding or "utf-8", "ignore")
        except LookupError:
            raise InputError(f"unknown text encoding {self.encoding!r}") from None

    @property
    def fields(self) -> Fields:
        return Fields(self.field, self.prompt_field, self.response_field)


class Interpreter(Protocol[_T_co]):
    """What a corpus or a replay makes of one file."""

    def records(self, records: Iterator[Record]) -> Iterator[_T_co]: ...

    def text(self, name: str, lines: Iterator[Line]) -> Iterator[_T_co]: ...

    def recognises(self, value: Any) -> bool:
        """Whether a file that starts with this value is one of records."""


class NeedsOption(CorpusError):
    """The fault is the caller's and not the file's, so it is raised in a folder too."""


class UnfitRecord(CorpusError):
    """The file parses, but one of its records has the wrong shape."""


@contextmanager
def reading(record: Record) -> Iterator[None]:
    """Adds the record's place to what is found wrong with it."""
    try:
        yield
    except BadRecord as error:
        raise UnfitRecord(f"{record.place}: {error}") from None
    except RecursionError:
        raise CorpusError(f"{record.place}: the record is nested too deeply") from None


class Reader(Generic[_T]):
    """Skips the stray files of a folder or an archive. Any other fault is a CorpusError."""

    def __init__(self, options: ReadOptions, interpreter: Interpreter[_T]) -> None:
        self._options = options
        self._interpreter = interpreter
        self._selection = Selection(options.include, options.exclude, options.gitignore)
        self._binary: list[str] = []
        self._strays: list[str] = []
        self._json_as_text: list[str] = []

    def read(
        self, path: PathLike, progress: Callable[[int, int], object] | None = None
    ) -> Iterator[_T]:
        root = self._options.root
        in_folder = os.path.isdir(locate(path, root))
        files = [*self._selection.files(Path(path), root, self._skip)] if in_folder else [path]
        done, total = 0, sum(_size(file, root) for file in files) if progress else 0

        def on_read(size: int) -> None:
            nonlocal done
            done += size
            if progress:
                progress(done, total)

        for name in files:
            started = False
            try:
                for item in self._read_file(name, in_folder, on_read):
                    started = True
                    yield item
            except CorpusError as error:
                if started or not in_folder or isinstance(error, NeedsOption):
                    raise
                self._skip(error)
            except MemoryError:
                raise CorpusError(f"{name}: a record does not fit in memory") from None

    def notes(self) -> list[str]:
        """What has been skipped, or may have been misread."""
        notes = []
        if ignored := self._selection.ignored:
            notes.append(
                f".gitignore left out {ignored:,} file(s) or folder(s) "
                "(`gitignore=False`, `--no-gitignore`)"
            )
        notes += self._strays[:_MAX_WARNINGS]
        if len(self._strays) > _MAX_WARNINGS:
            notes.append(f"skipped {len(self._strays) - _MAX_WARNINGS:,} more files")
        if self._binary:
            notes.append(f"skipped {len(self._binary)} binary file(s), such as {self._binary[0]}")
        if names := self._json_as_text:
            notes.append(f"read {len(names)} JSON file(s) with no log as text, such as {names[0]}")
        return notes

    def warn(self) -> None:
        for note in self.notes():
            warnings.warn(printable(note), stacklevel=3)

    def why_empty(self) -> str:
        """The end of a message that says that nothing was found."""
        return "".join(f"; {note}" for note in self.notes()[:4])

    def _skip(self, error: CorpusError, started: bool = False) -> None:
        self._strays.append(f"skipped {'the rest of ' * started}{error}")

    def _read_file(
        self, path: PathLike, in_folder: bool, on_read: Callable[[int], None]
    ) -> Iterator[_T]:
        with open_file(path, self._options.root) as file:
            if str(path).lower().endswith(_PARQUET_SUFFIXES) and file.seekable():
                yield from self._interpreter.records(self._selected(_rows(str(path), file)))
                on_read(os.fstat(file.fileno()).st_size)
                return
            # Patterns hold for the files of the folder or the archive that was named.
            selection = Selection((), (), False) if in_folder else self._selection
            for member in Unpacker(str(path), file, on_read).members(selection.wants):
                among_others = in_folder or member.archived_as is not None
                started = False
                try:
                    for item in self._read_member(member, among_others):
                        started = True
                        yield item
                except CorpusError as error:
                    # A file of records that breaks off is a damaged log, and no stray.
                    is_log = started and _plain_name(member).endswith(_JSON_LINES_SUFFIXES)
                    if is_log or not among_others or isinstance(error, NeedsOption):
                        raise
                    if isinstance(error, NotText):
                        self._binary.append(member.name)
                    else:
                        self._skip(error, started)

    def _read_member(self, member: Member, among_others: bool) -> Iterator[_T]:
        if member.stream.peek().startswith(b"PAR1\x15"):
            # Parquet is read from its end, which a stream cannot offer.
            with tempfile.TemporaryFile() as file:
                shutil.copyfileobj(member.stream, file)
                yield from self._interpreter.records(self._selected(_rows(member.name, file)))
            return
        lines = text_lines(member.name, member.stream, self._options.encoding)
        probed: list[Line] = []
        probe = _kept(lines, probed)
        chosen = self._options.format or self._format(_plain_name(member), probe, among_others)
        lines = chain(probed, lines)
        if chosen == "json":
            yield from self._interpreter.records(self._selected(json_records(member.name, lines)))
        elif chosen == "events":
            yield from self._interpreter.records(grouped(_event_records(member.name, lines)))
        else:
            yield from self._interpreter.text(member.name, lines)
            if not self._options.format and _plain_name(member).endswith(".json"):
                self._json_as_text.append(member.name)

    def _selected(self, records: Iterator[Record]) -> Iterator[Record]:
        if not any(self._options.fields):
            return grouped(records)
        return records if self._options.field is None else map(self._part, records)

    def _part(self, record: Record) -> Record:
        if not isinstance(record.value, dict):
            return record
        with reading(record):
            return record._replace(value=follow(record.value, self._options.field or ""))

    def _format(self, name: str, lines: Iterator[Line], among_others: bool) -> str:
        if name.endswith(_JSON_LINES_SUFFIXES):
            return "json"
        if not among_others and (name.endswith(".json") or any(self._options.fields)):
            return "json"
        if among_others and not _MAYBE_LOG.search(name):
            return "text"
        head = list(islice(lines, 1))
        if head and starts_like_events(head[0][1]):
            events = objects(list(islice(server_sent([head[0][1]]), 3)))
            return "events" if stream_of(events) else "text"
        records = json_records(name, chain(head, lines))
        try:
            if among_others:
                # A folder of code has JSON files that are no corpora.
                for record in islice(self._selected(records), 1):
                    is_object = isinstance(record.value, dict | Lines) or name.endswith(".json")
                    return "json" if is_object and self._recognises(record) else "text"
            # One string or array alone could be the first words of a novel.
            for record in islice(records, 3):
                if isinstance(record.value, dict) and self._recognises(record):
                    break
                if not isinstance(record.value, str | list | dict):
                    return "text"
        except (BadJson, UnfitRecord):
            return "text"
        return "json"

    def _recognises(self, record: Record) -> bool:
        try:
            return self._interpreter.recognises(record.value)
        except (BadRecord, RecursionError):
            return False


def json_records(name: str, lines: Iterator[Line]) -> Iterator[Record]:
    for line, value, array_line in json_values(name, lines):
        yield Record(f"{name}, line {line}", value, array_line)


def _kept(lines: Iterator[Line], kept: list[Line]) -> Iterator[Line]:
    for line in lines:
        kept.append(line)
        yield line


def _event_records(name: str, lines: Iterator[Line]) -> Iterator[Record]:
    for number, event in enumerate(server_sent(text for _, text in lines), 1):
        if event != DONE:
            yield Record(
                f"{name}, event {number}", event if isinstance(event, dict) else {"data": event}
            )


def _rows(name: str, file: BinaryIO) -> Iterator[Record]:
    arrow, parquet = import_extra("pyarrow", name), import_extra("pyarrow.parquet", name)
    try:
        table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        batches = table.iter_batches(_PARQUET_ROWS, use_threads=False)
        rows = (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="lossy"))
        for number, row in enumerate(paced(rows), 1):
            yield Record(f"{name}, row {number}", row)
    except (arrow.ArrowException, OSError, ValueError) as error:
        raise CorpusError(f"{name} is truncated or damaged: {error}") from None


def _plain_name(member: Member) -> str:
    name = member.name.lower()
    return os.path.splitext(name)[0] if name.endswith(COMPRESSED_SUFFIXES) else name


def _size(path: PathLike, root: PathLike | None) -> int:
    try:
        return os.path.getsize(locate(path, root))
    except OSError:
        return 0  # Opening it will name the cause.
