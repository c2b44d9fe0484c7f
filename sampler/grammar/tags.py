"""Structural tags: their schemas and patterns become grammars like any other, or are audited."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import xgrammar

from draftgram.kernels.errors import GrammarError
from draftgram.sampler.grammar.ebnf.automata import with_automata
from draftgram.sampler.grammar.ebnf.gbnf import from_gbnf
from draftgram.sampler.grammar.foreign import printable, printed, well_formed
from draftgram.sampler.grammar.formats import JsonStyle
from draftgram.sampler.grammar.regexes import regex_ebnf
from draftgram.sampler.grammar.schema.json_rules import schema_ebnf
from draftgram.sampler.grammar.schema.native_audit import NativeAudit
from draftgram.sampler.grammar.schema.references import Document, child
from draftgram.sampler.grammar.tag_schemas import TagSchemas
from draftgram.sampler.grammar.vocabulary import Vocabulary

_TOKEN_FIELDS = ("token", "exclude_tokens", "trigger_tokens")


def tag_ebnf(
    tag: dict[str, Any],
    style: JsonStyle,
    vocabulary: Vocabulary,
    places: Mapping[int, str] | None = None,
) -> tuple[str, list[str]]:
    """Returns the grammar, and pointers into the tag to what is unenforced.

    `places` is for a tag of tool calls. It gives the pointers to the tools' schemas, by their `id`.
    """
    schemas = TagSchemas(json.dumps(tag), vocabulary.longest_token, for_calls=places is not None)
    parts = _Parts(style, vocabulary, places or {}, schemas)
    if "format" in tag:
        body = parts.visit(tag["format"], "/format")
    else:
        tags = [
            {
                "type": "tag",
                "begin": item["begin"],
                "content": parts.schema({}, item["schema"], f"/structures/{index}/schema", style),
                "end": item["end"],
            }
            for index, item in enumerate(tag["structures"])
        ]
        body = {"type": "triggered_tags", "triggers": tag["triggers"], "tags": tags}
        parts.visit([item[end] for item in tags for end in ("begin", "end")], "/structures")
        parts.visit(tag["triggers"], "/triggers")
    whole = json.dumps({"type": "structural_tag", "format": body})
    text = schemas.put_into(printed(xgrammar.Grammar.from_structural_tag(whole)))
    return well_formed(text, vocabulary), list(dict.fromkeys(parts.unenforced))


class _Parts:
    """Replaces the parts of a tag that xgrammar would read loosely, or only with a tokenizer."""

    def __init__(
        self,
        style: JsonStyle,
        vocabulary: Vocabulary,
        places: Mapping[int, str],
        schemas: TagSchemas,
    ) -> None:
        self.unenforced: list[str] = []
        self._style = style
        self._vocabulary = vocabulary
        self._places = places
        self._schemas = schemas

    def visit(self, value: Any, pointer: str) -> Any:
        match value:
            case list():
                return [self.visit(item, child(pointer, index)) for index, item in enumerate(value)]
            case {"type": "json_schema" | "qwen_xml_parameter"}:
                return self._schema_format(value, pointer)
            case {"type": "regex", "pattern": str(pattern)}:
                return self._regex(pattern, child(pointer, "pattern"))
            case {"type": "grammar", "syntax": "lark", "grammar": str(text)}:
                info = self._vocabulary.tokenizer_info(control_as_text=True)
                return _grammar(printed(xgrammar.Grammar.from_lark(text, tokenizer_info=info)))
            case {"type": "grammar", "grammar": str(text)} if "\0" not in text:
                text = from_gbnf(text, self._vocabulary)
                return value | _grammar(with_automata(text, self._vocabulary, is_whole=False))
            case str() if "\0" in value:  # xgrammar would cut the text off there.
                raise GrammarError(f"{pointer} must be free of NUL characters")
            case dict():
                value = {key: self.visit(item, child(pointer, key)) for key, item in value.items()}
                for key in value.keys() & _TOKEN_FIELDS:
                    value[key] = self._token_ids(value[key], child(pointer, key))
                if value.get("type") == "token_dispatch":
                    value["rules"] = self._token_ids(value.get("rules"), child(pointer, "rules"))
        return value

    def schema(
        self, fields: dict[str, Any], schema: Any, pointer: str, style: JsonStyle
    ) -> dict[str, Any]:
        """`fields` are those of the schema's format, with xgrammar's options for it."""
        notation = fields.get("style", "json")
        if fields.get("type") == "qwen_xml_parameter":
            notation = "qwen_xml"
        any_order = bool(fields.get("any_order"))
        if not any_order and (
            written := self._schemas.write(schema, pointer, notation, style, fields.get("excludes"))
        ):
            self.unenforced += written[1]
            return written[0]
        schema_ebnf(schema, style, pointer, longest_token=1)  # For its errors, which name keywords.
        audit = NativeAudit(Document(schema, pointer), any_order)
        self.unenforced += sorted(set(audit.visit(pointer)))
        return {**fields, "max_whitespace_cnt": style.max_whitespace}

    def _schema_format(self, value: dict[str, Any], pointer: str) -> dict[str, Any]:
        schema = value.get("json_schema")
        here = self._places.get(id(schema), child(pointer, "json_schema"))
        cap = value.get("max_whitespace_cnt")
        cap = self._style.max_whitespace if cap is None else cap
        if type(cap) is not int or not 1 <= cap <= 128:
            raise GrammarError(f"{pointer}/max_whitespace_cnt must be from 1 to 128, not {cap!r}")
        style = JsonStyle(self._style.layout, cap, self._style.extra_keys)
        return self.schema(value, schema, here, style)

    def _regex(self, pattern: str, pointer: str) -> dict[str, Any]:
        try:
            text, is_enforced = regex_ebnf(pattern, self._vocabulary, is_whole=False)
        except GrammarError as error:
            raise GrammarError(f"{pointer}: {error}") from None
        self.unenforced += [] if is_enforced else [pointer]
        return _grammar(text)

    def _token_ids(self, value: Any, pointer: str) -> Any:
        """Looks up the tokens that are given by their text, alone or in lists."""
        if isinstance(value, list):
            return [self._token_ids(item, pointer) for item in value]
        if not isinstance(value, str):
            return value
        if (token := self._vocabulary.token_id(value)) is None:
            raise GrammarError(f"{pointer}: the vocabulary has no token {value!r}")
        return token


def _grammar(ebnf: str) -> dict[str, Any]:
    return {"type": "grammar", "grammar": printable(ebnf)}
