"""Sets of strings as deterministic automata, which can be intersected and complemented."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeAlias, TypeVar, cast

import numpy as np

END = 0x110000
MAX_STATES = 6000
_LONG_ROW = 128

# Sorted, disjoint ranges of code points, both ends included.
Ranges: TypeAlias = tuple[tuple[int, int], ...]
# (first code point, target) pairs; each holds up to the next, and the first starts at 0.
_Row: TypeAlias = tuple[tuple[int, int], ...]
State = TypeVar("State", bound=Hashable)


class InexpressibleError(Exception):
    """The constraint has no automaton, or none of a size worth compiling."""


class Run(NamedTuple):
    """From `low` to `high` characters of one class."""

    characters: Ranges
    low: int
    high: int | None


@dataclass(frozen=True)
class Dfa:
    """State 0 starts. Every state has a move on every character, and no two states are alike."""

    rows: tuple[_Row, ...]
    accepting: tuple[bool, ...]

    def step(self, state: int, character: int) -> int:
        row = self.rows[state]
        return row[bisect_right(row, (character, len(self.rows))) - 1][1]

    def matches(self, text: str) -> bool:
        state = 0
        for character in text:
            state = self.step(state, ord(character))
        return self.accepting[state]

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.rows, self.accepting))

    def __bool__(self) -> bool:
        return any(self.accepting)

    def __invert__(self) -> Dfa:
        return Dfa(self.rows, tuple(not accepts for accepts in self.accepting))

    def __and__(self, other: Dfa) -> Dfa:
        if EVERYTHING in (self, other):
            return other if self == EVERYTHING else self

        def step(pair: tuple[int, int] | None, character: int) -> tuple[int, int] | None:
            if pair is None:
                return None
            left, right = self.step(pair[0], character), other.step(pair[1], character)
            return None if left == self.dead or right == other.dead else (left, right)

        return explore(
            cast("tuple[int, int] | None", (0, 0)),
            lambda pair: [c for c, _ in self.rows[pair[0]] + other.rows[pair[1]]] if pair else [],
            step,
            lambda pair: pair is not None and self.accepting[pair[0]] and other.accepting[pair[1]],
            MAX_STATES + max(len(self.rows), len(other.rows)),
        )

    def __or__(self, other: Dfa) -> Dfa:
        return ~(~self & ~other)

    @cached_property
    def dead(self) -> int | None:
        """The state that accepts nothing more."""
        return self._sink(False)

    @cached_property
    def free(self) -> int | None:
        """The state that accepts whatever follows."""
        return self._sink(True)

    def _sink(self, accepts: bool) -> int | None:
        for state, row in enumerate(self.rows):
            if row == ((0, state),) and self.accepting[state] == accepts:
                return state
        return None

    def moves(self, state: int) -> dict[int, Ranges]:
        """The characters that lead to each state but the dead one."""
        row = self.rows[state]
        moves: dict[int, list[tuple[int, int]]] = {}
        for (first, target), (after, _) in zip(row, (*row[1:], (END, 0)), strict=True):
            if target != self.dead:
                moves.setdefault(target, []).append((first, after - 1))
        return {target: tuple(ranges) for target, ranges in moves.items()}

    def as_run(self) -> Run | None:
        characters = next(iter(self.moves(0).values()), None)
        state, low = 0, None
        for length in range(len(self.rows)):
            moves = self.moves(state)
            if self.accepting[state] and low is None:
                low = length
            if characters is None or any(ranges != characters for ranges in moves.values()):
                break
            if low is not None:
                if not self.accepting[state]:
                    break
                if not moves or state in moves:
                    return Run(characters, low, None if moves else length)
            (state,) = moves
        return None


EVERYTHING = Dfa((((0, 0),),), (True,))
NOTHING = ~EVERYTHING


def explore(
    start: State,
    cuts: Callable[[State], Iterable[int]],
    step: Callable[[State, int], State],
    accepts: Callable[[State], bool],
    limit: int = MAX_STATES,
) -> Dfa:
    """Builds an automaton. `cuts` gives the code points at which `step` may change its answer."""
    states, numbers, rows = [start], {start: 0}, []
    for state in states:
        row = []
        for character in sorted({0, *cuts(state)} - {END}):
            target = step(state, character)
            if target not in numbers:
                numbers[target] = len(states)
                states.append(target)
            row.append((character, numbers[target]))
        rows.append(row)
        if len(states) > limit:
            raise InexpressibleError
    return minimal(rows, [accepts(state) for state in states])


def any_of(texts: Iterable[str]) -> Dfa:
    words = set(texts)
    following: dict[str | None, set[int]] = {}
    for word in words:
        for length, character in enumerate(word):
            following.setdefault(word[:length], set()).add(ord(character))

    def step(prefix: str | None, character: int) -> str | None:
        return f"{prefix}{chr(character)}" if character in following.get(prefix, ()) else None

    return explore(
        cast("str | None", ""),
        lambda prefix: [c + after for c in following.get(prefix, ()) for after in (0, 1)],
        step,
        lambda prefix: prefix in words,
        sum(map(len, words)) + 2,
    )


def of_length(low: int, high: int | None) -> Dfa:
    last = low if high is None else high + 1
    if last >= MAX_STATES:
        raise InexpressibleError
    return explore(
        0,
        lambda _: (),
        lambda length, _: min(length + 1, last),
        lambda length: low <= length and (high is None or length <= high),
    )


def complement(ranges: Iterable[tuple[int, int]]) -> Ranges:
    """Takes ranges in any order, overlapping or not."""
    gaps, first = [], 0
    for low, high in sorted([*ranges, (END, END)]):
        if low > first:
            gaps.append((first, low - 1))
        first = max(first, high + 1)
    return tuple(gaps)


def intersect(first: Ranges, second: Ranges) -> Ranges:
    return complement([*complement(first), *complement(second)])


def width(ranges: Ranges) -> int:
    return sum(high - low + 1 for low, high in ranges)


def refinements(
    rows: Sequence[Sequence[tuple[int, int]]], marked: Sequence[bool]
) -> Iterator[list[int]]:
    """Numbers the states, so that after n rounds two share a number if no text of up to n
    characters takes just one of them to a marked state.

    Yields one list, changed in place, until a round changes nothing. A round looks only at the
    states that lead to a renumbered one, so long chains are quick.
    """
    if sum(map(len, rows)) > _LONG_ROW * len(rows):
        rows = _by_kind_of_character(rows)
    origins: list[set[int]] = [set() for _ in rows]
    for state, row in enumerate(rows):
        for _, target in row:
            origins[target].add(state)
    numbers = [int(mark) for mark in marked]
    sizes = Counter(numbers)
    unused = 2
    affected: Iterable[int] = range(len(rows))
    while affected:
        parts: dict[tuple[int, _Row], list[int]] = {}
        for state in affected:
            parts.setdefault((numbers[state], _renumbered(rows[state], numbers)), []).append(state)
        moved: list[int] = []
        for (number, _), part in sorted(parts.items(), key=lambda item: len(item[1])):
            if len(part) < sizes[number]:
                sizes[number] -= len(part)
                sizes[unused] = len(part)
                for state in part:
                    numbers[state] = unused
                unused += 1
                moved += part
        yield numbers
        affected = {origin for state in moved for origin in origins[state]}


def _by_kind_of_character(rows: Sequence[Sequence[tuple[int, int]]]) -> list[_Row]:
    """Numbers characters alike if no state tells them apart. \\p{L} has hundreds of such ranges."""
    tables = [np.array(row).T for row in rows]
    cuts = np.unique(np.concatenate([firsts for firsts, _ in tables]))
    targets = np.array([to[firsts.searchsorted(cuts, "right") - 1] for firsts, to in tables])
    kinds = {column.tobytes(): index for index, column in enumerate(targets.T)}
    return [tuple(enumerate(row)) for row in targets[:, list(kinds.values())].tolist()]


def minimal(rows: Sequence[Sequence[tuple[int, int]]], accepting: Sequence[bool]) -> Dfa:
    (numbers,) = deque(refinements(rows, accepting), maxlen=1)
    order, places = [0], {numbers[0]: 0}
    for state in order:
        for _, target in rows[state]:
            if numbers[target] not in places:
                places[numbers[target]] = len(order)
                order.append(target)
    numbers = [places.get(number, -1) for number in numbers]
    return Dfa(
        tuple(_renumbered(rows[state], numbers) for state in order),
        tuple(accepting[state] for state in order),
    )


def _renumbered(row: Sequence[tuple[int, int]], numbers: list[int]) -> _Row:
    merged, last = [], -1
    for first, target in row:
        if numbers[target] != last:
            last = numbers[target]
            merged.append((first, last))
    return tuple(merged)
