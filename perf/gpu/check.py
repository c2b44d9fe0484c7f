"""Tests and times everything on a GPU, in eight minutes and without a network: `make gpu-check`."""

from __future__ import annotations

import argparse
import os
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

from draftgram.kernels.errors import BackendError
from draftgram.kernels.runtime.cuda import cupy_cuda
from draftgram.kernels.runtime.device import resolve_device
from draftgram.kernels.runtime.nvrtc import nvrtc_version
from perf.gpu.parts import ROOT, Outcome, Part, built_ahead, find_cuda_tool, run_part
from perf.gpu.targets import Verdict, judge, print_verdicts
from perf.timer import write_results

SECONDS = 460
"""Eight minutes, less the time to start and to report."""

REQUIRED = ("agreement", "graph", "step-rules")
"""The check passes only if these parts ran, with no test skipped."""

_CLEAN_REPORTS = {
    "memcheck": "ERROR SUMMARY: 0 errors",
    "racecheck": "RACECHECK SUMMARY: 0 hazards",
}
_REHEARSAL_SECONDS = 1800
_XGRAMMAR_KERNEL = "xgrammar.kernels.apply_token_bitmask_inplace_cuda"


def plan(folder: Path, rehearse: bool, suite: Sequence[str]) -> list[Part]:
    device = "cpu" if rehearse else "cuda"
    environment = {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT / "src"), os.getenv("PYTHONPATH")])),
        "PYTHONUNBUFFERED": "1",
        "HF_HUB_OFFLINE": "1",
        **({"CUDA_VISIBLE_DEVICES": ""} if rehearse else {"DRAFTGRAM_REQUIRE_CUDA": "1"}),
    }

    def tests(name: str, seconds: int, *options: str) -> Part:
        report = folder / f"{name}.xml"
        chosen = ("-m", "not cuda", "-k", "cpu") if rehearse else ("-m", "cuda")
        command = [sys.executable, "-m", "pytest", "-q", *chosen, *options]
        command += ["--continue-on-collection-errors", "--tb=short", f"--junitxml={report}"]
        single_threaded = environment | {"OMP_NUM_THREADS": "1"}
        return Part(name, seconds, command, report, single_threaded, required=name in REQUIRED)

    def sanitizer(tool: str, seconds: int) -> Part:
        workload = [sys.executable, "-m", "tests.gpu.workload", device]
        if rehearse:
            note = "its workload alone, on the CPU"
            return Part(tool, seconds, workload, environment=environment, note=note)
        program = find_cuda_tool("compute-sanitizer")
        command = [program, "--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
        # By default it stops waiting for the first CUDA call sooner than torch may take to import.
        command += ["--launch-timeout", "0", "--target-processes", "application-only", *workload]
        # Each tensor becomes an allocation of its own, whose bounds the tool can see.
        uncached = environment | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
        skip = "" if program else "needs compute-sanitizer"
        clean = _CLEAN_REPORTS[tool]
        return Part(tool, seconds, command, None, uncached, clean, skip, clean_report=clean)

    def benchmark(name: str, seconds: int, *options: str, extension: str = "") -> Part:
        out = folder / f"{name}.json"
        command = [sys.executable, "-m", f"perf.benchmarks.{name}", "--device", device, "--quick"]
        command += [*options, "--out", str(out)]
        return Part(name, seconds, command, out, environment, extension=extension)

    workers = min(8, len(os.sched_getaffinity(0)) // 2)
    parallel = ("-n", str(workers)) if workers > 1 and find_spec("xdist") else ()
    return [
        # The first part also pays for the builds.
        tests("agreement", 90, "tests/gpu/test_agreement.py"),
        benchmark("drafting", 55, "--parts", "graph"),
        benchmark("sampling", 55),
        tests("graph", 25, "tests/gpu/test_graph.py"),
        tests("step-rules", 25, "tests/gpu/test_step_rules.py"),
        tests("generation", 40, "tests/gpu/test_generation.py"),
        tests("suite", 65, *suite, "--ignore=tests/gpu", *parallel),
        # Late, since its peer takes long to build.
        benchmark("bitmask", 25, extension="" if rehearse else _XGRAMMAR_KERNEL),
        sanitizer("memcheck", 40),
        sanitizer("racecheck", 40),
    ]


def check_gpu() -> None:
    """Refuses a machine on which every part would fail or be skipped."""
    resolve_device("cuda")
    nvrtc_version()
    cupy_cuda()


def run_all(parts: Sequence[Part], folder: Path, seconds: float) -> dict[str, Outcome]:
    """Prints the table as it goes. No part can take the time that is kept for the later ones."""
    deadline, outcomes = time.monotonic() + seconds, {}
    print(f"{'part':10} {'result':8} seconds")
    for index, part in enumerate(parts):
        kept = sum(later.seconds for later in parts[index + 1 :] if not later.skip)
        limit = deadline - time.monotonic() - kept
        outcome = outcomes[part.name] = run_part(part, limit, folder / f"{part.name}.log")
        lines = [f"{part.name:10} {outcome.status:8} {outcome.seconds:7.0f}  {outcome.detail}"]
        lines += [f"    failed: {test}" for test in outcome.failures[:5]]
        lines += [f"    skipped {count}: {reason}" for reason, count in outcome.skips.items()]
        print(*lines, sep="\n", flush=True)
    return outcomes


def reasons_to_fail(
    outcomes: Mapping[str, Outcome], verdicts: Sequence[Verdict], rehearse: bool, strict: bool
) -> list[str]:
    """A missed target is none, since the targets are for one model of GPU."""
    reasons = [f"{name} failed" for name, outcome in outcomes.items() if outcome.status == "failed"]
    if not rehearse:
        reasons += [f"{name} did not run" for name in REQUIRED if name not in outcomes]
    elif all(outcome.status == "skipped" for outcome in outcomes.values()):
        reasons.append("nothing ran")
    if strict:
        reasons += [f"{name} has skips" for name, o in outcomes.items() if o.skipped_any]
    if strict and not rehearse:
        reasons += [f"no figure for {each.what}" for each in verdicts if each.value is None]
    return reasons


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="run what can run on the CPU")
    parser.add_argument("--strict", action="store_true", help="fail on any skip or missing figure")
    parser.add_argument("--only", nargs="+", metavar="PART", help="run only these parts")
    parser.add_argument("--suite", nargs="+", metavar="PATH", default=["tests"])
    parser.add_argument("--out", type=Path, default=ROOT / "build/gpu-check", help="a folder")
    options = parser.parse_args(argv)
    folder = options.out.resolve()
    parts = plan(folder, options.rehearse, options.suite)
    names = [part.name for part in parts]
    if not set(options.only or ()) <= set(names):
        parser.error(f"the parts are {', '.join(names)}")
    try:
        if not options.rehearse:
            check_gpu()
    except BackendError as error:
        print(
            f"gpu-check: {error}\nThe option --rehearse runs what can run on the CPU.",
            file=sys.stderr,
        )
        return 1

    folder.mkdir(parents=True, exist_ok=True)
    chosen = [part for part in parts if part.name in (options.only or names)]
    with ExitStack() as builds:
        chosen = [
            builds.enter_context(built_ahead(part, folder / f"{part.name}-build.log"))
            for part in chosen
        ]
        outcomes = run_all(chosen, folder, _REHEARSAL_SECONDS if options.rehearse else SECONDS)
    verdicts = judge(
        {name: o.results["results"] for name, o in outcomes.items() if o.results},
        [name for name, o in outcomes.items() if o.status == "failed"],
    )
    print_verdicts(verdicts)
    reasons = reasons_to_fail(outcomes, verdicts, options.rehearse, options.strict)
    report = {
        "rehearsal": options.rehearse,
        "success": not reasons,
        "targets": [verdict._asdict() for verdict in verdicts],
        "parts": {name: asdict(outcome) for name, outcome in outcomes.items()},
    }
    write_results(folder / "report.json", report, ("cupy-cuda12x", "cupy-cuda13x"))
    kind = "rehearsal, without a GPU," if options.rehearse else "check"
    result = f"FAILED ({'; '.join(reasons)})" if reasons else "passed"
    met = sum(verdict.result == "met" for verdict in verdicts)
    print(f"The {kind} {result}, with {met} of {len(verdicts)} targets met.")
    print(f"The report is {folder / 'report.json'}")
    return int(bool(reasons))


if __name__ == "__main__":
    sys.exit(main())
