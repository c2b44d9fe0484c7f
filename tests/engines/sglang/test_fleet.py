"""Two servers with one history store, through restarts and a failing Redis."""

from tests.engines.fleet import Engine, check_fleet
from tests.engines.sglang import serving
from tests.engines.sglang.serving import NGRAM, generate, steps

TOKENS = 24


def serve(folder, store, model):
    env = {"DRAFTGRAM_SGLANG": "1", "DRAFTGRAM_SGLANG_HISTORY_STORE": store, "OMP_NUM_THREADS": "1"}
    return serving.serve(folder, f"{NGRAM} --tp-size {2 if model else 1}", model=model, **env)


def story(server, salt):
    answer = generate(server, "story", salt=salt, max_new_tokens=TOKENS)
    return answer["output_ids"], steps(answer)


def test_a_server_drafts_what_only_another_generated(plain, tmp_path):
    expected = plain["story"]["output_ids"][:TOKENS]
    check_fleet(Engine(serve, story, "/corpus_metrics"), expected, tmp_path)
