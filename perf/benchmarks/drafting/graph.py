"""Drafting calls in CUDA graphs. On a CPU the same steps run without one, as a rehearsal.

Between replays the host checks the drafts against the text, so the commits are those of a server.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np
import torch

from draftgram.replay.run import advance
from perf.benchmarks.drafting.plan import SYNTHETIC_VOCAB, Plan, synthetic_text
from perf.gpu.cold_timer import ColdTimer, Run
from perf.gpu.targets import DRAFTING_US
from perf.peers.contender import NODES, DeviceContender, Sizes, Tokens
from perf.peers.roster import OURS, ROSTER
from perf.timer import quantiles

_WARM_UP = 3
_RECYCLING_STEPS = 20
_GUESSES = 8


def graph_steps(plan: Plan, timer: ColdTimer) -> Iterator[dict[int, Any]]:
    """Yields the results so far after each drafter and batch. Ours come first."""
    on_gpu = plan.device.type == "cuda"
    if on_gpu:
        batches, context, corpus_tokens = tuple(DRAFTING_US), 8192, 10_000_000
        steps = 100 if plan.quick else 400
    else:
        batches, context, corpus_tokens, steps = (4,), 1024, 50_000, 20
    length = context + (2 + steps + _RECYCLING_STEPS) * NODES
    text, corpus = synthetic_text(max(batches) * length, corpus_tokens)
    sizes = Sizes(SYNTHETIC_VOCAB, max(batches), length, plan.device)
    results: dict[int, Any] = {}
    for name in plan.among("vllm-ngram", "vllm-suffix"):
        with plan.skipping_on_failure(name):
            for batch in batches:
                texts = text[: batch * length].reshape(batch, length)
                with closing(ROSTER[name].make(sizes)) as contender:
                    loop = _Loop(contender, texts, context, corpus, timer)
                    # The peers learn nothing between steps, so their step is all `propose`.
                    result = loop.play(steps, also_apart=name == OURS)
                    if name == OURS:
                        result["recycle"] = loop.play_recycling()
                results.setdefault(batch, {})[name] = result
                case = f"{'graph' if on_gpu else 'no graph'}, batch {batch}"
                _show(case, name, result)
                if on_gpu and name == OURS:
                    what = f"{case}: median us (set for an H100)"
                    plan.target(what, result["step"]["p50_us"], "<=", DRAFTING_US[batch])
                yield results
    yield results  # With the peers that were skipped since.


def _show(case: str, name: str, result: dict[str, Any]) -> None:
    calls = (call for call in ("step", "propose", "commit", "recycle") if call in result)
    medians = ", ".join(f"{call} {result[call]['p50_us']:.1f} us" for call in calls)
    print(f"{case:<24}{name:<12}{result['tokens_per_step']:6.3f} tokens a step; {medians}")


class _Loop:
    def __init__(
        self,
        contender: DeviceContender,
        texts: Tokens,
        context: int,
        corpus: Sequence[Tokens],
        timer: ColdTimer,
    ) -> None:
        self._contender, self._texts, self._timer = contender, texts, timer
        self._lengths = [context] * len(texts)
        contender.load_corpus(corpus)
        for slot, text in enumerate(texts):
            contender.start(slot, text[:context])
        contender.stage_slots(list(range(len(texts))))
        contender.launch_propose()
        # Once outside a graph, so that all is compiled.
        self._accept()
        self._launch()

    def play(self, steps: int, also_apart: bool) -> dict[str, Any]:
        """With `also_apart`, every other step has a graph, and a cold start, for each call."""
        contender, capture = self._contender, self._timer.capture
        turns: list[dict[str, Run]] = [{"step": capture(self._launch)}]
        if also_apart:
            calls = {"commit": contender.launch_commit, "propose": contender.launch_propose}
            turns.append({name: capture(call) for name, call in calls.items()})
        tokens, taken = [], defaultdict(list)
        for step in range(steps):
            tokens.append(self._accept())
            for name, replay in turns[step % len(turns)].items():
                taken[name].append(self._timer.seconds(replay))
        times = {name: quantiles(samples[_WARM_UP:]) for name, samples in taken.items()}
        return {"tokens_per_step": round(sum(tokens) / steps, 4), **times}

    def play_recycling(self) -> dict[str, float]:
        """Comes last, since its guesses, which are random tokens of the text, change the drafts."""
        contender, rng, taken = self._contender, np.random.default_rng(0), []
        shape = len(self._texts), NODES, _GUESSES
        guesses = torch.empty(shape, dtype=torch.int32, device=contender.clock)
        probs = (0.5 ** torch.arange(1.0, 1 + _GUESSES)).repeat(*shape[:2], 1).to(guesses.device)
        recycle = partial(contender.launch_recycle, guesses, probs)
        for step in range(_RECYCLING_STEPS):
            self._accept()
            guesses.copy_(torch.from_numpy(rng.choice(self._texts.ravel(), shape)))
            contender.launch_commit()
            if step == 0:
                recycle()
                replay = self._timer.capture(recycle)
            else:
                taken.append(self._timer.seconds(replay))
            contender.launch_propose()
        return quantiles(taken[_WARM_UP:])

    def _accept(self) -> float:
        drafts = self._contender.read_drafts()
        counts = list(map(advance, drafts, self._texts, self._lengths))
        self._lengths = [old + new for old, new in zip(self._lengths, counts, strict=True)]
        contexts = [text[:length] for text, length in zip(self._texts, self._lengths, strict=True)]
        self._contender.stage_tokens(contexts, counts)
        return sum(counts) / len(counts)

    def _launch(self) -> None:
        self._contender.launch_commit()
        self._contender.launch_propose()
