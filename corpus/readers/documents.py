"""Finds the documents in records, for a corpus."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import xxhash
from cachetools import LRUCache

from draftgram.corpus.index.documents import SEPARATOR
from draftgram.corpus.readers.exchange import Exchange
from draftgram.corpus.readers.fields import (
    BadRecord,
    Document,
    as_json,
    describe,
    first,
    is_id_list,
    kind,
    token_ids,
)
from draftgram.corpus.readers.messages import Message, is_message, is_message_list, read_messages
from draftgram.corpus.readers.shapes import Fields, has_inner_request, read_record
from draftgram.corpus.readers.trace_format import Trace

_TEXT_FIELDS = ("text", "content", "messages", "conversations", "documents")
_CHATS = ("messages", "conversations")
_ID_FIELDS = ("input_ids", "token_ids", "tokens")
_REMEMBERED = 1 << 16


class DocumentFinder:
    """One for each corpus: a log repeats its tools and earlier turns, and they count once."""

    def __init__(self, fields: Fields, prefer_ids: bool) -> None:
        self._fields = fields
        self._prefer_ids = prefer_ids
        self._seen: LRUCache[bytes, bool] = LRUCache(_REMEMBERED)
        self.unanswered: Counter[str] = Counter()
        """The requests that gave no response to index, by cause."""

    def documents(self, value: Any) -> Iterator[Document]:
        if isinstance(value, dict):
            yield from self._object_documents(value)
        elif isinstance(value, str):
            yield value
        elif is_id_list(value):
            yield from _split_ids(value)
        elif isinstance(value, list):
            if len(value) > 1 and all(isinstance(item, str) and item.isdecimal() for item in value):
                raise BadRecord("token ids must be integers, without quotes")
            for element in value:
                yield from self.documents(element)
        else:
            raise BadRecord(f"expected text, token ids or chat messages, not {kind(value)}")

    def _object_documents(self, record: Any) -> Iterator[Document]:
        named = self._fields.prompt or self._fields.response
        if not named and is_message(record) and "messages" not in record:
            yield from (text for message in read_messages([record]) for text in message.texts())
            return
        text = None if named else first(record, ("text", "content"))
        try:
            logged = read_record(record, self._fields)
        except BadRecord:
            # Beside a text, fields with a log's names may mean something else.
            if named or not (isinstance(text, str) or isinstance(record.get("documents"), list)):
                raise
            logged = None
        if isinstance(logged, Trace):
            yield from (part for turn in logged.turns for part in (turn.prompt, turn.response))
        elif logged is None or (not named and self._ids_are_all(record, logged)):
            yield from self._plain_documents(record)
        else:
            found = [part for exchange in logged for part in self._exchange_documents(exchange)]
            if isinstance(text, str) and text not in found and not self._prefer_ids:
                # Data sets often hold a record's parts and, as `text`, all of them in one.
                found = [text, *(p for p in found if not (isinstance(p, str) and p in text))]
            yield from found
            if not named:
                yield from self._beside_the_log(record, logged)

    def _beside_the_log(self, record: dict[str, Any], logged: list[Exchange]) -> Iterator[Document]:
        """A record's own lists count even if its other fields have a log's names."""
        if isinstance(record.get("documents"), list):
            yield from self.documents(record["documents"])
        keys = [key for key in _TEXT_FIELDS + _ID_FIELDS if isinstance(record.get(key), str | list)]
        own = record[keys[0]] if keys and keys[0] != "documents" else None
        if self._prefer_ids or not isinstance(own, list):
            return
        responses = [response for exchange in logged for response in exchange.responses or ()]
        if keys[0] in _ID_FIELDS:
            # Beside a response they may be its prompt, and beside labels both.
            ids = [exchange.ids for exchange in logged] + [response.ids for response in responses]
            is_logged = "labels" in record or own in ids
        else:
            is_logged = keys[0] in _CHATS and is_message_list(own) and not has_inner_request(record)
        if not is_logged:
            messages = [m for exchange in logged for m in exchange.messages or ()]
            messages += [response.message for response in responses if response.message]
            texts = {"", *(text for message in messages for text in message.texts())}
            # A response may have echoed its prompt.
            known = texts | {(exchange.text or "") + text for exchange in logged for text in texts}
            with suppress(BadRecord):
                found = list(self._plain_documents({keys[0]: own}))
                yield from (part for part in found if isinstance(part, list) or part not in known)

    def _ids_are_all(self, record: dict[str, Any], logged: list[Exchange]) -> bool:
        """Whether a record's token ids stand for the whole of it, and not just for a prompt."""
        if not is_id_list(first(record, _ID_FIELDS)):
            return False
        responses = [response for exchange in logged for response in exchange.responses or ()]
        if "labels" in record and (self._prefer_ids or first(record, _TEXT_FIELDS) is None):
            return True
        if self._prefer_ids:
            return not any(response.ids for response in responses)
        return not responses and first(record, _TEXT_FIELDS) is None

    def _plain_documents(self, record: dict[str, Any]) -> Iterator[Document]:
        keys = _ID_FIELDS + _TEXT_FIELDS if self._prefer_ids else _TEXT_FIELDS + _ID_FIELDS
        present = [key for key in keys if key in record]
        if not present:
            raise BadRecord(
                "the object is no log, and has no text, messages or input_ids field: "
                f"name the one to read (`field=`, `--field`); {describe(record)}"
            )
        for key in present:
            if key in _ID_FIELDS and isinstance(record[key], list):
                return _split_ids(record[key])
            if key in _TEXT_FIELDS and isinstance(record[key], str | list):
                return self.documents(record[key])
        wanted = "token ids" if present[0] in _ID_FIELDS else "text or an array"
        raise BadRecord(f"field {present[0]!r} must hold {wanted}, not {kind(record[present[0]])}")

    def _exchange_documents(self, exchange: Exchange) -> Iterator[Document]:
        if exchange.tools and not self._prefer_ids:
            tools = [as_json(tool) for tool in exchange.tools]
            if not self._seen_before(xxhash.xxh3_128_digest(ascii(tools).encode())):
                yield from tools
        if exchange.ids and (self._prefer_ids or not (exchange.messages or exchange.text)):
            yield from _split_ids(exchange.ids)
        elif exchange.messages:
            yield from (text for m in self._new_messages(exchange) for text in m.texts())
        elif exchange.text:
            yield exchange.text
        for message, ids, *_ in exchange.responses or ():
            if ids and (self._prefer_ids or message is None):
                yield from _split_ids(ids)
            elif message:
                yield from message.texts()
        is_transcript = exchange.messages and exchange.messages[-1].role != "user"
        is_batch_input = exchange.batch_id and exchange.responses is None
        is_expected = exchange.responses is not None or not (is_transcript or is_batch_input)
        if not exchange.responses and (exchange.failure or is_expected):
            self.unanswered[exchange.failure or "no response found"] += 1

    def _new_messages(self, exchange: Exchange) -> list[Message]:
        """A request's messages, less those that an earlier request and its response have given."""
        messages = exchange.messages or []
        if not exchange.responses:
            return messages
        chat, known = xxhash.xxh3_128(), 0
        for count, message in enumerate(messages, 1):
            chat.update(message.digest())
            if chat.digest() in self._seen:
                known = count
        for response in exchange.responses:
            if response.message:
                answered = chat.copy()
                answered.update(response.message.digest())
                self._seen_before(answered.digest())
        return messages[known:]

    def _seen_before(self, digest: bytes) -> bool:
        seen = digest in self._seen
        self._seen[digest] = True
        return seen


def _split_ids(values: list[Any]) -> Iterator[list[int]]:
    ids, start = token_ids(values), 0
    for _ in range(ids.count(SEPARATOR)):
        end = ids.index(SEPARATOR, start)
        yield ids[start:end]
        start = end + 1
    yield ids[start:] if start else ids
