"""OpenAI's `prediction` field through its official client, alike for both engines."""

from uuid import uuid4

import pytest


def check_openai_predictions(server, metrics_path):
    import openai

    client = server.openai()
    model = client.models.list().data[0].id

    def steps_so_far():
        return server.metric("draftgram_steps_total", metrics_path)[0]

    def chat(**options):
        return client.chat.completions.create(
            model=model,
            messages=[{"role": "user", "content": "Why do cats purr?"}],
            temperature=0,
            max_tokens=20,
            extra_body={"cache_salt": uuid4().hex},
            **options,
        )

    def tokens(answer):
        return [entry.token for entry in answer.choices[0].logprobs.content]

    start = steps_so_far()
    plain = chat(logprobs=True)
    text, middle = plain.choices[0].message.content, steps_so_far()
    helped = chat(logprobs=True, prediction={"type": "content", "content": text})
    assert tokens(helped) == tokens(plain) and len(tokens(plain)) == 20
    assert 2 * (steps_so_far() - middle) < middle - start
    counts = helped.usage.completion_tokens_details
    assert (counts.accepted_prediction_tokens, counts.rejected_prediction_tokens) == (20, 0)

    parts = [{"type": "text", "text": part} for part in (text, " Zebras yodel.")]
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = chat(prediction={"type": "content", "content": parts}, **streamed)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text
    counts = last.usage.completion_tokens_details
    assert counts.accepted_prediction_tokens == 20 and counts.rejected_prediction_tokens > 0

    with pytest.raises(openai.BadRequestError, match="prediction must be"):
        chat(prediction={"type": "content", "content": 5})
