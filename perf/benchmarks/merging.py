"""Tokens per step when draftgram merges a neural drafter's guesses, beside either alone.

The trace folder needs neural.jsonl, with lines of `{"workload", "conversation", "turns":
[{"tokens", "probs"}]}`: a model's likeliest token, and its probability, at each place of the
responses. The conversations before the listed ones warm the drafter, without guesses. The listed
turns are then played one at a time, with the next three or seven guesses as the neural draft.
"""

from __future__ import annotations

import argparse
import random
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from statistics import geometric_mean
from typing import Any

import numpy as np
import torch

import draftgram as dg
from draftgram.replay.estimate import merged_tokens_per_step
from draftgram.replay.outcomes import steps_of
from draftgram.replay.players import DrafterPlayer, drafts_of
from draftgram.replay.run import Admission, Draft, Replay, Tokens
from perf.timer import write_results
from perf.workloads import Workloads, add_options, json_lines

_SHALLOW, _DEEP = 3, 7
_SWITCH_MATCH = 4
_SHAPES = {"chain-8": (9, True), "tree-16": (16, False)}
_DEEP_SHAPES = {"chain-7": (8, True), "chain-15": (16, True), "tree-16": (16, False)}
_CASES = ("alone", "merged", "merged without probs", "merged with random guesses")

Turn = Mapping[str, Sequence[Any]]


class RecordedDrafter:
    """Guesses were recorded along the true text, so each stands only below the one before it."""

    def __init__(
        self, turns: Sequence[Turn], with_probs: bool = True, depth: int = _SHALLOW
    ) -> None:
        self._turns: Iterator[Turn] = iter(turns)
        self._with_probs, self._depth = with_probs, depth

    def admit(self, slot: int, admission: Admission) -> None:
        self._turn, self._start = next(self._turns), len(admission.prompt)

    def draft(self, slots: list[int], contexts: list[Tokens]) -> dg.DraftTree:
        (context,) = contexts
        place = len(context) - self._start
        ahead = slice(place, place + self._depth)
        tokens = torch.tensor([[int(context[-1]), *self._turn["tokens"][ahead]]])
        probs = torch.tensor([[1.0, *self._turn["probs"][ahead]]]).cumprod(1)
        width = tokens.shape[1]
        parents, sizes = torch.arange(-1, width - 1)[None], torch.tensor([width])
        return dg.DraftTree(tokens, parents, probs if self._with_probs else None, sizes)


class KeepingPlayer(DrafterPlayer):
    """Keeps all of the other drafter's guesses, and fills the rest of the draft."""

    def _propose_options(self, slots: list[int], contexts: list[Tokens]) -> dict[str, Any]:
        return super()._propose_options(slots, contexts) | {"keep_merged": True}


class Switch:
    """Takes our chain where the context's last tokens occurred before, and else the guesses.

    Without a drafter of ours, it always takes the guesses.
    """

    def __init__(self, neural: RecordedDrafter, ours: DrafterPlayer | None) -> None:
        self._neural, self._ours = neural, ours

    def admit(self, slot: int, admission: Admission) -> None:
        self._neural.admit(slot, admission)
        if self._ours:
            self._ours.admit(slot, admission)

    def propose(self, slots: list[int], contexts: list[Tokens]) -> list[Draft]:
        if self._ours:
            drafts = self._ours.propose(slots, contexts)
            if _repeats(contexts[0]):
                return drafts
        return drafts_of(self._neural.draft(slots, contexts))

    def commit(self, slots: list[int], contexts: list[Tokens], counts: list[int]) -> None:
        if self._ours:
            self._ours.commit(slots, contexts, counts)

    def finish(self, slot: int) -> None:
        if self._ours:
            self._ours.finish(slot)


def _repeats(context: Tokens) -> bool:
    if len(context) <= _SWITCH_MATCH:
        return False
    windows = np.lib.stride_tricks.sliding_window_view(context, _SWITCH_MATCH)
    return bool((windows[:-1] == windows[-1]).all(axis=1).any())


def measure(traces: Workloads, workload: str, listed: Sequence[Any]) -> dict[str, float]:
    conversations, vocab_size = traces.conversations(workload), len(traces.tokenizer)
    earlier = conversations[: listed[0]["conversation"]]
    chosen = [conversations[line["conversation"]] for line in listed]
    played = [
        conversation._replace(requests=conversation.requests[: len(line["turns"])])
        for conversation, line in zip(chosen, listed, strict=True)
    ]
    turns = [turn for line in listed for turn in line["turns"]]
    rng = random.Random(0)
    noise = [t | {"tokens": rng.choices(range(vocab_size), k=len(t["tokens"]))} for t in turns]

    def warm(nodes: int, chain: bool) -> dg.Drafter:
        drafter = dg.Drafter(vocab_size, 8, 1 << 17, nodes, chain, device="cpu")
        Replay(DrafterPlayer(drafter), earlier, 8).run()
        return drafter

    results = {
        "neural": Replay(Switch(RecordedDrafter(turns), None), played, 1).run().tokens_per_step
    }
    with warm(*_SHAPES["chain-8"]) as drafter:
        switch = Switch(RecordedDrafter(turns), DrafterPlayer(drafter))
        results["chain-8, switch"] = Replay(switch, played, 1).run().tokens_per_step
    for shape, (nodes, chain) in _SHAPES.items():
        others = None, RecordedDrafter(turns), RecordedDrafter(turns, False), RecordedDrafter(noise)
        for case, other in zip(_CASES, others, strict=True):
            with warm(nodes, chain) as drafter:
                player = DrafterPlayer(drafter, other=other)
                replay = Replay(player, played, 1).run()
            results[f"{shape}, {case}"] = replay.tokens_per_step
            if case == "alone" and chain:
                # What `draftgram replay --draft-acceptance` makes of the two drafters' own figures.
                results[f"{shape}, estimated"] = merged_tokens_per_step(
                    steps_of(replay.outcomes, 1), _SHALLOW, results["neural"]
                )
            if case == "merged":
                results[f"{shape}, predicted / real"] = player.predicted_tokens / replay.tokens

    deep = partial(RecordedDrafter, turns, depth=_DEEP)
    results["seven guesses"] = Replay(Switch(deep(), None), played, 1).run().tokens_per_step
    for shape, case, player in [
        *((shape, "merged", partial(DrafterPlayer, other=deep())) for shape in _DEEP_SHAPES),
        ("chain-7", "merged without probs", partial(DrafterPlayer, other=deep(with_probs=False))),
        ("chain-15", "kept", partial(KeepingPlayer, other=deep())),
    ]:
        with warm(*_DEEP_SHAPES[shape]) as drafter:
            replay = Replay(player(drafter), played, 1).run()
        results[f"seven guesses, {shape}, {case}"] = replay.tokens_per_step
    return results


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_options(parser)
    options = parser.parse_args(arguments)
    traces = Workloads(options.traces, options.tokenizer)
    if not (path := traces.file("neural")):
        parser.error(f"--traces: {options.traces} holds no neural.jsonl")
    lines = json_lines(path)
    names = options.workloads or list(dict.fromkeys(line["workload"] for line in lines))
    columns = {
        name: measure(
            traces, name, [n for n in lines if n["workload"] == name][: options.conversations]
        )
        for name in traces.present(names)
    }
    results = {}
    print(f"{'':46}", *(f"{name:>10}" for name in (*columns, "mean")))
    for case in next(iter(columns.values()), ()):
        row = {name: column[case] for name, column in columns.items()}
        row["geometric mean"] = geometric_mean(row.values())
        results[case] = {name: round(value, 4) for name, value in row.items()}
        print(f"{case:46}", *(f"{value:10.3f}" for value in row.values()))
    if options.out:
        write_results(options.out, results)


if __name__ == "__main__":
    main()
