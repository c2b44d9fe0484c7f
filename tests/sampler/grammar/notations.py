"""Plain references for how each family writes a call, and for how a parser reads its arguments."""

import contextlib
import itertools
import json
import re
from typing import NamedTuple

M3 = "]<]minimax[>["
GEMMA_QUOTE = '<|"|>'
JSON_TYPES = {str: "string", bool: "boolean", list: "array", dict: "object", type(None): "null"}


def as_json(value):
    return json.dumps(value, ensure_ascii=False)


def raw(value):
    return value if isinstance(value, str) else as_json(value)


def parsed(text):
    """The text's value as JSON, if it has one."""
    with contextlib.suppress(ValueError):
        return [json.loads(text)]
    return []


def objects(members):
    """Every object that picks one reading of each member."""
    keys = [key for key, _ in members]
    choices = itertools.product(*(readings for _, readings in members))
    return [dict(zip(keys, choice, strict=True)) for choice in choices]


class Json:
    write = staticmethod(as_json)
    read = staticmethod(parsed)


class Flat(NamedTuple):
    """Arguments as tags, with JSON inside them. `labels` gives those of strings and of the rest."""

    argument: str
    between: str = ""
    labels: tuple = ()
    padding: str = ""

    def write(self, arguments):
        def one(key, value):
            label = self.labels and self.labels[not isinstance(value, str)]
            label = label or JSON_TYPES.get(type(value), "number")
            text = self.padding + raw(value) + self.padding
            return self.argument.format(key=key, label=label, value=text) + self.between

        return "".join(one(*each) for each in arguments.items())

    def read(self, text):
        pattern = re.escape(self.argument).replace("><", r">\s*<")
        pattern = re.sub(r"\\\{(\w+)\\\}", r"(?P<\1>.*?)", pattern)
        assert not re.sub(pattern, "", text, flags=re.DOTALL).strip()
        found = re.finditer(pattern, text, re.DOTALL)
        return objects([(each["key"], self._readings(each)) for each in found])

    def _readings(self, found):
        text = found["value"]
        if self.labels:
            return [text] if found["label"] == self.labels[0] else parsed(text)
        if self.argument.startswith("<parameter="):
            words = {"True": [True], "False": [False], "None": [None]}.get(text.strip(), [])
            return [text.removeprefix("\n").removesuffix("\n"), *words, *parsed(text)]
        return [text, *parsed(text)]


class Cohere:
    def write(self, arguments):
        return "".join(self._element(f' name="{k}"', value) for k, value in arguments.items())

    def _element(self, name, value):
        kind, text = "raw" if isinstance(value, str) else "json", raw(value)
        if isinstance(value, dict):
            kind, text = "dict", self.write(value)
        elif isinstance(value, list):
            kind, text = "list", "".join(self._element("", item) for item in value)
        return f'<cofl:value{name} type="{kind}">{text}</cofl:value>'

    def read(self, text):
        members, rest = self._elements(text)
        assert not rest.strip()
        return [dict(members)]

    def _elements(self, text):
        members = []
        while found := re.match(r'\s*<cofl:value(?: name="([^"]*)")? type="(\w+)">', text):
            text, kind = text[found.end() :], found[2]
            inner, text = self._elements(text) if kind in ("dict", "list") else ([], text)
            value, text = text.split("</cofl:value>", 1)
            if kind != "raw":
                containers = {"dict": dict(inner), "list": [item for _, item in inner]}
                value = json.loads(value) if kind == "json" else containers[kind]
            members.append((found[1], value))
        return members, text


class MinimaxM3:
    def write(self, value):
        if not isinstance(value, dict | list):
            return raw(value)
        members = value.items() if isinstance(value, dict) else [("item", item) for item in value]
        return "".join(f"{M3}<{key}>{self.write(each)}{M3}</{key}>" for key, each in members)

    def read(self, text):
        readings, rest = self._content(text + M3 + "</")
        assert rest == M3 + "</"
        return [each for each in readings if isinstance(each, dict)]

    def _content(self, text):
        members = []
        while found := re.match(rf"\s*{re.escape(M3)}<([^/>][^>]*)>", text):
            readings, text = self._content(text[found.end() :])
            closing, text = text.split(">[", 1)[1].split(">", 1)
            members.append((found[1], readings if closing == f"</{found[1]}" else []))
        end = text.index(M3)
        if not members:
            own = text[:end]
            scalars = [each for each in parsed(own) if not isinstance(each, dict | list | str)]
            return [own, *scalars, *([[], {}] if not own.strip() else [])], text[end:]
        if {key for key, _ in members} == {"item"}:
            return list(map(list, itertools.product(*(each for _, each in members)))), text[end:]
        return objects(members), text[end:]


class Gemma:
    def write(self, value):
        if isinstance(value, dict):
            return "{" + ",".join(f"{key}:{self.write(each)}" for key, each in value.items()) + "}"
        if isinstance(value, list):
            return "[" + ",".join(map(self.write, value)) + "]"
        return GEMMA_QUOTE + value + GEMMA_QUOTE if isinstance(value, str) else as_json(value)

    def read(self, text):
        parts = text.split(GEMMA_QUOTE)
        parts[1::2] = map(as_json, parts[1::2])
        for index in range(0, len(parts), 2):
            parts[index] = re.sub(
                r"(?<=[{,])[ \t\r\n]*([^{}\[\],:]+?)[ \t\r\n]*:|None",
                lambda found: as_json(found[1]) + ":" if found[1] else "null",
                parts[index],
            )
        return parsed("".join(parts))


def _deepseek(calls, gap):
    def tag(name):
        return f"\uff5cDSML\uff5c{gap}{name}"

    argument = (
        f'<{tag("parameter")} name="{{key}}" string="{{label}}">{{value}}</{tag("parameter")}>'
    )
    before = f'\n\n<{tag(calls)}>\n<{tag("invoke")} name="f0">\n'
    return before, Flat(argument, "\n", ("true", "false")), f"</{tag('invoke')}>\n</{tag(calls)}>"


def _old_deepseek(before, after):
    def tag(name):
        return "<\uff5ctool\u2581" + name.replace(" ", "\u2581") + "\uff5c>"

    before = tag("calls begin") + tag("call begin") + before.format(tag("sep"))
    return before, Json, after + tag("call end") + tag("calls end")


_QWEN_ARGUMENT = "<parameter={key}>{value}</parameter>"
_QWEN = (
    "<tool_call>\n<function=f0>\n",
    Flat(_QWEN_ARGUMENT, "\n", padding="\n"),
    "</function>\n</tool_call>",
)
# For a call of f0: the text before its arguments, their notation, and the text after them.
CALLS = {
    "llama": ('{"name": "f0", "parameters": ', Json, "}"),
    "qwen_3": ('<tool_call>\n{"name": "f0", "arguments": ', Json, "}\n</tool_call>"),
    "exaone": ('<tool_call>{"name": "f0", "arguments": ', Json, "}</tool_call>"),
    "harmony": (" to=functions.f0<|channel|>commentary json<|message|>", Json, "<|call|>"),
    "kimi": (
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.f0:0<|tool_call_argument_begin|>",
        Json,
        "<|tool_call_end|><|tool_calls_section_end|>",
    ),
    "deepseek_r1": _old_deepseek("function{}f0\n```json\n", "\n```"),
    "deepseek_v3_1": _old_deepseek("f0{}", ""),
    "deepseek_v3_2": _deepseek("function_calls", ""),
    "deepseek_v4": _deepseek("tool_calls", ""),
    "deepseek_v4_1": _deepseek("calls", " "),
    "qwen_3_5": _QWEN,
    "qwen_3_coder": _QWEN,
    "mimo": ("<tool_call><function=f0>", Flat(_QWEN_ARGUMENT), "</function></tool_call>"),
    "glm_4_7": (
        "<tool_call>f0",
        Flat("<arg_key>{key}</arg_key><arg_value>{value}</arg_value>"),
        "</tool_call>",
    ),
    "minimax": (
        '\n</think>\n\n\n\n\n<minimax:tool_call>\n<invoke name="f0">\n',
        Flat('<parameter name="{key}">{value}</parameter>', "\n"),
        "</invoke>\n</minimax:tool_call>",
    ),
    "minimax_m3": (
        f'{M3}<tool_call>\n{M3}<invoke name="f0">',
        MinimaxM3(),
        f"{M3}</invoke>\n{M3}</tool_call>",
    ),
    "kimi_k3": (
        '<|close|>response<|sep|><|open|>tools<|sep|><|open|>call tool="f0" index="1"<|sep|>',
        Flat(
            '<|open|>argument key="{key}" type="{label}"<|sep|>{value}<|close|>argument<|sep|>',
            labels=("string", None),
        ),
        "<|close|>call<|sep|><|close|>tools<|sep|><|close|>message<|sep|>",
    ),
    "cohere": (
        '<cofl:tool_calls><cofl:tool_call id="0" name="f0">',
        Cohere(),
        "</cofl:tool_call></cofl:tool_calls>",
    ),
    "gemma_4": ("<|tool_call>call:f0", Gemma(), "<tool_call|>"),
}


def call(family, arguments):
    before, notation, after = CALLS[family]
    return before + notation.write(arguments) + after


def readings(family, text):
    """The arguments that a parser could take from a call. Without labels, 5 may also be "5"."""
    before, notation, after = CALLS[family]
    return notation.read(text.removeprefix(before).rstrip("\n").removesuffix(after))
