"""Resolves allOf, anyOf and oneOf, so that a schema is a plain choice among shapes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, TypeAlias

from draftgram.kernels.errors import GrammarError
from draftgram.sampler.grammar.regular.automaton import EVERYTHING, InexpressibleError, of_length
from draftgram.sampler.grammar.schema.facts import (
    ALL_TYPES,
    NEVER,
    Fact,
    Kind,
    Members,
    Node,
    Scalar,
    Size,
)
from draftgram.sampler.grammar.schema.numerals import exact

# The matcher follows all shapes of a value at once, so their number shows in every mask.
_MAX_SHAPES = 64
# How many levels of properties and items are searched for a contradiction.
_PROOF_DEPTH = 3

# Schemas that all apply to one value.
Nodes: TypeAlias = tuple[Node, ...]


class Shape:
    """Facts that all hold, in the schema's order. A finished shape has no combinators."""

    def __init__(self, facts: Iterable[Fact] = ()) -> None:
        self.facts = tuple({id(fact): fact for fact in facts}.values())

    def __and__(self, other: Shape) -> Shape:
        return Shape(self.facts + other.facts)

    def choosing(self, choice: Fact, option: Shape) -> Shape:
        """The option takes the choice's place, which keeps the order of the properties."""
        return Shape(f for fact in self.facts for f in (option.facts if fact is choice else [fact]))

    def of(self, *kinds: Kind) -> list[Fact]:
        return [fact for fact in self.facts if fact.kind in kinds]

    def values(self, kind: Kind) -> list[Any]:
        return [fact.value for fact in self.facts if fact.kind is kind]

    @cached_property
    def types(self) -> frozenset[str]:
        return ALL_TYPES.intersection(*self.values(Kind.TYPE))

    @cached_property
    def wanted_types(self) -> frozenset[str]:
        """A schema that has properties or items but no type is taken to want that container."""
        if self.of(Kind.TYPE, Kind.ONE_VALUE_OF):
            return self.types
        implied = ["array"] * bool(self.of(Kind.ITEMS))
        implied += ["object" for members in self.values(Kind.MEMBERS) if members.declared]
        return frozenset(implied) or self.types

    @cached_property
    def required(self) -> dict[str, None]:
        return {key: None for keys in self.values(Kind.REQUIRED) for key in keys}

    @cached_property
    def scalars(self) -> list[Scalar] | None:
        """All the values of a shape that lists them."""
        lists = self.values(Kind.ONE_VALUE_OF)
        return [value for value in min(lists, key=len) if self.admits(value)] if lists else None

    def sizes(self, name: str) -> list[Fact]:
        return [fact for fact in self.of(Kind.SIZE) if fact.value.type == name]

    def size(self, name: str) -> Size:
        sizes = [fact.value for fact in self.sizes(name)]
        high = min((size.high for size in sizes if size.high is not None), default=None)
        return Size(name, max((size.low for size in sizes), default=0), high)

    def admits(self, scalar: Scalar) -> bool:
        """Exact, but for `format` and the unenforced keywords, which it ignores."""
        name, value = scalar
        if (
            name not in self.types
            or any(scalar not in listed for listed in self.values(Kind.ONE_VALUE_OF))
            or any(scalar in listed for listed in self.values(Kind.NO_VALUE_OF))
        ):
            return False
        if name == "string":
            _, low, high = self.size(name)
            fits = low <= len(value) and (high is None or len(value) <= high)
            return fits and all(pattern.matches(value) for pattern in self.values(Kind.PATTERN))
        if name in ("integer", "fraction"):
            divides = all(exact(value) % exact(by) == 0 for by in self.values(Kind.MULTIPLE))
            return divides and all(bound.admits(value) for bound in self.values(Kind.BOUND))
        return True

    def named_keys(self) -> list[str]:
        """In order of first mention. A `properties` that only refines a longer one has no say."""
        members = self.values(Kind.MEMBERS)
        declared = [each.named.keys() for each in members if each.declared]
        leading = [keys for keys in declared if not any(keys < other for other in declared)]
        lists = [*leading, self.required, *(each.named for each in members)]
        return list(dict.fromkeys(key for keys in lists for key in keys))

    def member(self, key: str) -> Nodes:
        nodes = []
        for members in self.values(Kind.MEMBERS):
            found = [node for pattern, node, _ in members.patterns if pattern.matches(key)]
            if key in members.named:
                found.insert(0, members.named[key])
            nodes += found or ([members.rest] if members.rest else [])
        return tuple(nodes)

    def item(self, index: int) -> Nodes:
        nodes = (
            items.prefix[index] if index < len(items.prefix) else items.rest
            for items in self.values(Kind.ITEMS)
        )
        return tuple(node for node in nodes if node)


class Resolver:
    """The shapes of a schema hold invalid values only through UNENFORCED facts."""

    def __init__(self) -> None:
        self._resolved: dict[tuple[Node, bool], list[Shape]] = {}
        self._open: set[tuple[Node, bool]] = set()
        self._impossible: dict[tuple[Nodes, int], bool] = {}

    def shapes(self, nodes: Nodes, *, loose: bool = False) -> list[Shape]:
        """`loose` is for proofs: it misses no valid value, but reads oneOf as anyOf."""
        return self._conjoin([Fact(Kind.ALL, nodes)], loose)

    def _node_shapes(self, node: Node, pointer: str, loose: bool) -> list[Shape]:
        key = node, loose
        if key not in self._resolved:
            if key in self._open:
                raise _circular(pointer)
            self._open.add(key)
            self._resolved[key] = self._conjoin(node.facts, loose)
            self._open.remove(key)
        return self._resolved[key]

    def _conjoin(self, facts: Iterable[Fact], loose: bool) -> list[Shape]:
        flat = Shape(
            fact.value if fact.kind is Kind.PREFERRED and not loose else fact
            for fact in _flatten(facts, (), set())
        )
        shapes = self._product([flat], [Shape()], loose)
        for choice in flat.of(Kind.ANY, Kind.ONE):
            branches = [self._node_shapes(node, choice.pointer, loose) for node in choice.value]
            options = [shape for branch in branches for shape in branch]
            unenforced = [Shape([Fact(Kind.UNENFORCED, ALL_TYPES, choice.pointer)])]
            if choice.kind is Kind.ONE and not loose:
                if (exclusive := self._exactly_one(shapes, branches, choice)) is not None:
                    shapes = exclusive
                    continue
                shapes = self._product(shapes, unenforced, loose)
            try:
                shapes = self._product(shapes, options, loose, choice)
            except InexpressibleError:
                shapes = self._product(shapes, unenforced, loose, choice)
        return shapes

    def _product(
        self, left: list[Shape], right: list[Shape], loose: bool, choice: Fact | None = None
    ) -> list[Shape]:
        shapes = []
        for first in left:
            for second in right:
                both = first.choosing(choice, second) if choice else first & second
                if self._possible(both, 0 if loose else _PROOF_DEPTH):
                    shapes.append(both)
            if len(shapes) > max(_MAX_SHAPES, len(left), len(right)):
                raise InexpressibleError
        return shapes

    def _exactly_one(
        self, base: list[Shape], branches: list[list[Shape]], choice: Fact
    ) -> list[Shape] | None:
        """Takes from each branch the other branches, unless they provably share no value."""
        try:
            branches = [self._product(base, branch, False, choice) for branch in branches]
            rivals = [
                self._product(base, self._node_shapes(node, choice.pointer, True), True, choice)
                for node in choice.value
            ]
        except InexpressibleError:
            return None
        tags = {shape: self._tags(shape) for branch in branches + rivals for shape in branch}

        def overlap(one: Shape, other: Shape) -> bool:
            if any(tags[one][k].isdisjoint(tags[other][k]) for k in tags[one] if k in tags[other]):
                return False
            return self._possible(one & other, _PROOF_DEPTH)

        overlaps = {
            shape: [
                (node, met)
                for node, rival in zip(choice.value, rivals, strict=True)
                if rival is not own and (met := [other for other in rival if overlap(shape, other)])
            ]
            for branch, own in zip(branches, rivals, strict=True)
            for shape in branch
        }
        for in_part in (False, True):
            with contextlib.suppress(InexpressibleError):
                return self._without_rivals(overlaps, choice.pointer, in_part)
        return None

    def _without_rivals(
        self, overlaps: dict[Shape, list[tuple[Node, list[Shape]]]], blame: str, in_part: bool
    ) -> list[Shape]:
        """With `in_part`, objects also lose some values that are in no other branch."""
        result: list[Shape] = []
        for shape, rivals in overlaps.items():
            parts = [shape]
            for node, met in rivals:
                parts = self._product(parts, self._outside(shape, node, met, blame, in_part), False)
            result += parts
            given_up = (fact.pointer for part in parts for fact in part.of(Kind.UNENFORCED))
            too_many = len(result) > _MAX_SHAPES + len(overlaps)
            if blame in given_up or too_many or (in_part and not parts):
                raise InexpressibleError
        return result

    def _outside(
        self, shape: Shape, rival: Node, met: list[Shape], blame: str, in_part: bool
    ) -> list[Shape]:
        """Ways for the shape to break a rival, of whose shapes it overlaps those in `met`."""
        is_object = "object" in shape.types and bool(shape.of(Kind.MEMBERS, Kind.REQUIRED))
        if is_object and not in_part and not rival.can_be_negated:
            raise InexpressibleError
        if is_object and in_part:
            # It loses least to go without a key that the rival needs and the shape does not name.
            needed = [key for key in met[0].required if all(key in other.required for other in met)]
            for key in (key for key in needed if key not in shape.named_keys()):
                absent = Fact(Kind.MEMBERS, Members({key: NEVER}))
                return [Shape([Fact(Kind.TYPE, {"object"}), absent])]
        return self.shapes((rival.negated(blame, in_part=in_part and is_object),))

    def _tags(self, shape: Shape) -> dict[str | None, set[Scalar]]:
        """The few values that the shape, or a required key, can have: a quick proof for unions."""
        if shape.scalars is not None:
            return {None: set(shape.scalars)}
        tags: dict[str | None, set[Scalar]] = {}
        for key in shape.required if shape.types == {"object"} else ():
            lists = [part.scalars for part in self.shapes(shape.member(key), loose=True)]
            if None not in lists:
                tags[key] = {value for values in lists for value in values or ()}
        return tags

    def _possible(self, shape: Shape, depth: int) -> bool:
        """False only where the shape certainly has no value."""
        if shape.scalars is not None:
            return bool(shape.scalars)
        return any(self._possible_as(name, shape, depth) for name in sorted(shape.types))

    def _possible_as(self, name: str, shape: Shape, depth: int) -> bool:
        _, low, high = shape.size(name)
        if high is not None and max(low, len(shape.required) * (name == "object")) > high:
            return False
        match name:
            case "null":
                return shape.admits((name, None))
            case "boolean":
                return shape.admits((name, True)) or shape.admits((name, False))
            case "integer" | "fraction":
                bounds = shape.values(Kind.BOUND)
                opposed = [(a, b) for a in bounds for b in bounds if a.side > b.side]
                return all(a.admits(b.value) and b.admits(a.value) for a, b in opposed)
            case "string" if patterns := shape.values(Kind.PATTERN):
                language = EVERYTHING
                with contextlib.suppress(InexpressibleError):
                    for pattern in patterns:
                        language &= pattern
                    if max(low, high or 0) <= 64:
                        language &= of_length(low, high)
                return bool(language)
            case "array" if depth:
                parts = [shape.item(index) for index in range(min(low, 16))]
                return not any(self._is_impossible(part, depth - 1) for part in parts)
            case "object" if depth:
                parts = [shape.member(key) for key in shape.required]
                return not any(self._is_impossible(part, depth - 1) for part in parts)
        return True

    def _is_impossible(self, nodes: Nodes, depth: int) -> bool:
        if (nodes, depth) not in self._impossible:
            shapes = self.shapes(nodes, loose=True)
            self._impossible[nodes, depth] = not any(self._possible(s, depth) for s in shapes)
        return self._impossible[nodes, depth]


def _flatten(facts: Iterable[Fact], path: Nodes, done: set[Node]) -> Iterator[Fact]:
    for fact in facts:
        if fact.kind is not Kind.ALL:
            yield fact
            continue
        for node in fact.value:
            if node in path:
                raise _circular(fact.pointer)
            if node not in done:
                done.add(node)
                yield from _flatten(node.facts, (*path, node), done)


def _circular(pointer: str) -> GrammarError:
    return GrammarError(f"{pointer} leads back to itself without entering a property or an item")
