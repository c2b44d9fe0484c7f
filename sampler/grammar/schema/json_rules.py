"""A schema's values as JSON."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

from draftgram.kernels.errors import GrammarError
from draftgram.sampler.grammar.formats import JsonStyle
from draftgram.sampler.grammar.regular.automaton import (
    EVERYTHING,
    Dfa,
    InexpressibleError,
    Run,
    intersect,
)
from draftgram.sampler.grammar.regular.automaton_rules import AutomatonRules
from draftgram.sampler.grammar.regular.ebnf import Rules, Symbol, character_class, repeat
from draftgram.sampler.grammar.regular.lengths import with_length
from draftgram.sampler.grammar.regular.patterns import without
from draftgram.sampler.grammar.schema import json_strings
from draftgram.sampler.grammar.schema.entry_rules import EntryRules
from draftgram.sampler.grammar.schema.facts import Node, Scalar
from draftgram.sampler.grammar.schema.json_strings import ANY_CHARACTER, NEVER_RAW, QUOTE
from draftgram.sampler.grammar.schema.reader import Reader
from draftgram.sampler.grammar.schema.scalar_rules import (
    MAX_RUN_RANGES,
    ScalarRules,
    quoted,
    spellings,
)
from draftgram.sampler.grammar.schema.shapes import Shape
from draftgram.sampler.grammar.schema.value_rules import ValueRules, Workspace

TOKEN_STARTS = (r'[\-0-9"{}\[\],:]', '"true"', '"false"', '"null"')
_AFTER_A_STRING = r"[ \n\r\t,:}\]]"


def schema_ebnf(
    schema: Any,
    style: JsonStyle,
    pointer: str = "",
    *,
    longest_token: int = 128,
    leading_space: bool = False,
) -> tuple[str, list[str]]:
    """Returns the grammar, and the unenforced keywords.

    Args:
        pointer: The schema's own.
        leading_space: Whether one space may come before the value.
    """
    workspace, node = Workspace(longest_token), Reader(schema, pointer).root
    root = JsonRules(workspace, style, may_be_string(workspace, node)).value((node,))
    unenforced, rules = workspace.finish(), workspace.rules
    text = rules.text(rules.new([root], ['" "', root]) if leading_space else root)
    if text is None:
        raise unsatisfiable(pointer)
    return text, unenforced


def unsatisfiable(pointer: str) -> GrammarError:
    return GrammarError(f"no value that the masks can write satisfies {pointer or 'it'}")


def may_be_string(workspace: Workspace, node: Node) -> bool:
    return any("string" in shape.wanted_types for shape in workspace.resolver.shapes((node,)))


def whitespace(rules: Rules, longest: int, *followers: str) -> int:
    """A run of whitespace. A token that goes on past it must go on with one of the followers."""
    run = f'Regex("[ \\\\n\\\\r\\\\t]{repeat(0, longest)}")'
    following = rules.shared(*([follower] for follower in followers))
    return rules.shared([rules.shared([run], followed_by=following)])


class BracketRules(ValueRules):
    """A notation with JSON's brackets, commas and colons."""

    def __init__(self, workspace: Workspace, style: JsonStyle, *token_starts: str) -> None:
        super().__init__(workspace, style.extra_keys)
        space: Symbol = ""
        gap = " " if style.layout == "spaced" else ""
        comma: list[Symbol] = [f'",{gap}"']
        self._after_colon: Symbol = gap and '" "'
        if style.layout == "free":
            space = whitespace(self._rules, style.max_whitespace, *TOKEN_STARTS, *token_starts)
            comma, self._after_colon = [space, '","', space], space
        self._colon: list[Symbol] = [space, '":"', self._after_colon]
        self._objects = EntryRules(self._rules, ('"{"', '"}"'), space, comma)
        self._arrays = EntryRules(self._rules, ('"["', '"]"'), space, comma)

    def _keyed(self, key: str, value: int) -> list[Symbol]:
        """An entry whose key is given as EBNF."""
        if self._workspace.for_calls:  # The entry then has many uses, which share the key's masks.
            return [self._rules.shared([key, *self._colon, self._rules.empty]), value]
        return [key, *self._colon, value]


class JsonRules(BracketRules):
    """JSON itself.

    Args:
        bare_strings: Whether a string may be the whole value, so that anything may follow it.
        avoided: The tag that ends the JSON for its parser, even inside a string.
    """

    def __init__(
        self, workspace: Workspace, style: JsonStyle, bare_strings: bool = False, avoided: str = ""
    ) -> None:
        super().__init__(workspace, style)
        self._scalars = _JsonScalars(workspace, bare_strings, avoided)
        self._avoided = avoided

    def _spellings(self, scalar: Scalar, shape: Shape) -> list[Symbol]:
        ends_early = self._avoided and self._avoided in str(scalar[1])
        return [] if ends_early else [*spellings(scalar, shape)]

    def _member(self, key: str, value: int) -> list[Symbol]:
        return self._keyed(quoted(key), value)

    def _other_member(self, keys: Dfa, named: list[str], value: int) -> list[Symbol] | None:
        key = self._scalars.other_key(keys, named)
        if key is None:
            return None
        rules = self._rules
        opening, colon = (rules.shared([*part, rules.empty]) for part in ([QUOTE], self._colon))
        return [opening, key, colon, value]


class _JsonScalars(ScalarRules):
    def __init__(self, workspace: Workspace, bare_strings: bool, avoided: str) -> None:
        rules = workspace.rules
        self._writable = without(avoided) if avoided else EVERYTHING
        after = None if bare_strings else rules.new([r"[ \n\r\t]* [,:}\]]"])
        spell = functools.partial(json_strings.spell, rules)
        rest = rules.new([QUOTE], followed_by=after)
        for way in spell(ANY_CHARACTER):
            rules.add(rest, *way, rest)
        strings = AutomatonRules(
            rules,
            spell,
            '"',
            after,
            next_byte="" if after is None else _AFTER_A_STRING,
            longest_token=workspace.longest_token,
            free=rest,
            avoided=avoided,
        )
        super().__init__(strings, strings, workspace.unenforced.add)

    def other_key(self, language: Dfa, named: Sequence[str]) -> int | None:
        return super().other_key(language & self._writable, named)

    def _write_sized_string(self, language: Dfa, low: int, high: int | None) -> int | None:
        if high is not None and low > high:
            return self._rules.shared()
        try:
            language &= self._writable
        except InexpressibleError:
            return None
        run = language.as_run() if low > 1 or high is not None else None
        if run is not None and len(run.characters) > MAX_RUN_RANGES:
            run = None
        if run is None or intersect(run.characters, NEVER_RAW):
            with contextlib.suppress(InexpressibleError):
                return self._rules.shared([QUOTE, with_length(self._strings, language, low, high)])
        return None if run is None else self._run(Run(run.characters, low, high))

    def _run(self, run: Run) -> int:
        """xgrammar counts one form by itself, and quickly: a negated class, so without escapes."""
        raw = json_strings.raw(run.characters)
        if not raw or run.high == 0:
            return self._rules.shared() if run.low else self._rules.shared([QUOTE, QUOTE])
        members = character_class(raw, negated_form=True)
        return self._rules.shared([QUOTE, members, repeat(run.low, run.high), QUOTE])
