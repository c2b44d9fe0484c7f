"""A replay's report, in words."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from draftgram.kernels.errors import printable


def describe_replay(report: Mapping[str, Any]) -> Iterator[str]:
    yield (
        "{tokens_per_step:.3f} tokens per step (predicted: {predicted_tokens_per_step:.3f}), "
        "with {nodes_per_step:.1f} nodes".format(**report)
    )
    yield "{requests:,} requests, {tokens:,} tokens, {steps:,} steps".format(**report)
    yield from _by_cause(report, "approximated")
    for source, counts in report["sources"].items():
        if counts["offered"]:
            yield f"  {source:10}{counts['accepted']:>11,} of {counts['offered']:,} drafts accepted"
    if len(parts := report["along_the_log"]) > 1:
        yield "along the log: " + " ".join(f"{part['tokens_per_step']:.2f}" for part in parts)
        yield "warm, in its second half: {warm_tokens_per_step:.3f}".format(**report)
    yield "{prompt_tokens:,} prompt tokens, whose prefill drafts do not speed up".format(**report)
    microseconds = 1e6 * report["drafting_seconds_per_step"]
    yield f"drafting took {microseconds:,.0f} us for each step of the batch, on {report['device']}"
    yield from _by_cause(report, "skipped")
    if report.get("refused_schemas") or report.get("refused_responses"):
        yield (
            "without a grammar: {refused_schemas} requests whose schema did not compile, "
            "and the rest of {refused_responses} responses that broke theirs".format(**report)
        )


def _by_cause(report: Mapping[str, Any], outcome: str) -> list[str]:
    return [f"{outcome} {count:,}: {printable(cause)}" for cause, count in report[outcome].items()]


def describe_estimates(report: Mapping[str, Any]) -> Iterator[str]:
    if not (estimates := report["estimates"]):
        return
    is_merged = "own_drafter" in estimates[0]
    yield f"\nSpeed-up over plain decoding, on a steadily loaded {report['engine']} server:"
    rivals = "your drafter    gain" if is_merged else "prompt lookup"
    yield f"concurrency  draftgram    warm  {rivals}  drafts  set"
    for row in estimates:
        if is_merged:
            rival = f"{row['own_drafter']['speed_up']:13.2f}x{row['gain']:7.2f}x"
        else:
            rival = f"{row['prompt_lookup']['speed_up']:14.2f}x"
        yield (
            f"{row['concurrency']:11}{row['speed_up']:10.2f}x{row['warm']['speed_up']:7.2f}x{rival}"
            f"{row['drafts']:8}  {_advice(row)}"
        )
    if any(row["sampled"] for row in estimates):
        yield "Estimated from a sample of the log."
    yield from (f"Assumed: {assumption}." for assumption in report["assumptions"])


def _advice(row: Mapping[str, Any]) -> str:
    if not row["flags"] and row["warm"]["flags"]:
        return f"once warm, {row['warm']['flags']}"
    return row["flags"] or "nothing: n-gram drafts do not pay"


def doubts(report: Mapping[str, Any]) -> Iterator[str]:
    overlap = report.get("corpus_overlap")
    if overlap and overlap["held"]:
        yield (
            "the corpus holds {held} of {sampled} sampled responses of this log, which overstates "
            "the gain: build it from other requests".format(**overlap)
        )
    for concurrency in report.get("unfilled_concurrencies", ()):
        yield f"no estimate for concurrency {concurrency}: the log is too short to fill the batch"
    for row in report.get("estimates", ()):
        if row["extrapolated"] or row["warm"]["extrapolated"]:
            yield (
                f"at concurrency {row['concurrency']}, steps have more tokens than any that was "
                "timed, so their cost is a guess"
            )
