"""Two servers with one history store, through restarts and a failing Redis."""

from tests.engines.fleet import Engine, check_fleet
from tests.engines.vllm.serving import EAGER, generate, serve_drafting, steps, tokens


def serve(folder, store, model):
    """One server has the store on its command line, and the other in a variable."""
    if model is None:
        return serve_drafting(folder, options={"history_store": store})
    flags = f"{EAGER} --tensor-parallel-size 2"
    return serve_drafting(folder, flags, model=model, DRAFTGRAM_VLLM_HISTORY_STORE=store)


def story(server, salt):
    answer = generate(server, "story", salt=salt)
    return tokens(answer), steps(answer)


def test_a_server_drafts_what_only_another_generated(plain, tmp_path):
    check_fleet(Engine(serve, story, "/v1/corpus_metrics"), tokens(plain["story"]), tmp_path)
