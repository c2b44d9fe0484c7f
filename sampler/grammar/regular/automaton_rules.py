"""Writes automata as rules whose masks xgrammar can work out in advance.

xgrammar passes over the whole vocabulary once for each place in a rule that reads a byte. That is
too dear for the thousands of states that count characters. But most of those look alike for as far
as a token reaches. So their rules read nothing themselves: they refer to shared steps, each a
character with a lookahead for the next few. A token that is longer still is masked there, since
checking it while decoding would make every mask ten times slower. Shorter ones can write its text.
"""

from __future__ import annotations

import contextlib
import functools
import graphlib
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from draftgram.sampler.grammar.regular.automaton import (
    Dfa,
    InexpressibleError,
    Ranges,
    complement,
    intersect,
    refinements,
    width,
)
from draftgram.sampler.grammar.regular.ebnf import (
    Rules,
    Symbol,
    character_class,
    encodable,
    literal,
)

# The ways to write one character of a set.
Spelling: TypeAlias = Callable[[Ranges], list[list[Symbol]]]
# How many characters the shared steps look ahead. Each state takes the most that it can.
Depths: TypeAlias = tuple[int, ...]

DEPTHS: Depths = (16, 32)

_MAX_PASSES, _MAX_PASSES_UNSHARED = 1000, 300
_PASSES_OF_A_STEP = 2
# A set such as \p{L} has hundreds of ranges, and each adds places inside a character. Few tokens
# begin at those, so all of them together cost about one more pass.
_RANGES_IN_A_PASS = 1024
_LEAST_SHARED = 8
_WORD: Ranges = ((48, 57), (65, 90), (95, 95), (97, 122))
_SPACE: Ranges = ((32, 32),)
_PASSES_IN_PIECES = 0.15


def as_text(characters: Ranges) -> list[list[Symbol]]:
    """The spelling in which each character stands for itself."""
    return [[character_class(ranges)]] if (ranges := encodable(characters)) else []


class AutomatonRules:
    """The rules for automata whose texts are all spelt, and ended, in one way.

    Args:
        end: The text that follows an accepted one, such as a closing quote.
        after: A rule for the start of whatever follows that, if it is known.
        next_byte: A class of the bytes with which that can begin.
        longest_token: In characters. If 0, states share no steps.
        free: A rule for any text and its end.
        avoided: A closing tag that no text holds, so that the automata have a state for each of its
            characters. Those then share their masks.
    """

    def __init__(
        self,
        rules: Rules,
        spell: Spelling = as_text,
        end: str = "",
        after: int | None = None,
        *,
        next_byte: str = "",
        longest_token: int = 0,
        free: int | None = None,
        avoided: str = "",
    ) -> None:
        self.rules = rules
        self.avoided = avoided
        self._is_long_end = len(end) > 1
        self._end = end and literal(end)
        self.close: Symbol = end and rules.new([self._end, rules.empty], followed_by=after)
        # A token that stops inside a lookahead is accepted, so one must not reach into the end.
        self._end_begins = (
            rules.new([literal(end[0]), rules.empty]) if self._is_long_end else self.close
        )
        self._end_and_more = next_byte and rules.new([self._end, next_byte, rules.empty])
        self._spell = functools.cache(spell)
        self.wide_moves = functools.cache(self._write_wide_moves)
        self._after = after
        self._longest_token = longest_token
        self._free = free
        self._states: dict[tuple[Dfa, Depths], dict[int, int]] = {}
        self._futures: dict[tuple[Dfa, int, int, bool], int] = {}
        self._endless_futures: dict[tuple[Dfa, int], int] = {}

    def useful(self, depths: Depths) -> Depths:
        """Looking further ahead than any token reaches gains nothing."""
        return tuple(sorted({min(depth, self._longest_token) for depth in depths} - {0}))

    def check(self, language: Dfa, depths: Depths = DEPTHS) -> None:
        """Raises `InexpressibleError` if the masks would take too long to work out."""
        limit = _MAX_PASSES if self._longest_token else _MAX_PASSES_UNSHARED
        if _plan(language, self.useful(depths), self.avoided).passes > limit:
            raise InexpressibleError

    def write(self, language: Dfa, depths: Depths = DEPTHS, start: int = 0) -> int:
        """Returns the rule for the texts that lead from `start` to an accepting state."""
        states = self.states(language, depths)
        return states[start] if start in states else self.rules.shared()

    def states(self, language: Dfa, depths: Depths = DEPTHS) -> dict[int, int]:
        """The rule of each state but the dead one."""
        if (language, depths) in self._states:
            return self._states[language, depths]
        plan, rules = _plan(language, self.useful(depths), self.avoided).shared, self.rules
        moves = {s: language.moves(s) for s in range(len(language.rows)) if s != language.dead}
        states: dict[int, int] = {}
        if self._free is not None and language.free is not None:
            states[language.free] = self._free
            del moves[language.free]

        def ways(state: int) -> Iterator[Sequence[Symbol]]:
            if language.accepting[state]:
                # Each byte that a rule reads has a mask, so a long end is shared too.
                yield [self.close if state in plan or self._is_long_end else self._end]
            for target, characters in moves[state].items():
                if state in plan:
                    depth, alike = plan[state]
                    yield [self.step(characters, language, alike[target], depth), states[target]]
                elif target != state and width(characters) > 16:
                    yield from ([move] for move in self.wide_moves(characters, states[target]))
                else:
                    yield from ([*way, states[target]] for way in self._spell(characters))

        # States that lead to no loop are shared with other automata, such as those of other limits.
        after = {state: None if state in plan else self._after for state in moves}
        for state in _before_no_loop(moves):
            states[state] = rules.shared(*ways(state), followed_by=after[state])
        looping = [state for state in moves if state not in states]
        states |= {state: rules.new(followed_by=after[state]) for state in looping}
        for state in looping:
            for way in ways(state):
                rules.add(states[state], *way)
        self._states[language, depths] = states
        return states

    def step(self, characters: Ranges, language: Dfa, target: int, depth: int) -> int:
        """One character, for use where the next `depth` may be all that `target` allows."""
        ahead = self._future(language, target, depth - 1, target in _settled(language))
        return self.step_before(characters, ahead)

    def step_before(self, characters: Ranges, ahead: int) -> int:
        """One character, for use where all that the lookahead `ahead` takes may follow."""
        parts = _pieces(characters) if _turns_away(characters, self.avoided) else [characters]
        # This is the character's only use, so xgrammar accepts what ends inside the lookahead.
        rules = self.rules
        steps = [rules.shared([self._character(part, ahead), rules.empty]) for part in parts]
        return steps[0] if len(steps) == 1 else rules.shared(*([step] for step in steps))

    def endless_future(self, language: Dfa, state: int) -> int:
        """A lookahead without a limit. It leaves escapes and the end to the matcher."""
        rules, key = self.rules, (language, state)
        if key not in self._endless_futures:
            self._endless_futures[key] = rule = rules.new([self._end_begins])
            for target, characters in language.moves(state).items():
                for first, *others in self._spell(characters):
                    rest = rules.empty if others else self.endless_future(language, target)
                    rules.add(
                        rule,
                        rules.shared([first, rules.empty], followed_by=rules.end_of_output),
                        rest,
                    )
        return self._endless_futures[key]

    def _write_wide_moves(
        self, characters: Ranges, target: int, in_pieces: bool = False
    ) -> list[int]:
        """Rules that states can share, and so their masks."""
        in_pieces |= target == self._free or _turns_away(characters, self.avoided)
        return [
            self.rules.shared(
                *([*way, target] for way in self._spell(part)), followed_by=self._after
            )
            for part in (_pieces(characters) if in_pieces else [characters])
        ]

    def _character(self, characters: Ranges, followed_by: int) -> int:
        ways = self._spell(characters)
        if not any(isinstance(symbol, int) for way in ways for symbol in way):
            ways = [[*way, self.rules.empty] for way in ways]
        return self.rules.shared(*ways, followed_by=followed_by)

    def _future(self, language: Dfa, state: int, depth: int, is_settled: bool) -> int:
        """A lookahead for up to `depth` characters, and then the text's end.

        xgrammar leaves a token that completes it to the matcher. Where the text may surely end, it
        runs on to the next byte, which leaves the matcher fewer.
        """
        key = language, state, depth, is_settled
        if key not in self._futures:
            by_future: dict[int, list[tuple[int, int]]] = {}
            for target, characters in language.moves(state).items() if depth else ():
                future = self._future(language, target, depth - 1, is_settled)
                by_future.setdefault(future, []).extend(characters)
            ways: list[list[Symbol]] = [
                [self._character(tuple(sorted(characters)), self.rules.end_of_output), future]
                for future, characters in by_future.items()
            ]
            end = (is_settled and self._end_and_more) or self._end_begins
            self._futures[key] = self.rules.shared(*ways, [end or self.rules.end_of_output])
        return self._futures[key]


def _before_no_loop(moves: Mapping[int, Mapping[int, Ranges]]) -> Iterator[int]:
    """The states from which no loop can be reached, each after those that it leads to."""
    sorter = graphlib.TopologicalSorter(moves)
    with contextlib.suppress(graphlib.CycleError):  # It still gives out all that no loop blocks.
        sorter.prepare()
    while ready := sorter.get_ready():
        yield from (state for state in ready if state in moves)
        sorter.done(*ready)


def _turns_away(characters: Ranges, avoided: str) -> bool:
    """Whether this is the move by which a text turns away from what began like a closing tag."""
    if not avoided or width(characters) <= 0xFFFF:
        return False
    return any(not intersect(characters, ((ord(c), ord(c)),)) for c in set(avoided) - {avoided[0]})


@functools.lru_cache(maxsize=1024)
def _pieces(characters: Ranges) -> list[Ranges]:
    """Splits a set so that sets which differ in a few letters have most of their pieces in common.

    Together all such pieces cost a few passes, where each whole set would cost one.
    """

    def halves(low: int, size: int) -> list[Ranges]:
        block = intersect(_WORD, ((low, low + size - 1),))
        part = intersect(characters, block)
        if not part or part == block:
            return [part]
        return halves(low, size // 2) + halves(low + size // 2, size // 2)

    others = intersect(characters, complement([*_WORD, *_SPACE]))
    return list(filter(None, [*halves(0, 128), intersect(characters, _SPACE), others]))


@functools.lru_cache(maxsize=64)
def _settled(language: Dfa) -> frozenset[int]:
    """The states from which every text that can go on is also accepted as it is."""
    origins: dict[int, set[int]] = {}
    for state, row in enumerate(language.rows):
        for _, target in row:
            origins.setdefault(target, set()).add(state)
    open_ended = [
        s for s, accepts in enumerate(language.accepting) if not accepts and s != language.dead
    ]
    settled = set(range(len(language.rows))).difference(open_ended)
    for state in open_ended:
        open_ended += settled & origins.get(state, set())
        settled -= origins.get(state, set())
    return frozenset(settled)


class _Plan(NamedTuple):
    """`shared` gives each state that shares steps their depth, and a stand-in for every target."""

    shared: dict[int, tuple[int, Sequence[int]]]
    passes: float


@functools.lru_cache(maxsize=64)
def _plan(language: Dfa, depths: Depths, avoided: str) -> _Plan:
    count = len(language.rows)
    plan: dict[int, tuple[int, Sequence[int]]] = {}
    kinds: dict[int, tuple[int, int]] = {}
    if depths and count > depths[0] + _LEAST_SHARED:
        alive = [state != language.dead for state in range(count)]
        rounds = refinements(language.rows, alive)
        settled = _settled(language)
        numbers: list[int] = []
        for done, depth in itertools.pairwise((0, *depths)):
            numbers = [numbers, *itertools.islice(rounds, depth - done)][-1]
            sizes = Counter(numbers)
            first: dict[tuple[int, bool], int] = {}
            alike = [first.setdefault((n, s in settled), s) for s, n in enumerate(numbers)]
            for state, number in enumerate(numbers):
                if sizes[number] >= _LEAST_SHARED:
                    plan[state], kinds[state] = (depth, alike), (depth, number)

    def passes(state: int) -> float:
        in_pieces = avoided and any(_turns_away(m, avoided) for m in language.moves(state).values())
        return (_PASSES_IN_PIECES if in_pieces else 1) + len(
            language.rows[state]
        ) // _RANGES_IN_A_PASS

    own = sum(passes(state) for state in range(count) if state not in plan)
    shared = sum(map(passes, {kind: state for state, kind in kinds.items()}.values()))
    return _Plan(plan, own + _PASSES_OF_A_STEP * shared)
