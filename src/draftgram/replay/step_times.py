"""A user's measured step times, by the number of tokens in a step and by batch size."""

from __future__ import annotations

import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from draftgram import CostCurve, InputError


class StepTimes:
    """`measured` is `{"tokens", "seconds"}`, or has one such for each size in `"batches"`."""

    def __init__(self, measured: Any) -> None:
        batches = measured.get("batches") if isinstance(measured, Mapping) else None
        if batches is None:
            batches = {1: measured}
        if not isinstance(batches, Mapping) or not batches:
            raise InputError('"batches" must map batch sizes to step times')
        self._curves: dict[int, CostCurve] = {}
        for batch, points in batches.items():
            if not str(batch).isdecimal():
                raise InputError(f'the keys of "batches" must be batch sizes, not {batch!r:.40}')
            if not isinstance(points, Mapping) or not {"tokens", "seconds"} <= points.keys():
                raise InputError('expected an object with lists of "tokens" and "seconds"')
            self._curves[int(batch)] = CostCurve(points["tokens"], points["seconds"])
        self._counts = sorted({float(n) for points in batches.values() for n in points["tokens"]})
        if len(self._counts) < 2:
            raise InputError("the cost of drafts needs the times of at least two token counts")
        self.most_tokens = self._counts[-1]
        self.curve = cache(self._curve)

    @staticmethod
    def read(path: Path) -> StepTimes:
        try:
            return StepTimes(json.loads(path.read_bytes()))
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}: {error}") from None

    def share_of(self, batch: int, rows: int) -> CostCurve:
        """For `rows` that stand for a full batch of their like: the same cost by nodes a row."""
        counts = np.array(self._counts)
        return CostCurve((counts * rows / batch).tolist(), self.curve(batch)(counts).tolist())

    def _curve(self, rows: int) -> CostCurve:
        """Lies between the curves of the nearest batch sizes that were measured."""
        sizes = sorted(self._curves)
        seconds = np.array([self._curves[size](self._counts) for size in sizes])
        between = [float(np.interp(rows, sizes, column)) for column in seconds.T]
        return CostCurve(self._counts, between)  # type: ignore[arg-type]
