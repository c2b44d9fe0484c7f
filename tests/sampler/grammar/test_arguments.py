"""In every family, the masks let valid arguments through and stop the others."""

import itertools
import os
import random

import numpy as np
import pytest
import xgrammar
from xgrammar.builtin_structural_tag import _structural_tag_registry

import draftgram as dg
from draftgram.sampler.grammar.vocabulary import Vocabulary
from tests.sampler.grammar import arguments as a
from tests.sampler.grammar.notations import CALLS, M3, call, readings
from tests.sampler.grammar.tools import allows, allows_tokens, compiled, longest_tokens

ROUNDS = int(os.environ.get("DRAFTGRAM_TEST_ROUNDS", "4"))
FORCED = {"tool_choice": {"type": "function", "function": {"name": "f0"}}}
# Tokens that end a string, nearly end it, or reach across its end.
ENDS = [
    "</parameter>",
    "\n</parameter>",
    "</arg_value>",
    "</arg_key>",
    "</cofl:value>",
    '<|"|>',
    M3,
]
ENDS += [f"</\uff5cDSML\uff5c{gap}parameter>" for gap in ("", " ")] + ["<|close|>argument<|sep|>"]
ENDS += ['"', '">', '":', '",', '"}', ">", ">\n", ":", ",", "}", "]", "</", "\n", "\n\n", "\n<"]
ENDS += ["a<", "a</", "ab", "abc", 'b"', "b>", "b:", "ount", 'unt"', "parameter>", "é", "x" * 8]
ENDS += [f"{key}:" for key in a.KEYS]
PIECES = (*(bytes([byte]) for byte in range(256)), b"<end>", *(end.encode() for end in ENDS))
VOCABULARY = Vocabulary(PIECES, frozenset([256]), (256,))
CLOSING = (b'"', b"}", b"]", b"/", b'<|"|>')
WEIGHTS = [150 if piece in CLOSING else 20 if i > 256 else 1 for i, piece in enumerate(PIECES)]
XML = ["qwen_3_coder", "glm_4_7", "deepseek_v3_2", "minimax_m3", "gemma_4"]


def takes(grammar, text):
    return allows_tokens(grammar, longest_tokens(VOCABULARY, text))


def one_argument(family, schema, **fields):
    parameters = {"type": "object", "properties": {"x": schema}, "required": ["x"]}
    return compiled(a.request(family, [parameters], **FORCED, **fields), VOCABULARY)


def a_walk(grammar, before, rng):
    """A text that the masks allow, or None if it does not end soon."""
    matcher, text = xgrammar.GrammarMatcher(grammar.compiled), before.encode()
    assert matcher.accept_string(before)
    mask = xgrammar.allocate_token_bitmask(1, len(PIECES))
    for _ in range(500):
        if matcher.is_completed():
            return text.decode()
        matcher.fill_next_token_bitmask(mask)
        bits = np.unpackbits(mask.numpy().view(np.uint8), bitorder="little")
        allowed = np.flatnonzero(bits[: len(PIECES)]).tolist()
        token = rng.choices(allowed, [WEIGHTS[token] for token in allowed])[0]
        assert matcher.accept_token(token)
        text += PIECES[token]
    return None


def test_every_family_has_a_reference():
    assert CALLS.keys() == _structural_tag_registry.keys()


@pytest.mark.parametrize("family", CALLS)
def test_no_valid_call_is_masked_and_no_invalid_one_passes(family):
    rng, stopped, walked = random.Random(family), 0, 0
    for _ in range(ROUNDS):
        schema = a.an_object_schema(rng)
        grammar = compiled(a.request(family, [schema], **FORCED), VOCABULARY)
        assert not grammar.unenforced or family == "minimax_m3"
        for _ in range(8):
            valid = a.a_valid_value(rng, schema, extra_keys=family != "minimax_m3")
            for arguments in (valid, a.changed(rng, valid), a.changed(rng, valid)):
                if not isinstance(arguments, dict):
                    continue
                text = call(family, arguments)
                if not any(a.is_valid(schema, each) for each in readings(family, text)):
                    assert not takes(grammar, text), (schema, text)
                    stopped += 1
                elif arguments is valid:
                    assert takes(grammar, text), (schema, text)
        for _ in range(0 if grammar.unenforced else 6):
            if text := a_walk(grammar, CALLS[family][0], rng):
                assert any(a.is_valid(schema, each) for each in readings(family, text)), text
                walked += 1
    assert stopped and walked


@pytest.mark.parametrize("family", XML)
@pytest.mark.parametrize("limit", [20, 150])
def test_a_raw_string_is_counted_exactly_and_stops_at_its_end(family, limit):
    grammar = one_argument(family, {"type": "string", "minLength": 1, "maxLength": limit})
    assert grammar.unenforced == ()
    for filler in ("ab\n", "<", '</para<|"]<]mini</arg_v</\uff5cDSML '):
        text = (filler * limit)[: limit - 1] + "."
        assert takes(grammar, call(family, {"x": text}))
        assert not takes(grammar, call(family, {"x": text + "."}))
    assert not takes(grammar, call(family, {"x": ""}))
    end = next(end for end in ENDS if end in call(family, {"x": "a"}) and "key" not in end)
    assert not takes(grammar, call(family, {"x": f"a{end}b"}))


@pytest.mark.parametrize("item", [{}, {"maxLength": 60}])
def test_json_inside_markup_does_not_hold_the_closing_tag(item):
    grammar = one_argument("minimax", {"type": "array", "items": item})
    assert takes(grammar, call("minimax", {"x": ["</parameter", {"</parameter": 1}]}))
    for value in ("</parameter>", {"</parameter>": 1}):
        assert not takes(grammar, call("minimax", {"x": [value]}))


@pytest.mark.parametrize("family", XML)
def test_what_cannot_be_enforced_is_allowed_and_listed(family):
    twice = {"type": "string", "pattern": r"^(.)\1$"}
    grammar = one_argument(family, twice)
    assert grammar.unenforced == ("/tools/0/function/parameters/properties/x/pattern",)
    assert takes(grammar, call(family, {"x": "aa"}))
    with pytest.raises(dg.GrammarError, match="strict"):
        one_argument(family, twice, strict=True)


@pytest.mark.parametrize("family", ["qwen_3", *XML])
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "string", "pattern": "^ftp:"}, ["ftp://a/b"], ["a ftp:"]),
        ({"type": "string", "pattern": r"^\p{Lu}\p{L}*$"}, ["Łoś"], ["łoś"]),
        ({"type": "string", "pattern": r"^(?!0)\d+$"}, ["10"], ["01"]),
        ({"type": "array", "minItems": 1}, [[1, "a"]], [[]]),
        ({"type": "array", "items": {"type": "string", "maxLength": 4}}, [['a\n"b']], [["abcde"]]),
        ({"type": "integer", "minimum": 0, "maximum": 2**64 - 1}, [2**64 - 1], [2**64]),
    ],
)
def test_markup_enforces_what_json_does(family, schema, good, bad):
    grammar = one_argument(family, schema)
    assert not grammar.unenforced or (family == "minimax_m3" and good == [[1, "a"]])
    assert [x for x in good + bad if takes(grammar, call(family, {"x": x}))] == good


@pytest.mark.parametrize("family", CALLS)
@pytest.mark.parametrize("properties", [{}, {"optional": {"type": "string"}}])
def test_a_call_may_have_no_arguments(family, properties):
    grammar = compiled(a.request(family, [{"properties": properties}], **FORCED))
    assert allows(grammar, call(family, {}))


@pytest.mark.parametrize(
    "bounds",
    [
        {"minimum": 0},
        {"minimum": 1e-05, "maximum": 1},
        {"exclusiveMinimum": 1e-05, "exclusiveMaximum": 2.5e22},
        {"minimum": -2.5e-05, "exclusiveMaximum": 0},
        {"exclusiveMinimum": -100, "maximum": -2.5},
        {"minimum": 2e-05, "maximum": 3e-05},
    ],
)
def test_a_bounded_argument_may_have_an_exponent(bounds):
    schema = {"type": "number", **bounds}
    grammar = one_argument("glm_4_7", schema)
    digits = ("1", "1.00000000000000000000001", "2.4", "2.5", "2.51", "9.99")
    for parts in itertools.product(("", "-"), digits, "e", ("-06", "-5", "0", "1", "2", "+22")):
        number = "".join(parts)
        is_allowed = takes(grammar, call("glm_4_7", {"x": number}))
        is_valid = a.is_valid(schema, float(number))
        assert is_allowed == is_valid or (is_valid and len(number) > 20), number


def test_unknown_keys_are_listed_where_the_closing_tag_repeats_them():
    grammar = one_argument("minimax_m3", {"type": "object"})
    assert "/tools/0/function/parameters/properties/x/type" in grammar.unenforced
    assert takes(grammar, call("minimax_m3", {"x": {"any": 1}}))


@pytest.mark.parametrize("family", ["qwen_3", "deepseek_v3_2"])
def test_nullable_adds_null_and_nothing_else(family):
    for schema, value in (({"type": "integer"}, 1), ({"type": "string", "enum": ["a"]}, "a")):
        for nullable in (True, False):
            grammar = one_argument(family, schema | {"nullable": nullable})
            allowed = [x for x in (value, None, 1.5) if takes(grammar, call(family, {"x": x}))]
            assert allowed == [value, None][: 1 + nullable]


@pytest.mark.parametrize("family", ["qwen_3", "glm_4_7"])
@pytest.mark.parametrize(
    ("keys", "good", "bad"),
    [
        ("abcde", ["db", "edcba", "bdZaZ"], ["b", "dbb", "Zdb"]),
        ("abcdefghij", ["abdj", "dbaj", "bdaj", "dbZcZ"], ["ab", "dbd", "abda"]),
    ],
)
def test_arguments_come_in_the_orders_that_models_use(family, keys, good, bad):
    schema = {"properties": {key: {"type": "integer"} for key in keys}, "required": ["d", "b"]}
    grammar = compiled(a.request(family, [schema], **FORCED))

    def text(order):
        numbered = {f"{key}#{place}": 1 for place, key in enumerate(order)}
        return "".join(part[bool(i) :] for i, part in enumerate(call(family, numbered).split("#")))

    assert [order for order in good + bad if allows(grammar, text(order))] == good


def test_markup_may_be_written_with_its_control_tokens():
    controls = [b"<|tool_call>", b"<tool_call|>", b'<|"|>']
    vocabulary = Vocabulary((*PIECES[:257], *controls), frozenset(range(256, 260)), (256,))
    schema = {"properties": {"a": {"maxLength": 3}, "b": {"enum": ["x"]}, "c": {"type": "string"}}}
    grammar = compiled(a.request("gemma_4", [schema]), vocabulary)
    tokens = longest_tokens(vocabulary, call("gemma_4", {"a": "abc", "b": "x", "c": ""}))
    assert tokens.count(259) == 6 and allows_tokens(grammar, tokens)


def test_tools_share_their_rules():
    schema = {"properties": {"path": {"type": "string"}, "limit": {"type": "integer"}}}
    one, many = (compiled(a.request("qwen_3", [schema] * count)).compiled for count in (1, 40))
    assert many.memory_size_bytes < 4 * one.memory_size_bytes


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize(
    ("reasoning", "before"),
    [
        *((False, before) for before in ("", "\n", "\n</think>\n\n\n", "\n</think>" + "\n" * 5)),
        *((True, "hm\n</think>" + "\n" * breaks) for breaks in (1, 2, 3)),
    ],
)
def test_minimax_calls_after_any_usual_line_breaks(choice, reasoning, before):
    grammar = compiled(a.request("minimax", [{}], tool_choice=choice, reasoning=reasoning))
    call = '<minimax:tool_call>\n<invoke name="f0">\n</invoke>\n</minimax:tool_call>'
    assert allows(grammar, before + call)
    assert not allows(grammar, before + call.replace("f0", "g0"))
