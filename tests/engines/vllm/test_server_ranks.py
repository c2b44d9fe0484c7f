"""Tensor-parallel ranks with our sampler, and data-parallel engines."""

from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.engines.server import at_once
from tests.engines.vllm.serving import (
    EAGER,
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


class TestTensorParallelWithOurSampler:
    @pytest.fixture(scope="class")
    def server(self, plain, tmp_path_factory):
        """Three ranks, for the model's nine heads. They go through the profile run and warm-up."""
        share = (5 << 30) / psutil.virtual_memory().total
        flags = (
            "--tensor-parallel-size 3 --async-scheduling -cc.mode=0 -cc.cudagraph_mode=NONE "
            f"--gpu-memory-utilization {share:.2f} --num-gpu-blocks-override 6"
        )
        folder = tmp_path_factory.mktemp("ranks")
        with serve_drafting(folder, flags, options={"sampler": True}) as server:
            yield server

    def test_output_is_that_of_vllms_sampler_without_speculation(self, server, plain):
        assert server.log.count("draftgram is sampling") == 3
        answers = generate_all(server)
        assert outputs(answers) == outputs(plain)
        assert logprobs(answers["copy"]) == pytest.approx(logprobs(plain["copy"]), abs=1e-3)

    def test_a_corpus_that_arrives_during_decoding_changes_steps_but_no_seeded_token(self, server):
        def sample(**params):
            options = {"temperature": 0.9, "top_p": 0.9, "min_p": 0.01, "max_tokens": 14}
            return generate(server, "story", **options | {"seed": 1} | params)

        first = sample()
        with ThreadPoolExecutor(1) as thread:
            other = thread.submit(sample, seed=2, min_p=0, top_k=40)
            assert add_corpus(server, "story", documents=[text(first)])[0] == 200
        helped = sample()
        assert tokens(helped) == tokens(first) != tokens(other.result())
        assert steps(helped) <= steps(first) - 4
        remove_corpus(server, "story")
        assert corpora(server) == {}

    def test_a_failed_load_names_the_ranks(self, server):
        status, answer = add_corpus(server, "empty", documents=[])
        assert status == 400 and "ranks 0, 1, 2" in answer["message"]


def test_corpus_changes_reach_every_data_parallel_engine(plain, tmp_path):
    with serve_drafting(tmp_path, f"{EAGER} --data-parallel-size 2 --api-server-count 1") as server:

        def steps_on_both():
            before = metric(server, "vllm:generation_tokens_total")
            answers = at_once(lambda case: generate(server, case), ["story"] * 2)
            after = metric(server, "vllm:generation_tokens_total")
            assert [new > old for old, new in zip(before, after, strict=True)] == [True, True]
            assert all(tokens(answer) == tokens(plain["story"]) for answer in answers)
            return [steps(answer) for answer in answers]

        assert add_corpus(server, "story", documents=[text(plain["story"])])[0] == 200
        helped = steps_on_both()
        remove_corpus(server, "story")
        assert 2 * max(helped) <= min(steps_on_both())
