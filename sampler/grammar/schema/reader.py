"""Reads the keywords of JSON Schema, drafts 4 to 2020-12, as facts."""

from __future__ import annotations

import contextlib
import math
import re
import reprlib
from collections.abc import Iterator
from typing import Any

from draftgram.kernels.errors import GrammarError
from draftgram.sampler.grammar.regular.automaton import Dfa, InexpressibleError
from draftgram.sampler.grammar.regular.patterns import search_language
from draftgram.sampler.grammar.schema.facts import (
    ALL_TYPES,
    NEVER,
    NUMBERS,
    Fact,
    Items,
    Kind,
    Members,
    Node,
    Size,
    node_of,
    one_of_values,
)
from draftgram.sampler.grammar.schema.numerals import Bound
from draftgram.sampler.grammar.schema.references import Document, child
from draftgram.sampler.grammar.schema.string_formats import ENCODING_PATTERNS, read_format

_STRING, _ARRAY, _OBJECT = (frozenset([name]) for name in ("string", "array", "object"))
_TYPES = {name: {name} for name in ALL_TYPES - {"fraction"}} | {"number": set(NUMBERS)}
_SIZED = {"Length": "string", "Items": "array", "Properties": "object"}
_SIZES = {end + unit: name for unit, name in _SIZED.items() for end in ("min", "max")}
_BOUNDS = {"minimum": 1, "maximum": -1, "exclusiveMinimum": 1, "exclusiveMaximum": -1}
_COMBINATORS = {"allOf": Kind.ALL, "anyOf": Kind.ANY, "oneOf": Kind.ONE}
_DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")
_MEMBERS = ("properties", "patternProperties", "additionalProperties", "unevaluatedProperties")
_ITEMS = ("prefixItems", "items", "additionalItems", "unevaluatedItems")
# The keywords that evaluate a value's parts from elsewhere, as "unevaluated..." sees it.
_IN_PLACE = {
    *_COMBINATORS,
    *_DEPENDENCIES,
    "$ref",
    "$dynamicRef",
    "$recursiveRef",
    "if",
    "contains",
}
_UNSUPPORTED = {
    **dict.fromkeys(("$dynamicRef", "$recursiveRef", "extends", "disallow"), ALL_TYPES),
    **dict.fromkeys(("contentEncoding", "contentMediaType", "contentSchema"), _STRING),
    **dict.fromkeys(("formatMinimum", "formatMaximum"), _STRING),
    **dict.fromkeys(("formatExclusiveMinimum", "formatExclusiveMaximum"), _STRING),
    **dict.fromkeys(("contains", "minContains", "maxContains"), _ARRAY),
    "divisibleBy": NUMBERS,
}
# Every string has these encodings and media types.
_ANY_CONTENT = ("binary", "8bit", "text/plain", "application/octet-stream")
# How Zod's pattern for host names begins. Counting that would take too many states, and the format
# keeps names shorter anyway.
_HOSTNAME_LENGTH = r"^(?=.{1,253}\.?$)"
_KEYWORDS = {
    *(*_SIZES, *_BOUNDS, *_MEMBERS, *_ITEMS, *_IN_PLACE, *_UNSUPPORTED),
    *("type", "enum", "const", "multipleOf", "pattern", "format", "uniqueItems", "required"),
    *("propertyNames", "not", "then", "else"),
}
_LOWER_CASE = {keyword.lower() for keyword in _KEYWORDS}


def is_constraint(keyword: str) -> bool:
    """Other keywords are annotations. "min_length" or "anyof" was not meant as one."""
    return re.sub(r"(?<=[a-z])[_-]| ", "", keyword.lower()) in _LOWER_CASE


class Reader:
    """Raises `GrammarError`, with the keyword's pointer, for a malformed schema.

    `nullable` makes OpenAPI's keyword of that name count. To JSON Schema it is an annotation.
    """

    def __init__(self, schema: Any, pointer: str = "", *, nullable: bool = False) -> None:
        self._nullable = nullable
        self.document = Document(schema, pointer)
        self._nodes: dict[str, Node] = {}
        self.root = self._node(pointer)

    def _node(self, pointer: str) -> Node:
        schema = self._get(pointer, "a schema (an object or a boolean)", dict, bool)
        if isinstance(schema, bool):
            return node_of() if schema else NEVER
        if pointer not in self._nodes:
            node = Node(lambda: self._facts(schema, pointer))
            is_root = pointer == self.document.root_pointer
            if self._nullable and schema.get("nullable") is True and not is_root:
                here = child(pointer, "nullable")
                node = node_of(Fact(Kind.ANY, [node, node_of(one_of_values([None], here))], here))
            self._nodes[pointer] = node
        return self._nodes[pointer]

    def _nodes_in(self, pointer: str) -> list[Node]:
        schemas = self._get(pointer, "a list of schemas", list)
        return [self._node(child(pointer, index)) for index in range(len(schemas))]

    def _get(self, pointer: str, wanted: str, *types: type) -> Any:
        value = self.document.values[pointer]
        if type(value) not in types or (type(value) is float and not math.isfinite(value)):
            raise self._wrong(pointer, wanted)
        return value

    def _wrong(self, pointer: str, wanted: str) -> GrammarError:
        value = reprlib.repr(self.document.values[pointer])
        return GrammarError(f"{pointer or 'it'} must be {wanted}, not {value}")

    def _facts(self, schema: dict[str, Any], pointer: str) -> Iterator[Fact]:
        first_member = next((keyword for keyword in schema if keyword in _MEMBERS), None)
        first_item = next((keyword for keyword in schema if keyword in _ITEMS), None)
        hidden = "$ref" in schema and self.document.ref_hides_siblings
        for keyword in ["$ref"] if hidden else schema:
            here = child(pointer, keyword)
            if keyword == first_member:
                yield from self._members(schema, pointer)
            elif keyword == first_item:
                yield from self._items(schema, pointer)
            elif keyword in _KEYWORDS:
                yield from self._keyword(keyword, schema, pointer, here)
            elif keyword == "discriminator":
                yield from _discriminator(schema, here)
            elif is_constraint(keyword):
                yield Fact(Kind.UNENFORCED, ALL_TYPES, here)

    def _keyword(
        self, keyword: str, schema: dict[str, Any], pointer: str, here: str
    ) -> Iterator[Fact]:
        value = schema[keyword]
        match keyword:
            case "type":
                names = value if isinstance(value, list) else [value]
                if not all(isinstance(name, str) and name in _TYPES for name in names):
                    raise self._wrong(here, f"among {', '.join(sorted(_TYPES))}")
                yield Fact(Kind.TYPE, {part for name in names for part in _TYPES[name]}, here)
            case "enum" | "const":
                values = [value] if keyword == "const" else self._get(here, "a list", list)
                try:
                    yield one_of_values(values, here)
                except (OverflowError, ValueError):
                    raise self._wrong(here, "free of NaN and infinity") from None
            case "$ref":
                yield self._reference(pointer, here)
            case "multipleOf":
                if self._get(here, "a number", int, float) <= 0:
                    raise self._wrong(here, "above 0")
                yield Fact(Kind.MULTIPLE, value, here)
            case "pattern":
                pattern, kind = self._get(here, "a string", str), Kind.PATTERN
                if schema.get("format") == "hostname" and pattern.startswith(_HOSTNAME_LENGTH):
                    pattern, kind = pattern.replace(_HOSTNAME_LENGTH, "^", 1), Kind.FORMAT
                language = _language(pattern, here)
                if language is None:
                    yield Fact(Kind.UNENFORCED, _STRING, here)
                else:
                    yield Fact(kind, language, here)
            case "format":
                known, longest = read_format(self._get(here, "a string", str), schema)
                if known is not None and not _is_local_time(schema, known, pointer):
                    yield Fact(Kind.FORMAT, search_language(known), here)
                if longest is not None:
                    size = Fact(Kind.SIZE, Size("string", 0, longest), here)
                    yield Fact(Kind.PREFERRED, size, here)
            case "contentEncoding" if str(value) in ENCODING_PATTERNS:
                yield Fact(Kind.FORMAT, search_language(ENCODING_PATTERNS[value]), here)
            case "contentEncoding" | "contentMediaType" if value in _ANY_CONTENT:
                pass
            case "uniqueItems" if self._get(here, "true or false", bool):
                yield Fact(Kind.UNIQUE, None, here)
            case "required" if value is True:  # Draft 3 put this inside the property.
                yield Fact(Kind.UNENFORCED, ALL_TYPES, here)
            case "required" if value is not False:
                yield self._required(here)
            case "propertyNames":
                yield Fact(Kind.KEYS, self._node(here), here)
            case "not":
                yield Fact(Kind.ALL, [self._node(here).negated(here)], here)
            case "if" if "then" in schema or "else" in schema:
                condition = self._node(here)
                outcomes = []
                for name, case in (("then", condition), ("else", condition.negated(here))):
                    parts = [self._node(child(pointer, name))] if name in schema else []
                    outcomes.append(node_of(Fact(Kind.ALL, [case, *parts], here)))
                yield Fact(Kind.ANY, outcomes, here)
            case _ if keyword in _COMBINATORS:
                yield Fact(_COMBINATORS[keyword], self._nodes_in(here), here)
            case _ if keyword in _DEPENDENCIES:
                for key in self._get(here, "an object", dict):
                    yield self._dependency(key, child(here, key))
            case _ if keyword in _SIZES:
                if self._get(here, "a whole number", int, float) < 0 or value != int(value):
                    raise self._wrong(here, "a whole number, 0 or more")
                low, high = (int(value), None) if keyword.startswith("min") else (0, int(value))
                yield Fact(Kind.SIZE, Size(_SIZES[keyword], low, high), here)
            case _ if keyword in _BOUNDS:
                # In draft 4 "exclusiveMinimum" is a flag on "minimum".
                exclusive = keyword.startswith("exclusive")
                if not (exclusive and isinstance(value, bool)):
                    exclusive |= schema.get(f"exclusive{keyword.title()}") is True
                    limit = self._get(here, "a number", int, float)
                    yield Fact(Kind.BOUND, Bound(limit, _BOUNDS[keyword], exclusive), here)
            case _ if keyword in _UNSUPPORTED:
                yield Fact(Kind.UNENFORCED, _UNSUPPORTED[keyword], here)

    def _reference(self, pointer: str, here: str) -> Fact:
        reference = self._get(here, "a string", str)
        target = self.document.resolve(reference, pointer)
        if target is not None:
            return Fact(Kind.ALL, [self._node(target)], here)
        if reference.startswith("#"):
            raise GrammarError(f"{here} refers to {reference!r}, which the schema does not hold")
        return Fact(Kind.UNENFORCED, ALL_TYPES, here)

    def _required(self, here: str) -> Fact:
        keys = self._get(here, "a list of strings", list)
        if not all(isinstance(key, str) for key in keys):
            raise self._wrong(here, "a list of strings")
        return Fact(Kind.REQUIRED, keys, here)

    def _dependency(self, key: str, here: str) -> Fact:
        if isinstance(self.document.values[here], list):
            consequence = self._required(here)
        else:
            consequence = Fact(Kind.ALL, [self._node(here)], here)
        absent = node_of(Fact(Kind.MEMBERS, Members({key: NEVER})))
        present = node_of(Fact(Kind.TYPE, _OBJECT), Fact(Kind.REQUIRED, [key]), consequence)
        return Fact(Kind.ANY, [absent, present], here)

    def _members(self, schema: dict[str, Any], pointer: str) -> Iterator[Fact]:
        def entries(keyword: str) -> list[tuple[str, str]]:
            here = child(pointer, keyword)
            keys = self._get(here, "an object", dict) if keyword in schema else ()
            return [(key, child(here, key)) for key in keys]

        named = {key: self._node(here) for key, here in entries("properties")}
        patterns, rest_is_known = [], True
        for pattern, here in entries("patternProperties"):
            language = _language(pattern, here)
            if language is None:
                rest_is_known = False
                yield Fact(Kind.UNENFORCED, _OBJECT, here)
            else:
                patterns.append((language, self._node(here), here))
        keyword = "additionalProperties"
        if keyword not in schema:
            keyword = "unevaluatedProperties"
            rest_is_known &= _IN_PLACE.isdisjoint(schema)
        here = child(pointer, keyword)
        rest = self._node(here) if keyword in schema else None
        if rest and rest.facts and not rest_is_known:
            rest = None
            yield Fact(Kind.UNENFORCED, _OBJECT, here)
        yield Fact(Kind.MEMBERS, Members(named, tuple(patterns), rest, declared=True), here)

    def _items(self, schema: dict[str, Any], pointer: str) -> Iterator[Fact]:
        # Before 2020-12 a list in "items" was the prefix, and "additionalItems" the rest.
        first, keyword = "prefixItems", "items"
        if isinstance(schema.get("items"), list):
            if first in schema:
                raise self._wrong(child(pointer, "items"), "one schema beside prefixItems")
            first, keyword = "items", "additionalItems"
        prefix = self._nodes_in(child(pointer, first)) if first in schema else []
        keyword = keyword if keyword in schema else "unevaluatedItems"
        here = child(pointer, keyword)
        rest = self._node(here) if keyword in schema else None
        if rest and keyword == "unevaluatedItems" and not _IN_PLACE.isdisjoint(schema):
            rest = None
            yield Fact(Kind.UNENFORCED, _ARRAY, here)
        yield Fact(Kind.ITEMS, Items(prefix, rest), here)


def _discriminator(schema: dict[str, Any], pointer: str) -> Iterator[Fact]:
    """OpenAPI and Pydantic need a union's tag, even if it has a default and is not required."""
    value = schema["discriminator"]
    key = value.get("propertyName") if isinstance(value, dict) else None
    if isinstance(key, str) and ("oneOf" in schema or "anyOf" in schema):
        yield Fact(Kind.PREFERRED, Fact(Kind.REQUIRED, [key], pointer), pointer)


def _is_local_time(schema: dict[str, Any], known: str, pointer: str) -> bool:
    """Zod calls a time without an offset "time", which that format forbids. Its pattern decides."""
    pattern = schema.get("pattern")
    if schema["format"] not in ("time", "date-time") or not isinstance(pattern, str):
        return False
    with contextlib.suppress(InexpressibleError):
        language = _language(pattern, child(pointer, "pattern"))
        return language is not None and not language & search_language(known)
    return False


def _language(pattern: str, pointer: str) -> Dfa | None:
    try:
        return search_language(pattern)
    except InexpressibleError:
        return None
    except re.error as error:
        raise GrammarError(f"{pointer} is not a regular expression: {error.msg}") from None
