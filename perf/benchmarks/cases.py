"""Times cases of a kernel beside its peers, and saves the results as they come."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

import torch

from draftgram.kernels.runtime.device import resolve_device
from perf.gpu.cold_timer import ColdTimer, Run
from perf.peers.installed import failure, versions
from perf.peers.roster import OURS
from perf.timer import quantiles, write_results

_WARM_UP = 2


class Case(NamedTuple):
    labels: dict[str, Any]
    runs: dict[str, Run]
    """One that verifies returns something with `counts`: the tokens that each row gained."""
    setup: Run = lambda: None
    """Runs, untimed, before each round."""
    rounds: int = 20
    calls: int = 1
    """How many calls a run makes."""

    def without_peers(self) -> Case:
        return self._replace(runs={OURS: self.runs[OURS]})


def measure(case: Case, timer: ColdTimer, rounds: int) -> dict[str, Any]:
    replays, skipped = {}, {}
    for name, run in case.runs.items():
        try:
            run()
            replays[name] = timer.capture(run)
        except Exception as error:  # A peer may be absent, lack nvcc, or refuse a capture.
            if name == OURS:
                raise
            skipped[name] = failure(error)

    taken: dict[str, list[float]] = {name: [] for name in replays}
    gained: dict[str, list[float]] = {}
    results: list[Any] = []
    for _ in range(_WARM_UP + rounds):
        case.setup()
        for name, replay in replays.items():
            elapsed = timer.seconds(lambda replay=replay: results.append(replay()))
            taken[name].append(elapsed / case.calls)
            if (counts := getattr(results.pop(), "counts", None)) is not None:
                gained.setdefault(name, []).append(mean(counts.tolist()))

    times = {name: quantiles(samples[_WARM_UP:]) for name, samples in taken.items()}
    for name, tokens in gained.items():
        times[name]["tokens_per_step"] = round(mean(tokens[_WARM_UP:]), 3)
    # By the mean, since a draw's cost varies with its luck.
    speedups = {
        name: round(summary["mean_us"] / times[OURS]["mean_us"], 2)
        for name, summary in times.items()
        if name != OURS
    }
    return {**case.labels, "times": times, "speedups": speedups, "skipped": skipped}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def run_cases(
    cases: Callable[[torch.device, bool], Iterator[Case]],
    description: str,
    arguments: list[str] | None = None,
) -> None:
    """A benchmark's `main`. A case that comes again replaces its earlier result."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", help="cpu or cuda; CUDA where there is one by default")
    parser.add_argument("--quick", action="store_true", help="fewer cases and rounds")
    parser.add_argument("--out", type=Path, metavar="FILE", help="write the results as JSON")
    options = parser.parse_args(arguments)
    device = resolve_device(options.device)
    timer, results, peer_versions = ColdTimer(device), {}, versions()
    quick_rounds = 20 if device.type == "cuda" else 3
    for case in cases(device, options.quick):
        label = " ".join(f"{key}={value}" for key, value in case.labels.items())
        results[label] = measure(case, timer, quick_rounds if options.quick else case.rounds)
        _show(label.removeprefix("kernel="), results[label])
        if options.out:
            report = {"timer": timer.report(), "peer_versions": peer_versions}
            write_results(
                options.out, report | {"cases": [*results.values()]}, ["flashinfer-python"]
            )


def _show(label: str, result: dict[str, Any]) -> None:
    ours = result["times"][OURS]
    notes = [f"{ours['tokens_per_step']:g} tokens"] if "tokens_per_step" in ours else []
    notes += [f"{ratio}x {name}" for name, ratio in result["speedups"].items()]
    notes += [f"{name} skipped: {why}" for name, why in result["skipped"].items()]
    print(f"{label:76} {ours['mean_us']:9.1f} us  {', '.join(notes)}", flush=True)
