"""The GPU's speed targets, and the verdict that the benchmarks' results give on each."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping
from functools import partial
from typing import Any, Literal, NamedTuple

DRAFTING_US = {32: 60, 256: 150}
"""For `propose` plus `commit` in a graph on an H100, by batch size."""


class Target(NamedTuple):
    what: str
    limit: float
    benchmark: str
    figures: Callable[[Any], list[float]]
    """Picks the cases that count out of the benchmark's results. The worst of them is judged."""


class Verdict(NamedTuple):
    what: str
    limit: float
    value: float | None
    result: Literal["met", "met so far", "NOT MET", "not measured"]


def drafting_us(results: Any, batch: int) -> list[float]:
    case = results.get("graph", {}).get(str(batch))
    return [case["draftgram"]["step"]["p50_us"]] if case else []


def verify_us(results: Any, batch: int) -> list[float]:
    return [
        case["times"]["draftgram"]["mean_us"]
        for case in results["cases"]
        if case["kernel"] == "verify" and (case["batch"], case["options"]) == (batch, "top-k+top-p")
    ]


def bitmask_ratios(results: Any, peer: str) -> list[float]:
    return [
        case["times"]["draftgram"]["p50_us"] / case["times"][peer]["p50_us"]
        for case in results["cases"]
        if peer in case["times"]
    ]


TARGETS = [
    *(
        Target(f"propose + commit, batch {n}, us", limit, "drafting", partial(drafting_us, batch=n))
        for n, limit in DRAFTING_US.items()
    ),
    Target("verify, batch 32, us", 150, "sampling", partial(verify_us, batch=32)),
    # Level, within the noise of kernels that take a few microseconds.
    Target(
        "apply_bitmask / xgrammar's", 1.1, "bitmask", partial(bitmask_ratios, peer="xgrammar-cuda")
    ),
]


def judge(results: Mapping[str, Any], cut_short: Container[str] = ()) -> list[Verdict]:
    """`results` holds those of each benchmark that ran, by its name.

    One that was `cut_short` may lack its worst case, so it can miss a target but not meet it.
    """
    verdicts = []
    for what, limit, benchmark, figures in TARGETS:
        worst = max(figures(results[benchmark]), default=None) if benchmark in results else None
        result = "not measured" if worst is None else "met" if worst <= limit else "NOT MET"
        if result == "met" and benchmark in cut_short:
            result = "met so far"
        verdicts.append(Verdict(what, limit, worst, result))
    return verdicts


def print_verdicts(verdicts: list[Verdict]) -> None:
    print(f"{'target (times are for an H100)':34}{'at most':>8}{'measured':>10}")
    for what, limit, value, result in verdicts:
        print(f"{what:34}{limit:8g}{'-' if value is None else f'{value:.2f}':>10}  {result}")
