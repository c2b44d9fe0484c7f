"""Finds a stream's events in what a logger has kept: the text as it was sent, or a list."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import Any

from draftgram.corpus.readers.fields import as_object, objects, unpacked
from draftgram.corpus.readers.streams import starts, stream_of

DONE = "[DONE]"
"""The data with which OpenAI ends a stream."""

_FIELD = r"(?:data|event|id|retry|):"
_STARTS_WITH_FIELD = re.compile(rf"[\s\ufeff]*{_FIELD}")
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
        # A body or a message that was cut, or printed as a dict.
        r"\[?\s*\{.{0,300}?\Wobject\W: ?\W(chat\.completion|text_completion|response)",
        r"\[?\s*\{((?!role\W:).){0,300}role\W: ?\W(assistant|model)\W,\s*\W(parts|content)\W",
    )
]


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


def events_in(value: str | list[Any]) -> list[Any] | None:
    """None if the value is no stream."""
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        # These are the lines or the network's chunks, or else several answers.
        text = "".join(value) if any(item.endswith("\n") for item in value) else "\n".join(value)
        if starts_like_events(text) and (events := events_in(text)):
            return events
    if isinstance(value, list):
        events = [_unwrapped(unpacked(item)) for item in value]
    elif starts_like_events(value):
        value = value.lstrip()
        events = list(server_sent([value]))
    elif value.lstrip().startswith("{"):
        events = [unpacked(line) for line in value.split("\n") if line.strip()]
        is_lines = len(events) > 1 and isinstance(events[0], dict)
        return events if is_lines and any(map(starts, objects(events))) else None
    else:
        return None
    found = objects(events)
    if isinstance(value, list):
        return events if stream_of(found) else None
    others = _OTHER_LINE.findall(value)
    if stream_of(found):
        return events + others
    # An answer may start with `data:` too, but not go on as only a stream does.
    is_closed = value.replace("\r", "").endswith("\n\n")
    is_alive = not events and value.startswith(":") and _KEEP_ALIVE.search(value)
    is_stream = (
        DONE in events or len(found) > 1 or (is_closed and (found or events[1:] or is_alive))
    )
    return events if is_stream and not others else None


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
