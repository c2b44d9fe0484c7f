"""OpenAI's `prediction` field, and the counts that it adds to `usage`."""

import asyncio
import json
from types import SimpleNamespace

import pytest

import draftgram as dg
from draftgram.integrations.serving.openai import PredictedChat

BYTES = SimpleNamespace(encode=lambda text, add_special_tokens: list(text.encode()))


def predicted(content, max_tokens=100):
    return PredictedChat({"type": "content", "content": content}, BYTES, max_tokens)


def counts(details):
    return details["accepted_prediction_tokens"], details["rejected_prediction_tokens"]


def test_text_and_text_parts_become_our_own_field_unless_that_is_given():
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    assert predicted(parts).added_to(None) == {"draftgram_prediction": "ab"}
    own = {"draftgram_prediction": [1], "other": 2}
    assert predicted("ab").added_to(own) == own


@pytest.mark.parametrize(
    "given",
    ["text", {}, {"type": "other", "content": "a"}, {"type": "content", "content": [{"text": 1}]}],
    ids=str,
)
def test_a_malformed_prediction_is_refused_by_name(given):
    with pytest.raises(dg.InputError, match=r"^prediction must be"):
        PredictedChat(given, BYTES, 100)


@pytest.mark.parametrize(
    ("prediction", "completions", "expected"),
    [
        ("abcdefghij", ["abcdefghij"], (10, 0)),
        ("abcdefghij", ["abcdXfghij"], (9, 1)),
        ("abcdefghij", ["a c e g i"], (0, 10)),
        ("abcdefghij", ["abcde", None], (5, 15)),
        ("aaaaaaaaaa", ["aaaa"], (4, 6)),
        ("ab", ["cab"], (2, 0)),
        ("", ["abc"], (0, 0)),
        ("a\ud800", ["b"], (0, 2)),
    ],
    ids=ascii,
)
def test_tokens_count_as_accepted_where_they_appear_in_runs(prediction, completions, expected):
    usage = {"completion_tokens_details": {"reasoning_tokens": 3}}
    asyncio.run(predicted(prediction).add_counts(usage, completions))
    details = usage["completion_tokens_details"]
    assert counts(details) == expected and details["reasoning_tokens"] == 3


def test_a_stream_changes_only_in_its_closing_usage_and_is_closed_when_its_client_leaves():
    deltas = [(0, "abc"), (1, "xyz"), (0, None), (0, "def")]
    chunks = [{"choices": [{"index": i, "delta": {"content": text}}]} for i, text in deltas]
    chunks.append({"choices": [], "usage": {"total_tokens": 9}})
    sent = [": ping\n\n", *(f"data: {json.dumps(c)}\n\n" for c in chunks), "data: [DONE]\n\n"]
    closed = []

    async def engine():
        try:
            for event in sent:
                yield event
        finally:
            closed.append(True)

    async def read():
        left = predicted("abcdef").counted_stream(engine())
        await anext(left)
        await left.aclose()
        assert closed == [True]
        return [event async for event in predicted("abcdef").counted_stream(engine())]

    *before, last, done = asyncio.run(read())
    assert [*before, done] == [*sent[:-2], sent[-1]]
    usage = json.loads(last.removeprefix("data: "))["usage"]
    assert counts(usage["completion_tokens_details"]) == (6, 6) and usage["total_tokens"] == 9
