"""What each engine verifies, and the flags that set its drafts."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple


class Engine(NamedTuple):
    chain: bool
    widths: Sequence[int]
    """The sizes of draft to try, root included."""
    packs: bool
    """Whether a step pays for the nodes that it uses, rather than for full rows."""
    flags: Callable[[int, int], str]
    """For a width, and the guesses that the server's own drafter makes, if any."""


def _vllm_flags(width: int, guesses: int) -> str:
    config: dict[str, Any] = {"method": "draftgram", "num_speculative_tokens": width - 1}
    if guesses:
        config["model"] = "YOUR_DRAFTER"
        config["speculator_options"] = {"merge": "YOUR_METHOD", "merge_steps": guesses}
    return f"--speculative-config '{json.dumps(config)}'"


def _sglang_flags(width: int, guesses: int) -> str:
    nodes = f"--speculative-num-draft-tokens {width}, with DRAFTGRAM_SGLANG=1"
    if guesses:
        chain = f"--speculative-num-steps {width - 1} --speculative-eagle-topk 1"
        return f"{chain} {nodes} DRAFTGRAM_SGLANG_MERGE_STEPS={guesses}"
    return f"--speculative-algorithm NGRAM {nodes}"


def _transformers_flags(width: int, guesses: int) -> str:
    return f"Generator(max_nodes={width}{', assistant_model=...' if guesses else ''})"


ENGINES = {
    "vllm": Engine(True, (2, 3, 4, 6, 9, 13, 17), False, _vllm_flags),
    "sglang": Engine(False, (2, 3, 4, 6, 8, 12, 16, 32), False, _sglang_flags),
    "transformers": Engine(False, (32,), True, _transformers_flags),
}
