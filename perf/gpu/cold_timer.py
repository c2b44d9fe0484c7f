"""Times calls as a decode step meets them: from a CUDA graph, and with cold caches."""

from __future__ import annotations

import gc
import warnings
from collections.abc import Callable
from typing import Any

import torch

from perf.timer import quantiles, seconds

Run = Callable[[], Any]

# Several times any GPU's L2 cache. The passes take longer than even a slow host's launch.
_FLUSH_BYTES, _FLUSH_PASSES = 1 << 30, 2
_FLOOR_SAMPLES = 30


class ColdTimer:
    """On a CPU there is neither graph nor flush, and the wall clock times the calls."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._on_gpu = device, device.type == "cuda"
        self._ballast = torch.zeros(_FLUSH_BYTES // 4 if self._on_gpu else 0, device=device)
        self._samples = self._late = 0
        cell = torch.zeros(1, device=device)
        cell.fill_(1)
        with warnings.catch_warnings(action="ignore"):  # torch warns of an empty graph.
            empty = self.capture(lambda: None)
        floors = {"empty_graph": empty, "one_kernel": self.capture(lambda: cell.fill_(1))}
        self._floors = {
            name: quantiles([self.seconds(replay) for _ in range(1 + _FLOOR_SAMPLES)][1:])
            for name, replay in floors.items()
        }

    def capture(self, run: Run) -> Run:
        """`run` must have run once, so that all is compiled. Replays return what it returns."""
        if not self._on_gpu:
            return run
        graph = torch.cuda.CUDAGraph()
        collects = gc.isenabled()
        gc.disable()  # Freeing an earlier graph would break the capture.
        try:
            # After a failed capture, torch would stay on the capture's stream.
            with torch.cuda.stream(torch.cuda.current_stream()), torch.cuda.graph(graph):
                result = run()
        finally:
            if collects:
                gc.enable()

        def replay() -> Any:
            graph.replay()
            return result

        return replay

    def seconds(self, replay: Run) -> float:
        self._samples += 1
        if not self._on_gpu:
            return seconds(replay)
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        # Like a forward pass, this empties the cache and keeps the device busy during the launch.
        # It reads: writing would leave dirty lines, for the timed call to write back.
        for _ in range(_FLUSH_PASSES):
            self._ballast.sum()
        start.record()
        replay()
        end.record()
        self._late += start.query()
        end.synchronize()
        return start.elapsed_time(end) / 1e3

    def report(self) -> dict[str, Any]:
        """Every time includes the floor. A late sample may include a wait for the host as well."""
        return {"floor": self._floors, "samples": self._samples, "late_samples": self._late}
