"""One side of host_time.py: reads a group's name from each line, and answers with a round's times.

It keeps to the released public interface, so that it runs on any commit.
"""

from __future__ import annotations

import itertools
import json
import os
import random
import sys
import time
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from perf.gpu import idle_gpu
from perf.gpu.idle_gpu import DEVICE

VOCAB, NODES, BATCH = 128_256, 16, 32
STEPS = 96
CONSTRAINED, CONSTRAINED_STEPS = 64, 6
CPU_STEPS = 16
# A small vocabulary, or `verify` would hide the drafter.
CPU_LOOP = Namespace(
    vocab_size=32_000, batch=BATCH, nodes=NODES, context=8192, corpus_tokens=1_000_000
)
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = [
    *("name", "city", "price", "date", "user", "order", "item", "color", "status", "count"),
    *("title", "note", "region", "amount", "unit", "owner", "street", "level", "method"),
    *("reason", "source", "target", "weight", "height", "topic", "label"),
]


class Clock:
    def __init__(self, launches: Callable[[], int]) -> None:
        self._launches = launches
        self._device_seconds = 0.0
        self._totals: dict[str, list[float]] = defaultdict(lambda: [0.0, 0, 0])

    @contextmanager
    def times(self, call: str, repeats: int = 1) -> Iterator[None]:
        total, launches = self._totals[call], self._launches()
        self._device_seconds, start = 0.0, time.process_time()
        yield
        total[0] += time.process_time() - start - self._device_seconds
        total[1] += self._launches() - launches
        total[2] += repeats

    def on_device(self, launch: Callable[[int], None], blocks: int) -> None:
        """Runs a kernel's host build, whose work a GPU would have taken off the host."""
        start = time.thread_time()
        launch(blocks)
        self._device_seconds += time.thread_time() - start

    def take_means(self) -> dict[str, tuple[float, float]]:
        means = {call: (s / n, launches / n) for call, (s, launches, n) in self._totals.items()}
        self._totals.clear()
        return means


def batch_sizes() -> list[int]:
    """As in a server, the size changes every few steps. Each step gets new tensor objects too."""
    return [BATCH - step // 8 % 4 for step in range(STEPS)]


def sampling(dg: Any, clock: Clock) -> Iterator[None]:
    sampler = dg.Sampler(VOCAB, BATCH, NODES, device=DEVICE, seed=0)
    params = dg.SamplingParams(temperature=0.8, top_k=50, top_p=0.9, stop_token_ids=[2])
    prompt, slots = list(range(1000)), torch.arange(BATCH)
    logits, tree = torch.empty(BATCH, NODES, VOCAB), dg.DraftTree.empty(BATCH, NODES, device=DEVICE)
    while True:
        with clock.times("Sampler.add_request", BATCH):
            for slot in range(BATCH):
                sampler.add_request(slot, prompt, params)
        steps = [(slots[:rows], logits[:rows, 0]) for rows in batch_sizes()]
        with clock.times("sample", STEPS):
            for step in steps:
                sampler.sample(*step)
        parts = tree.tokens, tree.parents, tree.probs, tree.sizes
        steps = [
            (slots[:rows], dg.DraftTree(*(part[:rows] for part in parts)), logits[:rows])
            for rows in batch_sizes()
        ]
        with clock.times("verify", STEPS):
            for step in steps:
                sampler.verify(*step)
        yield


def drafting(dg: Any, clock: Clock) -> Iterator[None]:
    drafter = dg.Drafter(VOCAB, BATCH, 4096, NODES, device=DEVICE, history_bytes=1 << 20)
    prompt, slots = list(range(1000)), torch.arange(BATCH)
    out = dg.SampleOutput.empty(BATCH, NODES, device=DEVICE)
    while True:
        with clock.times("Drafter.add_request", BATCH):
            for slot in range(BATCH):
                drafter.add_request(slot, prompt)
        steps = [(slots[:rows], out.tokens[:rows], out.counts[:rows]) for rows in batch_sizes()]
        for call, budget in (("propose + commit", None), ("propose + commit, with a budget", 256)):
            with clock.times(call, STEPS):
                for step in steps:
                    drafter.propose(step[0], budget=budget)
                    drafter.commit(*step)
        yield


def cpu_step(clock: Clock) -> Iterator[None]:
    """Whole steps around a toy model, whose own time is left out."""
    from perf.gpu.decode_loop import PARAMS, busy_loop

    loop = busy_loop(CPU_LOOP, "cpu", CPU_STEPS)
    while True:
        for _ in range(CPU_STEPS):
            with clock.times("CPU step"), clock.times("CPU propose"):
                tree = loop.drafter.propose(loop.slots)
            logits = loop.forward(tree)
            with clock.times("CPU step", repeats=0):
                with clock.times("CPU verify"):
                    out = loop.sampler.verify(loop.slots, tree, logits)
                with clock.times("CPU commit"):
                    loop.drafter.commit(loop.slots, out.tokens, out.counts)
        yield
        for slot, prompt in enumerate(loop.texts(BATCH, CPU_LOOP.context)):
            loop.admit(slot, prompt, PARAMS)


def random_schema(rng: random.Random, depth: int = 0) -> dict[str, Any]:
    kind = rng.choice(["string"] * 3 + ["integer", "boolean", "enum", "array", "object"])
    if depth == 0 or (kind == "object" and depth == 1):
        names = sorted({"_".join(rng.sample(WORDS, rng.randint(1, 2))) for _ in range(6 >> depth)})
        properties = {name: random_schema(rng, depth + 1) for name in names}
        required = [name for name in names if rng.random() < 0.8]
        return {"type": "object", "properties": properties, "required": required}
    if kind == "array":
        return {"type": "array", "items": {"type": "string"}}
    return {"enum": rng.sample(WORDS, 3)} if kind in ("enum", "object") else {"type": kind}


def random_value(rng: random.Random, schema: dict[str, Any]) -> Any:
    match schema.get("type"):
        case "object":
            return {name: random_value(rng, each) for name, each in schema["properties"].items()}
        case "array":
            return [random_value(rng, schema["items"]) for _ in range(rng.randint(1, 3))]
        case "string":
            return " ".join(rng.sample(WORDS, rng.randint(1, 6)))
        case "integer":
            return rng.randrange(10_000)
        case "boolean":
            return rng.random() < 0.5
    return rng.choice(schema["enum"])


class ConstrainedBatch:
    """Requests that each write instances of a schema of their own, a few tokens a step."""

    def __init__(self, dg: Any, tokenizer: Any, grammars: list[tuple[Any, Any]]) -> None:
        self._dg, self._tokenizer, self._grammars = dg, tokenizer, grammars
        self._rng = random.Random(1)
        self._futures: list[list[int]] = [[] for _ in grammars]
        self._logits = torch.empty(len(grammars), NODES, len(tokenizer))
        self._out = dg.SampleOutput.empty(len(grammars), NODES, device=DEVICE)
        self.slots = torch.arange(len(grammars))
        self.sampler = dg.Sampler(len(tokenizer), len(grammars), NODES, tokenizer, DEVICE)

    def next_tree(self) -> Any:
        """Trees that begin with some true tokens. No kernel samples, so it fills the output too."""
        rng, nodes = self._rng, []
        for slot, (schema, grammar) in enumerate(self._grammars):
            if not self._futures[slot]:
                text = json.dumps(random_value(rng, schema))
                self._futures[slot] = self._tokenizer.encode(text, add_special_tokens=False)
                self.sampler.add_request(slot, [1], self._dg.SamplingParams(grammar=grammar))
            future, count = self._futures[slot], rng.randint(1, 7)
            emitted, self._futures[slot] = future[:count], future[count:]
            self._out.tokens[slot, : len(emitted)] = torch.tensor(emitted)
            self._out.counts[slot] = len(emitted)
            row = [(0, -1), *zip(emitted[:-1], itertools.count())]
            while len(row) < NODES:
                row.append((rng.choice(future), rng.randrange(len(row))))
            nodes.append(row)
        tokens, parents = torch.tensor(nodes).unbind(2)
        return self._dg.DraftTree(tokens, parents, None, torch.full_like(self.slots, NODES))

    def verify(self, tree: Any) -> None:
        self.sampler.prepare(self.slots, tree)
        self.sampler.verify(self.slots, tree, self._logits, out=self._out)


def hints(dg: Any, clock: Clock) -> Iterator[None]:
    from transformers import PreTrainedTokenizerFast

    tokenizer, rng = PreTrainedTokenizerFast.from_pretrained(TOKENIZER), random.Random(0)
    compiler, grammars = dg.GrammarCompiler(tokenizer, len(tokenizer), deadline=300), []
    for schema in (random_schema(rng) for _ in range(CONSTRAINED)):
        spec = {"type": "json_schema", "json_schema": {"name": "random", "schema": schema}}
        grammars.append((schema, compiler.compile(spec, layout="spaced", extra_keys=False)))
    compiler.close()
    root, every, ahead = (ConstrainedBatch(dg, tokenizer, grammars) for _ in range(3))
    while True:
        for _ in range(CONSTRAINED_STEPS):
            tree = root.next_tree()
            with clock.times("hints"):
                root.sampler.hints(root.slots)
            with clock.times("masks + verify, after hints"):
                root.verify(tree)
            tree = every.next_tree()
            with clock.times("hints + refine_hints"):
                every.sampler.hints(every.slots)
                every.sampler.refine_hints(every.slots, tree)
            with clock.times("masks + verify, after refine_hints"):
                every.verify(tree)
            tree = ahead.next_tree()
            with clock.times("masks + verify + hints(wait=False)"):
                ahead.verify(tree)
                ahead.sampler.hints(ahead.slots, wait=False)
        yield


def run_the_feed_on_the_host(clock: Clock) -> None:
    """Matchers need the tokens that these small kernels hand over, so they really run."""
    from draftgram.kernels.runtime import module

    class Feed(module.HostModule):
        def bind(self, *kernel: Any) -> Callable[[int], None]:
            return partial(clock.on_device, super().bind(*kernel))

    on_cuda = module.CudaModule
    module.CudaModule = lambda source, device: (
        Feed(source) if "grammar_feed" in source.name else on_cuda(source, device)
    )


def main() -> None:
    if sys.argv[1] == "cpu":
        # Both sides on one core: two cores can differ by more than two versions do.
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
        clock = Clock(lambda: 0)
        groups = {"cpu-step": cpu_step(clock)}
    else:
        clock = Clock(idle_gpu.install())
        import draftgram as dg

        run_the_feed_on_the_host(clock)
        groups = {group.__name__: group(dg, clock) for group in (sampling, drafting, hints)}
    for line in sys.stdin:
        next(groups[line.strip()])
        print(json.dumps(clock.take_means()), flush=True)
    os._exit(0)  # CuPy would unload its modules through callbacks that no longer exist.


if __name__ == "__main__":
    main()
