"""Times `apply_bitmask` beside xgrammar's kernels.

python -m perf.benchmarks.bitmask [--device cuda] [--quick] [--out FILE]
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch

import draftgram as dg
from perf.benchmarks.cases import Case, dtype_name, run_cases
from perf.benchmarks.sampling import VOCAB, make_logits
from perf.peers.roster import OURS

GRAPH_CALLS = 16
"""One call takes about as long as the timer's floor, which would pull every ratio towards 1."""


def xgrammar_apply(backend: str, logits: torch.Tensor, mask: torch.Tensor) -> None:
    import xgrammar

    xgrammar.apply_token_bitmask_inplace(logits, mask, backend=backend)


def bitmask_case(device: torch.device, batch: int, allowed: float, dtype: torch.dtype) -> Case:
    cuda = device.type == "cuda"
    logits = make_logits("flat", batch, dtype, device)
    bits = np.random.default_rng(0).random((batch, VOCAB)) < allowed
    mask = torch.tensor(np.packbits(bits, axis=1, bitorder="little").view(np.int32), device=device)
    # Each call has its own copy, so that none warms the cache for the next.
    inputs = [(logits.clone(), mask.clone()) for _ in range(GRAPH_CALLS if cuda else 1)]

    def on_each(apply: Callable[[torch.Tensor, torch.Tensor], object]) -> None:
        for pair in inputs:
            apply(*pair)

    runs = {OURS: partial(on_each, dg.apply_bitmask)}
    for backend in ("triton", "cuda") if cuda else ("cpu",):
        runs[f"xgrammar-{backend}"] = partial(on_each, partial(xgrammar_apply, backend))
    labels = {"kernel": "bitmask", "batch": batch, "allowed": allowed, "dtype": dtype_name(dtype)}
    # Calls of microseconds: among few of them, one interruption would decide the mean.
    return Case(labels, runs, rounds=1000 if allowed > 0.99 else 100, calls=len(inputs))


def cases(device: torch.device, quick: bool) -> Iterator[Case]:
    cuda = device.type == "cuda"
    usual = torch.bfloat16 if cuda else torch.float32
    for batch in (1, 32, 256) if cuda else (1, 32):
        for dtype in (usual,) if quick else (torch.float32, torch.bfloat16):
            for allowed in (0.001, 0.95) if quick else (0.001, 0.5, 0.95, 0.999, 1.0):
                yield bitmask_case(device, batch, allowed, dtype)


if __name__ == "__main__":
    run_cases(cases, __doc__)
