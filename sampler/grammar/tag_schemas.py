"""The schemas inside a structural tag, written as one set of rules.

Handed to xgrammar one by one, each would get its own copy of the rules for strings, whitespace and
keys, with their masks. So the tag holds only a stand-in for each, until it has become EBNF.
"""

from __future__ import annotations

import functools
import re
from typing import Any

from draftgram.sampler.grammar.formats import JsonStyle
from draftgram.sampler.grammar.regular.ebnf import unused_prefix
from draftgram.sampler.grammar.schema import gemma_rules
from draftgram.sampler.grammar.schema.facts import Node
from draftgram.sampler.grammar.schema.json_rules import JsonRules, may_be_string, unsatisfiable
from draftgram.sampler.grammar.schema.markup_rules import MarkupRules
from draftgram.sampler.grammar.schema.markups import MARKUPS
from draftgram.sampler.grammar.schema.reader import Reader
from draftgram.sampler.grammar.schema.value_rules import Workspace

_QUOTINGS = {name: markup.quoting for name, markup in MARKUPS.items()}
_QUOTINGS["gemma"] = gemma_rules.QUOTING


class TagSchemas:
    """`tag_text` is the whole tag as JSON, in which no stand-in's text may occur."""

    def __init__(self, tag_text: str, longest_token: int, for_calls: bool) -> None:
        self._workspace = workspace = Workspace(longest_token, for_calls=for_calls)
        self._stand_in = unused_prefix("stand_in", tag_text)
        self._roots: dict[str, int] = {}
        self._json = functools.cache(functools.partial(JsonRules, workspace))
        self._markup = functools.cache(functools.partial(MarkupRules, workspace))
        self._gemma = functools.cache(functools.partial(gemma_rules.GemmaRules, workspace))

    def write(
        self, schema: Any, pointer: str, notation: Any, style: JsonStyle, excludes: Any = None
    ) -> tuple[dict[str, Any], list[str]] | None:
        """Returns the format that stands in for the schema, and what is unenforced.

        None where only xgrammar's converter knows the notation, or can exclude those strings.
        """
        unenforced: list[str] = []
        if pointer not in self._roots:
            quoting = _QUOTINGS.get(notation) if isinstance(notation, str) else None
            if excludes and not (quoting and all(text in quoting.markers for text in excludes)):
                return None
            root = Reader(schema, pointer, nullable=self._workspace.for_calls).root
            if (rule := self._rule(root, pointer, notation, style)) is None:
                return None
            self._roots[pointer], unenforced = rule, self._workspace.finish()
        grammar = f'root ::= "{self._stand_in}{self._roots[pointer]}"'
        return {"type": "grammar", "grammar": grammar}, unenforced

    def _rule(self, root: Node, pointer: str, notation: Any, style: JsonStyle) -> int | None:
        workspace = self._workspace
        match notation:
            case "json":
                return self._json(style, may_be_string(workspace, root)).value((root,))
            case "gemma":
                return self._gemma(style).value((root,))
            case str() if notation in MARKUPS:
                shapes = workspace.resolver.shapes((root,))
                if any(
                    shape.scalars is None and "object" in shape.wanted_types for shape in shapes
                ):
                    return self._markup(style, MARKUPS[notation]).arguments(root, pointer)
        return None

    def put_into(self, ebnf: str) -> str:
        """Replaces the stand-ins in the tag's grammar."""
        prefix = unused_prefix("v", " ".join(re.findall(r"\bv_*\d", ebnf)))
        lines = self._workspace.rules.lines(self._roots.values(), prefix)
        for pointer, rule in self._roots.items():
            if rule not in lines:
                raise unsatisfiable(pointer)
        ebnf = re.sub(rf'"{self._stand_in}(\d+)"', rf"{prefix}\1", ebnf)
        return "\n".join([ebnf, *lines.values(), ""])
