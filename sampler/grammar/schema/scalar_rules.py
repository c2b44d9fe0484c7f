"""The rules for strings and numbers."""

from __future__ import annotations

import functools
import json
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence

from draftgram.sampler.grammar.regular.automaton import (
    EVERYTHING,
    Dfa,
    InexpressibleError,
    any_of,
    of_length,
)
from draftgram.sampler.grammar.regular.automaton_rules import AutomatonRules
from draftgram.sampler.grammar.regular.ebnf import Symbol, literal
from draftgram.sampler.grammar.regular.lengths import without_run
from draftgram.sampler.grammar.schema import numerals
from draftgram.sampler.grammar.schema.facts import NUMBERS, Fact, Kind, Scalar
from draftgram.sampler.grammar.schema.other_keys import OtherKeys
from draftgram.sampler.grammar.schema.shapes import Shape

_MAX_NUMBER_STATES = 3000
MAX_RUN_RANGES = 32
"""A class with more ranges is too slow in xgrammar's own counted repeat."""


def quoted(value: object) -> str:
    return literal(json.dumps(value, ensure_ascii=False))


def spellings(scalar: Scalar, shape: Shape) -> list[str]:
    """A listed 1.0 is written 1, and also as it was listed unless the type is integer."""
    name, value = scalar
    if name != "integer":
        return [quoted(value)]
    return [quoted(int(value)), *[quoted(value)] * ("fraction" in shape.types)]


class ScalarRules(ABC):
    """Numbers, and the part of strings that does not depend on how they are quoted."""

    def __init__(
        self, strings: AutomatonRules, keys: AutomatonRules, report: Callable[[str], None]
    ) -> None:
        self._rules = strings.rules
        self._report = report
        self._strings = strings
        self._keys = OtherKeys(keys)
        self._numbers = AutomatonRules(self._rules)
        self._sized_string = functools.cache(self._write_sized_string)

    @abstractmethod
    def _write_sized_string(self, language: Dfa, low: int, high: int | None) -> int | None:
        """The rule for such strings with their quotes, or None if it would be too large."""

    def number(self, shape: Shape, types: frozenset[str], exponents: bool) -> int:
        """`exponents`: whether a number with bounds may have one, as any other number may."""
        whole = "fraction" not in types
        facts = shape.of(Kind.BOUND) + shape.of(Kind.MULTIPLE, Kind.NO_VALUE_OF)

        def allowed(fact: Fact) -> Dfa:
            if fact.kind is Kind.BOUND:
                return numerals.within(fact.value, whole)
            if fact.kind is Kind.MULTIPLE:
                return numerals.multiples_of(fact.value)
            language = EVERYTHING
            for value in (value for name, value in fact.value if name in NUMBERS):
                sides = (numerals.within(numerals.Bound(value, s, True), whole) for s in (1, -1))
                language &= functools.reduce(operator.or_, sides)
            return language

        unlimited = numerals.spellings("integer" in types, not whole)
        language = self._narrow(unlimited, facts, allowed, _check_number)
        if language != unlimited or "integer" not in types:
            write = self._numbers.write
            if not (exponents and types >= NUMBERS and all(f.kind is Kind.BOUND for f in facts)):
                return write(language)
            pairs = numerals.scientific(tuple(fact.value for fact in facts))
            ways: list[list[Symbol]] = [[write(digits), "[eE]", write(p)] for digits, p in pairs]
            return self._rules.shared([write(language)], *ways)
        digits = '("0" | "-"? [1-9] [0-9]*)'
        if not whole:
            digits = '"-"? ("0" | [1-9] [0-9]*) ("." [0-9] [0-9]*)? ([eE] [+\\-]? [0-9] [0-9]*)?'
        return self._rules.shared([digits])

    def string(self, shape: Shape) -> int:
        """Gives up the maximum length, then the minimum, then the patterns, until the rest fits."""
        language = self._content(shape)
        _, low, high = shape.size("string")
        for limits, next_to_go in (
            ((low, high), [fact for fact in shape.sizes("string") if fact.value.high is not None]),
            ((low, None), shape.sizes("string")),
            ((0, None), shape.of(Kind.FORMAT, Kind.PATTERN)),
        ):
            if (rule := self._sized_string(*without_run(language, *limits))) is not None:
                return rule
            for fact in next_to_go:
                self._report(fact.pointer)
        rule = self._sized_string(EVERYTHING, 0, None)
        assert rule is not None
        return rule

    def other_key(self, language: Dfa, named: Sequence[str]) -> int | None:
        """The language's keys but for the named ones, from after their opening quote."""
        return self._keys.write(language, named)

    def language(self, shape: Shape) -> Dfa:
        """The strings of a shape that does not list its values."""

        def allowed(fact: Fact) -> Dfa:
            return of_length(fact.value.low, fact.value.high)

        return self._narrow(
            self._content(shape), shape.sizes("string"), allowed, self._strings.check
        )

    def _content(self, shape: Shape) -> Dfa:
        facts = shape.of(Kind.FORMAT, Kind.PATTERN, Kind.NO_VALUE_OF)
        if len(facts) == 1 and _strings(facts[0]).as_run():
            return _strings(facts[0])
        return self._narrow(EVERYTHING, facts, _strings, self._strings.check)

    def _narrow(
        self,
        language: Dfa,
        facts: Iterable[Fact],
        allowed: Callable[[Fact], Dfa],
        check: Callable[[Dfa], None],
    ) -> Dfa:
        for fact in facts:
            try:
                narrower = language & allowed(fact)
                check(narrower)
                language = narrower
            except InexpressibleError:
                self._report(fact.pointer)
        return language


def _strings(fact: Fact) -> Dfa:
    if fact.kind is Kind.NO_VALUE_OF:
        return ~any_of(value for name, value in fact.value if name == "string")
    language: Dfa = fact.value
    return language


def _check_number(language: Dfa) -> None:
    if len(language.rows) > _MAX_NUMBER_STATES:
        raise InexpressibleError
