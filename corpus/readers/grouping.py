"""Makes one record of those that belong together in a file."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from draftgram.corpus.readers.conventions import as_pair, is_bare_request
from draftgram.corpus.readers.shapes import LINE_KEYS, Lines, line_shape_of


class Record(NamedTuple):
    place: str
    """The file and the line, for messages."""
    value: Any
    array_line: int = 0
    """Where the top-level array that holds it starts, or 0."""


def grouped(records: Iterator[Record]) -> Iterator[Record]:
    ahead: list[Record] = []
    array_line = 0
    while record := ahead.pop(0) if ahead else next(records, None):
        starts_array, array_line = record.array_line not in (0, array_line), record.array_line
        if starts_array and is_bare_request(record.value):
            record = _with_response(record, ahead, records)
        elif type(record.value) is dict and not LINE_KEYS.isdisjoint(record.value):
            record = _with_later_lines(record, ahead, records)
        yield record


def _with_response(first: Record, ahead: list[Record], records: Iterator[Record]) -> Record:
    """OpenAI's parallel processor writes `[request, response]`, and perhaps metadata, on a line."""
    ahead += islice(records, 3 - len(ahead))
    rest = [record for record in ahead if record.array_line == first.array_line]
    if len(rest) in (1, 2) and (pair := as_pair(first.value, rest[0].value)):
        del ahead[: len(rest)]
        return Record(first.place, pair)
    return first


def _with_later_lines(first: Record, ahead: list[Record], records: Iterator[Record]) -> Record:
    if (shape := line_shape_of(first.value)) is None:
        return first
    lines = [first.value]
    while record := ahead.pop(0) if ahead else next(records, None):
        if not (isinstance(record.value, dict) and shape.continues(lines, record.value)):
            ahead.insert(0, record)
            break
        lines.append(record.value)
    return Record(first.place, Lines(shape, lines)) if len(lines) >= shape.fewest_lines else first
