"""How a logged request ended: with the model's end token, cut off, or in failure."""

from __future__ import annotations

from typing import Any, Literal, TypeAlias

from draftgram.corpus.readers.fields import as_object, first, first_filled

Ending: TypeAlias = Literal["end token", "cut off"] | None

REASON_FIELDS = ("finish_reason", "stop_reason", "done_reason", "finishReason", "stopReason")
OUTCOME_FIELDS = frozenset(
    (
        *("result", "error", "error_str", "exception"),
        *("status", "status_code", "statusCode", "success"),
    )
)
ENDING_FIELDS = frozenset((*REASON_FIELDS, "meta_info", "finished", "status"))
_FAILED_STATUSES = ("failure", "failed", "error", "errored", "cancelled", "canceled", "expired")
_CUTTING_REASONS = (
    *("length", "max_tokens", "stop_sequence", "content_filter", "content_filtered", "safety"),
    *("recitation", "guardrail_intervened", "model_context_window_exceeded"),
)
_MAX_CAUSE_CHARS = 80


class NoResponse(Exception):
    """The request gave no response that a model decoded. The message says why."""


def check_success(record: dict[str, Any]) -> None:
    """Raises NoResponse if a record, or a response in one, says that its request failed."""
    if OUTCOME_FIELDS.isdisjoint(record) and record.get("object") != "error":
        return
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
    if not (keys := ENDING_FIELDS.intersection(choice)):
        return None
    if len(keys) == 1 and choice.get("finish_reason") == "stop" and "matched_stop" not in choice:
        return "end token"
    reason = first(choice, REASON_FIELDS) or as_object(choice.get("meta_info")).get("finish_reason")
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
