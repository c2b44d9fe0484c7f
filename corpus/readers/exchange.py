"""A logged request and its responses, in one form for every shape of log."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from draftgram.corpus.readers.fields import as_object, first
from draftgram.corpus.readers.messages import Message, read_messages, read_tools
from draftgram.corpus.readers.responses import SEVERAL, STRUCTURED, Response

CONTINUES = "continue_final_message"
"""The option by which a request says whether its last message is a prefill."""
_MAX_NAMES = 20
_TOOL_FIELDS = ("tools", "functions")
_GROUPS = frozenset(("model_parameters", "sampling_params", "toolConfig", "config"))
_OPTIONS = frozenset(
    (
        *("chat_template_kwargs", "prediction", "response_format", "text", "structured_outputs"),
        *("guided_json", "json_schema", "schema", "n", CONTINUES),
    )
)


@dataclass(slots=True)
class Exchange:
    """A request and what it got. Either may be missing from the record."""

    messages: list[Message] | None = None
    """A chat. Without `responses`, the assistant's messages in it are the responses."""
    text: str | None = None
    """A prompt that no chat template is applied to."""
    ids: list[int] | None = None
    responses: list[Response] | None = None
    failure: str | None = None
    """Why the request cannot be replayed."""
    tools: list[dict[str, Any]] = field(default_factory=list)
    schema: Any = None
    prediction: str = ""
    template_options: dict[str, Any] = field(default_factory=dict)
    batch_id: str | None = None
    """Pairs a line of a batch's input with one of its output."""
    is_transcript: bool = False
    """The chat is complete, so its last message awaits no response."""
    unknown: list[str] = field(default_factory=list)
    """The names of what was left out of the record, apart from its messages."""
    expected: tuple[str, ...] = ()
    """The assumptions about its responses that the request bears out."""

    @property
    def has_prompt(self) -> bool:
        return bool(self.messages or self.text or self.ids)

    @property
    def is_empty(self) -> bool:
        """Whether the record held only what is unknown."""
        if not self.unknown or self.responses is not None:
            return False
        return not (self.has_prompt or self.tools or self.failure or self.batch_id)


class LeftOut(Counter[str]):
    """Counts what the reader does not know, by name."""

    def __init__(self) -> None:
        self.assumed: Counter[str] = Counter()
        """The responses that were read on an assumption."""

    def add(self, exchange: Exchange) -> None:
        names = exchange.unknown[:]
        for message in exchange.messages or ():
            if message.unknown:
                names += message.unknown
        for answer, _, _, _, assumption in exchange.responses or ():
            if answer and answer.unknown:
                names += answer.unknown
            if assumption and assumption not in exchange.expected:
                self.assumed[assumption] += 1
        for name in names:
            self[name if name in self or len(self) < _MAX_NAMES else "others"] += 1

    def notes(self, is_response_named: bool) -> list[str]:
        notes = []
        if self:
            notes.append(
                f"left out what is unknown or missing: {listed(self)}. If it holds text, name that "
                "with --field, --prompt-field or --response-field"
            )
        if self.assumed and not is_response_named:
            notes.append(
                f"{listed(self.assumed)}. If these responses are an API's wire format, name their "
                "text with --response-field, or join a stream's pieces first"
            )
        return notes


def listed(counts: Counter[str], most: int | None = None) -> str:
    return ", ".join(f"{name} ({count:,})" for name, count in counts.most_common(most))


def read_options(exchange: Exchange, record: dict[str, Any], request: dict[str, Any]) -> None:
    request = request if request is record else record | request
    if not _GROUPS.isdisjoint(request):
        request = as_object(request.get("model_parameters")) | request
        request = as_object(request.get("sampling_params")) | request
        config = as_object(request.get("toolConfig") or request.get("config"))
        request["tools"] = first(request, _TOOL_FIELDS) or config.get("tools")
    if tools := first(request, _TOOL_FIELDS):
        exchange.tools = read_tools(tools)
    if _OPTIONS.isdisjoint(request):
        return
    exchange.template_options = as_object(request.get("chat_template_kwargs"))
    if CONTINUES in request:
        exchange.template_options = {**exchange.template_options, CONTINUES: request[CONTINUES]}
    if predicted := as_object(request.get("prediction")).get("content"):
        (message,) = read_messages([{"role": "assistant", "content": predicted}])
        exchange.prediction = message.content
    wanted = as_object(request.get("response_format"))
    if isinstance(request.get("text"), dict):
        wanted = as_object(request["text"].get("format"))
    schemas = (
        as_object(wanted.get("json_schema")).get("schema") or wanted.get("schema"),
        as_object(request.get("structured_outputs")).get("json"),
        first(request, ("guided_json", "json_schema", "schema")),
        {"type": "object"} if wanted.get("type") == "json_object" else None,
    )
    exchange.schema = next(filter(None, map(as_object, schemas)), None)
    exchange.expected += (STRUCTURED,) * bool(exchange.schema)
    exchange.expected += (SEVERAL,) * (request.get("n") not in (None, 1))
