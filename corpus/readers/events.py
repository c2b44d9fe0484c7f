"""Finds a stream's events in what a logger has kept: the text as it was sent, or a list."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import Any

from draftgram.corpus.readers.fields import BadRecord, as_object, describe, unpacked
from draftgram.corpus.readers.streams import Event, stream_of

DONE = "[DONE]"
"""The data with which OpenAI ends a stream."""

_FIELD = r"(?:data|event|id|retry|):"
_STARTS_WITH_FIELD = re.compile(rf"[\s\ufeff]*{_FIELD}")
_KEEP_ALIVE = re.compile(r"\bping\b|keep.?alive|processing|waiting", re.IGNORECASE)
_OTHER_LINE = re.compile(rf"^(?!{_FIELD})\S", re.MULTILINE)
_EVENT_LINE = re.compile(r'^data: ?\{"(?:id|type|object|choices|candidates)"', re.MULTILINE)
_MANGLED_STARTS = [
    re.compile(pattern, re.DOTALL)
    for pattern in (
        # Python's print of an SDK's object, and a stream that was quoted once more.
        r"(ChatCompletion\w*|ModelResponse\w*|Completion|Response|Message)\(id=['\"]",
        r"b?['\"](data: ?\{|event: )",
        # A body or a message that was cut, or printed as a dict.
        r"\[?\s*\{.{0,300}?\Wobject\W: ?\W(chat\.completion|text_completion|response)",
        r"\[?\s*\{.{0,300}?\Wrole\W: ?\W(assistant|model)\W,\s*\W(parts|content)\W",
    )
]


def is_mangled(text: str) -> bool:
    """Whether a text that does not parse is what a logger has left of a response or a stream."""
    if any(start.match(text) for start in _MANGLED_STARTS):
        return True
    count = len(_EVENT_LINE.findall(text)) if "\ndata:" in text and "```" not in text else 0
    return count > max(1, len(_OTHER_LINE.findall(text)))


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
    """None if the value is no stream. Raises BadRecord if it is one of an unknown kind."""
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        # These are the lines or the network's chunks, or else several answers.
        text = "".join(value) if any(item.endswith("\n") for item in value) else "\n".join(value)
        if starts_like_events(text) and (events := events_in(text)):
            return events
    is_sent = isinstance(value, str) and starts_like_events(value)
    if isinstance(value, list):
        events = [_unwrapped(unpacked(item)) for item in value]
    elif is_sent:
        value = value.lstrip()
        events = list(server_sent([value]))
    elif value.lstrip().startswith("{"):
        events = [unpacked(line) for line in value.split("\n") if line.strip()]
        events = events if len(events) > 1 and isinstance(events[0], dict) else []
    else:
        return None
    found: list[Event] = [event for event in events if isinstance(event, dict)]
    if stream_of(found):
        return events
    # An answer may start with `data:` too, but not go on as only a stream does.
    if is_sent and isinstance(value, str) and not _OTHER_LINE.search(value):
        is_closed = value.replace("\r", "").endswith("\n\n")
        if not events:
            return [] if is_closed and _KEEP_ALIVE.search(value) else None
        if events == [DONE]:
            return []
        if is_closed or (len(events) > 1 and (found or DONE in events)):
            if any("error" in event or "choices" in event for event in found):
                return events
            raise BadRecord(
                "the response is a stream of no known kind: name its text (`response_field=`, "
                f"`--response-field`){f'; {describe(found[0])}' if found else ''}"
            )
    return None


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
