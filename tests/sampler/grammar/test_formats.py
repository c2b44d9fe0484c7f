"""Every format and layout, and the errors of bad requests."""

import datetime
import re
from contextlib import closing
from typing import Literal

import pydantic
import pytest
import xgrammar

import draftgram as dg
from draftgram.sampler.grammar.compiler import GrammarCompiler
from tests.sampler.grammar.tools import BYTES, allows, schema_spec

UNIQUE = {"type": "array", "uniqueItems": True}
POINT = {"type": "object", "properties": {"x": {"type": "integer"}}, "required": ["x"]}


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int = pydantic.Field(ge=1, le=9)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    born: datetime.date | None = None


class Owner(pydantic.BaseModel):
    pet: Cat | Dog = pydantic.Field(discriminator="kind")


def tag(content):
    return {"type": "structural_tag", "format": call(content)}


def call(content):
    return {"type": "tag", "begin": "<f>", "content": content, "end": "</f>"}


def in_json(schema, **fields):
    return {"type": "json_schema", "json_schema": schema, **fields}


def structures(schema):
    structure = {"begin": "<f>", "schema": schema, "end": "</f>"}
    return {"type": "structural_tag", "structures": [structure], "triggers": ["<f"]}


@pytest.fixture(scope="module")
def compiler():
    with closing(GrammarCompiler(BYTES, BYTES.vocab_size, max_whitespace=4)) as compiler:
        yield compiler


@pytest.mark.parametrize(
    ("spec", "good", "bad"),
    [
        ({"type": "json_object"}, '{"a": [1e3, {"b": "\\u00e9\\n"}]}', "[1]"),
        (schema_spec(POINT, name="point", description=None, strict=True), '{"x": 1}', "{}"),
        ({"type": "regex", "regex": r"\d{2}é"}, "42é", "42éé"),
        ({"type": "ebnf", "ebnf": 'root ::= "(" root ")" | ""'}, "(())", "(()"),
        ({"type": "choice", "choice": ['a"\\\n😀', "a.", ""]}, 'a"\\\n😀', "ab"),
        ({"type": "choice", "choice": ["yes", ""]}, "", "ye"),
        (Owner, '{"pet": {"kind": "cat", "lives": 9}}', '{"pet": {"kind": "cat", "lives": 10}}'),
        (schema_spec(Dog), '{"kind":"dog","born":null}', '{"kind":"dog","born":"2023-02-29"}'),
        (tag(in_json(POINT)), '<f>{"x": 1}</f>', '<f>{"x": 1.5}</f>'),
        (tag(in_json({"type": "string"})), '<f>"a"</f>', "<f>a</f>"),
        (xgrammar.StructuralTag(format=call(in_json(POINT))), '<f>{"x": 1}</f>', "<f>{}</f>"),
        (structures(POINT), 'So: <f>{"x": 1}</f> done', "So: <f>{}</f>"),
        (
            tag(in_json(POINT, style="qwen_xml")),
            "<f><parameter=x>1</parameter></f>",
            "<f><parameter=x>a</parameter></f>",
        ),
    ],
)
def test_each_format_allows_its_texts_only(compiler, spec, good, bad):
    grammar = compiler.compile(spec)
    assert isinstance(grammar, dg.Grammar) and grammar.unenforced == ()
    assert allows(grammar, good) and not allows(grammar, bad)


@pytest.mark.parametrize(
    ("spec", "text"),
    [
        ({"type": "json_object"}, '{_"x"_:_[_1_,_{_}_]_}'),
        (tag(in_json({})), '<f>{_"x"_:_[_]_,_"y":1}</f>'),
    ],
)
def test_every_run_of_whitespace_is_capped(compiler, spec, text):
    grammar = compiler.compile(spec)
    assert allows(grammar, text.replace("_", "\n\t  "))
    for gap in re.finditer("_", text):
        stretched = text[: gap.start()] + " " * 5 + text[gap.end() :]
        assert not allows(grammar, stretched.replace("_", ""))


@pytest.mark.parametrize("layout", ["compact", "spaced"])
def test_a_fixed_layout_has_one_spelling(compiler, layout):
    texts = {"compact": '{"c":[1,2],"d":{"e":1}}', "spaced": '{"c": [1, 2], "d": {"e": 1}}'}
    texts["free"] = '{ "c": [1, 2], "d": {"e": 1}}'
    schema = {"properties": {"c": {"const": [1, 2]}}}
    plain = compiler.compile(schema_spec(schema), layout=layout)
    tagged = compiler.compile(tag(in_json(schema)), layout=layout)
    for name, text in texts.items():
        assert allows(plain, text) == allows(tagged, f"<f>{text}</f>") == (name == layout)


def test_extra_keys_can_be_ruled_out_where_the_schema_is_silent(compiler):
    text = '{"x": 1, "y": 2}'
    assert allows(compiler.compile(schema_spec(POINT)), text)
    assert not allows(compiler.compile(schema_spec(POINT), extra_keys=False), text)
    for schema in (POINT | {"additionalProperties": True}, {"type": "object"}):
        assert allows(compiler.compile(schema_spec(schema), extra_keys=False), text)


@pytest.mark.parametrize(
    ("spec", "pointers"),
    [
        (schema_spec({"properties": {"a/b": UNIQUE}}), ["/properties/a~1b/uniqueItems"]),
        (tag(in_json(UNIQUE)), ["/format/content/json_schema/uniqueItems"]),
        (structures(UNIQUE), ["/structures/0/schema/uniqueItems"]),
        (tag(in_json(POINT, any_order=True)), ["/format/content/json_schema/required"]),
        (
            tag(in_json({"properties": {"a": UNIQUE}}, style="qwen_xml")),
            ["/format/content/json_schema/properties/a/uniqueItems"],
        ),
    ],
)
def test_unenforced_keywords_are_named_and_refused_when_strict(compiler, spec, pointers):
    assert list(compiler.compile(spec).unenforced) == pointers
    with pytest.raises(dg.GrammarError, match=f"strict.*{pointers[0]}"):
        compiler.compile(spec | {"strict": True})


def test_openais_own_strict_flag_refuses_too(compiler):
    with pytest.raises(dg.GrammarError, match=r"strict.*/uniqueItems"):
        compiler.compile(schema_spec(UNIQUE, strict=True))


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("json", "a grammar must be a dict"),
        ({}, "type must be one of"),
        ({"type": ["object"]}, "type must be one of"),
        (POINT, "A schema goes in"),
        ({"type": "json_object", "schema": POINT}, "schema is not a field here"),
        ({"type": "json_schema"}, "json_schema must be an object"),
        ({"type": "json_schema", "json_schema": {"name": "a"}}, "json_schema.schema must be"),
        ({"type": "json_schema", "json_schema": POINT}, "json_schema.type is not a field"),
        (schema_spec({}, strict="yes"), "json_schema.strict must be"),
        (schema_spec({}, name=3), "json_schema.name must be"),
        (schema_spec({"enum": {1}}), "json_schema.schema is not JSON data"),
        (schema_spec({"const": "\ud800"}), "json_schema.schema is not JSON data"),
        (schema_spec({"items": {"type": "str"}}), "json_schema.schema: /items/type must be"),
        (schema_spec(False), "json_schema.schema: no value"),
        ({"type": "regex", "regex": 1}, "regex must be a string"),
        ({"type": "regex", "regex": "(a"}, "regex: it is not a regular expression"),
        ({"type": "regex", "regex": r"\ha"}, r"regex: the escape \\h"),
        ({"type": "ebnf", "ebnf": "root ::= missing"}, "ebnf: .*missing"),
        ({"type": "ebnf", "ebnf": 'root ::= a\na ::= a "x"'}, "ebnf: no token"),
        ({"type": "choice", "choice": []}, "choice must be"),
        ({"type": "choice", "choice": "ab"}, "choice must be"),
        ({"type": "structural_tag"}, "format must be"),
        ({"type": "structural_tag", "structures": [{}], "triggers": []}, r"structures\[0\]"),
        (tag({"type": "other"}), "structural_tag: .*other"),
        (tag(in_json({"minimum": "1"})), "/format/content/json_schema/minimum must be"),
    ],
)
def test_a_bad_request_names_its_field_and_fails_alone(compiler, spec, message):
    bad, good = compiler.submit(spec), compiler.submit({"type": "choice", "choice": [message]})
    with pytest.raises(dg.GrammarError, match=message):
        bad.result()
    assert allows(good.result(), message)


def test_a_bad_layout_is_named(compiler):
    with pytest.raises(dg.GrammarError, match="layout must be"):
        compiler.compile({"type": "json_object"}, layout="pretty")
