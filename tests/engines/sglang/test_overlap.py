"""SGLang's overlap scheduler, which launches a step before it has read the last one's tokens."""

from tests.engines.sglang.serving import NGRAM, generate_all, outputs, serve, server_state, steps


def test_chains_under_overlap_give_the_output_without_speculation(plain, tmp_path):
    flags = f"{NGRAM} --speculative-ngram-max-bfs-breadth 1 --chunked-prefill-size 32"
    env = {"OVERLAP_ON_CPU": "1", "SGLANG_TEST_RETRACT": "1", "SGLANG_TEST_RETRACT_INTERVAL": "7"}
    with serve(tmp_path, flags, DRAFTGRAM_SGLANG="1", **env) as server:
        answers = generate_all(server)
        state = server_state(server)
    assert not state["disable_overlap_schedule"]
    assert state["draftgram"]["drafts"]["context"]["accepted"] > 10
    assert outputs(answers) == outputs(plain)
    assert any(answer["meta_info"]["num_retractions"] for answer in answers.values())
    assert 2 * steps(answers["copy"]) < len(answers["copy"]["output_ids"])
