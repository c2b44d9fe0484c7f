"""Finds a stream's events in what a logger has kept: the text as it was sent, or a list."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from draftgram.corpus.readers.fields import as_object, objects, unpacked
from draftgram.corpus.readers.streams import starts, stream_of

DONE = "[DONE]"
"""The data with which OpenAI ends a stream."""

_DECODER = json.JSONDecoder()
_NO_SPACE = re.compile(r"\S")
_FIELD = r"(?:data|event|id|retry|):"
_STARTS_WITH_FIELD = re.compile(rf"[\s\ufeff]*{_FIELD}")
# JSON or a Python literal, be it cut or quoted; a printed object; a value behind a one-letter code.
_STRUCTURE = r"""(?:b?['"])?(?:\{|\[\s*(?:[{[('"]|b['"]|\d+,)|\[?\w+\(\w+=|\w:["{[])"""
_STRUCTURED = re.compile(rf"[\s\ufeff]*{_STRUCTURE}")
_WIRE_START = re.compile(rf"[\s\ufeff]*(?:{_STRUCTURE}|(?:b?['\"])?{_FIELD})")
_KEEP_ALIVE = re.compile(r"\bping\b|keep.?alive|processing|waiting", re.IGNORECASE)
_OTHER_LINE = re.compile(rf"^(?!{_FIELD})\S", re.MULTILINE)
# HTTP's own lines, and the end of an event whose start is lost.
_WIRE_LINE = re.compile(r"HTTP/.*|[\w-]*:( .*)?|[\da-f]*|.*\}")
_EVENT_LINE = re.compile(r'^data: ?\{"(?:id|type|object|choices|candidates)"', re.MULTILINE)
_MANGLED_STARTS = [
    re.compile(pattern, re.DOTALL)
    for pattern in (
        # Python's print of an SDK's object, and a stream that was quoted once more.
        r"(ChatCompletion|ModelResponse)\w*\(id=['\"]|\w+\(id=['\"](cmpl-|resp_|msg_)",
        r"b?['\"](data: ?\{|event: )",
        # A body or OpenTelemetry's message that was cut, or printed as a dict.
        r"\[?\s*\{.{0,300}?\Wobject\W: ?\W(chat\.completion|text_completion|response)",
        r"\[?\s*\{((?!role\W:).){0,300}role\W: ?\W(assistant|model)\W,\s*\Wparts\W: ?\[",
    )
]


def is_prose(text: str) -> bool:
    """Whether it starts as no wire format does, which spares most answers the tests for that."""
    return "\ndata:" not in text and not _WIRE_START.match(text)


def is_structured(text: str) -> bool:
    """Whether it may as well be an unknown API's body or stream as a model's own words."""
    return bool(_STRUCTURED.match(text)) or "\ndata: {" in text or text.startswith("data: {")


def is_mangled(text: str) -> bool:
    """Whether a text that does not parse is what a logger has left of a response or a stream."""
    if any(start.match(text) for start in _MANGLED_STARTS):
        return True
    if "\ndata:" not in text or len(_EVENT_LINE.findall(text)) < 2:
        return False
    # An answer that quotes a stream has words of its own.
    head, *rest = (line.strip() for line in text.strip().split("\n"))
    return not head.endswith(":") and all(map(_WIRE_LINE.fullmatch, (head, *rest)))


def starts_like_events(text: str) -> bool:
    return bool(_STARTS_WITH_FIELD.match(text))


def server_sent(texts: Iterable[str]) -> Iterator[Any]:
    """The data of each event, as an object if it is one."""
    from sseclient import SSEClient

    for event in SSEClient(text.encode(errors="replace") for text in texts).events():
        data = str(event.data)
        # Loggers that drop blank lines run several events together.
        for line in [data] if as_object(data) else data.split("\n"):
            if line.strip():
                yield _unwrapped({"event": event.event, "data": line.strip()})


def events_in(value: str | list[Any]) -> list[Any]:
    """The events that the value would have, if it were a stream."""
    if isinstance(value, list):
        text = _joined_lines(value)
        return (text and events_in(text)) or [_unwrapped(unpacked(item)) for item in value]
    if starts_like_events(value):
        return [*server_sent([value := value.lstrip()]), *_OTHER_LINE.findall(value)]
    if not (value := value.lstrip("\ufeff")).lstrip().startswith(("{", "[")):
        return []
    events: list[Any] = []
    rest = 0
    while start := _NO_SPACE.search(value, rest):
        try:
            event, rest = _DECODER.raw_decode(value, start.start())
        except (ValueError, RecursionError):
            rest = value.find("\n", start.start()) + 1 or len(value)
            event = value[start.start() : rest].strip()
        if not (events or isinstance(event, dict)):
            return objects(event)
        events.append(_unwrapped(event))
    return events


def is_stream(value: str | list[Any], events: list[Any]) -> bool:
    """Whether it is one of a known kind, or is unmistakably server-sent events."""
    found = objects(events)
    text = value if isinstance(value, str) else _joined_lines(value)
    if not starts_like_events(text):
        return bool(stream_of(found)) if isinstance(value, list) else any(map(starts, found))
    if stream_of(found):
        return True
    # An answer may start with `data:` too, but not go on as only a stream does.
    text = text.lstrip()
    is_closed = text.replace("\r", "").endswith("\n\n")
    is_alive = not events and text.startswith(":") and _KEEP_ALIVE.search(text)
    is_framed = DONE in events or found[1:] or (is_closed and (found or events[1:] or is_alive))
    return bool(is_framed) and not _OTHER_LINE.search(text)


def _joined_lines(items: list[Any]) -> str:
    """Empty unless they are a stream's lines, or the network's chunks of it."""
    if not all(isinstance(item, str) for item in items):
        return ""
    text = "".join(items) if any(item.endswith("\n") for item in items) else "\n".join(items)
    return text if starts_like_events(text) else ""


def _unwrapped(event: Any) -> Any:
    """An event's data, which takes the event's name as its type if it has none."""
    if not (
        isinstance(event, dict)
        and "data" in event
        and event.keys() <= {"event", "data", "id", "retry"}
    ):
        return event
    data, name = unpacked(event["data"]), event.get("event")
    if name in (None, "message"):
        return data
    if not isinstance(data, dict):
        return (
            data
            if data == DONE or name not in ("ping", "error")
            else {"type": name, "message": data}
        )
    return {"type": name, **data}
