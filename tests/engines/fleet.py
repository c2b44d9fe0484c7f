"""Two servers with one history store, alike for both engines."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from tests.engines.models import model_for_two_ranks
from tests.redis_server import RedisServer

PASSWORD = "open-sesame"
_PATIENCE_SECONDS = 120


class Engine(NamedTuple):
    serve: Callable
    """Takes a folder, the store's URL, and the model for two ranks or else None."""
    story: Callable
    """Takes a server and a salt. Returns the tokens and the steps."""
    metrics_path: str


def check_fleet(engine, expected, folder):
    """`expected` has the story's tokens without drafts."""
    model = model_for_two_ranks(folder / "model")

    def steps_of(server, salt):
        tokens, steps = engine.story(server, salt)
        assert tokens == expected
        return steps

    def stat(server, name):
        return server.metric(f"draftgram_history_store_{name}", engine.metrics_path)[0]

    def arrived(server):
        """An engine's own warm-up may already have taken some in."""
        return stat(server, "taken_tokens") + stat(server, "lag_tokens")

    def wait_until(holds):
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not holds():
            assert time.monotonic() < deadline
            time.sleep(0.2)

    def handed_over(writer, reader, salt):
        """The steps of a story that nobody has told, once it waits in the reader's inbox."""
        sent, before = stat(writer, "sent_tokens"), arrived(reader)
        steps = steps_of(writer, salt)
        wait_until(lambda: stat(writer, "sent_tokens") >= sent + len(expected) - 1)
        wait_until(lambda: arrived(reader) >= before + len(expected) - 1)
        return steps

    @contextmanager
    def servers(name, url):
        with ExitStack() as stack:
            started = []
            for ranks, own_model in ((1, None), (2, model)):
                (logs := folder / f"{name}-{ranks}").mkdir()
                started.append(stack.enter_context(engine.serve(logs, url, own_model)))
            yield started
            for server in started:
                assert PASSWORD not in server.log + server.call(engine.metrics_path)

    with RedisServer("--requirepass", PASSWORD) as redis:
        url = f"unix://:{PASSWORD}@{redis.socket}"
        with servers("first", url) as (one_rank, two_ranks):
            cold = handed_over(one_rank, two_ranks, "a")
            assert 2 * steps_of(two_ranks, "a") <= cold
            assert handed_over(two_ranks, one_rank, "b") >= cold - 2, "another salt must not gain"
            assert handed_over(one_rank, two_ranks, "c") >= cold - 2

        with servers("restarted", url) as (one_rank, two_ranks):
            for server, salt in ((one_rank, "b"), (two_ranks, "c")):
                wait_until(lambda server=server: arrived(server) > 2 * len(expected))
                assert 2 * steps_of(server, salt) <= cold

            def story_under(fault, salt):
                sent = stat(two_ranks, "sent_tokens")
                with ThreadPoolExecutor(1) as thread:
                    story = thread.submit(steps_of, two_ranks, salt)
                    wait_until(lambda: stat(two_ranks, "sent_tokens") > sent)
                    with fault():
                        assert not story.done(), "the fault should come in mid-run"
                        story.result()
                        wait_until(lambda: not stat(two_ranks, "connected"))
                wait_until(lambda: stat(two_ranks, "connected"))

            @contextmanager
            def killed():
                redis.kill()
                yield
                redis.start()

            story_under(killed, "d")
            handed_over(two_ranks, one_rank, "e")
            assert 2 * steps_of(one_rank, "e") <= cold
            story_under(redis.paused, "f")
