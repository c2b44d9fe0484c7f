"""Draws what a replay found."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from draftgram import InputError

_REAL, _PALE = "#1f6fb2", "#b8c4d0"


def new_figure(path: Path) -> Any:
    """Fails now, rather than after the replay, if the plot cannot be written."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise InputError("--plot needs matplotlib: install draftgram[plot]") from None
    figure = Figure(figsize=(16, 4), layout="constrained")
    formats = figure.canvas.get_supported_filetypes()
    if path.suffix[1:].lower() not in formats:
        raise InputError(f"--plot must end in one of: {', '.join(sorted(formats))}")
    if not path.parent.is_dir():
        raise InputError(f"the folder of --plot, {path.parent}, does not exist")
    return figure


def draw(
    figure: Any,
    report: Mapping[str, Any],
    calibration: NDArray[np.float64],
    by_nodes: Mapping[int, float],
    is_whole_log: bool,
) -> None:
    """The first panel has the report's estimates, or else the tokens per step of `by_nodes`."""
    gain_axes, along_axes, source_axes, calibration_axes = figure.subplots(1, 4)
    if estimates := report.get("estimates"):
        places = [estimate["concurrency"] for estimate in estimates]
        rival = "own_drafter" if "own_drafter" in estimates[0] else "prompt_lookup"
        for label, colour, rows in (
            ("draftgram", _REAL, estimates),
            (rival.replace("_", " "), _PALE, [estimate[rival] for estimate in estimates]),
        ):
            gain_axes.plot(places, [row["speed_up"] for row in rows], "o-", c=colour, label=label)
        gain_axes.yaxis.set_major_formatter("{x:g}x")
        gain_axes.set(title=f"Speed-up of decoding, {report['engine']}", xlabel="concurrency")
        gain_axes.legend(frameon=False)
    else:
        places = sorted(by_nodes)
        gain_axes.plot(places, [by_nodes[nodes] for nodes in places], "o-", color=_REAL)
        title = "Tokens per step" if is_whole_log else "Tokens per step, in a sample"
        gain_axes.set(title=title, xlabel="nodes a request, root included")
    gain_axes.set_xscale("log", base=2)
    gain_axes.set_xticks(places, map(str, places))

    parts = report["along_the_log"]
    ends = [0, *(part["until_token"] for part in parts)]
    along_axes.stairs([part["tokens_per_step"] for part in parts], ends, baseline=None, color=_REAL)
    along_axes.set(title="Tokens per step along the log", xlabel="tokens generated")
    along_axes.xaxis.set_major_formatter("{x:,.0f}")
    along_axes.locator_params(axis="x", nbins=4)
    for axes in (gain_axes, along_axes):
        axes.axhline(1, color=_PALE, linestyle="--", linewidth=1)
        axes.set_ylim(0, 1.05 * axes.get_ylim()[1])

    sources = {name: counts for name, counts in report["sources"].items() if counts["offered"]}
    for outcome, colour, shift in (("offered", _PALE, -0.2), ("accepted", _REAL, 0.2)):
        heights = [counts[outcome] / report["steps"] for counts in sources.values()]
        bars = source_axes.bar(
            np.arange(len(sources)) + shift, heights, 0.4, color=colour, label=outcome
        )
        source_axes.bar_label(bars, fmt="%.2f", fontsize=8)
    source_axes.set_xticks(range(len(sources)), list(sources), rotation=30)
    source_axes.set(title="Drafts per step by source")
    source_axes.legend(frameon=False)

    drafts, predicted, accepted = calibration[:, calibration[0] > 0]
    calibration_axes.plot([0, 1], [0, 1], "--", color=_PALE)
    calibration_axes.plot(predicted / drafts, accepted / drafts, "o-", color=_REAL)
    calibration_axes.set(title="Acceptance of a draft", xlabel="predicted", ylabel="real")
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
