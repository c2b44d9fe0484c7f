"""NVTX ranges for Nsight, switched on by DRAFTGRAM_NVTX=1 before the import."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

P = ParamSpec("P")
R = TypeVar("R")


def traced(phase: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Puts a range around a function. When ranges are off, the function is left as it is."""

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        if os.environ.get("DRAFTGRAM_NVTX") != "1" or torch.version.cuda is None:
            return function

        @functools.wraps(function)
        def in_range(*args: P.args, **kwargs: P.kwargs) -> R:
            with torch.cuda.nvtx.range(f"draftgram.{phase}"):
                return function(*args, **kwargs)

        return in_range

    return decorate
