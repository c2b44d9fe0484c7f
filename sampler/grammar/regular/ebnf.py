"""Collects rules, and prints those that can match something as xgrammar's EBNF."""

from __future__ import annotations

import functools
import re
from collections.abc import Hashable, Iterable, Sequence
from typing import TypeAlias

from draftgram.sampler.grammar.regular.automaton import END, Ranges, complement

# A rule's number, or a piece of EBNF. The empty piece matches the empty text.
Symbol: TypeAlias = int | str

# UTF-8 cannot encode these, though xgrammar would.
SURROGATES = (0xD800, 0xDFFF)

_NEEDS_ESCAPE = re.compile(r'[^ -~]|["\\]')


class Rules:
    def __init__(self) -> None:
        self._alternatives: list[list[Sequence[Symbol]]] = []
        self._lookaheads: dict[int, int] = {}
        self._shared: dict[Hashable, int] = {}
        self.empty = self.new([])
        """Matches the empty text. xgrammar does not inline a rule that refers to another."""
        self.end_of_output = self.new([character_class((SURROGATES,))])
        """A lookahead that no text passes."""

    def new(self, *alternatives: Sequence[Symbol], followed_by: int | None = None) -> int:
        """`followed_by` lets xgrammar rule out tokens that run past the rule's end in advance.

        If the rule has just one use, in the middle of another, xgrammar also accepts in advance
        each token that ends inside the lookahead. So unless that is meant, use it only at an end.
        """
        self._alternatives.append(list(alternatives))
        rule = len(self._alternatives) - 1
        if followed_by is not None:
            self._lookaheads[rule] = followed_by
        return rule

    def shared(self, *alternatives: Sequence[Symbol], followed_by: int | None = None) -> int:
        """A finished rule. Equal ones are one rule, whose masks are computed once."""
        key = (*map(tuple, alternatives), followed_by)
        if key not in self._shared:
            self._shared[key] = self.new(*alternatives, followed_by=followed_by)
        return self._shared[key]

    def add(self, rule: int, *symbols: Symbol) -> None:
        self._alternatives[rule].append(list(symbols))

    def text(self, root: int) -> str | None:
        """None if nothing matches. Otherwise every prefix that the grammar allows can be ended."""
        lines = self.lines([root], "r")
        return "\n".join([f"root ::= r{root}", *lines.values(), ""]) if root in lines else None

    def lines(self, roots: Iterable[int], prefix: str) -> dict[int, str]:
        """The rules that the roots need, named by prefix and number. Roots that match nothing are
        left out.
        """
        bodies = self._productive()
        order = [root for root in dict.fromkeys(roots) if root in bodies]
        lines, seen = {}, set(order)
        for rule in order:
            kept = [self._alternatives[rule][index] for index in sorted(bodies[rule])]
            used = [symbol for body in kept for symbol in body if type(symbol) is int]
            lines[rule] = f"{prefix}{rule} ::= " + " | ".join(_sequence(b, prefix) for b in kept)
            if rule in self._lookaheads:
                used.append(self._lookaheads[rule])
                lines[rule] += f" (= {prefix}{used[-1]})"
            for inner in used:
                if inner not in seen:
                    seen.add(inner)
                    order.append(inner)
        return lines

    def _productive(self) -> dict[int, list[int]]:
        """For each rule that can match something, which of its alternatives can."""
        waiting: list[list[tuple[int, int, set[int]]]] = [[] for _ in self._alternatives]
        ready = []
        for rule, alternatives in enumerate(self._alternatives):
            for index, body in enumerate(alternatives):
                missing = {symbol for symbol in body if type(symbol) is int}
                for inner in missing:
                    waiting[inner].append((rule, index, missing))
                if not missing:
                    ready.append((rule, index))
        bodies: dict[int, list[int]] = {}
        for rule, index in ready:
            for outer, place, missing in () if rule in bodies else waiting[rule]:
                missing.remove(rule)
                if not missing:
                    ready.append((outer, place))
            bodies.setdefault(rule, []).append(index)
        return bodies


def unused_prefix(stem: str, text: str) -> str:
    """A beginning for names that cannot clash with anything in the text."""
    while stem in text:
        stem += "_"
    return stem


def literal(text: str) -> str:
    return '"' + _NEEDS_ESCAPE.sub(lambda match: _escaped(ord(match[0])), text) + '"'


def encodable(ranges: Ranges) -> Ranges:
    return complement([*complement(ranges), SURROGATES])


@functools.lru_cache(maxsize=1024)
def character_class(ranges: Ranges, *, negated_form: bool = False) -> str:
    negated_form |= ranges[-1][1] == END - 1
    spans = complement(ranges) if negated_form else ranges
    body = "".join(f"{_escaped(a)}-{_escaped(b)}" if a < b else _escaped(a) for a, b in spans)
    return f"[^{body}]" if negated_form else f"[{body}]"


def repeat(low: int, high: int | None) -> str:
    """Goes after a symbol. Counts that xgrammar cannot hold are out of any output's reach."""
    return f"{{{min(low, 1 << 30)},{'' if high is None or high > 1 << 30 else high}}}"


def _escaped(code: int) -> str:
    if chr(code).isascii() and chr(code).isalnum():
        return chr(code)
    return f"\\u{code:04x}" if code <= 0xFFFF else f"\\U{code:08x}"


def _sequence(body: Sequence[Symbol], prefix: str) -> str:
    return " ".join([s if isinstance(s, str) else f"{prefix}{s}" for s in body if s != ""]) or '""'
