"""The XML-like notations for a tool's arguments, under xgrammar's names for them."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from draftgram.sampler.grammar.schema.raw_strings import Quoting


class Markup(NamedTuple):
    """An argument is `opening`, its key, the key's end, a label, its value and the string's end.

    Attributes:
        label: Its text for a value's type: "string", "number", "boolean", "null", "array" or
            "object".
        item: What opens an array's item, if arrays and objects are markup too and not JSON.
        spaced_label: Whether whitespace may come before the label.
        repeats_key: Whether `</key>` follows each value's end.
        escapes_keys: Whether keys have XML's entities.
        python_words: Whether True, False and None may stand for a whole argument.
    """

    opening: str
    quoting: Quoting
    label: Callable[[str], str] = lambda _: ""
    item: str | None = None
    spaced_label: bool = False
    repeats_key: bool = False
    escapes_keys: bool = False
    python_words: bool = False


def _deepseek(name: str) -> Markup:
    tag = f"\uff5cDSML\uff5c{name}"
    return Markup(
        f'<{tag} name="',
        Quoting(f"</{tag}>", '"', '"<>'),
        lambda kind: ' string="true">' if kind == "string" else ' string="false">',
    )


_COHERE_TYPES = {"string": "raw", "array": "list", "object": "dict"}
_MINIMAX = "]<]minimax[>["

MARKUPS = {
    "qwen_xml": Markup(
        "<parameter=", Quoting("</parameter>", ">", "<>", padded=True), python_words=True
    ),
    "minimax_xml": Markup('<parameter name="', Quoting("</parameter>", '">', '"<>')),
    "deepseek_xml": _deepseek("parameter"),
    "deepseek_v4_1_xml": _deepseek(" parameter"),
    "glm_xml": Markup(
        "<arg_key>",
        Quoting("</arg_value>", "</arg_key>", "<>"),
        lambda _: "<arg_value>",
        spaced_label=True,
    ),
    "kimi_k3_xml": Markup(
        '<|open|>argument key="',
        Quoting("<|close|>argument<|sep|>", '"', '"<>', ("<|open|>", "<|close|>", "<|sep|>")),
        lambda kind: f' type="{kind}"<|sep|>',
    ),
    "cohere_xml": Markup(
        '<cofl:value name="',
        Quoting("</cofl:value>", '"', '"<>&'),
        lambda kind: f' type="{_COHERE_TYPES.get(kind, "json")}">',
        item="<cofl:value",
        escapes_keys=True,
    ),
    "minimax_m3_xml": Markup(
        f"{_MINIMAX}<", Quoting(_MINIMAX, ">", "<>/"), item=f"{_MINIMAX}<item>", repeats_key=True
    ),
}
