"""Limits the length of an automaton's texts, without a state for every count.

A long limit is counted in three parts. The head and the tail take one character at a time. The
middle takes blocks of 2, 4, 8 and more characters, each made of two smaller ones.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from typing import TypeAlias

from draftgram.sampler.grammar.regular.automaton import (
    END,
    Dfa,
    InexpressibleError,
    minimal,
    of_length,
)
from draftgram.sampler.grammar.regular.automaton_rules import DEPTHS, AutomatonRules, Depths
from draftgram.sampler.grammar.regular.ebnf import Symbol

# Where a block leads: a state, or None for the text's end.
_Target: TypeAlias = int | None

# An automaton of few states can afford to look further ahead, which makes its masks quicker.
_FEW_STATES, _LONG_DEPTHS = 2, (32, 64, 128)
_HEAD = 64
# Free text between line breaks has so few other states, and is in its one loop at once.
_PADDING_STATES = 3
_LONGEST = 1 << 24
_CHEAP_STATES, _MAX_STATES = 4000, 12_000
_MAX_LOOPS, _MAX_LOOP_STATES = 16, 8
_LEAST_BLOCKS = 16


def without_run(language: Dfa, low: int, high: int | None) -> tuple[Dfa, int, int | None]:
    """Moves the counts of a pattern such as [a-z]{2,80} into the limits."""
    run = language.as_run()
    if run is None:
        return language, low, high
    row = [(0, 1)] * (run.characters[0][0] > 0)
    for first, last in run.characters:
        row += [(first, 0), (last + 1, 1)][: 1 + (last + 1 < END)]
    high = min((limit for limit in (high, run.high) if limit is not None), default=None)
    return minimal([row, [(0, 1)]], [True, False]), max(low, run.low), high


def with_length(writer: AutomatonRules, language: Dfa, low: int, high: int | None) -> int:
    """The rule for the texts of `low` to `high` characters. May raise `InexpressibleError`."""
    if high is not None and low > high:
        return writer.rules.shared()
    size = len(language.rows) - (language.dead is not None)
    depths = _LONG_DEPTHS if size <= _FEW_STATES else DEPTHS
    language &= of_length(low, None)
    graph = _Graph(language)
    if high is None or graph.ends_within(high):
        writer.check(language, depths)
        return writer.write(language, depths)
    high = min(high, _LONGEST)
    layers = [{0}]
    tag_states = len(writer.avoided[1:])
    head = _HEAD if size > 1 else 0
    if tag_states and size <= tag_states + _PADDING_STATES:
        head = 1
    while len(layers) <= min(high, low + head):
        layers.append(graph.after(layers[-1]))
    inner = graph.reachable(layers[-1])
    depth = max(writer.useful(depths), default=0)
    tail = depth + graph.longest_way_out(inner)
    middle = high - (len(layers) - 1) - tail
    if middle > 0 and depth and len(inner) <= _MAX_LOOPS * _MAX_LOOP_STATES:
        loops = graph.loops(inner)
        distinct = {frozenset(loop) for loop in loops.values()}
        is_one_loop = len(distinct) == 1
        most = _MAX_LOOP_STATES + tag_states
        fits = len(distinct) <= _MAX_LOOPS and max(map(len, distinct)) <= most
        if fits and (is_one_loop or size * high > _CHEAP_STATES):
            largest = middle if is_one_loop else max(middle // _LEAST_BLOCKS, 1)
            following = _tails(writer, language, sorted(inner), tail, depths)
            blocks = _blocks_of(writer, language, frozenset(inner), depth)
            for level in reversed(list(_levels(middle, largest))):
                following = blocks.before(following, inner, level)
            for layer in reversed(layers[:-1]):
                following = blocks.before(following, layer, 0)
            return following[0]
    return _tails(writer, language, [0], high, depths)[0]


def _tails(
    writer: AutomatonRules, language: Dfa, starts: list[int], length: int, depths: Depths
) -> dict[int, int]:
    """For each start, the rule for its texts of at most that length."""
    counted = _counted(language, tuple(starts), length)
    writer.check(counted, depths)
    return {
        start: writer.write(counted, depths, counted.step(0, index))
        for index, start in enumerate(starts)
    }


@functools.lru_cache(maxsize=32)
def _counted(language: Dfa, starts: tuple[int, ...], length: int) -> Dfa:
    """An automaton whose first character picks a start, by that number."""
    dead = 1
    places = {(start, length): index + 2 for index, start in enumerate(starts)}
    rows = [[*enumerate(places.values()), (len(starts), dead)], [(0, dead)]]
    pairs = list(places)
    for state, left in pairs:
        row = []
        for first, target in language.rows[state]:
            place = places.get((target, left - 1)) if left and target != language.dead else dead
            if place is None:
                place = places[target, left - 1] = len(pairs) + 2
                pairs.append((target, left - 1))
            row.append((first, place))
        rows.append(row)
        if len(pairs) > _MAX_STATES:
            raise InexpressibleError
    return minimal(rows, [False, False, *(language.accepting[state] for state, _ in pairs)])


@functools.lru_cache(maxsize=8)
def _blocks_of(writer: AutomatonRules, language: Dfa, inner: frozenset[int], depth: int) -> _Blocks:
    """Strings that differ only in their limit have the same blocks."""
    graph = _Graph(language)
    return _Blocks(writer, graph, graph.loops(set(inner)), depth)


def _levels(total: int, largest: int) -> Iterator[int]:
    """Splits a count into powers of two, the small ones first, since most texts are short."""
    level = 0
    while total:
        level = min(level + 1, min(total, largest).bit_length() - 1)
        total -= 1 << level
        yield level


class _Graph:
    def __init__(self, language: Dfa) -> None:
        self.language = language
        self.moves = [language.moves(state) for state in range(len(language.rows))]

    def after(self, states: Iterable[int]) -> set[int]:
        return {target for state in states for target in self.moves[state]}

    def reachable(self, states: Iterable[int]) -> set[int]:
        found, latest = set(states), set(states)
        while latest := self.after(latest) - found:
            found |= latest
        return found

    def ends_within(self, length: int) -> bool:
        """Whether no text is longer. One with a character for every state has gone round a loop."""
        states = {0}
        for _ in range(min(length, len(self.moves)) + 1):
            states, before = self.after(states), states
            if states == before:
                break
        return not states

    def longest_way_out(self, states: set[int]) -> int:
        """The most characters that one of the states needs to reach an accepting one."""
        length, waiting = 0, {state for state in states if not self.language.accepting[state]}
        while waiting:
            waiting = {state for state in waiting if waiting.issuperset(self.moves[state])}
            length += 1
        return length

    def loops(self, states: set[int]) -> dict[int, set[int]]:
        """For each state, those that it leads to and that lead back to it."""
        ahead = {state: self.reachable([state]) for state in states}
        return {
            state: {other for other in ahead[state] if state in ahead[other]} for state in ahead
        }


class _Blocks:
    """Rules for 2**level characters that stay in one loop of the automaton.

    A text that leaves its loop, as a URL does at "?", ends the block and is charged for all of it.
    """

    def __init__(
        self, writer: AutomatonRules, graph: _Graph, loops: dict[int, set[int]], depth: int
    ) -> None:
        self._writer = writer
        self._graph = graph
        self._loops = loops
        self._depth = depth
        self._blocks = functools.cache(self._write_blocks)

    def before(
        self, following: dict[int, int], states: Iterable[int], level: int
    ) -> dict[int, int]:
        """For each state, a block, and then the rule in `following` of the block's target."""
        rules = {}
        for state in states:
            ways: list[list[Symbol]] = [
                [block] if target is None else [block, following[target]]
                for target, block in self._blocks(state, level).items()
            ]
            rules[state] = self._writer.rules.shared(*ways)
        return rules

    def _write_blocks(self, state: int, level: int) -> dict[_Target, Symbol]:
        writer, language = self._writer, self._graph.language
        if level == 0:
            steps: dict[_Target, Symbol] = {
                target: writer.step(characters, language, target, self._depth)
                for target, characters in self._graph.moves[state].items()
            }
            return steps | ({None: writer.close} if language.accepting[state] else {})
        ways: dict[_Target, list[list[Symbol]]] = {}
        for halfway, first in self._blocks(state, level - 1).items():
            if halfway is None or halfway not in self._loops[state]:
                ways.setdefault(halfway, []).append([first])
                continue
            for target, second in self._blocks(halfway, level - 1).items():
                ways.setdefault(target, []).append([first, second])
        return {target: writer.rules.shared(*bodies) for target, bodies in ways.items()}
