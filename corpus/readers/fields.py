"""Looks into records: fields by name or dotted path, and the words for what is wrong."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from typing import Any, TypeAlias, TypeGuard

from draftgram.corpus.index.documents import SEPARATOR

Document: TypeAlias = str | list[int]

_JSON_TYPES = {
    type(None): "null",
    bool: "a boolean",
    int: "a number",
    float: "a number",
    str: "a string",
    list: "an array",
    dict: "an object",
}
_ENCODER = json.JSONEncoder(ensure_ascii=False, default=str)
_INDEX = re.compile(r"\[(-?\d+|\*)\]")
_SURROGATE = re.compile("[\ud800-\udfff]")


class BadRecord(ValueError):
    """Says what is wrong with a record; the reader adds where it stands."""


class MissingField(BadRecord):
    """A dotted path leads nowhere."""


def follow(value: Any, path: str) -> Any:
    """The value at a path such as `a.choices.0.text`, where `*` stands for every element.

    A key that is the whole path wins, as flattened tables have such keys.
    """
    if isinstance(value, dict) and path in value:
        return value[path]
    step, _, rest = _INDEX.sub(r".\1", path).lstrip(".").partition(".")
    value = unpacked(value)
    if isinstance(value, list) and step == "*":
        return [follow(element, rest) if rest else element for element in value]
    try:
        found = value[int(step)] if isinstance(value, list) else value[step]
    except (LookupError, TypeError, ValueError):
        if isinstance(value, dict):
            raise MissingField(f"the object has no field {step!r}; {describe(value)}") from None
        raise MissingField(f"{kind(value)} has no field {step!r}") from None
    return follow(found, rest) if rest else found


def first(record: dict[str, Any], keys: Iterable[str]) -> Any:
    """The first of these fields that is not null. Tables fill a row's absent fields with null."""
    for key in keys:
        if key in record and (value := record[key]) is not None:
            return value
    return None


def first_filled(record: dict[str, Any], keys: Iterable[str]) -> Any:
    """The first of these fields that is not empty either."""
    return next(filter(None, map(record.get, keys)), None)


def unpacked(value: Any) -> Any:
    """Databases and tables keep nested JSON as a string. Any other value comes back as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            pass
    return value


def as_object(value: Any) -> dict[str, Any]:
    """The object that a field holds, or an empty one."""
    value = unpacked(value) if isinstance(value, str) else value
    return value if isinstance(value, dict) else {}


def as_list(value: Any) -> list[Any]:
    """Many fields hold one value or a list of them."""
    return value if isinstance(value, list) else [] if value is None else [value]


def objects(value: Any) -> list[dict[str, Any]]:
    return [element for element in as_list(value) if isinstance(element, dict)]


def as_json(value: Any) -> str:
    return _ENCODER.encode(value)


def is_id_list(value: Any) -> TypeGuard[list[Any]]:
    return isinstance(value, list) and bool(value) and isinstance(value[0], int | float)


def token_ids(values: list[Any]) -> list[int]:
    """Checks them. A SEPARATOR is let through."""
    ids = values if set(map(type, values)) <= {int} else list(map(_whole_number, values))
    if min(ids, default=0) < 0:
        for token in ids:
            if token < 0 and token != SEPARATOR:
                raise BadRecord(f"the token id {token} is negative")
    if max(ids, default=0) >= 2**63:
        raise BadRecord("a token id does not fit 64 bits")
    return ids


def text_fault(text: Any) -> str | None:
    """Says why no tokenizer would take `text`, if so."""
    if not isinstance(text, str):
        return f"expected text, not {type(text).__name__}"
    if not text.isascii() and (half := _SURROGATE.search(text)):
        return f"the text holds \\u{ord(half[0]):x}, which is half a surrogate pair"
    return None


def kind(value: Any) -> str:
    return _JSON_TYPES.get(type(value), type(value).__name__)


def describe(record: dict[str, Any]) -> str:
    keys = ", ".join(repr(str(key)[:40]) for key in list(record)[:12])
    return f"its fields are {keys}" if keys else "it is empty"


def _whole_number(value: Any) -> int:
    # Data frames write 7 as 7.0. Past 2**53, a float has lost digits.
    if type(value) is int or (type(value) is float and value.is_integer() and abs(value) < 2**53):
        return int(value)
    shown = value if isinstance(value, float) else kind(value)
    raise BadRecord(f"token ids must be integers, not {shown}")
