"""Finds out by probing which messages a chat template takes, and puts a log's into that form."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from itertools import product
from typing import Any

from pydantic_core import from_json

from draftgram.corpus.readers.fields import as_json, unpacked
from draftgram.corpus.readers.messages import Message, ToolCall

Entry = dict[str, Any]
"""A message as a template gets it."""
_Start = tuple[int, set[str]]
"""A number of entries, and the causes of approximations among them."""

# Words that no template holds, by which probes see what a template writes out.
ASKED, SAID, THOUGHT, CALLED, RESULT, RULE, OTHER = (f"draftgram{end}probe" for end in "ABCDEFG")
QUESTION = {"role": "user", "content": ASKED}
CALL = ToolCall(CALLED, as_json({"key": OTHER}), "1")
TEXT_BESIDE_CALL = "the chat template has no place for text beside a tool call"
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "?"}}}
_TOOL = {"type": "function", "function": {"name": "f", "description": "?", "parameters": _SCHEMA}}
# Mistral's templates take call ids of this length only, and servers shorten them to fit.
_CALL_ID_CHARS = 9
# Whole escapes are matched too, so that an escaped backslash starts none.
_ESCAPE = re.compile(r"(?:\\u[dD][89abAB]\w\w)?(?:\\(?:u\w{0,3})?)?\Z|(\\.)")


class Refused(Exception):
    """The template does not take this chat."""


class Dialect:
    """Methods add to `causes` whatever they had to write in a form that the template lacks.

    Args:
        has_tools: A tokenizer may have another template for requests with tools.
    """

    def __init__(self, tokenizer: Any, has_tools: bool) -> None:
        self._tokenizer = tokenizer
        self._tools = [_TOOL] if has_tools else None
        self._takes = cache(self._probe_role)
        plain = [QUESTION, {"role": "assistant", "content": SAID}]
        self._wants_parts = self._wants_null_content = self._wants_text_arguments = False
        if not self._shows(plain, ASKED, SAID):
            self._wants_parts = True
            self._wants_parts = self._shows(plain, ASKED, SAID)
        self._no_content: str | None = ""
        self._writes_calls = self._find_form_of_calls()
        self._takes_text_arguments = self._probe_text_arguments()
        both = self._calling([CALL, ToolCall(SAID, "{}", "2")])
        self._writes_parallel_calls = self._shows([QUESTION, both], CALLED, SAID)
        thinking = {**self._calling([CALL]), **_reasoning(THOUGHT)}
        self._has_only_reasoning_beside_calls = self._shows(
            [QUESTION, thinking], THOUGHT
        ) and not self._shows([QUESTION, {**thinking, "content": SAID}], SAID)

    def apply(self, chat: Sequence[Entry], **options: Any) -> str:
        if self._wants_parts:
            chat = [{**e, "content": [{"type": "text", "text": e["content"] or ""}]} for e in chat]
        try:
            if self._wants_null_content:
                # transformers drops null values from the messages, but not from other variables.
                template = self._tokenizer.get_chat_template(None, options.get("tools"))
                options |= {"chat_template": "{% set messages = chat %}" + template, "chat": chat}
            return str(self._tokenizer.apply_chat_template(chat, tokenize=False, **options))
        except Exception as error:  # A template is a program, and may raise anything.
            raise Refused(str(error).partition("\n")[0][:80]) from None

    def probe(self, chat: Sequence[Entry], **options: Any) -> str:
        """Empty if the template refuses."""
        try:
            return self.apply(chat, **{"tools": self._tools, **options})
        except Refused:
            return ""

    def chat_ending_in(self, kind: str) -> list[Entry]:
        """The shortest chat that does. A kind is a role, "call", or "" for a chat's start."""
        calling = self.answer(Message("assistant", calls=[CALL]), set())
        result = _said(Message("tool", [RESULT], call_id=CALL.call_id), {CALL.call_id: CALLED})
        return {
            "": [],
            "system": [{"role": "system", "content": RULE}],
            "assistant": [QUESTION, {"role": "assistant", "content": OTHER}],
            "call": [QUESTION, *calling],
            "tool": [QUESTION, *calling, result],
        }.get(kind, [QUESTION])

    def entries(self, messages: Iterable[Message]) -> tuple[list[Entry], list[_Start]]:
        """The chat for the template, and where each of the messages starts in it.

        What the template would drop or refuse becomes a user's text, or joins the text before it.
        """
        chat: list[Entry] = []
        starts: list[_Start] = []
        causes: set[str] = set()
        names: dict[str, str] = {}
        after = logged_role = ""
        for message in messages:
            role, content = message.role, message.content
            if role == "assistant" and after in ("", "system") and not self._takes(after, role):
                causes.add("the chat template has no place for a greeting")
                chat.append({"role": "user", "content": ""})
            starts.append((len(chat), set(causes)))
            if role == "assistant":
                chat += self.answer(message, causes)
                names |= {call.call_id: call.name for call in message.calls}
            elif self._takes(after, role):
                chat.append(_said(message, names))
            else:
                if role != "user" or after == "tool":
                    causes.add(f"the chat template has no place for a {role} message")
                elif logged_role == "user":
                    causes.add("the chat template has no place for two questions in a row")
                if after in ("", "assistant", "call") or (
                    after != role and self._takes(after, "user")
                ):
                    chat.append({"role": "user", "content": content})
                else:
                    chat[-1]["content"] += f"\n\n{content}"
            after, logged_role = "call" if "tool_calls" in chat[-1] else chat[-1]["role"], role
        return chat, starts

    def answer(self, message: Message, causes: set[str]) -> list[Entry]:
        """The assistant's message. It is several, if each can hold only one call."""
        content, reasoning, calls = message.content, message.reasoning, message.calls
        if calls and not (self._writes_calls and all(call.name for call in calls)):
            causes.add("the chat template has no form for tool calls")
            content, calls = "\n".join(filter(None, [content, *map(_spelled_out, calls)])), []
        if not calls:
            return [{"role": "assistant", "content": content, **_reasoning(reasoning)}]
        if content and self._has_only_reasoning_beside_calls:
            causes.add(TEXT_BESIDE_CALL)
            content, reasoning = "", "\n\n".join(filter(None, (reasoning, content)))
        calls = [self._acceptable(call, causes) for call in calls]
        groups = [calls]
        if len(calls) > 1 and not self._writes_parallel_calls:
            causes.add("the chat template has no form for parallel tool calls")
            groups = [[call] for call in calls]
        first = {**self._calling(groups[0], content), **_reasoning(reasoning)}
        return [first, *map(self._calling, groups[1:])]

    def continued(self, call: ToolCall, mark: str) -> ToolCall:
        """A call that was cut off, as it might have gone on. Two marks differ right at the cut."""
        if not self._takes_text_arguments:
            start = _ESCAPE.sub(r"\1", call.arguments) or "{"  # Half an escape spells nothing.
            # It was cut within a string, which may be a key, or else between two values.
            for ending in (f'{mark}"', ""):
                with suppress(ValueError):
                    value = from_json(start + ending, allow_partial=True)
                    if isinstance(value, dict):
                        more = {} if mark in as_json(value) else {mark: ""}
                        return call._replace(arguments=as_json(value | more))
        return call._replace(arguments=call.arguments + mark)

    def _acceptable(self, call: ToolCall, causes: set[str]) -> ToolCall:
        if self._takes_text_arguments or isinstance(unpacked(call.arguments or "{}"), dict):
            return call
        causes.add("a tool call's arguments are not a JSON object")
        return call._replace(arguments=as_json({"input": call.arguments}))

    def _calling(self, calls: list[ToolCall], content: str = "", as_text: bool = False) -> Entry:
        listed = []
        for name, text, call_id in calls:
            value = unpacked(text or "{}")
            is_text = as_text or self._wants_text_arguments or not isinstance(value, dict)
            function = {"name": name, "arguments": (text or "{}") if is_text else value}
            listed.append({"id": _call_id(call_id), "type": "function", "function": function})
        said = None if self._wants_null_content else content or self._no_content
        return {"role": "assistant", "content": said, "tool_calls": listed}

    def _find_form_of_calls(self) -> bool:
        for form in product((False, True), repeat=2):
            self._wants_null_content, self._wants_text_arguments = form
            written = self.probe([QUESTION, self._calling([CALL])])
            if CALLED in written and str({"key": OTHER}) not in written:
                # An empty text may get a block of its own.
                bare = self.probe([QUESTION, {**self._calling([CALL]), "content": None}])
                self._no_content = None if CALLED in bare and len(bare) < len(written) else ""
                return True
        self._wants_null_content = False
        return False

    def _probe_text_arguments(self) -> bool:
        """Many templates echo a string, but only some write it as they would the object."""
        whole, broken = (
            self.probe([QUESTION, self._calling([call], as_text=True)])
            for call in (CALL, CALL._replace(arguments=f'"{OTHER}'))
        )
        is_echoed = f'"{OTHER}' in broken and f'\\"{OTHER}' not in broken
        return is_echoed and whole == self.probe([QUESTION, self._calling([CALL])])

    def _probe_role(self, after: str, role: str) -> bool:
        chat = self.chat_ending_in(after)
        if after == "tool" and role == "tool" and self._writes_parallel_calls:
            chat[1] = self._calling([CALL, CALL._replace(call_id="2")])
        if role == "system" and QUESTION in chat:
            chat = self.chat_ending_in("system") + chat  # A later one may replace the first.
        call_id = "2" if after == "tool" else CALL.call_id
        chat.append(_said(Message(role, [SAID], call_id=call_id), {call_id: CALLED}))
        if not any(entry["role"] == "user" for entry in chat):
            chat.append(QUESTION)
        chat.append({"role": "assistant", "content": OTHER})
        texts = [entry["content"] for entry in chat if entry["role"] != "assistant"]
        return self._shows(chat, *texts)

    def _shows(self, chat: list[Entry], *marks: str) -> bool:
        return all(map(self.probe(chat).__contains__, marks))


def _said(message: Message, names: dict[str, str]) -> Entry:
    entry: Entry = {"role": message.role, "content": message.content}
    if message.role == "tool":
        entry["tool_call_id"] = _call_id(message.call_id)
        if name := names.get(message.call_id):
            entry["name"] = name
    return entry


def _spelled_out(call: ToolCall) -> str:
    """In the tags that most open models use."""
    # Arguments are spaced alike, whether they were logged as a string or as an object.
    arguments = unpacked(call.arguments)
    text = call._replace(arguments=arguments if type(arguments) is str else as_json(arguments))
    return f"<tool_call>\n{text.text()}\n</tool_call>"


def _reasoning(text: str) -> dict[str, str]:
    """Templates differ in the key that they read."""
    return dict.fromkeys(("reasoning_content", "reasoning", "thinking"), text) if text else {}


def _call_id(logged: str) -> str:
    return logged[-_CALL_ID_CHARS:].rjust(_CALL_ID_CHARS, "0")
