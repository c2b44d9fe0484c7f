"""Limits on a string's length, alone and beside a pattern or format."""

import json
import random

import numpy as np
import pytest
import xgrammar

from draftgram.sampler.grammar.vocabulary import Vocabulary
from tests.sampler.grammar.tools import allows, allows_value, compiled, schema_spec

WORDS = [b"ab", b'a"', b'a"]', b'a"a', b'a",', b'",', b"a\\n", b"a-b", b"/a?", b"%2", b"@a."]
WORDS += ["éé".encode(), b"a\xc3"]
RUNS = [b"a" * count for count in (3, 7, 15, 16, 17, 31, 32, 33, 40, 70)]
PIECES = (*(bytes([byte]) for byte in range(256)), *WORDS, *RUNS, b"<end>")
STOP = len(PIECES) - 1
LONG_TOKENS = Vocabulary(PIECES, frozenset([STOP]), (STOP,))


def string(**keywords):
    return schema_spec({"type": "string", **keywords}, strict=True)


@pytest.mark.parametrize(
    ("low", "high"), [(0, 1), (3, 3), (2, 40), (0, 255), (100, 1000), (1, 4000), (300, None)]
)
@pytest.mark.parametrize("pattern", [{}, {"pattern": "^[^A-Z]*$"}])
def test_every_character_counts_once_however_it_is_written(low, high, pattern):
    limits = {"minLength": low} | ({} if high is None else {"maxLength": high})
    grammar, rng = compiled(string(**limits, **pattern)), random.Random(0)
    for length in {max(low - 1, 0), low, high or 500, (high or 500) + 1}:
        text = "".join(rng.choices('a"\\\n\x01é😀/', k=length))
        fits = low <= length <= (high or length)
        assert allows(grammar, json.dumps(text, ensure_ascii=bool(length % 2))) == fits


@pytest.mark.parametrize(
    ("keywords", "start", "longest"),
    [
        ({"format": "uri", "maxLength": 2083}, "https://example.org/a%20b?c=", 2083),
        ({"format": "email", "maxLength": 254}, "a.b@c-d.", 254),
        ({"format": "email", "maxLength": 1024}, "a@", 254),
        ({"format": "hostname", "maxLength": 100}, "a.b.c.d.e.f.g.", 63),
        ({"pattern": "^[a-z]+(-[a-z]+)*$", "maxLength": 700}, "a-" * 200, 700),
        ({"pattern": "^.{1,3000}$", "maxLength": 900}, '"\t', 900),
        ({"contentEncoding": "base64", "maxLength": 1000}, "", 1000),
    ],
)
def test_a_pattern_or_format_holds_beside_a_length(keywords, start, longest):
    grammar = compiled(string(**keywords))
    assert allows_value(grammar, start.ljust(longest, "a"))
    assert not any(allows_value(grammar, start.ljust(longest + more, "a")) for more in (1, 4))
    assert not allows_value(grammar, start + "\n")


def test_a_length_holds_beside_unicode_classes():
    grammar = compiled(string(pattern=r"^\p{Lu}\p{L}*([ -]\p{L}+)*$", maxLength=40))
    name = "Éva Größe-Łoś".ljust(40, "ñ")
    assert allows_value(grammar, name) and not allows_value(grammar, name + "a")


def test_a_url_that_begins_its_query_late_loses_only_some_of_its_length():
    grammar = compiled(string(format="uri", maxLength=2083))
    start = "https://example.org/" + "a/" * 200 + "?"
    assert allows_value(grammar, start.ljust(1950, "a"))
    assert not allows_value(grammar, start.ljust(2084, "a"))


def test_a_limit_of_billions_compiles():
    assert allows_value(compiled(string(maxLength=2**31 - 1)), "a\n" * 300)


@pytest.mark.parametrize(
    "spec",
    [
        string(minLength=50, maxLength=130),
        string(maxLength=300),
        schema_spec(
            {
                "items": {"type": "string", "minLength": 3, "maxLength": 200},
                "minItems": 1,
                "maxItems": 1,
            }
        ),
        string(pattern="^(ab|[a-]+)$", minLength=20, maxLength=90),
        string(format="uri", maxLength=260),
        {"type": "regex", "regex": ".{40,150}"},
        {"type": "regex", "regex": "a{1,70}/.{0,60}"},
    ],
)
def test_shared_masks_allow_what_the_rules_take_but_for_long_tokens(spec):
    grammar, rng = compiled(spec, LONG_TOKENS), random.Random(0)
    mask = xgrammar.allocate_token_bitmask(1, len(PIECES))
    asked = [*b'a":/', *range(256, STOP)]
    for _ in range(3):
        matcher = xgrammar.GrammarMatcher(grammar.compiled)
        while True:
            matcher.fill_next_token_bitmask(mask)
            bits = np.unpackbits(mask.numpy().view(np.uint8), bitorder="little")
            for token in asked:
                taken = matcher.accept_token(token)
                matcher.rollback(int(taken))
                assert bits[token] == taken or (taken and len(PIECES[token]) > 16), PIECES[token]
            allowed = np.flatnonzero(bits[:STOP]).tolist()
            if not allowed:
                assert matcher.is_completed()
                break
            short = [
                t for t in allowed if t in asked and len(PIECES[t]) < 8 and 34 not in PIECES[t]
            ]
            assert matcher.accept_token(rng.choice(short or allowed))
