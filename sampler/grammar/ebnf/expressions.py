"""Reads a rule as a regular expression, if its only recursion is a loop in disguise."""

from __future__ import annotations

import re
from typing import NamedTuple

from draftgram.sampler.grammar.ebnf.flat_rules import Element, FlatRules
from draftgram.sampler.grammar.ebnf.syntax import unescaped
from draftgram.sampler.grammar.regular import patterns
from draftgram.sampler.grammar.regular.patterns import Expression

_MAX_DEPTH, _MAX_SIZE = 100, 20_000


class Regular(NamedTuple):
    """`size` counts characters, with counts multiplied out. `counted` holds what they repeat."""

    expression: Expression
    size: int = 0
    has_loop: bool = False
    counted: tuple[Expression, ...] = ()


class Expressions:
    """`controls` finds the text of a control token, which only a whole string can stand for."""

    def __init__(self, rules: FlatRules, controls: re.Pattern[str]) -> None:
        self._ways = rules.ways
        self._controls = controls
        self._read: dict[str, Regular | None] = {}
        self._depth = 0

    def of(self, name: str) -> Regular | None:
        """None unless the rule is regular, and of a size worth trying."""
        name = self._behind_aliases(name)
        if name not in self._read and name in self._ways and self._depth < _MAX_DEPTH:
            self._read[name] = None  # Until it is read, meeting it again is recursion.
            self._depth += 1
            self._read[name] = self._rule(name)
            self._depth -= 1
        return self._read.get(name)

    def _behind_aliases(self, name: str) -> str:
        for _ in range(_MAX_DEPTH):
            match self._ways.get(name):
                case [[Element(other, 1, 1) as only]] if only.is_rule:
                    name = other
                case _:
                    break
        return name

    def _rule(self, name: str) -> Regular | None:
        def is_itself(elements: list[Element]) -> bool:
            return [e._replace(text=self._behind_aliases(e.text)) for e in elements] == [
                Element(name)
            ]

        before, middle, after = [], [], []
        for way in self._ways[name]:
            if is_itself(way[-1:]):
                before.append(way[:-1])
            elif is_itself(way[:1]):
                after.append(way[1:])
            else:
                middle.append(way)
        if before == middle and not after:  # This is how xgrammar writes `x+`.
            return _repeated(self._either(middle), 1, None)
        first, last = (
            _repeated(self._either(ways), 0, None) if ways else Regular([])
            for ways in (before, after)
        )
        return _joined([first, self._either(middle), last])

    def _either(self, ways: list[list[Element]]) -> Regular | None:
        branches = [_joined([self.of_element(element) for element in way]) for way in ways]
        if (whole := _joined(branches)) is None:
            return None
        return whole._replace(expression=patterns.either([b.expression for b in branches if b]))

    def of_element(self, element: Element) -> Regular | None:
        text, low, high = element
        if element.is_rule:
            regular = self.of(text)
        elif text[0] == '"' and self._controls.search(unescaped(text[1:-1])):
            regular = None
        else:
            regular = _joined([Regular(patterns.one_of(each), 1) for each in element.characters()])
        return regular if (low, high) == (1, 1) else _repeated(regular, low, high)


def _joined(parts: list[Regular | None]) -> Regular | None:
    known = [part for part in parts if part is not None]
    size = sum(part.size for part in known)
    if len(known) < len(parts) or size > _MAX_SIZE:
        return None
    expression = [item for part in known for item in part.expression]
    counted = tuple(item for part in known for item in part.counted)
    return Regular(expression, size, any(part.has_loop for part in known), counted)


def _repeated(item: Regular | None, low: int, high: int | None) -> Regular | None:
    if item is None:
        return None
    copies = low + 1 if high is None else high
    expression = patterns.repeated(item.expression, low, high)
    has_loop = item.has_loop or high is None or high > 1
    counted = (*item.counted, *[item.expression] * (copies > 2))
    return _joined([Regular(expression, (item.size + 1) * copies, has_loop, counted)])
