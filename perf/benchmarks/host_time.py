"""The host's time in each call of a step on CUDA, beside an earlier commit's. Needs no GPU.

python -m perf.benchmarks.host_time [--against COMMIT] [--calls sampling drafting hints] [--out F]

Each side runs in a process of its own on perf/gpu/idle_gpu.py, and the two take turns. Times are
CPU times, of all threads. They leave out the driver's own few microseconds for a launch.
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
from contextlib import ExitStack
from pathlib import Path

from perf.benchmarks.sides import ROOT, Sides, open_sides, take_turns, unpack_commit
from perf.gpu.idle_gpu import build_driver
from perf.timer import write_results

RELEASE = "ebad4ee"
GROUPS = ("sampling", "drafting", "hints")
TARGETS = {"sample": 0.25, "verify": 0.25, "propose + commit": 0.5, "hints": 0.5}
"""The most that a call may take, as a share of the release's time."""


def compare(sides: Sides, group: str, rounds: int) -> dict[str, dict[str, float]]:
    """A side answers with each call's mean seconds and launches."""
    taken = take_turns(sides, group, rounds)
    results = {}
    for call in taken["now"][0]:
        row = results[call] = {}
        for name, answers in taken.items():
            seconds, launches = zip(*(answer[call] for answer in answers), strict=True)
            row[f"{name}_us"] = round(1e6 * statistics.median(seconds), 1)
            row[f"{name}_launches"] = round(statistics.mean(launches), 1)
        row["ratio"] = round(row["now_us"] / row["before_us"], 3)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--against", default=RELEASE, help="a commit; by default the release")
    parser.add_argument("--calls", nargs="+", choices=GROUPS, default=GROUPS)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--out", type=Path)
    options = parser.parse_args()
    results = {}
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        environment = build_driver(folder)
        checkouts = {"before": unpack_commit(options.against, folder / "before"), "now": ROOT}
        program = ["-X", "faulthandler", "-m", "perf.benchmarks.host_time_calls"]
        sides = stack.enter_context(open_sides(checkouts, program, **environment))
        for group in options.calls:
            results |= compare(sides, group, max(1, options.rounds))
    print(
        f"{'us a call':34}{options.against[:9]:>10}{'now':>10}{'ratio':>8}{'target':>8}  launches"
    )
    for call, row in results.items():
        target = TARGETS.get(call, "") if options.against == RELEASE else ""
        print(
            f"{call:34}{row['before_us']:10.1f}{row['now_us']:10.1f}{row['ratio']:8.2f}{target:>8}"
            f"  {row['before_launches']:g} -> {row['now_launches']:g}"
        )
    if options.out:
        write_results(options.out, {"against": options.against, "calls": results})


if __name__ == "__main__":
    main()
