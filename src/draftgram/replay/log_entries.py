"""Finds the requests in a log's records, and says which of them can be replayed."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import groupby
from typing import Any, NamedTuple

from draftgram.corpus.readers.conventions import is_empty_chat
from draftgram.corpus.readers.decoding import Line
from draftgram.corpus.readers.exchange import Exchange, LeftOut
from draftgram.corpus.readers.fields import (
    BadRecord,
    as_json,
    is_id_list,
    kind,
    text_fault,
    unpacked,
)
from draftgram.corpus.readers.grouping import grouped
from draftgram.corpus.readers.messages import ROLES, is_message, is_message_list
from draftgram.corpus.readers.records import Record, json_records, reading
from draftgram.corpus.readers.shapes import Fields, clues, read_record
from draftgram.corpus.readers.trace_format import Trace
from draftgram.kernels.errors import CorpusError


class Entry(NamedTuple):
    place: str
    logged: Exchange | Trace


class LogEntries:
    """Interprets files as a log."""

    def __init__(self, fields: Fields) -> None:
        self._fields = fields
        self.left_out = LeftOut()

    def records(self, records: Iterator[Record]) -> Iterator[Entry]:
        for record in records if any(self._fields[1:]) else _with_chats_whole(records):
            with reading(record):
                for logged in self._logged(record.value):
                    yield Entry(record.place, logged)

    def text(self, name: str, lines: Iterator[Line]) -> Iterator[Entry]:
        """A log may have any name, so this is where a file's own fault is found."""
        if self._fields.record is not None:
            raise CorpusError(f"{name} is no log with a field {self._fields.record!r}")
        records = json_records(name, lines)
        return self.records(records if any(self._fields) else grouped(records))

    def recognises(self, value: Any) -> bool:
        return True

    def _logged(self, value: Any) -> Iterator[Exchange | Trace]:
        value = unpacked(value)
        is_plain_list = isinstance(value, list) and not is_message_list(value)
        if is_plain_list and not is_id_list(value) and not any(self._fields[1:]):
            yield from (logged for element in value for logged in self._logged(element))
            return
        logged = read_record(value, self._fields)
        if logged is None and is_empty_chat(value):
            logged = [Exchange(failure="an empty chat")]
        if logged is None:
            found = clues(value) if isinstance(value, dict) else f"it is {kind(value)}"
            raise BadRecord(
                'expected an object with a list of "turns", chat messages, or a prompt and a '
                f"response; {found}. Name the fields with --prompt-field and --response-field, "
                "or a part of the record with --field"
            )
        if isinstance(logged, Trace):
            yield logged
            return
        for exchange in logged:
            self.left_out.add(exchange)
            if exchange.is_empty:
                continue
            for role in {message.role for message in exchange.messages or ()} - ROLES:
                exchange.failure = exchange.failure or f"a message has the role {role[:40]!r}"
            if any(map(text_fault, _texts(exchange))):
                exchange.failure = exchange.failure or "half a surrogate pair in the text"
            yield exchange


def _texts(exchange: Exchange) -> Iterator[str]:
    yield from (exchange.text or "", exchange.prediction, as_json(exchange.tools))
    answers = (response.message for response in exchange.responses or ())
    for message in filter(None, (*(exchange.messages or ()), *answers)):
        yield from message.texts()
        yield from (as_json(unpacked(call.arguments)) for call in message.calls)


def _with_chats_whole(records: Iterator[Record]) -> Iterator[Record]:
    """An array of messages, or a file with one on each line, is one chat."""

    def chat_of(record: Record) -> int | None:
        is_bare = is_message(record.value) and "messages" not in record.value
        return record.array_line if is_bare else None

    for array_line, group in groupby(records, chat_of):
        if array_line is None:
            yield from group
        else:
            chat = list(group)
            yield Record(chat[0].place, [record.value for record in chat])
