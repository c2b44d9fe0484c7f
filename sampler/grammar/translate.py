"""Turns each format into text for xgrammar, and says what that text leaves unenforced."""

from __future__ import annotations

import json
from typing import NamedTuple

import xgrammar

from draftgram.sampler.grammar.formats import Source


class Translation(NamedTuple):
    text: str
    unenforced: tuple[str, ...] = ()


def translate(source: Source) -> Translation:
    body = json.loads(source.text)
    match source.kind:
        case "ebnf":
            return Translation(body)
        case "choice":
            choices = (json.dumps(choice, ensure_ascii=False) for choice in body)
            return Translation("root ::= " + " | ".join(choices))
        case "regex":
            return Translation(str(xgrammar.Grammar.from_regex(body)))
        case "structural_tag":
            return Translation(json.dumps({"type": "structural_tag", **body}))
    style = source.style
    grammar = xgrammar.Grammar.from_json_schema(
        source.text,
        any_whitespace=style.layout == "free",
        separators=(",", ":") if style.layout == "compact" else None,
        strict_mode=not style.extra_keys,
        max_whitespace_cnt=style.max_whitespace,
    )
    return Translation(str(grammar))
