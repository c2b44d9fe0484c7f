"""OpenAI's `tools`, `tool_choice` and `parallel_tool_calls`, as a model family's structural tag."""

from __future__ import annotations

import itertools
import re
from typing import Any, TypeAlias

import xgrammar

from draftgram.kernels.errors import GrammarError
from draftgram.sampler.grammar import families
from draftgram.sampler.grammar.families import HARMONY, Format, parts, sequence, text
from draftgram.sampler.grammar.formats import wrong

# A tool or its `function`, with its name in errors and its pointer.
_Holder: TypeAlias = tuple[dict[str, Any], str, str]

# A name is pasted into JSON and XML as it is, so it may hold nothing that they would escape.
_NAME = re.compile(r"[\w.:/-]+")
_MARK = "\ue000"  # Stands around a tool's number.
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
_SOME_TOOL = {"type": "function", "function": {"name": "f", "parameters": _NO_PARAMETERS}}
_REASONING = {True: "enabled", False: "disabled", "auto": "auto"}
_SCHEMA_FIELDS = (
    "parameters",
    "inputSchema",  # MCP
    "input_schema",  # Anthropic
    "parametersJsonSchema",  # Gemini
    "parameters_json_schema",
)
# What APIs put beside a schema. In a tool without one, any other object or list may be meant as it.
_OTHER_FIELDS = {
    *("function", "description", "annotations", "icons", "tags", "examples", "input_examples"),
    *("outputSchema", "output_schema", "response", "responseJsonSchema", "response_json_schema"),
    *("returns", "execution", "_meta", "meta", "metadata", "cache_control", "allowed_callers"),
}


class ToolRequest:
    """Raises `GrammarError`, with the field's name, for a malformed request."""

    def __init__(self, body: dict[str, Any]) -> None:
        self._body = body
        family = body.get("family")
        if not isinstance(family, str):
            raise wrong("family", "the name of a model family, such as 'qwen_3'", family)
        self._family = family
        tools = body.get("tools", [])
        if not isinstance(tools, list):
            raise wrong("tools", "a list", tools)
        self._parameters: dict[str, dict[str, Any]] = {}
        self._strict: list[str] = []
        self._names: list[str] = []
        self._functions: dict[str, str] = {}
        self._tools = [self._tool(tool, index) for index, tool in enumerate(tools)]

    @property
    def places(self) -> dict[int, str]:
        """The pointer to each tool's schema, by the schema's `id`."""
        return {id(schema): pointer for pointer, schema in self._parameters.items()}

    def is_strict(self, pointer: str) -> bool:
        return f"{pointer}/".startswith(tuple(f"{schema}/" for schema in self._strict))

    def tag(self) -> dict[str, Any]:
        reasoning = self._body.get("reasoning", False)
        if not isinstance(reasoning, bool) and reasoning != "auto":
            raise wrong("reasoning", "true, false or 'auto'", reasoning)
        parallel = self._body.get("parallel_tool_calls", True)
        if not isinstance(parallel, bool):
            raise wrong("parallel_tool_calls", "true or false", parallel)
        choice = self._choice(self._body.get("tool_choice", "auto"))
        form = self._format(self._tools, choice, _REASONING[reasoning], parallel)
        mode = choice.get("allowed_tools", {}).get("mode") if isinstance(choice, dict) else choice
        if choice == "none":
            # xgrammar then allows any text, even that of a call.
            with_calls = self._format([_SOME_TOOL], "auto", "disabled", parallel)
            triggers = [each for part in parts(with_calls) for each in part.get("triggers", ())]
            for part in parts(form):
                if part["type"] == "any_text":
                    part["excludes"] += triggers
        for part in list(parts(form)):
            if part["type"] == "json_schema" and isinstance(part["json_schema"], dict):
                part["json_schema"] = self._parameters[part["json_schema"]["$comment"]]
        if reasoning is not False:
            with_opening = self._format([], "auto", "auto", parallel)
            form = families.with_own_opening(form, with_opening)
        form = families.as_templates_write(
            self._family, form, mode not in ("auto", "none"), parallel
        )
        return {"format": self._named(form)}

    def _named(self, value: Any) -> Any:
        """Puts the names in. Calls that differ in nothing else share the text around the name."""
        match value:
            case str():
                return re.sub(
                    rf"{_MARK}(\d+){_MARK}", lambda mark: self._names[int(mark[1])], value
                )
            case list():
                return list(map(self._named, value))
            case {"type": "json_schema"}:
                return value
            case {"tags": tags}:
                value = value | {"tags": _merged(tags)}
        if isinstance(value, dict):
            return {key: self._named(item) for key, item in value.items()}
        return value

    def _format(self, tools: list[Any], choice: Any, reasoning: Any, parallel: bool) -> Any:
        try:
            tag = xgrammar.get_model_structural_tag(
                self._family, tools, choice, reasoning, parallel_tool_calls=parallel
            )
        except ValueError as error:
            field = "family" if self._family in str(error) else "tool_choice"
            raise GrammarError(f"{field}: {error}") from None
        return tag.format.model_dump(mode="json")

    def _tool(self, tool: Any, index: int) -> dict[str, Any]:
        """The tool as xgrammar takes it, with marks in place of its name and its schema."""
        field, pointer = f"tools[{index}]", f"/tools/{index}"
        if not isinstance(tool, dict):
            raise wrong(field, "an object", tool)
        kind, fields = tool.get("type", "function"), tool
        if kind is None or (kind == "custom" and "input_schema" in tool):  # Anthropic's functions.
            kind = "function"
        if kind != "function" and (self._family != HARMONY or not isinstance(kind, str)):
            raise wrong(f"{field}.type", "'function'", kind)
        holders = [(tool, field, pointer)]
        if "function" in tool:  # The Responses API has these fields in the tool itself.
            field, pointer, fields = f"{field}.function", f"{pointer}/function", tool["function"]
            if not isinstance(fields, dict):
                raise wrong(field, "an object", fields)
            holders.insert(0, (fields, field, pointer))
        name = fields.get("name", None if kind == "function" else kind)
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise wrong(f"{field}.name", "made of letters, digits and _ . : / -", name)
        if name in self._functions:
            raise GrammarError(f"{field}.name is {name!r}, as is an earlier tool's")
        if not isinstance(fields.get("strict"), bool | None):
            raise wrong(f"{field}.strict", "true or false", fields["strict"])
        found = _find_schema(holders)
        if found is None and kind == "function":
            _refuse_unknown_schema(holders)
            found = dict(_NO_PARAMETERS), f"{pointer}/parameters"
        schema, pointer = found or ({}, f"{pointer}/parameters")
        if schema.keys().isdisjoint(("type", "$ref", "anyOf", "oneOf", "allOf")):
            schema["type"] = "object"
        self._parameters[pointer] = schema
        self._strict += [pointer] if fields.get("strict") else []
        self._names.append(name)
        short: dict[str, Any] = {
            "name": f"{_MARK}{index}{_MARK}",
            "parameters": {"type": "object", "$comment": pointer},
        }
        if kind != "function":
            return {"type": kind, **short}
        self._functions[name] = short["name"]
        return {"type": kind, "function": short}

    def _choice(self, choice: Any) -> Any:
        match choice:
            case "required" if not self._tools:
                raise GrammarError("tool_choice is 'required', but tools is empty")
            case "auto" | "none" | "required":
                return choice
            case {"type": "allowed_tools"}:
                match choice.get("allowed_tools", choice):
                    case {"mode": "auto" | "required" as mode, "tools": list(tools)}:
                        allowed = {"mode": mode, "tools": list(map(self._reference, tools))}
                        return {"type": "allowed_tools", "allowed_tools": allowed}
                raise wrong("tool_choice.allowed_tools", "an object with mode and tools", choice)
        return self._reference(choice)

    def _reference(self, choice: Any) -> dict[str, Any]:
        match choice:
            case {"function": {"name": str(name)}} | {"type": "function", "name": str(name)}:
                if name not in self._functions:
                    raise GrammarError(f"tool_choice names {name!r}, which is not in tools")
                return {"type": "function", "function": {"name": self._functions[name]}}
            case {"type": str(kind)} if kind != "function" and any(
                kind == t["type"] for t in self._tools
            ):
                return {"type": kind}
        raise wrong("tool_choice", "'auto', 'none', 'required' or one of the tools", choice)


def _find_schema(holders: list[_Holder]) -> tuple[dict[str, Any], str] | None:
    """A tool's schema and its pointer. Converters leave several, and the first that says anything
    counts.
    """
    found = None
    for (fields, field, pointer), key in itertools.product(holders, _SCHEMA_FIELDS):
        if (schema := fields.get(key)) is None:
            continue
        if not isinstance(schema, dict):
            raise wrong(f"{field}.{key}", "a JSON schema object", schema)
        if key != "parameters" and isinstance(schema.get("json"), dict):  # Bedrock
            schema, key = schema["json"], f"{key}/json"
        if schema:
            return schema, f"{pointer}/{key}"
        found = found or (schema, f"{pointer}/{key}")
    return found


def _refuse_unknown_schema(holders: list[_Holder]) -> None:
    for fields, field, _ in holders:
        for key, value in fields.items():
            is_json_text = isinstance(value, str) and value.lstrip().startswith("{")
            if (
                key not in _OTHER_FIELDS
                and value
                and (isinstance(value, dict | list) or is_json_text)
            ):
                raise GrammarError(
                    f"{field}.{key} is not a field of a tool, whose schema goes in parameters, "
                    "inputSchema or input_schema"
                )


def _merged(tags: list[Format]) -> list[Format]:
    """One tag for all those whose beginnings are alike up to a tool's name."""
    merged: list[Format] = []
    choices: dict[tuple[str, str], list[Format]] = {}
    for tag in tags:
        if _MARK not in tag["begin"]:
            merged.append(tag)
            continue
        before, number, after = tag["begin"].split(_MARK)
        if (before, tag["end"]) not in choices:
            calls = choices.setdefault((before, tag["end"]), [])
            merged.append(tag | {"begin": before, "content": {"type": "or", "elements": calls}})
        texts = (text(part) for part in (f"{_MARK}{number}{_MARK}", after) if part)
        choices[before, tag["end"]].append(sequence(*texts, tag["content"]))
    return merged
