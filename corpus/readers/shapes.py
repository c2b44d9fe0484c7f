"""The table of log formats: how to tell each, and how to read it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

from draftgram.corpus.readers import agents, conventions, pairs, streams, telemetry
from draftgram.corpus.readers.exchange import Exchange
from draftgram.corpus.readers.fields import as_object, describe, objects
from draftgram.corpus.readers.loggers import is_litellm, is_other_call
from draftgram.corpus.readers.messages import is_message, is_message_list, read_messages
from draftgram.corpus.readers.responses import RECORD_KEYS, is_response, unknown_stream
from draftgram.corpus.readers.trace_format import Trace, trace_of

Object: TypeAlias = dict[str, Any]

_DOCUMENT_FIELDS = ("text", "content", "documents", "input_ids", "token_ids", "tokens")
_OWN_FIELDS = frozenset((*conventions.REQUEST_FIELDS, *_DOCUMENT_FIELDS)) - {"body"}


class Fields(NamedTuple):
    """Dotted paths that the user has named."""

    record: str | None = None
    prompt: str | None = None
    response: str | None = None


class Shape(NamedTuple):
    """A format that keeps a request, or a whole chat, in one record."""

    keys: Iterable[str]
    """A record has at least one of these, which spares most records the test."""
    test: Callable[[Object], object]
    read: Callable[[Object], list[Exchange] | Trace]


class LineShape(NamedTuple):
    """A format that spreads one over several records."""

    keys: Iterable[str]
    starts: Callable[[Object], object]
    continues: Callable[[list[Object], Object], object]
    read: Callable[[list[Object]], list[Exchange]]
    fewest_lines: int = 1


class Lines(NamedTuple):
    shape: LineShape
    records: list[Object]


def _is_bare(record: Object) -> bool:
    """Whether it has no prompt and no document under a usual name, which would be read instead."""
    return all(record[key] is None for key in _OWN_FIELDS.intersection(record))


def _transcript(messages: Any) -> list[Exchange]:
    return [Exchange(read_messages(messages), is_transcript=True)]


def _chat_under(key: str, beside: str) -> Shape:
    return Shape(
        [key],
        lambda record: (
            beside in record
            and _is_bare(record)
            and (record[key] == [] or is_message_list(record[key]))
        ),
        lambda record: _transcript(record[key]),
    )


def _is_trace(record: Object) -> bool:
    turns = record["turns"]
    if not isinstance(turns, list) or is_message_list(turns):
        return False
    return any("prompt" in turn for turn in objects(turns)) or not conventions.chat_in(record)


def _read_litellm(record: Object) -> list[Exchange]:
    record = as_object(record.get("standard_logging_object")) or record
    return [Exchange(failure="not a generation")] if is_other_call(record) else pairs.read(record)


def _read_bedrock(record: Object) -> list[Exchange]:
    asked, answered = as_object(record.get("input")), as_object(record.get("output"))
    if "inputBodyS3Path" in asked or "outputBodyS3Path" in answered:
        return [Exchange(failure="its body is in another file")]
    request, response = as_object(asked.get("inputBodyJson")), answered.get("outputBodyJson")
    # A list is a stream's chunks, and never several answers.
    if len(chunks := objects(response)) > 1 and not streams.stream_of(chunks):
        return [Exchange(failure=str(unknown_stream(chunks)))]
    return pairs.read_call(request, response, error=record.get("errorCode"))


# A program's own marks tell these apart, so a record passes one test at most.
_PROGRAMS = {
    "trace": Shape(["turns"], _is_trace, trace_of),
    "LiteLLM": Shape(
        ["call_type", "standard_logging_object"],
        lambda record: as_object(record.get("standard_logging_object")) or is_litellm(record),
        _read_litellm,
    ),
    "SGLang": Shape(
        ["obj"],
        lambda record: str(record.get("event")).startswith(
            ("request.received", "request.finished")
        ),
        # It logs the request again when it has finished.
        lambda record: pairs.read(record) if "finished" in record["event"] else [],
    ),
    "Bedrock": Shape(
        ["schemaType"], lambda record: record["schemaType"] == "ModelInvocationLog", _read_bedrock
    ),
    "OTLP": Shape(telemetry.EXPORTS, _is_bare, telemetry.read_export),
    "OpenTelemetry": Shape(
        ["attributes", *telemetry.INPUTS, *telemetry.OUTPUTS],
        lambda record: (
            _is_bare(record) and telemetry.is_span(record) and not conventions.is_pair(record)
        ),
        telemetry.read_span,
    ),
    "SWE-agent": _chat_under("history", beside="trajectory"),
    "tau-bench": _chat_under("traj", beside="task_id"),
}
# These are told by their fields' names, which a record may mix, so they share one reader.
_CONVENTIONS = {
    "chat": Shape(conventions.CHAT_FIELDS, conventions.chat_in, pairs.read_chat),
    "Alpaca": Shape(conventions.QUESTION_FIELDS, conventions.question_in, pairs.read),
    "request and response": Shape(conventions.REQUEST_FIELDS, conventions.is_call, pairs.read),
    "batch": Shape(["custom_id"], lambda record: record["custom_id"] is not None, pairs.read),
    "server's response": Shape(
        [*RECORD_KEYS, "error"],
        lambda record: is_response(record) or isinstance(record.get("error"), dict),
        pairs.read,
    ),
    "prompt and completion": Shape(conventions.PAIR_FIELDS, conventions.is_pair, pairs.read),
}
_LINE_SHAPES = {
    "Claude Code": LineShape(
        ["type"],
        lambda line: agents.is_claude_line(line) or _is_new_claude_line(line),
        lambda _, line: agents.continues_claude_chat(line),
        agents.read_claude,
    ),
    "Codex": LineShape(
        ["type", "instructions"],
        agents.is_codex_line,
        lambda lines, line: agents.continues_codex_chat(lines[0], line),
        agents.read_codex,
    ),
    "stream": LineShape(
        streams.KEYS,
        lambda line: _is_bare(line) and streams.starts(line),
        # Some events of the Responses API repeat their `text`.
        lambda lines, line: (
            (_is_bare(line) or "item_id" in line or "output_index" in line)
            and streams.continues(lines, line)
        ),
        lambda lines: pairs.read_call({}, lines),
        fewest_lines=2,
    ),
}

_SHAPES = [*_PROGRAMS.values(), *_CONVENTIONS.values()]
LOG_KEYS = frozenset(key for shape in _SHAPES for key in shape.keys)
LINE_KEYS = frozenset(key for shape in _LINE_SHAPES.values() for key in shape.keys)


def _is_new_claude_line(line: Object) -> bool:
    is_marked = "sessionId" in line and "type" in line
    return is_marked and _is_bare(line) and LOG_KEYS.isdisjoint(line) and not is_message(line)


def line_shape_of(line: Object) -> LineShape | None:
    return next((shape for shape in _LINE_SHAPES.values() if shape.starts(line)), None)


def read_record(record: Any, fields: Fields) -> list[Exchange] | Trace | None:
    """What a record logs, or None if it is no log."""
    if fields.prompt or fields.response:
        return pairs.read_named(record, fields.prompt, fields.response)
    if isinstance(record, Lines):
        return record.shape.read(record.records)
    if not isinstance(record, dict):
        return _transcript(record) if is_message_list(record) else None
    for shape in _shapes_with(LOG_KEYS.intersection(record)):
        if shape.test(record):
            return shape.read(record)
    return None


@lru_cache
def _shapes_with(keys: frozenset[str]) -> list[Shape]:
    return [shape for shape in _SHAPES if not keys.isdisjoint(shape.keys)]


def clues(record: Object) -> str:
    """Names an unknown record's fields, and the flag that would read a chat in one of them."""
    inner = {f"{k}.{key}": v for k in record for key, v in as_object(record[k]).items()}
    paths = (
        path
        for path, value in (record | inner).items()
        if is_message_list(value) or any(map(conventions.chat_in, objects(value)[:1]))
    )
    chat = next(paths, None)
    return describe(record) + (f", and `--field {chat:.80}` would read its chat" if chat else "")
