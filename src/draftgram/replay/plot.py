"""Draws what a replay found."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from draftgram import InputError
from draftgram.replay.run import Tally

_REAL, _PALE = "#1f6fb2", "#b8c4d0"


def new_figure(path: Path) -> Any:
    """Fails now, rather than after the replay, if the plot cannot be written."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise InputError("--plot needs matplotlib: install draftgram[plot]") from None
    figure = Figure(figsize=(13, 4), layout="constrained")
    formats = figure.canvas.get_supported_filetypes()
    if path.suffix[1:].lower() not in formats:
        raise InputError(f"--plot must end in one of: {', '.join(sorted(formats))}")
    if not path.parent.is_dir():
        raise InputError(f"the folder of --plot, {path.parent}, does not exist")
    return figure


def draw(
    figure: Any, by_nodes: Mapping[int, Tally], nodes: int, sources: Mapping[str, Mapping[str, int]]
) -> None:
    """`sources` and the calibration are those of the replay with `nodes` nodes."""
    budget_axes, source_axes, calibration_axes = figure.subplots(1, 3)
    sizes = sorted(by_nodes)
    budget_axes.plot(sizes, [by_nodes[size].tokens_per_step for size in sizes], "o-", color=_REAL)
    budget_axes.set_xscale("log", base=2)
    budget_axes.set_xticks(sizes, map(str, sizes))
    budget_axes.set(title="Tokens per step", xlabel="nodes a request, root included")

    tally = by_nodes[nodes]
    for outcome, colour, shift in (("offered", _PALE, -0.2), ("accepted", _REAL, 0.2)):
        heights = [counts[outcome] / tally.steps for counts in sources.values()]
        places = [place + shift for place in range(len(sources))]
        bars = source_axes.bar(places, heights, 0.4, color=colour, label=outcome)
        source_axes.bar_label(bars, fmt="%.2f")
    source_axes.set_xticks(range(len(sources)), list(sources))
    source_axes.set(title=f"Drafts per step by source, {nodes} nodes")
    source_axes.legend(frameon=False)

    drafts, predicted, accepted = tally.calibration[:, tally.calibration[0] > 0]
    calibration_axes.plot([0, 1], [0, 1], "--", color=_PALE)
    calibration_axes.plot(predicted / drafts, accepted / drafts, "o-", color=_REAL)
    calibration_axes.set(title="Acceptance of a draft", xlabel="predicted", ylabel="real")
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
