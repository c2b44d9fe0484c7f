"""One engine with vLLM's own sampler and its overlapped scheduler."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

from tests.engines.predictions import check_openai_predictions
from tests.engines.vllm.serving import (
    EAGER,
    SCHEMA,
    add_corpus,
    corpora,
    generate,
    generate_all,
    logprobs,
    metric,
    outputs,
    remove_corpus,
    serve_drafting,
    steps,
    text,
    tokens,
)


@pytest.fixture(scope="module")
def server(plain, tmp_path_factory):
    """Its KV cache is too small for a full batch. Its engine inherits nothing by a fork."""
    folder = tmp_path_factory.mktemp("drafting")
    (folder / "first.jsonl").write_text("[40001, 40002, 40003]\n")
    (folder / "broken.jsonl").write_text("[1, 2]\n[3,\n")
    with serve_drafting(
        folder,
        f"{EAGER} --async-scheduling --num-gpu-blocks-override 6",
        options={
            "corpora": {"first": folder / "first.jsonl"},
            "file_root": folder,
            "max_corpus_tokens": 1000,
            "recycle": 8,
        },
        VLLM_SERVER_DEV_MODE="1",
        VLLM_WORKER_MULTIPROC_METHOD="spawn",
    ) as server:
        yield server


@pytest.fixture(scope="module")
def answers(server):
    return generate_all(server)


def test_draftgram_is_the_one_drafting(server, answers):
    assert "draftgram is drafting 4 tokens a step" in server.log
    assert steps(answers["copy"]) < len(tokens(answers["copy"])) - 4


def test_requests_at_once_come_out_as_without_speculation_through_preemption(
    server, answers, plain
):
    assert outputs(answers) == outputs(plain)
    assert logprobs(answers["copy"]) == pytest.approx(logprobs(plain["copy"]), abs=1e-3)
    for case in ("france", "japan"):
        jsonschema.validate(json.loads(text(answers[case])), SCHEMA)
    assert metric(server, "vllm:num_preemptions_total")[0] > 0


def test_a_corpus_cuts_the_steps_and_its_removal_undoes_that(server, plain):
    before = generate(server, "story")
    assert add_corpus(server, "story", documents=[text(plain["story"])])[0] == 200
    assert set(corpora(server)) == {"first", "story"}
    helped = generate(server, "story")
    elsewhere = generate(server, "story", vllm_xargs={"draftgram_corpora": ["first"]})
    accepted = metric(server, "draftgram_corpus_accepted_tokens_total", "/v1/corpus_metrics")
    remove_corpus(server, "story")
    after = generate(server, "story")

    assert sum(accepted) >= 10
    assert 2 * steps(helped) <= min(steps(before), steps(elsewhere), steps(after))
    for answer in (before, helped, elsewhere, after):
        assert tokens(answer) == tokens(plain["story"])


def test_a_prediction_cuts_the_steps_of_its_request_alone(server, plain):
    helped = generate(server, "story", vllm_xargs={"draftgram_prediction": text(plain["story"])})
    assert tokens(helped) == tokens(plain["story"])
    assert 2 * steps(helped) < steps(generate(server, "story"))

    body = {"prompt": "Hi", "vllm_xargs": {"draftgram_prediction": [-5]}}
    status, refusal = server.request("/v1/completions", body)
    assert status == 400 and "draftgram_prediction" in str(refusal)


def test_openais_client_predicts_the_output(server):
    check_openai_predictions(server, "/v1/corpus_metrics")


def test_metrics_show_the_sources_the_steps_and_the_memory(server, answers):
    def value(name):
        return metric(server, f"draftgram_{name}", "/v1/corpus_metrics")[0]

    assert value('draft_accepted_tokens_total{source="context"}') > 4
    assert value('draft_offered_tokens_total{source="recycled"}') > 0
    assert value("tokens_per_step") > 1 and value("predicted_tokens_per_step") > 1
    assert value("memory_bytes") > 128 << 20


def test_history_is_shared_within_a_cache_salt_only_and_survives_dummy_runs(server, plain):
    with ThreadPoolExecutor(1) as thread:
        pending = thread.submit(generate, server, "story", salt="a")
        for _ in range(3):
            time.sleep(0.5)
            server.call("/collective_rpc", {"method": "execute_dummy_batch"})
        first = pending.result()
    again, other = (generate(server, "story", salt=salt) for salt in "ab")
    assert 2 * steps(again) <= min(steps(first), steps(other))
    assert tokens(first) == tokens(again) == tokens(plain["story"])


@pytest.mark.parametrize(
    ("corpus_id", "body", "cause"),
    [
        ("new", {"file_path": "absent.jsonl"}, "absent.jsonl"),
        ("new", {"documents": ["word " * 2000]}, "budget"),
        ("first", {"documents": ["again"]}, "exists"),
        ("first", {"file_path": "broken.jsonl", "replace": True}, "broken.jsonl"),
    ],
)
def test_a_failed_load_leaves_the_server_and_its_corpora_intact(
    server, plain, corpus_id, body, cause
):
    status, answer = add_corpus(server, corpus_id, **body)
    assert status == 400 and cause in answer["message"]
    assert corpora(server) == {"first": 3}
    assert tokens(generate(server, "short")) == tokens(plain["short"])


@pytest.mark.parametrize("key", [None, "wrong"])
def test_a_request_without_the_key_is_refused(server, key):
    for path, body in (
        ("add_external_corpus", {"documents": ["text"]}),
        ("remove_external_corpus", {"corpus_id": "first"}),
        ("list_external_corpora", None),
        ("corpus_metrics", None),
    ):
        assert server.request(f"/v1/{path}", body, key=key)[0] == 401
    assert corpora(server) == {"first": 3}
