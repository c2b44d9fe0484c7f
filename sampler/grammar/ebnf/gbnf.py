"""Respells the forms of llama.cpp's GBNF that xgrammar's EBNF lacks. Lines keep their numbers."""

from __future__ import annotations

import re
import sys

from draftgram.kernels.errors import GrammarError
from draftgram.sampler.grammar.ebnf.syntax import CLASS, STRING
from draftgram.sampler.grammar.regular.ebnf import unused_prefix
from draftgram.sampler.grammar.vocabulary import Vocabulary

_MACROS = "TagDispatch|TokenTagDispatch|ExcludeToken|Token|Regex|Substring"
_SYMBOL = re.compile(
    rf"(?P<blank>\s+|#.*)|(?P<string>{STRING})"
    rf"|(?P<head>(?P<defined>[\w.-]+)(?:{CLASS})?\s*::=)|{CLASS}"
    rf"|(?:{_MACROS})\s*\((?:{STRING}|\((?:{STRING}|[^\"()])*\)|[^\"()])*\)"
    r"|(?P<token>!?<(?:\[(?P<id>\d+)\]|[^>\s]+)>)"
    r"|(?P<name>[\w.-]+)|(?P<count>[*+?]|\{[^{}]*\})|(?P<open>\(=?)|."
)
_ANY_CHARACTER = r"[\u0000-\U0010ffff]"


def from_gbnf(text: str, vocabulary: Vocabulary) -> str:
    """What xgrammar reads already keeps its meaning."""
    symbols = list(_SYMBOL.finditer(text))
    defined = {symbol["defined"] for symbol in symbols if symbol["defined"]}
    prefix = unused_prefix("rule_", text)

    def renamed(name: str) -> str:
        return prefix + name if name in ("true", "false") or name[0].isdigit() else name

    pieces: list[str] = []
    # Where the latest element began, and each group that is still open.
    element, groups = 0, []
    previous = None
    for symbol in symbols:
        kind, piece = symbol.lastgroup, symbol[0]
        if kind == "blank":
            pieces.append(piece)
            continue
        if previous in ("head", "open", "|") and (kind == "head" or piece in ("|", ")")):
            _fill_alternative(pieces)
        if piece[0] in '"[':
            piece = re.sub(r"\\x([0-9a-fA-F]+)|\\.", _within_unicode, piece)
        match kind:
            case "head":
                piece = renamed(symbol["defined"]) + piece[len(symbol["defined"]) :]
            case "name" if piece in defined:
                piece = renamed(piece)
            case "name":
                piece = _with_dots(piece, {name: renamed(name) for name in defined})
            case "string":
                piece = re.sub(r"\\([\[\]-])|(\\.)", r"\1\2", piece)
            case "token":
                token = symbol["id"] or _token_id(piece.lstrip("!"), vocabulary)
                piece = f"{'Exclude' * piece.startswith('!')}Token({token})"
            case "count":
                piece = re.sub(r"^\{\s*,", "{0,", piece)
                if previous == "count":
                    pieces[element], piece = "(" + pieces[element], ")" + piece
            case "open":
                groups.append(len(pieces))
        if kind != "count":
            element = groups.pop() if piece == ")" and groups else len(pieces)
        pieces.append(piece)
        previous = kind or piece
    if previous in ("head", "|"):
        _fill_alternative(pieces)
    return "".join(pieces)


def _within_unicode(escape: re.Match[str]) -> str:
    """xgrammar reads every digit after \\x, and llama.cpp only two."""
    digits = escape[1] or "0"
    return escape[0] if int(digits, 16) <= sys.maxunicode else rf"\u00{digits}"


def _fill_alternative(pieces: list[str]) -> None:
    """Spells out an empty alternative, on the line where it begins."""
    last = next(i for i in reversed(range(len(pieces))) if pieces[i].strip()[:1] not in ("", "#"))
    pieces[last] += ' ""'


def _with_dots(word: str, names: dict[str, str]) -> str:
    """A dot is any character. xgrammar would take it for a part of a rule's name."""
    parts = re.split(r"(\.)", word)
    if not all(part in ("", ".") or part in names for part in parts):
        return word
    return " ".join(_ANY_CHARACTER if part == "." else names[part] for part in parts if part)


def _token_id(text: str, vocabulary: Vocabulary) -> int:
    token = vocabulary.token_id(text)
    if token is None:
        raise GrammarError(f"the vocabulary has no token {text!r}")
    return token
