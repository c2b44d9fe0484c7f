"""The speed-up that `draftgram replay` predicts, beside the one that `Generator` measures.

Both are for a batch that is kept full, and leave out the prompts' passes. Generators with and
without drafts take turns, step by step. The command sees only the model's step times, and the
tokens that were timed. Those times are taken at the case's mean context, and in turns with its
runs, since a machine's pace changes within seconds, and not equally for narrow and wide steps.
The generators plan with five rounds taken beforehand, and the prediction from those is given too.
"""

from __future__ import annotations

import argparse
import calendar
import contextlib
import inspect
import io
import ipaddress
import json
import shutil
import statistics
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import draftgram as dg
from draftgram.cli.main import main as draftgram
from draftgram.integrations.transformers import Generator, Update
from draftgram.integrations.transformers.forward import Forward
from draftgram.integrations.transformers.step_times import (
    as_lists,
    measure_step_times,
    timed_rounds,
    typical_seconds,
)
from draftgram.kernels.runtime.device import resolve_device
from draftgram.replay.step_times import StepTimes
from perf.benchmarks.prompts import FREE_FORM
from perf.timer import write_results
from perf.workloads import TOKENIZER

_NODES = 32
"""`Generator`'s widest tree. A cost beyond the timed sizes would be a guess from the last two."""
_TASKS = "Write a short story about", "Explain the history of", "Give me some advice on"
_TOPICS = "sailing", "bread", "chess", "bees", "old maps", "night trains", "glass", "mountains"


def _code_edits() -> Iterator[str]:
    """Over short functions of Python's standard library."""
    for module in (statistics, calendar, ipaddress, shutil):
        for name, function in inspect.getmembers(module, inspect.isfunction):
            if function.__module__ == module.__name__:
                code = inspect.getsource(function)
                if 300 < len(code) < 700:
                    task = f"Rename the function {name} to renamed, and repeat the rest unchanged."
                    yield f"{task}\n\n```python\n{code}```"


def workloads() -> dict[str, list[str]]:
    tasks = [f"{task} {topic}." for topic, task in product(_TOPICS, _TASKS)]
    return {"code edits": list(_code_edits()), "free-form": [*FREE_FORM, *tasks]}


@dataclass
class Run:
    """It ends when its last prompt starts, since the batch drains from there."""

    updates: Iterator[Update]
    prompts: int
    answers: dict[int, list[int]] = field(default_factory=dict)
    seconds: float = 0.0
    tokens: int = 0

    @property
    def is_over(self) -> bool:
        return len(self.answers) == self.prompts

    def advance(self) -> None:
        started = time.perf_counter()
        update = next(self.updates)
        # A request's first update comes from its prompt's pass.
        if update.index in self.answers:
            self.seconds += time.perf_counter() - started
            self.tokens += len(update.tokens)
        self.answers.setdefault(update.index, []).extend(update.tokens)


def take_turns(runs: list[Run], rounds: Iterator[dict[int, float]], every: int) -> dict[str, Any]:
    """Returns the step times of one of the `rounds` for `every` so many tokens of the first run."""
    timings = []
    while waiting := [run for run in runs if not run.is_over]:
        if runs[0].tokens >= every * len(timings):
            timings.append(next(rounds))
        min(waiting, key=lambda run: run.tokens).advance()
    return as_lists(typical_seconds(timings)) | {"rounds": len(timings)}


def predict(name: str, prompts: list[list[int]], run: Run, times: Any, batch: int) -> float:
    records = [
        {"prompt_token_ids": [*prompts[index], tokens[0]], "output_ids": tokens[1:]}
        for index, tokens in run.answers.items()
        if tokens[1:]
    ]
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()) as out:
        log, times_file = Path(folder, "log.jsonl"), Path(folder, "times.json")
        log.write_text("".join(json.dumps(record) + "\n" for record in records))
        times_file.write_text(json.dumps(times))
        options = ["--engine=transformers", f"--step-times={times_file}", f"--concurrency={batch}"]
        if draftgram(["replay", str(log), "--tokenizer", name, "--json", *options]):
            raise SystemExit("the replay failed")
    return json.loads(out.getvalue())["estimates"][0]["speed_up"]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=TOKENIZER)
    parser.add_argument("--device")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--prompts", type=int, default=24, help="of each workload")
    parser.add_argument("--max-tokens", type=int, default=96)
    parser.add_argument("--out", type=Path, metavar="FILE")
    args = parser.parse_args(arguments)

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    model.to(resolve_device(args.device))
    params = dg.SamplingParams(temperature=0, max_tokens=args.max_tokens)
    results, step_times = {}, {}
    for batch, (workload, texts) in product(args.batches, workloads().items()):
        chats = [[{"role": "user", "content": text}] for text in texts[: args.prompts]]
        if len(chats) <= 2 * batch:
            parser.error(f"{workload} has too few prompts to keep a batch of {batch} full")
        prompts = tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, return_dict=False
        )
        case = f"{workload}, batch {batch}"
        context = round(statistics.mean(map(len, prompts)) + args.max_tokens / 2)
        first = measure_step_times(model, [batch], context=context, max_nodes=_NODES)
        # A fresh Generator would spend part of so short a run on learning its costs.
        shared = {"max_batch": batch, "max_nodes": _NODES, "cost": StepTimes(first).curve(batch)}
        with contextlib.ExitStack() as stack:
            runs = []
            # A log cannot show what recycling gains.
            for draft, options in ((False, {}), (True, {}), (True, {"recycle": 0})):
                generator = stack.enter_context(Generator(model, tokenizer, **shared, **options))
                updates = generator.stream(prompts, params, draft=draft)
                runs.append(Run(stack.enter_context(contextlib.closing(updates)), len(prompts)))
            rounds = timed_rounds(Forward(model), batch, context, _NODES)
            stack.enter_context(contextlib.closing(rounds))
            times = take_turns(runs, rounds, every=args.max_tokens)
        step_times[case] = {"beforehand": first["batches"][str(batch)], "in turns": times}
        plain, drafted, unrecycled = (run.tokens / run.seconds for run in runs)
        row = {
            "predicted": predict(args.model, prompts, runs[1], times, batch),
            "predicted beforehand": predict(args.model, prompts, runs[1], first, batch),
            "measured": drafted / plain,
            "without recycling": unrecycled / plain,
        }
        results[case] = {key: round(x, 3) for key, x in row.items()}
        print(f"{workload:12} batch {batch}", *(f"{k} {x:.2f}" for k, x in row.items()), flush=True)
    if args.out:
        write_results(
            args.out, {"model": args.model, "step_times": step_times, "speed_ups": results}
        )


if __name__ == "__main__":
    main()
