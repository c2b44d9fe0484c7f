"""One server on three tensor-parallel ranks, with draftgram's sampler. Ranks that part, hang."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.engines.server import at_once
from tests.engines.sglang.serving import (
    NGRAM,
    corpora,
    corpus_call,
    generate,
    generate_all,
    logprobs,
    outputs,
    serve,
    server_state,
    steps,
)


@pytest.fixture(scope="module")
def server(plain, tmp_path_factory):
    # The model has three key-value heads.
    flags = f"{NGRAM} --tp-size 3"
    env = {"DRAFTGRAM_SGLANG": "1", "DRAFTGRAM_SGLANG_SAMPLER": "1", "OMP_NUM_THREADS": "1"}
    with serve(tmp_path_factory.mktemp("ranks"), flags, **env) as server:
        yield server


def test_output_equals_that_without_speculation(server, plain):
    assert server_state(server)["draftgram"]["sampler"]
    answers = generate_all(server)
    assert outputs(answers) == outputs(plain)
    assert logprobs(answers["copy"]) == pytest.approx(logprobs(plain["copy"]), abs=1e-3)


def test_corpora_change_on_every_rank_while_a_request_decodes(server, plain):
    story = plain["story"]
    with ThreadPoolExecutor(1) as thread:
        decoding = thread.submit(generate, server, "story")
        while not decoding.done():
            for name in ("a", "b"):
                assert (
                    corpus_call(server, "add", corpus_id=name, documents=[story["text"]])[0] == 200
                )
            assert corpus_call(server, "add", corpus_id="a", documents=["again"])[0] == 400
            for name in ("a", "b", "unknown"):
                assert corpus_call(server, "remove", corpus_id=name)[0] == 200
    assert decoding.result()["output_ids"] == story["output_ids"]
    assert corpora(server) == {}


def test_a_seeded_sample_does_not_depend_on_the_drafts(server, plain):
    def sample(seed):
        # The first token is SGLang's own draw, which the grammar leaves no choice in.
        params = {"temperature": 1.0, "top_k": 40, "top_p": 0.95, "max_new_tokens": 20}
        return generate(server, "story", sampling_seed=seed, regex="A [a-z ]+", **params)

    first, other = at_once(sample, [1, 2])
    assert first["output_ids"] != other["output_ids"]
    assert corpus_call(server, "add", corpus_id="sample", documents=[first["text"]])[0] == 200
    again = sample(1)
    assert again["output_ids"] == first["output_ids"]
    assert steps(again) < steps(first)
