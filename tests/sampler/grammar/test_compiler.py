"""Deadlines, sharing, the cache and the worker processes."""

import copy
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import wait
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import xgrammar

import draftgram as dg
from draftgram.sampler.grammar.compiler import GrammarCompiler
from draftgram.sampler.grammar.workers import client as worker_client
from draftgram.sampler.grammar.workers.builder import Builder, Translation
from tests.sampler.grammar.tools import BYTES, PIECES, STOP, allows, schema_spec

# Parsing the long token with the ambiguous grammar takes cubic time: hours, in native code.
WITH_LONG_TOKEN = xgrammar.TokenizerInfo([*PIECES, b"a" * 20_000], stop_token_ids=[STOP])
ENDLESS = {"type": "ebnf", "ebnf": 'root ::= s\ns ::= s s | "a"'}


def compiler_for(info=BYTES, **options):
    return closing(GrammarCompiler(info, info.vocab_size, **options))


def choice(text):
    return {"type": "choice", "choice": [text]}


def until(condition):
    deadline = time.monotonic() + 120
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result


def busy_pid(compiler):
    busy = compiler._queue._busy
    return until(lambda: next((worker.pid for worker in list(busy) if worker.is_ready), None))


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except OSError:
        return True


def test_a_deadline_fails_that_grammar_alone_and_ends_its_process():
    with compiler_for(WITH_LONG_TOKEN, deadline=2) as compiler:
        endless = compiler.submit(ENDLESS)
        pid = busy_pid(compiler)
        assert allows(compiler.compile(choice("meanwhile")), "meanwhile")
        assert not endless.done()
        with pytest.raises(dg.GrammarError, match=r"ebnf: .*deadline of 2 s"):
            endless.result()
        until(lambda: has_ended(pid))
        assert allows(compiler.compile(choice("after")), "after")


def test_neither_start_up_nor_the_queue_counts_towards_the_deadline():
    with compiler_for(WITH_LONG_TOKEN, deadline=1, workers=1) as compiler:
        compiler.compile(choice("started"))
        compiler._queue._idle.pop().close()
        nursery = worker_client._nursery._process
        nursery.send_signal(signal.SIGSTOP)
        threading.Timer(1.2, nursery.send_signal, [signal.SIGCONT]).start()
        specs = [choice("first"), ENDLESS, choice("last")]
        first, endless, last = [compiler.submit(spec) for spec in specs]
        assert allows(first.result(), "first") and allows(last.result(), "last")
        assert "deadline" in str(endless.exception())


def test_a_trial_cannot_pass_on_cached_work_that_took_longer_than_the_deadline():
    builder = Builder(BYTES, 1 << 20)
    builder.build(Translation("root ::= [a-z]+"))
    builder.limit_head_start(1000)
    assert builder._compiler.get_cache_size_bytes() > 0
    builder.limit_head_start(0)
    assert builder._compiler.get_cache_size_bytes() == 0


def test_a_worker_that_dies_fails_only_the_grammar_that_it_held():
    with compiler_for(WITH_LONG_TOKEN, workers=1) as compiler:
        endless, queued = compiler.submit(ENDLESS), compiler.submit(choice("queued"))
        os.kill(busy_pid(compiler), signal.SIGKILL)
        assert "process died" in str(endless.exception())
        assert allows(queued.result(), "queued")
        idle = compiler._queue._idle[0]
        os.kill(idle.pid, signal.SIGKILL)
        until(idle.has_died)
        assert allows(compiler.compile(choice("next")), "next")


@pytest.mark.parametrize("size", [1, 900_000], ids=["while it answers", "while it is written to"])
def test_a_frozen_worker_is_killed_at_the_deadline(size):
    with compiler_for(deadline=1, workers=1) as compiler:
        compiler.compile(choice("started"))
        pid = compiler._queue._idle[0].pid
        os.kill(pid, signal.SIGSTOP)
        assert "deadline" in str(compiler.submit(choice("a" * size)).exception(timeout=60))
        until(lambda: not Path(f"/proc/{pid}").exists())
        assert allows(compiler.compile(choice("next")), "next")


def test_a_callback_may_close_the_compiler():
    closed = threading.Event()
    with compiler_for() as compiler:
        future = compiler.submit(choice("last"))
        future.add_done_callback(lambda _: (compiler.close(), closed.set()))
        assert closed.wait(120) and allows(future.result(), "last")


def test_closing_fails_pending_requests_and_ends_the_work():
    with compiler_for(WITH_LONG_TOKEN, workers=1) as compiler:
        kept = compiler.compile(choice("kept"))
        futures = [compiler.submit(ENDLESS), compiler.submit(choice("queued"))]
        pid = busy_pid(compiler)
    futures.append(compiler.submit(choice("kept")))
    assert all("closed" in str(future.exception(timeout=0)) for future in futures)
    until(lambda: has_ended(pid))
    assert allows(kept, "kept") and compiler.cached_bytes == 0


def test_equal_requests_share_one_compilation_off_the_callers_thread(monkeypatch):
    threads, release, build = [], threading.Event(), Builder.build

    def held_build(self, translation):
        threads.append(threading.current_thread())
        release.wait()
        return build(self, translation)

    monkeypatch.setattr(Builder, "build", held_build)
    with compiler_for(workers=1) as compiler:
        futures = [compiler.submit(schema_spec({"type": "null"}, name=name)) for name in "abc"]
        abandoned = compiler.submit(choice("abandoned"))
        assert futures[0].cancel() and abandoned.cancel()
        release.set()
        assert futures[1].result() is futures[2].result()
        assert not wait([*futures, abandoned], timeout=60).not_done
        hit = compiler.submit(schema_spec({"type": "null"}))
        assert hit.result(timeout=0) is copy.deepcopy(futures[1].result())
    assert len(threads) == 1 and threads[0] is not threading.current_thread()


def test_schemas_that_differ_in_property_order_are_different_grammars():
    with compiler_for() as compiler:
        for keys in ("ab", "ba"):
            schema = {"properties": {key: {} for key in keys}, "required": ["a", "b"]}
            grammar = compiler.compile(schema_spec(schema))
            assert allows(grammar, '{"a":1,"b":2}') == (keys == "ab")


def test_churn_stays_within_the_byte_budget_and_spares_what_is_in_use():
    with compiler_for(cache_bytes=100_000) as compiler:
        hot, cold = compiler.compile(choice("hot")), compiler.compile(choice("cold"))
        for number in range(60):
            compiler.compile(choice(f"churn {number}"))
            assert compiler.compile(choice("hot")) is hot
            assert 0 < compiler.cached_bytes <= 100_000
        large = compiler.compile({"type": "choice", "choice": [f"{n} {n}" for n in range(500)]})
        assert large.compiled.memory_size_bytes > 100_000 >= compiler.cached_bytes
        assert compiler.compile(choice("hot")) is hot
        assert compiler.compile(choice("cold")) is not cold and allows(cold, "cold")


def test_size_and_depth_are_refused_before_any_work_starts():
    def nested(depth):
        schema = {}
        for _ in range(depth - 1):
            schema = {"items": schema}
        return schema

    endless = {}
    endless["items"] = endless
    with compiler_for(max_bytes=1000, max_depth=8) as compiler:
        for schema, message in [
            ({"title": "é" * 500}, "max_bytes is 1000"),
            (nested(9), "9 levels deep; max_depth is 8"),
            (nested(100_000), "max_depth"),
            (endless, "Circular"),
        ]:
            error = compiler.submit(schema_spec(schema)).exception(timeout=0)
            assert isinstance(error, dg.GrammarError) and message in str(error)
        assert compiler.compile(schema_spec(nested(8) | {"title": '\\"[[[[{{{{['}))


@pytest.mark.parametrize(
    "option", [{"deadline": 0}, {"deadline": "1"}, {"cache_bytes": -1}, {"workers": 0}]
)
def test_a_bad_limit_is_named(option):
    with pytest.raises(dg.InputError, match=next(iter(option))):
        GrammarCompiler(None, 10, **option)


@pytest.mark.parametrize("tokenizer_like", [None, object(), WITH_LONG_TOKEN])
def test_a_missing_or_unfit_tokenizer_is_named(tokenizer_like):
    with closing(GrammarCompiler(tokenizer_like, BYTES.vocab_size)) as compiler:
        assert compiler.compile({"type": "text"}) is None
        with pytest.raises(dg.GrammarError, match="tokenizer"):
            compiler.compile(choice("a"))


def test_ids_past_the_tokenizer_are_masked(tokenizer):
    width = len(tokenizer) + 77
    with closing(GrammarCompiler(tokenizer, width)) as compiler:
        grammar = compiler.compile({"type": "regex", "regex": ".*"})
    mask = xgrammar.allocate_token_bitmask(1, width)
    xgrammar.GrammarMatcher(grammar.compiled).fill_next_token_bitmask(mask)
    allowed = np.unpackbits(mask.numpy().view(np.uint8), bitorder="little")
    assert allowed[: len(tokenizer)].mean() > 0.99 and not allowed[len(tokenizer) : width].any()


UNGUARDED_SCRIPT = """
import multiprocessing, os, signal, sys, time
from draftgram.sampler.grammar.workers import client as worker_client
from draftgram.sampler.grammar.compiler import GrammarCompiler

compiler = GrammarCompiler(object(), 2)
print("main", "xgrammar" in sys.modules, flush=True)
import xgrammar

compiler = GrammarCompiler(xgrammar.TokenizerInfo(["a", "a" * 20_000]), 2)

def engine():
    compiler.compile({"type": "choice", "choice": ["a"]})
    print(worker_client._nursery._process.pid, compiler._queue._idle[0].pid, flush=True)
    compiler.submit({"type": "ebnf", "ebnf": 'root ::= s\\ns ::= s s | "a"'})
    time.sleep(0.3)
    os.kill(os.getpid(), signal.SIGKILL)

process = multiprocessing.get_context("fork").Process(target=engine, daemon=True)
process.start()
process.join()
"""


def test_workers_serve_a_daemonic_process_of_an_unguarded_script_and_die_with_it(tmp_path):
    script = tmp_path / "server.py"
    script.write_text(UNGUARDED_SCRIPT)
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True)
    first, pids = done.stdout.splitlines()
    assert first == "main False" and "Traceback" not in done.stderr
    until(lambda: all(has_ended(pid) for pid in pids.split()))


LATE_SCRIPT = """
import threading, xgrammar
from draftgram.sampler.grammar.compiler import GrammarCompiler

def serve():
    threading.main_thread().join()
    print(compiler.compile({"type": "choice", "choice": ["a"]}).may_grow_slow)
    print(compiler.compile({"type": "ebnf", "ebnf": 'root ::= "a"'}).may_grow_slow)

compiler = GrammarCompiler(xgrammar.TokenizerInfo(["a", "b"]), 2)
threading.Thread(target=serve).start()
"""


def test_a_server_compiles_after_its_main_thread_has_returned():
    command = [sys.executable, "-c", LATE_SCRIPT]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["False", "True"], done.stderr


@pytest.mark.parametrize(
    ("bounds", "depth", "is_slow"),
    [
        ({"minItems": 3_000_000}, 1, True),
        ({"minItems": 60}, 4, True),
        ({"maxItems": 5000}, 2, False),
    ],
)
def test_a_schema_that_may_force_a_very_long_text_counts_as_slow(bounds, depth, is_slow):
    schema = {"const": 1}
    for _ in range(depth):
        schema = {"type": "array", "items": schema} | bounds
    with closing(GrammarCompiler(BYTES, len(PIECES))) as compiler:
        assert compiler.compile(schema_spec(schema)).may_grow_slow == is_slow
