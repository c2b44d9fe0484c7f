"""The keys that a schema allows without naming them. They must differ from the named ones.

That takes a state for each beginning of a named key. So that hundreds of objects compile quickly,
those states read nothing themselves, and all refer to the same few rules for single letters.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from draftgram.sampler.grammar.regular.automaton import Dfa, any_of, complement, intersect
from draftgram.sampler.grammar.regular.automaton_rules import DEPTHS, AutomatonRules
from draftgram.sampler.grammar.regular.ebnf import Symbol

# These bound the depth of recursion.
_LONGEST_KEY, _MOST_STATES = 128, 32


class OtherKeys:
    def __init__(self, writer: AutomatonRules) -> None:
        self._writer = writer
        self._unlike = functools.cache(self._write_unlike)

    def write(self, language: Dfa, named: Sequence[str]) -> int | None:
        """The rule for such a key and its end, or None if there is none."""
        states = [state for state in range(len(language.rows)) if state != language.dead]
        named = [key for key in named if language.matches(key)]
        # Shared letters assume that leaving out a few keys never leaves a beginning without a key.
        is_endless = len(states) <= _MOST_STATES and all(map(language.moves, states))
        if language and is_endless and all(len(key) <= _LONGEST_KEY for key in named):
            return self._unlike(language, 0, frozenset(named))
        others = language & ~any_of(named)
        counts = len(language.rows) > DEPTHS[-1]
        return self._writer.write(others, DEPTHS if counts else ()) if others else None

    def _write_unlike(self, language: Dfa, state: int, endings: frozenset[str]) -> int:
        """The rest of a key from this state on, which must be none of the endings."""
        writer = self._writer
        plain = writer.states(language, ())
        if not endings:
            return plain[state]
        ways: list[list[Symbol]] = []
        if language.accepting[state] and "" not in endings:
            ways.append([writer.close])
        letters = sorted({ord(ending[0]) for ending in endings if ending})
        for letter in letters:
            target = language.step(state, letter)
            step = writer.step_before(((letter, letter),), writer.endless_future(language, target))
            rests = frozenset(ending[1:] for ending in endings if ending[:1] == chr(letter))
            ways.append([step, self._unlike(language, target, rests)])
        for target, characters in language.moves(state).items():
            if others := intersect(characters, complement((code, code) for code in letters)):
                moves = writer.wide_moves(others, plain[target], True)
                ways.append([writer.rules.shared(*([move] for move in moves))])
        return writer.rules.shared(*ways)
