"""Renders a chat's requests as a server would, with the model's own template."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import groupby
from typing import Any, NamedTuple

from draftgram.corpus.readers.exchange import CONTINUES
from draftgram.corpus.readers.fields import as_json
from draftgram.corpus.readers.messages import Message
from draftgram.kernels.errors import InputError
from draftgram.replay.chat_prompts import chat_prompts
from draftgram.replay.chat_response import THINKING, ResponseWriter
from draftgram.replay.dialect import QUESTION, Dialect, Refused
from draftgram.replay.shared_prompts import shared_length

Tools = list[dict[str, Any]]
_SAFE_OPTIONS = (*THINKING, "reasoning_effort")
# A prefill ends where its turn differs from one that goes on with this.
_NO_TEXT = "\uffff"
_EMPTY_FUNCTION = {"description": "", "parameters": {"type": "object", "properties": {}}}


class Turn(NamedTuple):
    place: int
    """Of the response, among the chat's messages."""
    tools: Tools
    options: dict[str, Any]
    is_cut_off: bool
    prediction: str
    is_prefilled: bool = False
    """Whether it goes on with the message before it."""


class Rendered(NamedTuple):
    prompt: str
    response: str
    approximations: set[str]
    """Why some of it is in a form that the template does not show."""


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        if not getattr(tokenizer, "chat_template", None):
            raise InputError(
                "the log holds chats, but the tokenizer has no chat template: "
                "name the tokenizer of the chat model that you serve"
            )
        self._dialect = dialect = cache(partial(Dialect, tokenizer))
        self._writer = cache(lambda has_tools: ResponseWriter(tokenizer, dialect(has_tools)))
        self._last_tools: tuple[Tools, Tools] = [], []
        """As they were logged and as they are accepted. Most chats of a log have the same."""

    def render(self, chat: list[Message], turns: Sequence[Turn]) -> Iterator[Rendered | Refused]:
        """One result for each turn."""
        for _, alike in groupby(turns, lambda turn: (turn.tools, _options(turn))):
            yield from self._render_alike(chat, list(alike))

    def _render_alike(self, chat: list[Message], turns: list[Turn]) -> Iterator[Rendered | Refused]:
        if turns[0].tools != self._last_tools[0]:
            self._last_tools = turns[0].tools, self._accepted(turns[0].tools)
        tools, options = self._last_tools[1], _options(turns[0])
        dialect, writer = self._dialect(bool(tools)), self._writer(bool(tools))
        # Reasoning in the log shows that the server switched it on, if the request did not.
        is_switched = THINKING.keys() & options.keys()
        if writer.needs_switch_to_think and not is_switched and any(map(_has_reasoning, chat)):
            options |= THINKING
        options["tools"] = tools or None
        messages, unlisted = chat[: turns[-1].place + 1], set()
        if turns[0].tools and not tools:
            messages = _with_listing(messages, turns[0].tools)
            unlisted.add("the chat template has no form for these tools")
        added = len(messages) - turns[-1].place - 1
        entries, starts = dialect.entries(messages)
        places = (turn.place - turn.is_prefilled + added for turn in turns)
        ends, causes = zip(*(starts[place] for place in places), strict=True)
        render = partial(dialect.apply, add_generation_prompt=True, **options)
        prompts = chat_prompts(entries, ends, render)
        for turn, end, earlier, prompt in zip(turns, ends, causes, prompts, strict=True):
            if isinstance(prompt, Refused):
                yield prompt
                continue
            found = unlisted | earlier
            write = partial(
                writer.write,
                prompt=prompt,
                follows_result=entries[end - 1]["role"] == "tool",
                is_cut_off=turn.is_cut_off,
                options=options,
                causes=found,
            )
            if turn.is_prefilled and not turn.options.get(CONTINUES):
                found.add("an answer that ends a request is taken for a prefill")
            try:
                given, text = _written(chat, turn, write, found)
            except Refused as error:
                yield error
            else:
                yield Rendered(prompt + given, text, found)

    def _accepted(self, tools: Tools) -> Tools:
        """Empty if the template does not list them. Some need what the API leaves optional."""
        filled = [{**t, "function": {**_EMPTY_FUNCTION, **t["function"]}} for t in tools]
        for form in (tools, filled) if tools else ():
            listing = self._dialect(True).probe([QUESTION], tools=form)
            if listing and listing != self._dialect(False).probe([QUESTION]):
                return form
        return []


def _written(
    chat: list[Message], turn: Turn, write: Callable[[Message], str], causes: set[str]
) -> tuple[str, str]:
    """The part of the turn that its request gave, and the part that the model wrote."""
    message, prefill = chat[turn.place], chat[turn.place - 1]
    if not turn.is_prefilled:
        return "", write(message)
    opening, _, thought = prefill.content.partition("<think>")
    if message.reasoning and not opening.strip() and "</think>" not in thought:
        thought = prefill.reasoning + thought.removeprefix("\n")
        whole = replace(message, reasoning=thought + message.reasoning)
        other = replace(message, reasoning=thought + _NO_TEXT)
    else:
        if message.reasoning:
            causes.add("reasoning that follows a prefilled answer is played as its text")
        whole = replace(
            prefill, parts=[*prefill.parts, message.reasoning, *message.parts], calls=message.calls
        )
        other = replace(prefill, parts=[*prefill.parts, _NO_TEXT])
    text = write(whole)
    given = shared_length(text, write(other))
    return text[:given], text[given:]


def _options(turn: Turn) -> dict[str, Any]:
    return {key: turn.options[key] for key in _SAFE_OPTIONS if key in turn.options}


def _has_reasoning(message: Message) -> bool:
    return message.role == "assistant" and bool(message.reasoning or "</think>" in message.content)


def _with_listing(messages: list[Message], tools: Tools) -> list[Message]:
    listing = "<tools>\n" + "\n".join(map(as_json, tools)) + "\n</tools>"
    if messages[0].role == "system":
        return [Message("system", [f"{messages[0].content}\n\n{listing}"]), *messages[1:]]
    return [Message("system", [listing]), *messages]
