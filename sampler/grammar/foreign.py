"""Rewrites EBNF that users or xgrammar wrote, so that it allows well-formed text only.

Character classes lose the surrogates, and free text loses ill-formed bytes. A control token is
allowed wherever a string spells it out, and nowhere else.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

import xgrammar

from draftgram.sampler.grammar.ebnf.syntax import CLASS, STRING, class_ranges, unescaped
from draftgram.sampler.grammar.free_text import Shortcut, free_text_rules
from draftgram.sampler.grammar.regular.automaton import intersect
from draftgram.sampler.grammar.regular.ebnf import (
    SURROGATES,
    character_class,
    encodable,
    literal,
    unused_prefix,
)
from draftgram.sampler.grammar.vocabulary import Vocabulary

_PART = re.compile(
    rf"#.*|(?P<string>{STRING})|{CLASS}(?=\s*::=)|(?P<members>{CLASS})"
    rf"|(?P<macro>(?<![\w.-])(?P<name>(?:Token)?TagDispatch|ExcludeToken|Regex|Substring)\s*"
    rf"\((?P<arguments>(?:{STRING}|\((?:{STRING}|[^\"()])*\)|[^\"()])*)\))"
)
# One alternative of a printed rule, if it begins with a string.
_ALTERNATIVE = re.compile(rf'(?:^|(?<=\) \| ))\(({STRING})((?:{STRING}|{CLASS}|[^"\[()])*)\)')
_NO_SURROGATES = r"\ud800-\udfff"

_ANY_DIGITS = '"u"' + " [A-Fa-f0-9]" * 4
_WHOLE_CHARACTER = (
    '"u" ([0-9a-cA-CefEF] X | [dD] [0-7] | [dD] [89abAB] X X "\\\\u" [dD] [c-fC-F]) X X'
).replace("X", "[0-9a-fA-F]")


def printed(grammar: xgrammar.Grammar) -> str:
    """EBNF that xgrammar reads back as the same grammar, which `str` alone does not give."""

    def mend(match: re.Match[str]) -> str:
        # It prints two digits after \x but reads any number, and does not read an open count.
        return re.sub(r"\\x|\\.", lambda m: m[0].replace("x", "u00"), match[0])

    text = re.sub(rf"{STRING}|{CLASS}", mend, str(grammar))
    text = re.sub(rf"({STRING}|{CLASS})|(?<=\d,) -1(?=\}})", r"\1", text)
    # The strings of its own JSON converter may escape half of a surrogate pair.
    text = re.sub(rf"(?m)^(basic_escape\w* ::= .*){re.escape(_ANY_DIGITS)}", _whole_escape, text)
    for rule in re.findall(r'\(\(\[\\"/\\\\\w*\] \w+\).*\("u" (basic_string_sub_exclude\w+)', text):
        text = text.replace(f"\n{rule} ::= (([0-9A-Fa-f]", f"\n{rule} ::= (([0-9A-CEFa-cef]")
    return text


def printable(ebnf: str) -> str:
    """Prepares EBNF for `printed`. xgrammar prints a class's leading caret as if it meant "not".

    A surrogate goes before it, which `well_formed` takes out again.
    """

    def guard(match: re.Match[str]) -> str:
        members = match["members"]
        if members and members[1] == "\\" and next(class_ranges(members[1:-1]))[0] == ord("^"):
            return r"[\ud800" + members[1:]
        return match[0]

    return _PART.sub(guard, ebnf)


def _whole_escape(match: re.Match[str]) -> str:
    return match[1] + _WHOLE_CHARACTER


def well_formed(ebnf: str, vocabulary: Vocabulary) -> str:
    """Takes EBNF that xgrammar can parse."""
    return _Rewriter(ebnf, vocabulary).rewrite()


def control_tokens(ebnf: str, vocabulary: Vocabulary) -> frozenset[int]:
    """The control tokens that the rules allow by their ids."""
    if "Token" not in ebnf:
        return frozenset()
    bare = re.sub(rf"{STRING}|{CLASS}|#.*", "", ebnf)
    lists = re.findall(r"\bToken\s*\(([\d\s,]*)\)", bare)
    lists += re.findall(r"\(\s*(\d+)\s*,\s*[^\d\s)]", bare)  # The triggers of a TokenTagDispatch.
    return vocabulary.control_ids & {int(i) for ids in lists for i in re.findall(r"\d+", ids)}


class _Rewriter:
    def __init__(self, ebnf: str, vocabulary: Vocabulary) -> None:
        self._ebnf = ebnf
        self._vocabulary = vocabulary
        self._prefix = unused_prefix("text", ebnf)
        self._added: dict[str, list[str]] = {}

    def rewrite(self) -> str:
        text = _PART.sub(self._part, self._ebnf)
        return "\n".join([text, *(rule for rules in self._added.values() for rule in rules), ""])

    def _part(self, match: re.Match[str]) -> str:
        match match.lastgroup, match["name"]:
            case "string", _:
                return self._string(unescaped(match[0][1:-1])) or match[0]
            case "members", _:
                return _without_surrogates(match[0])
            case "macro", "TagDispatch":
                return self._free_text(match["arguments"])
            case "macro", "Regex":
                return _regex(match["arguments"])
            case "macro", "ExcludeToken" if self._vocabulary.control_ids:
                return f"ExcludeToken({self._with_controls(match['arguments'])})"
            case "macro", "TokenTagDispatch":
                return self._token_dispatch(match["arguments"])
        return match[0]

    def _string(self, text: str) -> str | None:
        """A rule for a string that spells out control tokens. They may also stay spelt out."""
        parts = self._vocabulary.control_pattern.split(text)
        if len(parts) == 1:
            return None
        for index, part in enumerate(parts):
            parts[index] = literal(part)
            if index % 2:
                parts[index] = f"({literal(part)} | Token({self._vocabulary.controls[part]}))"
        name = f"{self._prefix}{len(self._added)}"
        self._added[name] = [f"{name} ::= " + " ".join(part for part in parts if part != '""')]
        return f" {name} "

    def _free_text(self, arguments: str) -> str:
        pairs = re.findall(rf"\(\s*({STRING})\s*,\s*([\w.-]+)\s*\)", arguments)
        triggers = {unescaped(trigger[1:-1]): rule for trigger, rule in pairs}
        listed = re.search(rf"excludes\s*=\s*\(((?:{STRING}|[\s,])*)\)", arguments)
        excludes = [unescaped(s[1:-1]) for s in re.findall(STRING, listed[1] if listed else "")]
        loops = not re.search(r"loop_after_dispatch\s*=\s*false", re.sub(STRING, "", arguments))
        shortcuts = [each for pair in triggers.items() for each in self._shortcuts(*pair)]
        name = f"{self._prefix}{len(self._added)}"
        self._added[name] = list(free_text_rules(name, triggers, excludes, shortcuts, loops))
        return f" {name} "

    def _shortcuts(self, trigger: str, rule: str) -> Iterator[Shortcut]:
        """The control tokens in a trigger, and those that begin in it and end in its rule."""
        vocabulary = self._vocabulary
        for found in vocabulary.control_pattern.finditer(trigger):
            yield Shortcut(trigger[: found.start()], found[0], vocabulary.controls[found[0]])
        body = re.search(rf"(?m)^{re.escape(rule)} ::= \((\(.*\))\)$", self._ebnf)
        for first, others in _ALTERNATIVE.findall(body[1] if body else ""):
            text = trigger + unescaped(first[1:-1])
            for found in vocabulary.control_pattern.finditer(text):
                if found.start() < len(trigger) < found.end():
                    rest = _PART.sub(self._part, literal(text[found.end() :]) + others)
                    token = vocabulary.controls[found[0]]
                    yield Shortcut(text[: found.start()], found[0], token, rest)

    def _token_dispatch(self, arguments: str) -> str:
        listed = re.search(r",?\s*excludes\s*=\s*\(([\d\s,]*)\)", arguments)
        others = arguments.replace(listed[0], "") if listed else arguments
        triggers = {int(token) for token in re.findall(r"\(\s*(\d+)", others)}
        excluded = self._with_controls(listed[1] if listed else "", triggers)
        if not excluded:
            return f"TokenTagDispatch({arguments})"
        kept = [others.strip(", \n")] * bool(others.strip(", \n"))
        return f"TokenTagDispatch({', '.join([*kept, f'excludes=({excluded})'])})"

    def _with_controls(self, ids: str, triggers: set[int] | None = None) -> str:
        tokens = {*map(int, re.findall(r"\d+", ids)), *self._vocabulary.control_ids}
        return ", ".join(map(str, sorted(tokens - (triggers or set()))))


def _without_surrogates(members: str) -> str:
    if members.startswith("[^"):
        # A dash that was first would now continue the new range.
        return f"[^{_NO_SURROGATES}" + re.sub(r"^-", r"\\-", members[2:])
    ranges = tuple(class_ranges(members[1:-1]))
    kept = encodable(ranges)
    return character_class(kept) if kept and intersect(ranges, (SURROGATES,)) else members


def _regex(arguments: str) -> str:
    """xgrammar's Regex macro, in which a dot takes a line break unless there are flags but no s."""
    pattern, options = re.split(f"({STRING})", arguments, maxsplit=1)[1:]
    line_break = r"\n" if re.search(r'flags\s*=\s*"[^s"]*"', options) else ""
    narrower = {
        ".": f"[^{_NO_SURROGATES}{line_break}]",
        **{rf"\{c.upper()}": rf"[^{_NO_SURROGATES}\{c}]" for c in "dsw"},
        **{rf"[\{c}\{c.swapcase()}]": f"[^{_NO_SURROGATES}]" for c in "dswDSW"},
    }

    def narrow(part: re.Match[str]) -> str:
        is_negated = part[0].startswith("[^")
        return _without_surrogates(part[0]) if is_negated else narrower.get(part[0], part[0])

    pattern = re.sub(rf"{CLASS}|\\.|\.", narrow, unescaped(pattern[1:-1]))
    return f"Regex({literal(pattern)}{options})"
