"""A schema's regular expressions, with the meaning that ECMA-262 gives them, as automata."""

from __future__ import annotations

import functools
import importlib
import re
import warnings
from collections.abc import Iterable
from typing import Any

from draftgram.sampler.grammar.schema.automaton import (
    END,
    EVERYTHING,
    MAX_STATES,
    Dfa,
    InexpressibleError,
    Ranges,
    complement,
    explore,
)

# The standard library's parser. The two dialects differ in little but what `_respell` handles.
_parser = importlib.import_module("re._parser")

_ALL: Ranges = ((0, END - 1),)
_LINE_ENDS: Ranges = ((10, 10), (13, 13), (0x2028, 0x2029))
_CATEGORIES: dict[str, Ranges] = {
    "DIGIT": ((48, 57),),
    "WORD": ((48, 57), (65, 90), (95, 95), (97, 122)),
    "SPACE": (
        (9, 13),
        (0x2000, 0x200A),
        *((c, c) for c in (32, 0xA0, 0x1680, 0x2028, 0x2029, 0x202F, 0x205F, 0x3000, 0xFEFF)),
    ),
}
_DIALECT = re.compile(
    r"(?P<foreign>\\[pPkcaUN]|\\u\{|\\u[dD][89a-fA-F]|\[\^?\]|\[:\w+:\]|\{,\d*\})"
    r"|(?P<group>\(\?<[A-Za-z_$][\w$]*>)|(?P<dash>\\[dDwWsS]-|-\\[dDwWsS])|(?P<end>\\z)|\\.",
    re.DOTALL,
)


@functools.lru_cache(maxsize=256)
def search_language(pattern: str) -> Dfa:
    """The strings that hold a match. Raises `re.error` for a malformed pattern."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # About what "[[" may mean to a later Python.
        parsed = _parser.parse(_DIALECT.sub(_respell, pattern))
    if parsed.state.flags & ~re.UNICODE:
        raise InexpressibleError
    items = list(parsed)
    language = EVERYTHING
    if items[:1] == [(_parser.AT, _parser.AT_BEGINNING)]:
        # A lookahead at the very start is one more pattern for the same string.
        while len(items) > 1 and items[1][0] in (_parser.ASSERT, _parser.ASSERT_NOT):
            operator, (direction, ahead) = items.pop(1)
            if direction < 0:
                raise InexpressibleError
            looked = _Nfa([items[0], *ahead]).determinize()
            language &= looked if operator == _parser.ASSERT else ~looked
    return language & _Nfa(items).determinize()


def _respell(match: re.Match[str]) -> str:
    match match.lastgroup:
        case "foreign":
            raise InexpressibleError
        case "group":
            return "("
        case "dash":
            return match[0].replace("-", r"\-")
        case "end":
            return "$"
    return match[0]


class _Nfa:
    def __init__(self, items: Iterable[Any]) -> None:
        self._reads: dict[int, list[tuple[Ranges, int]]] = {}
        # Moves that read nothing, each open always (""), at the start ("^") or at the end ("$").
        self._skips: list[list[tuple[str, int]]] = []
        self._start, self._matched = self._new(), self._new()
        for state in (self._start, self._matched):
            self._reads[state] = [(_ALL, state)]
        self._skip(self._sequence(items, self._skip(self._start)), self._matched)

    def determinize(self) -> Dfa:
        def step(state: tuple[frozenset[int], bool], character: int) -> tuple[frozenset[int], bool]:
            return settle(
                frozenset(
                    target
                    for source in state[0]
                    for ranges, target in self._reads[source]
                    if any(low <= character <= high for low, high in ranges)
                ),
                "",
            )

        @functools.cache
        def settle(states: frozenset[int], anchors: str) -> tuple[frozenset[int], bool]:
            reached = self._closure(states, anchors)
            if self._matched in reached:
                return frozenset([self._matched]), True
            accepts = self._matched in self._closure(reached, anchors + "$")
            return frozenset(state for state in reached if state in self._reads), accepts

        def cuts(state: tuple[frozenset[int], bool]) -> set[int]:
            classes = {ranges for source in state[0] for ranges, _ in self._reads[source]}
            return {cut for ranges in classes for low, high in ranges for cut in (low, high + 1)}

        return explore(settle(frozenset([self._start]), "^"), cuts, step, lambda state: state[1])

    def _closure(self, states: Iterable[int], anchors: str) -> set[int]:
        pending = list(states)
        reached = set(pending)
        for state in pending:
            for anchor, target in self._skips[state]:
                if anchor in anchors and target not in reached:
                    reached.add(target)
                    pending.append(target)
        return reached

    def _new(self) -> int:
        if len(self._skips) > 4 * MAX_STATES:
            raise InexpressibleError
        self._skips.append([])
        return len(self._skips) - 1

    def _skip(self, source: int, target: int | None = None, anchor: str = "") -> int:
        target = self._new() if target is None else target
        self._skips[source].append((anchor, target))
        return target

    def _sequence(self, items: Iterable[Any], state: int) -> int:
        for operator, argument in items:
            state = self._item(str(operator), argument, state)
        return state

    def _item(self, operator: str, argument: Any, state: int) -> int:
        """Adds the moves for one item after `state`, and returns the state where they end."""
        match operator, argument:
            case "SUBPATTERN", (_, 0, 0, items):
                return self._sequence(items, state)
            case "AT", _ if "BOUNDARY" not in str(argument):
                return self._skip(state, anchor="^" if "BEGINNING" in str(argument) else "$")
            case "BRANCH", (_, branches):
                end = self._new()
                for branch in branches:
                    self._skip(self._sequence(branch, state), end)
                return end
            case "MAX_REPEAT" | "MIN_REPEAT", (low, high, items):
                for _ in range(low):
                    state = self._sequence(items, self._skip(state))
                if high == _parser.MAXREPEAT:
                    loop = self._skip(state)
                    self._skip(self._sequence(items, loop), loop)
                    return self._skip(loop)
                end = self._skip(state)
                for _ in range(high - low):
                    state = self._sequence(items, self._skip(state))
                    self._skip(state, end)
                return end
        end = self._new()
        self._reads.setdefault(state, []).append((_characters(operator, argument), end))
        return end


def _characters(operator: str, argument: Any) -> Ranges:
    match operator:
        case "LITERAL":
            return ((argument, argument),)
        case "NOT_LITERAL":
            return complement([(argument, argument)])
        case "RANGE":
            return (argument,)
        case "ANY":
            return complement(_LINE_ENDS)
        case "CATEGORY":
            ranges = _CATEGORIES[str(argument).rpartition("_")[2]]
            return complement(ranges) if "_NOT_" in str(argument) else ranges
        case "IN":
            negated = argument[0][0] == _parser.NEGATE
            parts = [_characters(str(kind), value) for kind, value in argument[negated:]]
            outside = complement(pair for part in parts for pair in part)
            return outside if negated else complement(outside)
    raise InexpressibleError
