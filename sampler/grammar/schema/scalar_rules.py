"""The rules for JSON strings and numbers."""

from __future__ import annotations

import functools
import json
import operator
from collections.abc import Callable, Iterable

from draftgram.sampler.grammar.schema import numerals
from draftgram.sampler.grammar.schema.automaton import (
    EVERYTHING,
    Dfa,
    InexpressibleError,
    Ranges,
    Run,
    any_of,
    complement,
    of_length,
)
from draftgram.sampler.grammar.schema.ebnf import Rules, Symbol, character_class, literal, repeat
from draftgram.sampler.grammar.schema.facts import NUMBERS, Fact, Kind
from draftgram.sampler.grammar.schema.shapes import Shape

# Each state of a string costs xgrammar a pass over the vocabulary; a number's, over its digits.
_MAX_STRING_STATES = 600
_MAX_NUMBER_STATES = 3000

_QUOTE, _BACKSLASH = literal('"'), literal("\\")
_NEVER_RAW: Ranges = ((0, 31), (34, 34), (92, 92))
_SHORT_ESCAPES = dict(zip(map(ord, '"\\\b\f\n\r\t'), '"\\bfnrt', strict=True))


def quoted(value: object) -> str:
    return literal(json.dumps(value, ensure_ascii=False))


class ScalarRules:
    def __init__(self, rules: Rules, report: Callable[[str], None], after: int | None) -> None:
        """`after` matches the start of whatever may follow a string."""
        self._rules = rules
        self._report = report
        self._after = after
        self._automata: dict[tuple[Dfa, bool], int] = {}
        self._escape = rules.new([r'["\\/bfnrt]'], ['"u"', *["[0-9A-Fa-f]"] * 4])
        self._rest = rules.new([_QUOTE], followed_by=after)
        rules.add(self._rest, character_class(complement(_NEVER_RAW)), self._rest)
        rules.add(self._rest, _BACKSLASH, self._escape, self._rest)

    def number(self, shape: Shape, types: frozenset[str]) -> int:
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

        spellings = numerals.spellings("integer" in types, not whole)
        language = self._narrow(spellings, facts, allowed, _MAX_NUMBER_STATES)
        if language != spellings or "integer" not in types:
            return self._automaton(language, in_string=False)
        digits = '("0" | "-"? [1-9] [0-9]*)'
        if not whole:
            digits = '"-"? ("0" | [1-9] [0-9]*) ("." [0-9] [0-9]*)? ([eE] [+\\-]? [0-9] [0-9]*)?'
        return self._rules.shared([digits])

    def string(self, shape: Shape) -> int:
        language = self._content(shape)
        _, low, high = shape.size("string")
        if run := language.as_run():
            low = max(low, run.low)
            high = min((limit for limit in (high, run.high) if limit is not None), default=None)
            if low > 1 or high is not None:
                return self._run(Run(run.characters, low, high))
        return self.string_in(self._sized(language, shape))

    def string_in(self, language: Dfa) -> int:
        return self._rules.shared([_QUOTE, self._automaton(language, in_string=True)])

    def language(self, shape: Shape) -> Dfa:
        """The strings of a shape that does not list its values."""
        return self._sized(self._content(shape), shape)

    def _content(self, shape: Shape) -> Dfa:
        def allowed(fact: Fact) -> Dfa:
            if fact.kind is Kind.NO_VALUE_OF:
                return ~any_of(value for name, value in fact.value if name == "string")
            language: Dfa = fact.value
            return language

        facts = shape.of(Kind.PATTERN, Kind.FORMAT, Kind.NO_VALUE_OF)
        if len(facts) == 1 and allowed(facts[0]).as_run():
            return allowed(facts[0])
        return self._narrow(EVERYTHING, facts, allowed, _MAX_STRING_STATES)

    def _sized(self, language: Dfa, shape: Shape) -> Dfa:
        def allowed(fact: Fact) -> Dfa:
            return of_length(fact.value.low, fact.value.high)

        return self._narrow(language, shape.sizes("string"), allowed, _MAX_STRING_STATES)

    def _narrow(
        self, language: Dfa, facts: Iterable[Fact], allowed: Callable[[Fact], Dfa], limit: int
    ) -> Dfa:
        for fact in facts:
            try:
                narrower = language & allowed(fact)
                if len(narrower.rows) > limit:
                    raise InexpressibleError
                language = narrower
            except InexpressibleError:
                self._report(fact.pointer)
        return language

    def _run(self, run: Run) -> int:
        """xgrammar counts cheaply in one form only: a negated class, so without escapes."""
        raw = _raw(run.characters)
        if run.high is not None and run.low > run.high:
            return self._rules.shared()
        if not raw or run.high == 0:
            return self._rules.shared() if run.low else self._rules.shared([_QUOTE, _QUOTE])
        body: list[Symbol] = [_QUOTE, character_class(raw, negated_form=True)]
        body.append(repeat(run.low, run.high))
        alternatives = [[*body, _QUOTE]]
        if run.high is None and not complement(run.characters):
            alternatives.append([*body, _BACKSLASH, self._escape, self._rest])
        return self._rules.shared(*alternatives)

    def _automaton(self, language: Dfa, *, in_string: bool) -> int:
        """A rule for each state. A string's rules end with its closing quote."""
        if (language, in_string) in self._automata:
            return self._automata[language, in_string]
        after = self._after if in_string else None
        states = [
            self._rest if state == language.free else self._rules.new(followed_by=after)
            for state in range(len(language.rows))
        ]
        for state, rule in enumerate(states):
            if state == language.free:
                continue
            if language.accepting[state]:
                self._rules.add(rule, _QUOTE if in_string else "")
            for target, characters in language.moves(state).items():
                ways: list[list[Symbol]] = [[way, states[target]] for way in _spellings(characters)]
                if target != state and sum(high - low + 1 for low, high in characters) > 16:
                    # The states of a trie of keys share a few wide moves, and so their masks.
                    ways = [[self._rules.shared(*ways, followed_by=after)]]
                for way in ways:
                    self._rules.add(rule, *way)
        self._automata[language, in_string] = states[0]
        return states[0]


def _raw(characters: Ranges) -> Ranges:
    return complement([*complement(characters), *_NEVER_RAW])


def _spellings(characters: Ranges) -> list[str]:
    """Each character has one spelling, so that no escape can disguise a key or a value."""
    spellings = [character_class(raw)] if (raw := _raw(characters)) else []
    letters = [
        (ord(letter), ord(letter))
        for code, letter in _SHORT_ESCAPES.items()
        if any(low <= code <= high for low, high in characters)
    ]
    if letters:
        spellings.append(f"{_BACKSLASH} {character_class(tuple(sorted(letters)))}")
    return spellings
