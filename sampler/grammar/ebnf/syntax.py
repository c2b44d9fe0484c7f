"""The strings and character classes of xgrammar's EBNF, for the modules that read it."""

from __future__ import annotations

import re
from collections.abc import Iterator

STRING = r'"(?:\\.|[^"\\])*"'
CLASS = r"\[(?:\\.|[^\]\\])*\]"

_CHARACTER = r"\\x[0-9a-fA-F]+|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|."
_LETTERS = dict(zip("abfnrtv0e", "\a\b\f\n\r\t\v\0\x1b", strict=True))


def class_ranges(members: str) -> Iterator[tuple[int, int]]:
    for first, last in re.findall(rf"({_CHARACTER})(?:-({_CHARACTER}))?", members):
        yield ord(unescaped(first)), ord(unescaped(last or first))


def unescaped(text: str) -> str:
    def character(match: re.Match[str]) -> str:
        escape = match[0]
        if len(escape) > 2:
            return chr(int(escape[2:], 16))
        return _LETTERS.get(escape[1], escape[1]) if len(escape) == 2 else escape

    return re.sub(_CHARACTER, character, text) if "\\" in text else text
