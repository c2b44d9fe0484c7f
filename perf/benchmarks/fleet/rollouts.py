"""Tokens per step on `rollouts`, in chains of 8. Sample k of every group runs on replica k."""

from __future__ import annotations

import itertools
from contextlib import ExitStack
from typing import Any

import numpy as np

import draftgram as dg
from draftgram.replay.players import DrafterPlayer
from draftgram.replay.run import Replay
from draftgram.replay.trace import Conversation, Request
from perf.benchmarks.fleet.stores import BACKENDS, empty_store
from perf.workloads import Workloads, json_lines

_STEPS_BETWEEN_EXCHANGES = 16

Epoch = list[list[Conversation]]
"""By group, and then by sample."""


def measure(traces: Workloads) -> dict[str, Any]:
    def encoded(text: str) -> np.ndarray:
        return np.array(traces.tokenizer.encode(text, add_special_tokens=False), np.int32)

    groups = json_lines(traces.file("rollouts"))
    epochs = [
        [
            [
                Conversation([Request(encoded(group["prompt"]), encoded(text))], None)
                for text in samples
            ]
            for group in groups
            for samples in [group["epochs"][epoch]]
        ]
        for epoch in range(len(groups[0]["epochs"]))
    ]
    vocab_size, replicas = len(traces.tokenizer), len(epochs[0][0])
    results = {
        "one replica": play(epochs, vocab_size, 1, None),
        "apart": play(epochs, vocab_size, replicas, None),
    }
    for backend in BACKENDS:
        with empty_store(backend) as store:
            results[backend] = play(epochs, vocab_size, replicas, store)
    return {"replicas": replicas, "tokens_per_step_by_epoch": results}


def play(epochs: list[Epoch], vocab_size: int, replicas: int, store: str | None) -> list[float]:
    """All samples of an epoch run at once, and the replicas step in turn."""
    requests = [talk.requests[0] for epoch in epochs for group in epoch for talk in group]
    room = max(len(request.prompt) + len(request.response) for request in requests) + 9
    batch, figures = sum(map(len, epochs[0])) // replicas, []
    with ExitStack() as stack:
        options = {"chain": True, "device": "cpu", "history_store": store}
        drafters = [
            stack.enter_context(dg.Drafter(vocab_size, batch, room, 9, **options))
            for _ in range(replicas)
        ]
        for epoch in epochs:
            shares = [[t for group in epoch for t in group[k::replicas]] for k in range(replicas)]
            replays = [
                Replay(DrafterPlayer(drafter), share, batch)
                for drafter, share in zip(drafters, shares, strict=True)
            ]
            for step in itertools.count(1):
                is_over = not any([replay.step() for replay in replays])  # noqa: C419
                if is_over or step % _STEPS_BETWEEN_EXCHANGES == 0:
                    for drafter in drafters:
                        drafter.history.synchronize()
                if is_over:
                    break
            figures.append(round(sum(r.tokens for r in replays) / sum(r.steps for r in replays), 4))
    return figures
