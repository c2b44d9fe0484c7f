"""The rules for a schema's values, apart from how a notation spells them."""

from __future__ import annotations

import functools
import math
import operator
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from typing import ClassVar

from draftgram.sampler.grammar.regular.automaton import (
    EVERYTHING,
    NOTHING,
    Dfa,
    InexpressibleError,
    any_of,
)
from draftgram.sampler.grammar.regular.ebnf import Rules, Symbol
from draftgram.sampler.grammar.schema.entry_rules import (
    Entry,
    EntryRules,
    Order,
    Others,
    call_orders,
)
from draftgram.sampler.grammar.schema.facts import NEVER, NUMBERS, Kind, Node, Scalar
from draftgram.sampler.grammar.schema.scalar_rules import ScalarRules
from draftgram.sampler.grammar.schema.shapes import Nodes, Resolver, Shape

_WORDS: list[Scalar] = [("null", None), ("boolean", True), ("boolean", False)]
_MAX_KEY_CLASSES = 32
_MAX_COUNTING_RULES = 4096
# The choices of a next item, over all subsets. Ten values can then come in any order.
_MAX_SET_CHOICES = 5120


class Workspace:
    """What all the schemas of one grammar share.

    Args:
        longest_token: Of the vocabulary. It bears on the masks' speed, not on the texts allowed.
        for_calls: Whether the values are tools' arguments, which may be written in more ways.
    """

    def __init__(self, longest_token: int, *, for_calls: bool = False) -> None:
        self.longest_token = longest_token
        self.for_calls = for_calls
        self.rules = Rules()
        self.resolver = Resolver()
        self.unenforced: set[str] = set()
        self.pending: deque[Callable[[], None]] = deque()

    def finish(self) -> list[str]:
        """Writes the pending rules. Returns what they and those since the last call left out."""
        while self.pending:
            self.pending.popleft()()
        pointers = sorted(self.unenforced)
        self.unenforced.clear()
        return pointers


class ValueRules(ABC):
    """A notation's subclass sets `_scalars`, `_objects` and `_arrays`."""

    SORTS_KEYS: ClassVar[bool] = False
    """Whether the notation's chat templates sort an object's keys."""

    _scalars: ScalarRules
    _objects: EntryRules
    _arrays: EntryRules

    def __init__(self, workspace: Workspace, extra_keys: bool) -> None:
        self._workspace = workspace
        self._rules = workspace.rules
        self._resolver = workspace.resolver
        self._unenforced = workspace.unenforced
        self._extra_keys = extra_keys
        self._values: dict[Nodes, int] = {}

    @abstractmethod
    def _spellings(self, scalar: Scalar, shape: Shape) -> list[Symbol]:
        """The ways to write a value that the shape lists."""

    @abstractmethod
    def _member(self, key: str, value: int) -> list[Symbol]:
        """An object's entry."""

    @abstractmethod
    def _other_member(self, keys: Dfa, named: list[str], value: int) -> list[Symbol] | None:
        """An entry with any of the keys but the named ones, or None if there is no such key."""

    def _item(self, value: int) -> int:
        """An array's entry."""
        return value

    def _framed(self, type_name: str, rule: int) -> int:
        """A number, string, array or object, with whatever the notation puts around it."""
        return rule

    def value(self, nodes: Nodes) -> int:
        """The rule is complete once the workspace has finished, so that schemas can recur."""
        nodes = tuple(dict.fromkeys(_behind_references(node) for node in nodes if node.facts))
        if nodes not in self._values:
            self._values[nodes] = rule = self._rules.new()
            self._workspace.pending.append(functools.partial(self._write_value, rule, nodes))
        return self._values[nodes]

    def _write_value(self, rule: int, nodes: Nodes) -> None:
        shapes = self._resolver.shapes(nodes)
        for choice in dict.fromkeys(c for shape in shapes for c in self._choices(shape)):
            self._rules.add(rule, choice)

    def _report(self, shape: Shape, types: frozenset[str]) -> None:
        self._unenforced.update(f.pointer for f in shape.of(Kind.UNENFORCED) if f.value & types)

    def _listed(self, shape: Shape, scalars: list[Scalar]) -> list[Scalar]:
        self._report(shape, frozenset(name for name, _ in scalars))
        formats = shape.values(Kind.FORMAT)
        return [
            (name, value)
            for name, value in scalars
            if name != "string" or all(language.matches(value) for language in formats)
        ]

    def _choices(self, shape: Shape) -> list[Symbol]:
        if shape.scalars is not None:
            listed = self._listed(shape, shape.scalars)
            return [way for scalar in listed for way in self._spellings(scalar, shape)]
        types = shape.wanted_types
        self._report(shape, types)
        words = [word for word in _WORDS if word[0] in types and shape.admits(word)]
        choices = [way for word in words for way in self._spellings(word, shape)]
        if types & NUMBERS:
            number = self._scalars.number(shape, types, exponents=self._workspace.for_calls)
            choices.append(self._framed("integer", number))
        if "string" in types:
            choices.append(self._framed("string", self._scalars.string(shape)))
        for name in ("array", "object"):
            if name in types:
                choices += [self._framed(name, rule) for rule in self.containers(name, shape)]
        return choices

    def containers(self, type_name: str, shape: Shape) -> list[int]:
        """The ways to write the shape's arrays, or its objects."""
        return [self._array(shape) if type_name == "array" else self._object(shape)]

    def _array(self, shape: Shape) -> int:
        _, low, high = shape.size("array")
        if high is not None and low > high:
            return self._rules.shared()
        if shape.of(Kind.UNIQUE) and (high is None or high > 1):
            if (rule := self._set(shape, low, high)) is not None:
                return rule
            self._unenforced.update(fact.pointer for fact in shape.of(Kind.UNIQUE))
        # The first item has no comma before it, so it is always spelt out.
        spelt = max([1, *(len(items.prefix) for items in shape.values(Kind.ITEMS))])
        spelt = spelt if high is None else min(spelt, high)
        *first, rest = (self._item(self.value(shape.item(index))) for index in range(spelt + 1))
        return self._arrays.listed(first, rest, low, high)

    def _set(self, shape: Shape, low: int, high: int | None) -> int | None:
        """An array without repeats, or None unless the schema lists the values of its items."""
        if any(items.prefix for items in shape.values(Kind.ITEMS)):
            return None
        rules = self._rules
        ways: dict[Scalar, list[Symbol]] = {}
        for part in self._resolver.shapes(shape.item(0)):
            scalars = part.scalars
            if scalars is None and part.types <= {"null", "boolean"}:
                scalars = list(filter(part.admits, _WORDS))
            if scalars is None:
                return None
            for scalar in self._listed(part, scalars):
                ways.setdefault(scalar, []).extend(self._spellings(scalar, part))
        values = (rules.shared(*([way, rules.empty] for way in each)) for each in ways.values())
        items = tuple(Entry((self._item(value),), required=False) for value in values)
        count = len(items)
        most = count if high is None else min(high, count)
        choices = (math.comb(count, used) * (count - used) for used in range(min(most, 12)))
        order: Order = (items,)
        if sum(choices) > _MAX_SET_CHOICES:
            if count * max(low, most % count) > _MAX_COUNTING_RULES:
                return None
            order = tuple((item,) for item in items)
        return self._arrays.chosen([order], None, low, most if most < count else None)

    def _object(self, shape: Shape) -> int:
        keys = shape.named_keys()
        names = self._key_language(shape)
        entries: dict[str, Entry] = {}
        for key in keys:
            nodes = shape.member(key) if names.matches(key) else (NEVER,)
            if NEVER not in nodes or key in shape.required:
                member = self._member(key, self.value(nodes))
                entries[key] = Entry(tuple(member), key in shape.required)
        other = self._other_entry(shape, keys, names)

        _, low, high = shape.size("object")
        if other is None and high is not None and high >= len(entries):
            high = None
        if low <= len(shape.required):
            low = 0
        if len(entries) * min(len(entries), max(low, high or 0)) > _MAX_COUNTING_RULES:
            self._unenforced.update(fact.pointer for fact in shape.sizes("object"))
            low, high = 0, None
        if other is not None and low > len(shape.required) + 1:
            # The model may write the same extra key twice.
            self._unenforced.update(f.pointer for f in shape.sizes("object") if f.value.low >= low)
        if high is not None and max(low, len(shape.required)) > high:
            return self._rules.shared()
        if self._workspace.for_calls:
            orders = call_orders(entries, list(shape.required), self.SORTS_KEYS)
            others = Others.ANYWHERE if self.SORTS_KEYS else Others.AFTER_REQUIRED
            return self._objects.chosen(orders, other, low, high, others)
        return self._objects.chosen([tuple((e,) for e in entries.values())], other, low, high)

    def _key_language(self, shape: Shape) -> Dfa:
        facts = shape.of(Kind.KEYS)
        languages = []
        for part in self._resolver.shapes(tuple(fact.value for fact in facts)):
            if part.scalars is not None:
                listed = self._listed(part, part.scalars)
                languages.append(any_of(value for name, value in listed if name == "string"))
            elif "string" in part.types:
                self._report(part, frozenset(["string"]))
                languages.append(self._scalars.language(part))
        try:
            return functools.reduce(operator.or_, languages, NOTHING)
        except InexpressibleError:
            self._unenforced.update(fact.pointer for fact in facts)
            return EVERYTHING

    def _other_entry(self, shape: Shape, keys: list[str], names: Dfa) -> int | None:
        """An entry whose key the schema does not name, or None if there can be none."""
        facts = shape.of(Kind.MEMBERS)
        if any(fact.value.rest is NEVER and not fact.value.patterns for fact in facts):
            return None
        declared = [fact.value for fact in facts if fact.value.declared]
        silent = not any(members.rest or members.patterns for members in declared)
        if not self._extra_keys and silent and any(members.named for members in declared):
            return None
        try:
            classes: list[tuple[Dfa, Nodes]] = [(names, ())]
            for fact in facts:
                classes = [
                    (part, nodes + more)
                    for language, nodes in classes
                    for part, more in _split(language, fact.value.patterns, fact.value.rest)
                    if NEVER not in more
                ]
                if len(classes) > _MAX_KEY_CLASSES:
                    raise InexpressibleError
            members = [self._other_member(part, keys, self.value(n)) for part, n in classes]
        except InexpressibleError:
            self._unenforced.update(fact.pointer for fact in shape.of(Kind.KEYS))
            self._unenforced.update(fact.pointer for fact in facts if fact.value.rest)
            self._unenforced.update(here for fact in facts for _, _, here in fact.value.patterns)
            members = [self._other_member(EVERYTHING, keys, self.value(()))]
        alternatives = [member for member in members if member is not None]
        return self._rules.shared(*alternatives) if alternatives else None


def _split(
    keys: Dfa, patterns: tuple[tuple[Dfa, Node, str], ...], rest: Node | None
) -> list[tuple[Dfa, Nodes]]:
    """Divides keys by the patterns that they match, and gives each class its value's schemas."""
    classes: list[tuple[Dfa, Nodes]] = [(keys, ())]
    for pattern, node, _ in patterns:
        inside = [(language & pattern, (*nodes, node)) for language, nodes in classes]
        outside = [(language & ~pattern, nodes) for language, nodes in classes]
        classes = [(language, nodes) for language, nodes in inside + outside if language]
        if len(classes) > _MAX_KEY_CLASSES:
            raise InexpressibleError
    return [(language, nodes or ((rest,) if rest else ())) for language, nodes in classes]


def _behind_references(node: Node) -> Node:
    """All references to one definition then share its rules."""
    seen = {node}
    while len(node.facts) == 1 and node.facts[0].kind is Kind.ALL:
        targets = node.facts[0].value
        if len(targets) != 1 or targets[0] in seen:
            break
        node = targets[0]
        seen.add(node)
    return node
