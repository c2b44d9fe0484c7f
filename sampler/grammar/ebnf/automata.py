"""Replaces the regular rules of a grammar by automata that match the same texts.

xgrammar keeps every way in which the rules could have split the text so far, and tries each on
every token that crosses from one rule into the next. For words with optional spaces between them,
that soon takes seconds a mask. An automaton has one way, and its masks are known in advance.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator

import xgrammar

from draftgram.sampler.grammar.ebnf.expressions import Expressions, Regular
from draftgram.sampler.grammar.ebnf.flat_rules import ANY, Element, FlatRules
from draftgram.sampler.grammar.foreign import printable, printed
from draftgram.sampler.grammar.regular.automaton import Dfa, InexpressibleError, Ranges, width
from draftgram.sampler.grammar.regular.automaton_rules import AutomatonRules
from draftgram.sampler.grammar.regular.ebnf import Rules, character_class, unused_prefix
from draftgram.sampler.grammar.regular.patterns import Expression, expression_language
from draftgram.sampler.grammar.vocabulary import Vocabulary

# These keep a grammar that compiles quickly as it is from taking more than a few seconds longer.
_MAX_RULES, _MAX_WORK, _MAX_FAILURES, _MAX_PASSES = 2000, 300_000, 4, 128
# Without an automaton, each mask of a hopeless rule would take about as long as this.
_MAX_WORK_IF_HOPELESS, _MAX_PASSES_IF_HOPELESS = 1_000_000, 1500
# A state with more characters than this costs a pass over the vocabulary. Others cost a share.
_FEW_CHARACTERS, _NARROW_STATES_IN_A_PASS = 16, 32


def with_automata(ebnf: str, vocabulary: Vocabulary, *, is_whole: bool) -> str:
    """Raises xgrammar's error for malformed EBNF. `is_whole`: whether nothing follows the text."""
    xgrammar.Grammar.from_ebnf(ebnf)  # Its errors give places in the text as it was sent.
    text = printed(xgrammar.Grammar.from_ebnf(printable(ebnf)))
    flat = FlatRules(text)
    if re.search(r"(?m)^[\w.-]+\[", text) or len(flat.bodies) > _MAX_RULES:
        return ebnf  # Attributes such as `lazy` depend on how the rules are written.
    prefix = unused_prefix("part", text)
    flat = FlatRules(_text(_with_runs_apart(flat, vocabulary, f"{prefix}_")))
    writer = _Writer(flat, vocabulary, is_whole)
    roots = writer.write()
    lines = writer.rules.lines(roots.values(), prefix)
    if not lines:
        return ebnf
    replaced = {name: f"{prefix}{rule}" for name, rule in roots.items() if rule in lines}
    return "\n".join([_text(flat.bodies | replaced), *lines.values(), ""])


def _text(bodies: dict[str, str]) -> str:
    return "\n".join(f"{name} ::= {body}" for name, body in bodies.items())


def _with_runs_apart(flat: FlatRules, vocabulary: Vocabulary, prefix: str) -> dict[str, str]:
    """Gives a rule of its own to each regular run of loops in a rule that is not regular."""
    expressions, bodies = Expressions(flat, vocabulary.control_pattern), dict(flat.bodies)

    def pieces(way: list[Element]) -> Iterator[str]:
        for _, group in itertools.groupby(way, lambda each: not expressions.of_element(each)):
            run = list(group)
            text = " ".join(map(str, run))
            if sum(each.has_loop for each in map(expressions.of_element, run) if each) > 1:
                name = f"{prefix}{len(bodies)}"
                bodies[name], text = text, name
            yield text

    for name, ways in flat.ways.items():
        if not expressions.of(name):
            count, body = len(bodies), " | ".join(" ".join(pieces(way)) for way in ways)
            if len(bodies) > count:
                bodies[name] = body
    return bodies


class _Writer:
    def __init__(self, flat: FlatRules, vocabulary: Vocabulary, is_whole: bool) -> None:
        self.rules = Rules()
        self._flat = flat
        self._expressions = Expressions(flat, vocabulary.control_pattern)
        self._followers = flat.followers(() if is_whole else ANY)
        self._longest_token = vocabulary.longest_token
        self._passes = self._failures = 0

    def write(self) -> dict[str, int]:
        """The automata of the outermost rules that can have one, by the rules' names."""
        flat, roots, names, seen = self._flat, {}, ["root"], {"root"}
        for name in names:
            regular = self._expressions.of(name)
            # A lone loop with one use is an automaton to xgrammar too, which knows what follows it.
            is_plain = flat.uses[name] <= 1 and set(flat.inner[name]) <= {name}
            is_plain &= name != "root" or not flat.inner[name]
            if regular and (is_plain or not regular.has_loop):
                continue
            if regular and self._failures < _MAX_FAILURES:
                try:
                    roots[name] = self._automaton(regular, self._followers[name])
                    continue
                except (InexpressibleError, RecursionError):
                    self._failures += 1
            names += [each for each in dict.fromkeys(flat.inner[name]) if each not in seen]
            seen.update(flat.inner[name])
        return roots

    def _automaton(self, regular: Regular, followers: Ranges) -> int:
        def is_hopeless() -> bool:
            return not followers and any(map(_has_no_one_count, regular.counted))

        try:
            language = expression_language(regular.expression, _MAX_WORK)
        except InexpressibleError:
            if not is_hopeless():
                raise
            language = expression_language(regular.expression, _MAX_WORK_IF_HOPELESS)
        rules = self.rules
        after = rules.shared([character_class(followers)]) if followers else rules.end_of_output
        passes = self._passes + _passes(language)
        if passes <= _MAX_PASSES:
            self._passes = passes
            return AutomatonRules(rules, after=None if followers == ANY else after).write(language)
        # Shared steps mask the longest tokens, so they are for what xgrammar cannot do at all.
        if passes > _MAX_PASSES_IF_HOPELESS or not is_hopeless():
            raise InexpressibleError
        writer = AutomatonRules(rules, after=after, longest_token=self._longest_token)
        writer.check(language)
        self._passes = passes
        return writer.write(language)


def _passes(language: Dfa) -> int:
    widths = [
        sum(map(width, language.moves(state).values())) for state in range(len(language.rows))
    ]
    return sum(each > _FEW_CHARACTERS for each in widths) + len(widths) // _NARROW_STATES_IN_A_PASS


def _has_no_one_count(item: Expression) -> bool:
    """Whether some text is both one such item and two, as a word is if spaces are optional."""
    return bool(expression_language(item, _MAX_WORK) & expression_language(item * 2, _MAX_WORK))
