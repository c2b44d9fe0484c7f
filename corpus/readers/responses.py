"""What a model answered, from the response objects and streams of the APIs and engines."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple, TypeAlias

from draftgram.corpus.readers.events import DONE, events_in, is_mangled
from draftgram.corpus.readers.fields import (
    BadRecord,
    as_object,
    describe,
    first,
    first_filled,
    is_id_list,
    kind,
    objects,
    token_ids,
    unpacked,
)
from draftgram.corpus.readers.messages import (
    ROLES,
    Message,
    absorb,
    is_message,
    is_message_list,
    read_messages,
)
from draftgram.corpus.readers.streams import is_gemini, is_ollama, starts, stream_of

Ending: TypeAlias = Literal["end token", "cut off"] | None

TEXT_FIELDS = ("generated_text", "output_text", "response_text", "text", "content", "generation")
ID_FIELDS = (
    *("output_ids", "output_token_ids", "completion_ids", "completion_token_ids"),
    *("response_ids", "response_token_ids", "generated_ids", "generated_token_ids"),
)
OUTCOME_FIELDS = (
    *("result", "error", "error_str", "exception"),
    *("status", "status_code", "statusCode", "success"),
)
_ERROR_FIELDS = {"error", "type", "request_id"}
_LIST_FIELDS = ("choices", "outputs", "output", "message", "messages")
_FAILED_STATUSES = ("failure", "failed", "error", "errored", "cancelled", "canceled", "expired")
_CUTTING_REASONS = (
    *("length", "max_tokens", "stop_sequence", "content_filter", "content_filtered", "safety"),
    *("recitation", "guardrail_intervened", "model_context_window_exceeded"),
)
_MAX_CAUSE_CHARS = 80


class Response(NamedTuple):
    message: Message | None
    ids: list[int] | None = None
    ending: Ending = None
    """None if the log does not say."""
    is_chat: bool = False
    """Whether it was logged as a chat message, and not as plain text."""


class NoResponse(Exception):
    """The request gave no response that a model decoded. The message says why."""


def read_responses(value: Any, ending: Ending = None) -> list[Response]:
    """One for each choice. Raises NoResponse if the value reports a failure."""
    packed = unpacked(value)
    if isinstance(value, str) and _is_envelope(packed):
        value = packed
    may_be_stream = isinstance(value, str | list) and value and not is_id_list(value)
    if may_be_stream and (events := events_in(value)) is not None:
        return _streamed_responses(events, ending)
    if isinstance(value, str):
        if packed is value and is_mangled(value):
            raise NoResponse("a response object or a stream that is cut, or is no JSON")
        return [Response(Message("assistant", [value] if value else []), None, ending)]
    if value is None or value == {}:
        return []
    if is_id_list(value):
        return [Response(None, token_ids(value), ending)]
    if isinstance(value, list):
        return _list_responses(value, ending)
    if isinstance(value, dict):
        return _object_responses(value, ending)
    raise BadRecord(f"a response must be text, token ids or an object, not {kind(value)}")


def is_response(record: dict[str, Any]) -> bool:
    """Whether the record is itself a server's response, perhaps with its prompt added."""
    return (
        (isinstance(record.get("choices"), list) and bool(objects(record["choices"])))
        or isinstance(record.get("outputs"), list | dict)
        or isinstance(record.get("meta_info"), dict)
        or record.get("object") in ("response", "error")
        or is_gemini(record)
        or (is_ollama(record) and ("response" not in record or bool(record.get("thinking"))))
        or _is_converse(record)
    )


def _is_converse(body: dict[str, Any]) -> bool:
    return "stopReason" in body and "message" in as_object(body.get("output"))


def check_success(record: dict[str, Any]) -> None:
    """Raises NoResponse if a record, or a response in one, says that its request failed."""
    if (outcome := as_object(record.get("result")).get("type")) in _FAILED_STATUSES:
        raise NoResponse(outcome)
    error = record.get("error") or record.get("error_str") or record.get("exception")
    status = str(record.get("status")).lower()
    code = str(first(record, ("status_code", "statusCode", "status")))
    is_http_error = len(code) == 3 and code.isdecimal() and code >= "400"
    if record.get("object") == "error":
        error = record
    if error or is_http_error or status in _FAILED_STATUSES or record.get("success") is False:
        details = (
            record.get("error_information")
            or as_object(record.get("metadata")).get("error_information")
            or error
        )
        if isinstance(details, dict):
            details = first_filled(details, ("error_class", "code", "type", "message"))
        if is_http_error or str(details).isdecimal():
            raise NoResponse(f"HTTP {code if is_http_error else details}")
        cause = details.strip().partition("\n")[0] if isinstance(details, str) else ""
        raise NoResponse(cause[:_MAX_CAUSE_CHARS] or "failed")


def ending_of(choice: dict[str, Any]) -> Ending:
    """Raises NoResponse if the generation was broken off."""
    reason = first(
        choice, ("finish_reason", "stop_reason", "done_reason", "finishReason", "stopReason")
    )
    reason = reason or as_object(choice.get("meta_info")).get("finish_reason")
    # A stop string ends a response before the model has written its end token.
    matched = first(choice, ("stop_reason", "matched_stop")) if "finish_reason" in choice else None
    if isinstance(reason, dict):
        matched, reason = reason.get("matched"), reason.get("type")
    if reason in ("abort", "error") or choice.get("finished") is False:
        raise NoResponse("aborted")
    if choice.get("status") == "incomplete" or isinstance(matched, str):
        return "cut off"
    if str(reason).lower() in _CUTTING_REASONS:
        return "cut off"
    return "end token" if reason else None


def unknown_stream(events: list[dict[str, Any]]) -> NoResponse:
    fields = f"; {describe(events[0])}" if events else ""
    return NoResponse(f"a stream of no known kind: name its text with --response-field{fields}")


def _streamed_responses(logged: list[Any], ending: Ending) -> list[Response]:
    events = [event for event in objects(logged) if event]
    for event in events:
        check_success(
            {"error": event.get("message") or True} | event
            if event.get("type") == "error"
            else event
        )
    if (stream := stream_of(events)) is None:
        if all(event == DONE for event in logged) or any("choices" in event for event in events):
            return []
        raise unknown_stream(events)
    unknown = [
        "an event that is no JSON object" for e in logged if e and e != DONE and not objects(e)
    ]
    responses = []
    for response in read_responses(stream.join(events, unknown), ending):
        if message := response.message:
            message.parts = [message.content] if message.parts else []
            message.unknown += tuple(unknown)
            unknown.clear()
            if response.ending is None and DONE not in logged:
                message.unknown += ("the end of a stream",)
                response = response._replace(ending="cut off")
        responses.append(response)
    return responses


def _is_envelope(value: Any) -> bool:
    """Tells a response object that was stored as a string from an answer that is JSON."""
    if isinstance(value, list):
        return any(map(starts, objects(value))) or any(map(_is_envelope, value[:2]))
    if not isinstance(value, dict):
        return False
    choices = value.get("choices")
    choice = as_object(choices[0]) if isinstance(choices, list) and choices else {}
    role = value.get("role")
    return (
        (role == "assistant" and ("content" in value or bool(value.get("tool_calls"))))
        or (role in ("assistant", "model") and bool(objects(value.get("parts"))))
        or (value.get("type") == "function_call" and "call_id" in value)
        or (value.get("type") == "tool_use" and {"id", "input"} <= value.keys())
        or ("message" in as_object(value.get("error")) and value.keys() <= _ERROR_FIELDS)
        or _is_converse(value)
        or (is_ollama(value) and "model" in value)
        or is_gemini(value)
        or "meta_info" in value
        or value.get("object") in ("chat.completion", "text_completion", "response", "list")
        or any(key in choice for key in ("message", "delta", "finish_reason"))
    )


def _list_responses(values: list[Any], ending: Ending) -> list[Response]:
    # OpenTelemetry has a message for each choice.
    if values and all(is_message(v) and "finish_reason" in v for v in values):
        return [_chat_response([value], ending_of(value) or ending) for value in values]
    if is_message_list(values) or any(isinstance(v, dict) and "type" in v for v in values):
        last = as_object(values[-1])
        return [_chat_response(values, ("role" in last and ending_of(last)) or ending)]
    return [response for value in values for response in read_responses(value, ending)]


def _chat_response(items: list[Any], ending: Ending) -> Response:
    message = Message("assistant")
    for part in read_messages(items):
        if part.role not in ROLES:
            part.unknown += (f"the role {part.role[:40]!r} in a response",)
        absorb(message, part if part.role == "assistant" else Message("", unknown=part.unknown))
    return Response(message, None, ending, is_chat=True)


def _object_responses(value: dict[str, Any], ending: Ending) -> list[Response]:
    check_success(value)
    if value.get("object") in ("list", "embedding") or "embedding" in value:
        raise NoResponse("not a generation")
    if "body" in value:
        return read_responses(as_object(value["body"]) or value["body"], ending)
    if is_gemini(value):
        candidates = objects(value.get("candidates"))
        contents = [
            {**each, **as_object(each.get("content")), "content": None} for each in candidates
        ]
        return [
            _chat_response([{**c, "role": "assistant"}], ending_of(c) or ending) for c in contents
        ]
    choices = objects(value.get("choices"))
    is_chunk = any("delta" in choice and "message" not in choice for choice in choices)
    if is_chunk or is_ollama(value) or str(value.get("type")).startswith("response."):
        return _streamed_responses([value], ending)
    ending = ending_of(value) or ending
    ids = first(value, (*ID_FIELDS, "token_ids"))
    if is_message(value):
        responses = [_chat_response([value], ending)]
    elif (inner := first(value, _LIST_FIELDS)) is not None:
        is_bare_message = isinstance(inner, dict) and inner is value.get("message")
        responses = read_responses({**inner, "role": "assistant"} if is_bare_message else inner)
        responses = [r._replace(ending=r.ending or ending) for r in responses]
    elif value.get("tool_calls") or value.get("reasoning_content"):
        responses = [_chat_response([{**value, "role": "assistant"}], ending)]
    elif isinstance(text := first(value, TEXT_FIELDS), str):
        responses = [Response(Message("assistant", [text] if text else []), None, ending)]
    elif text is not None or ids is not None:
        return read_responses(ids if text is None else text, ending)
    elif "meta_info" in value:
        raise NoResponse("logged without text: use --log-requests-level 3")
    elif any(key in value for key in (*_LIST_FIELDS, *TEXT_FIELDS, "status_code")):
        return []
    else:
        raise BadRecord(
            "the response has no known shape: name its text (`response_field=`, "
            f"`--response-field`); {describe(value)}"
        )
    if is_id_list(ids) and len(responses) == 1:
        return [responses[0]._replace(ids=token_ids(ids))]
    return responses
