"""Regular expressions, with the meaning that ECMA-262 gives them, as automata."""

from __future__ import annotations

import functools
import importlib
import re
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from draftgram.sampler.grammar.regular.automaton import (
    END,
    MAX_STATES,
    Dfa,
    InexpressibleError,
    Ranges,
    complement,
    explore,
)
from draftgram.sampler.grammar.regular.dialect import respell

# The standard library's parser. dialect.py bridges what it reads otherwise than ECMA-262.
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
_BOUNDARIES = {
    "AT_BOUNDARY": r"(?<=\w)(?!\w)|(?<!\w)(?=\w)",
    "AT_NON_BOUNDARY": r"(?<=\w)(?=\w)|(?<!\w)(?!\w)",
}
# Threads moved, in all. This many take a few seconds.
_MAX_WORK = 1_000_000
_START, _FINISH = (_parser.AT, _parser.AT_BEGINNING), (_parser.AT, _parser.AT_END)

# A parsed pattern. Joining two lists makes one follow the other.
Expression: TypeAlias = list[Any]
# A state of the NFA, with the lookaheads that are still undecided there, each in its own state.
_Thread: TypeAlias = tuple[int, frozenset[tuple[Dfa, int]]]


class _Ahead(NamedTuple):
    """What the rest of the text must be, at the text's start and anywhere else."""

    at_start: Dfa
    later: Dfa


class _Position(NamedTuple):
    """A state of the DFA. `behind` holds the state of each lookbehind."""

    threads: frozenset[_Thread]
    behind: tuple[int, ...]
    accepts: bool


@functools.lru_cache(maxsize=256)
def search_language(pattern: str) -> Dfa:
    """The strings that hold a match. Raises `re.error` for a malformed pattern."""
    return _Nfa(_parse(pattern)).determinize()


def whole_language(pattern: str) -> Dfa:
    """The strings that are a match from their first character to their last."""
    return _Nfa([*_parse(pattern), _FINISH], anchored=True).determinize()


def without(*words: str) -> Dfa:
    """The strings that hold none of the words."""
    return ~search_language("|".join(map(re.escape, words)))


def expression_language(expression: Expression, max_work: int) -> Dfa:
    """Like `whole_language`, for a pattern that the functions below have put together."""
    return _Nfa([*expression, _FINISH], anchored=True).determinize(max_work=max_work)


def one_of(characters: Ranges) -> Expression:
    if not characters:
        return [(_parser.FAILURE, ())]
    return [(_parser.IN, [(_parser.RANGE, pair) for pair in characters])]


def either(branches: Sequence[Expression]) -> Expression:
    return [(_parser.BRANCH, (None, branches))]


def repeated(item: Expression, low: int, high: int | None) -> Expression:
    return [(_parser.MAX_REPEAT, (low, _parser.MAXREPEAT if high is None else high, item))]


def _parse(pattern: str) -> list[Any]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # About what "[[" may mean to a later Python.
        try:
            parsed = _parser.parse(respell(pattern))
        except OverflowError:
            raise InexpressibleError from None
        except re.error as error:
            if error.msg.startswith("bad escape"):  # Dialects disagree on what it means.
                raise InexpressibleError from None
            raise
    if parsed.state.flags & ~re.UNICODE:
        raise InexpressibleError
    return list(parsed)


class _Nfa:
    def __init__(self, items: Sequence[Any], *, anchored: bool = False, nested: bool = False):
        """`nested` is for a lookaround's own pattern, which cannot see the text before it."""
        self._nested = nested
        self._reads: dict[int, list[tuple[Ranges, int]]] = {}
        # Moves that read nothing. Each is open always (""), at the start ("^"), at the end ("$"),
        # under a lookahead, or where the lookbehind of that number holds.
        self._skips: list[list[tuple[str | _Ahead | int, int]]] = []
        self._behind: list[Dfa] = []
        # For each repeat whose optional copies hold a state: the repeat, and the place in a copy.
        self._copies: dict[int, list[tuple[int, int]]] = {}
        self._work = 0
        self._start, self._matched = self._new(), self._new()
        self._reads[self._matched] = [(_ALL, self._matched)]
        if not anchored and list(items[:1]) != [_START]:
            self._reads[self._start] = [(_ALL, self._start)]
        self._skip(self._sequence(items, self._skip(self._start)), self._matched)

    def determinize(self, *, at_start: bool = True, max_work: int = _MAX_WORK) -> Dfa:
        done: _Thread = (self._matched, frozenset())

        @functools.cache
        def settle(threads: frozenset[_Thread], behind: tuple[int, ...], anchors: str) -> _Position:
            reached = self._closure(threads, behind, anchors)
            if done in reached:
                return _Position(frozenset([done]), (0,) * len(behind), True)
            accepts = any(
                state == self._matched and all(dfa.accepting[at] for dfa, at in owed)
                for state, owed in self._closure(reached, behind, anchors + "$")
            )
            reading = [thread for thread in reached if thread[0] in self._reads]
            return _Position(self._without_later_copies(reading), behind, accepts)

        @functools.cache
        def targets(state: int, character: int) -> list[int]:
            return [
                target
                for ranges, target in self._reads[state]
                if any(low <= character <= high for low, high in ranges)
            ]

        def step(position: _Position, character: int) -> _Position:
            self._work += len(position.threads)
            if self._work > max_work:
                raise InexpressibleError
            threads = []
            for state, owed in position.threads:
                still = owed and _undecided((dfa, dfa.step(at, character)) for dfa, at in owed)
                if still is not None:
                    threads += [(target, still) for target in targets(state, character)]
            lookbehinds = zip(self._behind, position.behind, strict=True)
            behind = tuple(dfa.step(at, character) for dfa, at in lookbehinds)
            return settle(frozenset(threads), behind, "")

        def cuts(position: _Position) -> set[int]:
            classes = {ranges for state, _ in position.threads for ranges, _ in self._reads[state]}
            others = {pair for _, owed in position.threads for pair in owed}
            others.update(zip(self._behind, position.behind, strict=True))
            own = {cut for ranges in classes for low, high in ranges for cut in (low, high + 1)}
            return own | {first for dfa, at in others for first, _ in dfa.rows[at]}

        first: _Thread = (self._start, frozenset())
        start = settle(frozenset([first]), (0,) * len(self._behind), "^" * at_start)
        return explore(start, cuts, step, lambda position: position.accepts)

    def _without_later_copies(self, threads: list[_Thread]) -> frozenset[_Thread]:
        """At one place of a repeated item, the thread with the most repeats left can do all that
        the others can. Without this, (\\w+ ?){1,100} would have a state for every range of counts.
        """
        if not self._copies:
            return frozenset(threads)
        kept = []
        seen: set[object] = set()
        for state, owed in sorted(threads, key=lambda thread: thread[0]):
            places = [(place, owed) for place in self._copies.get(state, ())]
            if seen.isdisjoint(places):
                kept.append((state, owed))
            seen.update(places)
        return frozenset(kept)

    def _closure(
        self, threads: Iterable[_Thread], behind: tuple[int, ...], anchors: str
    ) -> set[_Thread]:
        pending = list(threads)
        reached = set(pending)
        for state, owed in pending:
            for condition, target in self._skips[state]:
                still: frozenset[tuple[Dfa, int]] | None
                if isinstance(condition, str):
                    still = owed if condition in anchors else None
                elif isinstance(condition, int):
                    still = owed if self._behind[condition].accepting[behind[condition]] else None
                else:
                    ahead = condition.at_start if "^" in anchors else condition.later
                    still = _undecided([*owed, (ahead, 0)])
                if still is not None and (target, still) not in reached:
                    reached.add((target, still))
                    pending.append((target, still))
        return reached

    def _lookaround(self, direction: int, items: Sequence[Any], holds: bool) -> _Ahead | int:
        if direction > 0:
            nfa = _Nfa(items, anchored=True, nested=True)
            languages = (nfa.determinize(at_start=at_start) for at_start in (True, False))
            return _Ahead(*(language if holds else ~language for language in languages))
        # A lookbehind is read up to here only, so it cannot tell what comes next.
        if self._nested or re.search(r"ASSERT|AT_END|BOUNDARY", repr(items)):
            raise InexpressibleError
        language = _Nfa([*items, _FINISH], nested=True).determinize()
        self._behind.append(language if holds else ~language)
        return len(self._behind) - 1

    def _new(self) -> int:
        if len(self._skips) > 4 * MAX_STATES:
            raise InexpressibleError
        self._skips.append([])
        return len(self._skips) - 1

    def _skip(self, origin: int, target: int | None = None, when: str | _Ahead | int = "") -> int:
        target = self._new() if target is None else target
        self._skips[origin].append((when, target))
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
            case "AT", _ if str(argument) in _BOUNDARIES:
                return self._sequence(_parse(_BOUNDARIES[str(argument)]), state)
            case "AT", _:
                return self._skip(state, when="^" if "BEGINNING" in str(argument) else "$")
            case "ASSERT" | "ASSERT_NOT", (direction, items):
                holds = operator == "ASSERT"
                return self._skip(state, when=self._lookaround(direction, items, holds))
            case "FAILURE", _:
                return self._new()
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
                    first = self._skip(state)
                    state = self._sequence(items, first)
                    self._skip(state, end)
                    for inner in range(first, len(self._skips)):
                        self._copies.setdefault(inner, []).append((end, inner - first))
                return end
        end = self._new()
        self._reads.setdefault(state, []).append((_characters(operator, argument), end))
        return end


def _undecided(owed: Iterable[tuple[Dfa, int]]) -> frozenset[tuple[Dfa, int]] | None:
    """Drops the lookaheads that hold whatever follows. None if one has failed."""
    still = frozenset((dfa, at) for dfa, at in owed if at != dfa.free)
    return None if any(at == dfa.dead for dfa, at in still) else still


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
