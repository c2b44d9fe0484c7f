"""A schema's values as Gemma writes a tool's arguments: JSON with bare keys and raw strings."""

from __future__ import annotations

from dataclasses import replace

from draftgram.sampler.grammar.formats import JsonStyle
from draftgram.sampler.grammar.regular.automaton import Dfa
from draftgram.sampler.grammar.regular.ebnf import Symbol, literal
from draftgram.sampler.grammar.schema.facts import Scalar
from draftgram.sampler.grammar.schema.json_rules import BracketRules
from draftgram.sampler.grammar.schema.raw_strings import Quoting, RawScalars
from draftgram.sampler.grammar.schema.scalar_rules import spellings
from draftgram.sampler.grammar.schema.shapes import Shape
from draftgram.sampler.grammar.schema.value_rules import Workspace

QUOTING = Quoting(
    '<|"|>', ":", ':,{}[]<>"', ("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>")
)


class GemmaRules(BracketRules):
    SORTS_KEYS = True

    _scalars: RawScalars

    def __init__(self, workspace: Workspace, style: JsonStyle) -> None:
        # Its templates write no spaces, so no layout may demand them.
        layout = "compact" if style.layout == "spaced" else style.layout
        super().__init__(workspace, replace(style, layout=layout), '"<"', '"None"')
        self._scalars = RawScalars(workspace, QUOTING)
        self._quote = self._rules.shared([literal(QUOTING.end), self._rules.empty])

    def _spellings(self, scalar: Scalar, shape: Shape) -> list[Symbol]:
        name, value = scalar
        if name == "string":
            return [self._framed(name, rule) for rule in self._scalars.listed(value)]
        return [*spellings(scalar, shape), *['"None"'] * (value is None)]

    def _framed(self, type_name: str, rule: int) -> int:
        return self._rules.shared([self._quote, rule]) if type_name == "string" else rule

    def _member(self, key: str, value: int) -> list[Symbol]:
        return self._keyed(literal(key), value)

    def _other_member(self, keys: Dfa, named: list[str], value: int) -> list[Symbol] | None:
        key = self._scalars.other_key(keys, named)
        return None if key is None else [key, self._after_colon, value]
