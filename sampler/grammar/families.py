"""Widens xgrammar's format for a model family to what that family's chat templates write."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, TypeAlias

Format: TypeAlias = dict[str, Any]

HARMONY = "harmony"  # The only family with built-in tools.

_LINE_BREAKS: Format = {"type": "regex", "pattern": r"\n{0,2}"}
_HARMONY_PREAMBLE: Format = {
    "type": "tag",
    "begin": "<|channel|>commentary<|message|>",
    "content": {"type": "any_text", "excludes": []},
    "end": "<|end|>",
}


def with_own_opening(form: Format, optional_form: Format) -> Format:
    """Lets the model open its reasoning, which some templates of a family leave to it.

    `optional_form` is the family's format where reasoning is optional, which has the opening tag.
    """
    known = next((part for part in parts(optional_form) if part["type"] == "optional"), None)
    known = known and next((part for part in parts(known) if part["type"] == "tag"), None)
    for part in list(parts(form)):
        if known and part["type"] == "tag" and part["end"] == known["end"]:
            # GLM 4.5 begins with a line break.
            breaks = [optional(text("\n"))] * (known["begin"] == "<think>")
            opening = sequence(*breaks, text(known["begin"]))
            reasoning = part | {"begin": ""}
            whole = sequence(opening if part["begin"] else optional(opening), reasoning)
            part.clear()
            part.update(whole)
    return form


def as_templates_write(family: str, form: Format, must_call: bool, parallel: bool) -> Format:
    match family:
        case "harmony":
            return _harmony(form, must_call, parallel)
        case "llama" if form["type"] != "any_text":
            calls = form | {"at_least_one": True} if form["type"] == "triggered_tags" else form
            return {"type": "or", "elements": [form, sequence(text("<|python_tag|>"), calls)]}
        case "qwen_3_5" | "qwen_3_coder":
            for part in parts(form):
                if part["type"] == "tag" and part["content"]["type"] == "json_schema":
                    # A call without arguments has one line break, not one after and one before.
                    part["end"] = part["end"].removeprefix("\n")
                elif part == text("\n\n"):
                    part["value"] = ""  # Nemotron has fewer after its reasoning.
            return _between_line_breaks(form, must_call, parallel)
        case "minimax":
            _loosen_minimax(form)
        case "glm_4_7":
            return _between_line_breaks(form, must_call, parallel)
    return form


def _loosen_minimax(form: Format) -> None:
    """xgrammar's format fixes every line break, and closes reasoning that may never have begun."""
    for part in list(parts(form)):
        value, looser = part.get("value", ""), None
        if value == "\n</think>\n\n":
            looser = optional(sequence(_LINE_BREAKS, text("</think>"), _LINE_BREAKS))
        elif value == "\n\n":
            looser = _LINE_BREAKS
        elif value.startswith("\n<minimax:"):
            looser = sequence(optional(text("\n")), text(value[1:]))
        if looser:
            part.clear()
            part.update(looser)


def _between_line_breaks(form: Format, must_call: bool, parallel: bool) -> Format:
    """Allows them before and after the calls, unless free text already does."""
    *reasoning, calls = form["elements"] if form["type"] == "sequence" else [form]
    ends_with_call = calls["type"] == "tag" or (calls["type"] == "triggered_tags" and not parallel)
    before, after = [_LINE_BREAKS] * must_call, [optional(text("\n"))] * ends_with_call
    return sequence(*reasoning, *before, calls, *after)


def _harmony(form: Format, must_call: bool, parallel: bool) -> Format:
    """Messages and calls. xgrammar's own format may end without a call where one is required."""
    tags = {part["begin"]: part for part in parts(form) if part["type"] == "tag"}
    calls = [tag for tag in tags.values() if tag["content"]["type"] == "json_schema"]
    messages = [tag for tag in tags.values() if tag["content"]["type"] != "json_schema"]
    if not calls:
        return form
    calls += [
        tag | {"begin": tag["begin"].replace("<|constrain|>", spelling)}
        for spelling in (" <|constrain|>", " ")
        for tag in calls
        if "<|constrain|>" in tag["begin"] and " <|constrain|>" not in tag["begin"]
    ]
    messages.append(_HARMONY_PREAMBLE)
    separator = next(part["separator"] for part in parts(form) if "separator" in part)
    listed = {"type": "tags_with_separator", "separator": separator}
    if parallel and not must_call:
        return listed | {"tags": calls + messages}
    before = sequence(listed | {"tags": messages, "at_least_one": True}, text(separator))
    ending = listed | {"tags": calls, "at_least_one": True, "stop_after_first": not parallel}
    with_call = sequence(optional(before), ending)
    if must_call:
        return with_call
    return {"type": "or", "elements": [listed | {"tags": messages}, with_call]}


def text(value: str) -> Format:
    return {"type": "const_string", "value": value}


def optional(content: Format) -> Format:
    return {"type": "optional", "content": content}


def sequence(*elements: Format) -> Format:
    return {"type": "sequence", "elements": list(elements)}


def parts(value: Any) -> Iterator[Format]:
    """The formats that a format is made of, itself included."""
    if isinstance(value, dict):
        yield value
        value = [item for key, item in value.items() if key != "json_schema"]
    for item in value if isinstance(value, list) else ():
        yield from parts(item)
