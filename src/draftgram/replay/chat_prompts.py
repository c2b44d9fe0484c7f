"""Renders all prompts of a long chat without rendering all of the chat for each.

A template changes only the end of a prompt when a turn is added. That change is seen by rendering
the last few messages with and without the turn, and is then made to the whole prompt.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from draftgram.replay.dialect import Entry, Refused
from draftgram.replay.shared_prompts import shared_length

Render = Callable[[Sequence[Entry]], str]
_Edit = tuple[int, str]
"""How much of the last prompt stays, and the text that follows."""


def chat_prompts(chat: list[Entry], ends: Sequence[int], render: Render) -> Iterator[str | Refused]:
    """`render(chat[:end])` for each of the rising `ends`."""
    prompt = ""
    for edit in _edits(chat, ends, render, True) or _edits(chat, ends, render, False):
        if isinstance(edit, Refused):
            yield edit
        else:
            prompt = prompt[: edit[0]] + edit[1]
            yield prompt


def _edits(
    chat: list[Entry], ends: Sequence[int], render: Render, use_excerpts: bool
) -> list[_Edit | Refused]:
    """Empty if excerpts turn out to mislead, as they do where a template numbers the turns."""
    edits: list[_Edit | Refused] = []
    prompt, known, is_unchecked = "", 0, False
    for end in ends:
        edit = _edit_from_excerpt(chat, known, end, prompt, render) if use_excerpts else None
        if edit:
            is_unchecked = True
        else:
            if is_unchecked and not _renders_as(prompt, chat[:known], render):
                return []
            is_unchecked = False
            try:
                whole = render(chat[:end])
            except Refused as error:
                edits.append(error.with_traceback(None))
                continue
            edit = (kept := shared_length(prompt, whole)), whole[kept:]
        edits.append(edit)
        prompt, known = prompt[: edit[0]] + edit[1], end
    return [] if is_unchecked and not _renders_as(prompt, chat[:known], render) else edits


def _renders_as(prompt: str, chat: list[Entry], render: Render) -> bool:
    with suppress(Refused):
        return render(chat) == prompt
    return False


def _edit_from_excerpt(
    chat: list[Entry], known: int, end: int, prompt: str, render: Render
) -> _Edit | None:
    """From the `prompt` of `chat[:known]` to that of `chat[:end]`."""
    # A message may change how those since the last of its kind are written: a question ends the
    # showing of reasoning, say. One more turn before them shows that the change stops there.
    start, unseen = known, set(map(_kind, chat[known:end]))
    while start and unseen:
        start -= 1
        unseen.discard(_kind(chat[start]))
    turn_starts = (i for i in range(start - 1, 0, -1) if _starts_turn(chat, i))
    start = next(turn_starts, 0)
    if start <= end - start:
        return None
    question = next((chat[i] for i in range(start, -1, -1) if chat[i]["role"] == "user"), None)
    head = chat[: chat[0]["role"] == "system"] + ([question] if question else [])
    with suppress(Refused):
        before, after = render(head + chat[start:known]), render(head + chat[start:end])
        same = shared_length(before, after)
        if prompt.endswith(before[same:]):
            return len(prompt) - len(before) + same, after[same:]
    return None


def _kind(entry: Entry) -> tuple[str, bool]:
    return entry["role"], "tool_calls" in entry


def _starts_turn(chat: list[Entry], place: int) -> bool:
    return bool(chat[place]["role"] == "assistant" != chat[place - 1]["role"])
