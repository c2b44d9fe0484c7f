"""Strings without escapes, which run up to a closing tag and so cannot hold it."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Sequence
from typing import NamedTuple, cast

from draftgram.sampler.grammar.regular.automaton import (
    EVERYTHING,
    Dfa,
    InexpressibleError,
    explore,
    intersect,
    of_length,
)
from draftgram.sampler.grammar.regular.automaton_rules import AutomatonRules
from draftgram.sampler.grammar.regular.ebnf import (
    Symbol,
    character_class,
    encodable,
    literal,
    repeat,
)
from draftgram.sampler.grammar.regular.lengths import with_length
from draftgram.sampler.grammar.regular.patterns import search_language, without
from draftgram.sampler.grammar.schema.scalar_rules import MAX_RUN_RANGES, ScalarRules
from draftgram.sampler.grammar.schema.value_rules import Workspace

_NEWLINE = ord("\n")


class Quoting(NamedTuple):
    """How a notation delimits its keys and strings.

    Attributes:
        end: What ends a string.
        key_end: What ends a key.
        not_in_keys: The characters that a key cannot have, unless the schema names it.
        markers: Other markup, which a string without constraints does not hold.
        padded: Whether a parser drops one line break from each end of a string.
    """

    end: str
    key_end: str
    not_in_keys: str
    markers: tuple[str, ...] = ()
    padded: bool = False


class RawScalars(ScalarRules):
    """A string's rule begins after its opening tag, and takes its end."""

    def __init__(self, workspace: Workspace, quoting: Quoting) -> None:
        self._quoting = quoting
        rules, reach = workspace.rules, workspace.longest_token
        strings = AutomatonRules(rules, end=quoting.end, longest_token=reach, avoided=quoting.end)
        keys = AutomatonRules(rules, end=quoting.key_end, longest_token=reach)
        super().__init__(strings, keys, workspace.unenforced.add)

    def other_key(self, language: Dfa, named: Sequence[str]) -> int | None:
        inner = re.escape(self._quoting.not_in_keys + "\r\n")
        # Parsers strip a key, which could turn it into a named one.
        keys = search_language(f"^[^{inner} \\t]([^{inner}]*[^{inner} \\t])?$")
        return super().other_key(language & keys, named)

    def listed(self, text: str) -> list[int]:
        """The ways to write this very string."""
        end, padded = self._quoting.end, self._quoting.padded
        if end in text:
            return []
        before, after = (
            ['"\\n"' if edge == "\n" else '"\\n"?'] * padded for edge in (text[:1], text[-1:])
        )
        if padded and not text:
            before = []
            after = ['"\\n"{0,2}']
        return [self._rules.shared([*before, literal(text), *after, self._strings.close])]

    def _write_sized_string(self, language: Dfa, low: int, high: int | None) -> int | None:
        if high is not None and low > high:
            return self._rules.shared()
        quoting, strings = self._quoting, self._strings
        if (language, low, high) == (EVERYTHING, 0, None):
            return strings.write(without(quoting.end, *quoting.markers), ())
        if (low > 1 or high is not None) and (rule := self._run(language, low, high)) is not None:
            return rule
        closed = without(quoting.end)
        with contextlib.suppress(InexpressibleError):
            if not quoting.padded:
                return with_length(strings, language & closed, low, high)
            if high is None:
                return with_length(
                    strings, _padded(language & of_length(low, None)) & closed, 0, None
                )
            # A count cannot tell whether a line break is padding, so there are two or none.
            between = with_length(strings, _before_newline(language) & closed, low + 1, high + 1)
            bare = language & ~search_language(r"^\n|\n$") & closed
            return self._rules.shared(['"\\n"', between], [with_length(strings, bare, low, high)])
        return None

    def _run(self, language: Dfa, low: int, high: int | None) -> int | None:
        """Leaves the count to xgrammar, if the characters are of one class that cannot end them."""
        run, end = language.as_run(), ord(self._quoting.end[0])
        if run is None or len(run.characters) > MAX_RUN_RANGES or high == 0:
            return None
        if any(intersect(run.characters, ((code, code),)) for code in (end, _NEWLINE)):
            return None
        members = character_class(encodable(run.characters), negated_form=True)
        pad: list[Symbol] = ['"\\n"?'] * self._quoting.padded
        return self._rules.shared([*pad, members, repeat(low, high), *pad, self._strings.close])


def _before_newline(language: Dfa) -> Dfa:
    """The language's texts, each with a line break after it."""

    def step(position: tuple[int, bool], character: int) -> tuple[int, bool]:
        state, _ = position
        return language.step(state, character), character == _NEWLINE and language.accepting[state]

    def cuts(position: tuple[int, bool]) -> list[int]:
        return [_NEWLINE, _NEWLINE + 1, *(first for first, _ in language.rows[position[0]])]

    return explore((0, False), cuts, step, lambda position: position[1])


def _padded(language: Dfa) -> Dfa:
    """The texts that are in the language once a line break at either end is dropped."""
    rest = _before_newline(language) | (language & ~search_language(r"\n$"))

    def step(state: int | None, character: int) -> int | None:
        return 0 if state is None and character == _NEWLINE else rest.step(state or 0, character)

    def cuts(state: int | None) -> list[int]:
        return [_NEWLINE, _NEWLINE + 1, *(first for first, _ in rest.rows[state or 0])]

    return explore(cast("int | None", None), cuts, step, lambda state: rest.accepting[state or 0])
