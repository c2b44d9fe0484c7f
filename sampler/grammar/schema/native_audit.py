"""What xgrammar's own converter leaves unenforced, for the options of a tag that only it has."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from draftgram.sampler.grammar.schema.reader import is_constraint
from draftgram.sampler.grammar.schema.references import Document, child
from draftgram.sampler.grammar.schema.string_formats import read_format

_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
# What xgrammar's own converter enforces beside each type. In its XML styles a string is raw text
# that may be padded with whitespace, so no constraint on a string is certain.
_NATIVE = {
    "integer": _BOUNDS,
    "number": _BOUNDS,
    "array": ("items", "prefixItems", "minItems", "maxItems"),
    "object": ("properties", "required", "additionalProperties"),
}
# It reads the first of these that a schema has, and nothing else in that schema.
_EXCLUSIVE = ("$ref", "const", "enum", "anyOf", "oneOf", "allOf")
_PYTHON_TYPES = {"string": str, "integer": int, "boolean": bool, "null": type(None)}


class NativeAudit:
    """An allow-list for the schemas that only xgrammar's own converter can spell."""

    def __init__(self, document: Document, any_order: bool) -> None:
        self._document = document
        self._any_order = any_order
        self._seen: set[str] = set()

    def visit(self, pointer: str) -> Iterator[str]:
        schema = self._document.values[pointer]
        if not isinstance(schema, dict) or pointer in self._seen:
            return
        self._seen.add(pointer)
        enforced = self._enforced(schema, pointer)
        for keyword in filter(is_constraint, schema):
            here, value = child(pointer, keyword), schema[keyword]
            parts = []
            if keyword == "format" and read_format(str(value), schema)[0] is None:
                continue
            if keyword not in enforced:
                yield here
            elif keyword == "$ref":
                parts = [self._document.root_pointer + value[1:]]
            elif keyword in ("items", "additionalProperties"):
                parts = [here]
            elif keyword == "properties":
                parts = [child(here, key) for key in value]
            elif keyword in ("anyOf", "allOf", "prefixItems"):
                parts = [child(here, index) for index in range(len(value))]
            for part in parts:
                yield from self.visit(part)

    def _enforced(self, schema: dict[str, Any], pointer: str) -> set[str]:
        named = schema.get("type", [])
        types = named if isinstance(named, list) else [named]
        match next((keyword for keyword in _EXCLUSIVE if keyword in schema), None):
            case "$ref":
                target = self._document.root_pointer + schema["$ref"][1:]
                local = self._document.resolve(schema["$ref"], pointer) == target
                return {"$ref"} if local else set()
            case "const" | "enum" as keyword:
                values = schema["enum"] if keyword == "enum" else [schema["const"]]
                allowed = {_PYTHON_TYPES.get(name) for name in types}
                allowed |= {int, float} if "number" in types else set()
                return {keyword, "type"} if {*map(type, values)} <= allowed else {keyword}
            case "anyOf":
                return {"anyOf"}
            case "allOf" if len(schema["allOf"]) == 1:
                return {"allOf"}
            case "oneOf" | "allOf":
                return set()
        if not types and "properties" in schema:
            types = ["object"]
        enforced = {"type", *(keyword for name in types for keyword in _NATIVE.get(name, ()))}
        properties = schema.get("properties", {})
        required = schema.get("required", [])
        if self._any_order or not isinstance(required, list) or set(required) - set(properties):
            enforced.discard("required")
        if "patternProperties" in schema or "propertyNames" in schema:
            enforced -= {"properties", "additionalProperties"}
        if schema.get("additionalProperties", False) is not False:
            enforced.discard("properties")  # An extra key can repeat a named one.
        return enforced
