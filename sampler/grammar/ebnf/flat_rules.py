"""A grammar as xgrammar prints it: each rule is a choice of sequences, without groups."""

from __future__ import annotations

import re
from collections import Counter
from typing import NamedTuple

from draftgram.sampler.grammar.ebnf.syntax import CLASS, STRING, class_ranges, unescaped
from draftgram.sampler.grammar.regular.automaton import Ranges, complement
from draftgram.sampler.grammar.regular.ebnf import encodable, repeat

ANY: Ranges = encodable(complement(()))

_ELEMENT = re.compile(
    rf"(?P<text>{STRING}|{CLASS}|[\w.-]+)(?:(?P<star>\*)|\{{(?P<low>\d+), *(?P<high>\d*)\}})?|\|"
)
_MACRO_OR_LOOKAHEAD = re.compile(r"\(=|\w\(")


class Element(NamedTuple):
    """A string, a class or a rule's name, from `low` to `high` times."""

    text: str
    low: int = 1
    high: int | None = 1

    @property
    def is_rule(self) -> bool:
        return self.text[0] not in '"['

    def __str__(self) -> str:
        if (self.low, self.high) == (0, None):
            return self.text + "*"
        return self.text + repeat(self.low, self.high) * ((self.low, self.high) != (1, 1))

    def characters(self) -> list[Ranges]:
        """What a string or a class allows at each place."""
        if self.text[0] == '"':
            return [((ord(c), ord(c)),) for c in unescaped(self.text[1:-1])]
        negated = self.text[1] == "^"
        outside = complement(class_ranges(self.text[1 + negated : -1]))
        return [encodable(outside if negated else complement(outside))]


class FlatRules:
    """A grammar's rules, by their names.

    Attributes:
        bodies: The text of every rule.
        ways: The alternatives of those that have neither a macro nor a lookahead.
        inner: The rules that each refers to, as often as it does.
        uses: How often other rules refer to each.
    """

    def __init__(self, text: str) -> None:
        self.bodies: dict[str, str] = dict(
            re.findall(r"(?m)^([\w.-]+) ::= (.*(?:\n[ )].*)*)", text)
        )
        self.ways: dict[str, list[list[Element]]] = {}
        self.inner: dict[str, list[str]] = {}
        for name, body in self.bodies.items():
            bare = re.sub(rf"{STRING}|{CLASS}", " ", body)
            self.inner[name] = [
                word for word in re.findall(r"[\w.-]+", bare) if word in self.bodies
            ]
            if not _MACRO_OR_LOOKAHEAD.search(bare):
                self.ways[name] = _alternatives(body)
        self.uses = Counter(
            each for name in self.inner for each in self.inner[name] if each != name
        )

    def followers(self, after_root: Ranges) -> dict[str, Ranges]:
        """For each rule, at least the characters that can come right after it."""
        first = {name: () if name in self.ways else ANY for name in self.bodies}
        may_be_empty = self.bodies.keys() - self.ways.keys()
        follow: dict[str, Ranges] = dict.fromkeys(self.bodies, ()) | {"root": after_root}
        follow |= {each: ANY for name in may_be_empty for each in self.inner[name]}

        def start(element: Element) -> tuple[Ranges, bool]:
            if element.is_rule:
                return first[element.text], not element.low or element.text in may_be_empty
            places = element.characters()
            return places[0] if places else (), not element.low or not places

        sequences = [(name, way) for name in self.ways for way in self.ways[name]]
        before = None
        while before != (before := (dict(first), set(may_be_empty), dict(follow))):
            for name, way in sequences:
                # Backwards: how the rest of the alternative can begin, and whether it can be empty.
                rest: Ranges = ()
                is_empty = True
                for element in reversed(way):
                    begins, vanishes = start(element)
                    if element.is_rule:
                        again = begins if element.high != 1 else ()
                        beyond = follow[name] if is_empty else ()
                        follow[element.text] = _union(follow[element.text], again, rest, beyond)
                    rest, is_empty = _union(begins, rest if vanishes else ()), is_empty and vanishes
                first[name] = _union(first[name], rest)
                may_be_empty |= {name} if is_empty else set()
        return follow


def _union(*sets: Ranges) -> Ranges:
    return complement(complement(pair for ranges in sets for pair in ranges))


def _alternatives(body: str) -> list[list[Element]]:
    ways: list[list[Element]] = [[]]
    for found in _ELEMENT.finditer(body):
        if found[0] == "|":
            ways.append([])
        elif found["star"]:
            ways[-1].append(Element(found["text"], 0, None))
        elif found["low"]:
            high = int(found["high"]) if found["high"] else None
            ways[-1].append(Element(found["text"], int(found["low"]), high))
        else:
            ways[-1].append(Element(found["text"]))
    return ways
