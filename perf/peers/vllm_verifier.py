"""How vLLM's V2 runner verifies chains of one-hot drafts: it filters every row, then rejects.

Its bookkeeping around the two is left out: gathering the drafts and the options of each row, and
counting the rejected. It accepts a draft by chance, so it gains other tokens than ours.
"""

from __future__ import annotations

from contextlib import nullcontext
from functools import cache
from types import ModuleType, SimpleNamespace
from typing import Any, Generic, NamedTuple, TypeVar

import torch

import draftgram as dg
from perf.peers.installed import import_alone

CHUNK_BYTES = 1 << 30
"""The most float32 logits that vLLM verifies at once."""

_Key = TypeVar("_Key")


class Verified(NamedTuple):
    tokens: torch.Tensor
    counts: torch.Tensor


class VllmVerifier:
    """`tokens` are [B, N] chains with their roots, and `logits` [B, N, V]. Calls read them anew."""

    def __init__(self, tokens: torch.Tensor, logits: torch.Tensor, params: dg.SamplingParams):
        if params.temperature not in (0, 1) or params.min_p:
            raise ValueError("vLLM's kernels for temperature and min-p are not loaded")
        batch, self._nodes, vocab_size = logits.shape
        self._tokens, self._logits, device = tokens, logits, logits.device
        self._chunk = max(1, CHUNK_BYTES // (4 * vocab_size * self._nodes))
        self._slots = torch.arange(batch, device=device)
        self._seeds = self._slots.clone()
        self._temperatures = torch.full((batch,), float(params.temperature), device=device)
        self._starts = torch.arange(batch + 1, dtype=torch.int32, device=device) * self._nodes
        self._row_slots = self._slots.repeat_interleave(self._nodes)
        self._positions = torch.arange(self._nodes, device=device).repeat(batch)
        self._depths = self._positions.int()
        self._top_k = self._top_p = None
        if params.temperature and params.top_k:
            self._top_k = torch.full_like(self._depths, params.top_k)
        if params.temperature and params.top_p < 1:
            self._top_p = torch.full_like(self._depths, params.top_p, dtype=torch.float32)

    def __call__(self) -> Verified:
        chunks = [self._verify(first) for first in range(0, len(self._slots), self._chunk)]
        return Verified(
            *(chunks[0] if len(chunks) == 1 else map(torch.cat, zip(*chunks, strict=True)))
        )

    def _verify(self, first: int) -> tuple[torch.Tensor, torch.Tensor]:
        slots = self._slots[first : first + self._chunk]
        rows = slice(first * self._nodes, (first + len(slots)) * self._nodes)
        logits = self._logits.flatten(0, 1)[rows]
        k, p = (None if each is None else each[rows] for each in (self._top_k, self._top_p))
        if filters := k is not None or p is not None:
            logits = _filters().apply_top_k_top_p_triton(
                logits.to(torch.float32, copy=True), k, p, has_topp_only_rows=k is None
            )
        return _rejection().rejection_sample(
            logits,
            draft_logits_cache=None,
            draft_sampled=self._tokens.view(-1)[rows],
            cu_num_logits=self._starts[: len(slots) + 1],
            pos=self._positions[rows],
            idx_mapping=slots,
            expanded_idx_mapping=self._row_slots[rows],
            expanded_local_pos=self._depths[rows],
            temperature=self._temperatures,
            seed=self._seeds,
            num_speculative_steps=self._nodes - 1,
            skip_masked_vocab_blocks=filters,
        )


class _NeverWarmedUp(Generic[_Key]):
    """The base of vLLM's launchers, which only its warm-up needs."""


def _triton_utils() -> dict[str, Any]:
    import triton
    import triton.language as tl
    from triton.language.extra import libdevice

    utils = SimpleNamespace(HAS_TRITON=True, tl=tl, tldevice=libdevice, triton=triton)
    return {"vllm.triton_utils": utils}


def _unused(*names: str, **used: object) -> SimpleNamespace:
    return SimpleNamespace(**dict.fromkeys(names), **used)


def _multiprocessors(index: int | None) -> int:
    return 1 if index is None else torch.cuda.get_device_properties(index).multi_processor_count


@cache
def _filters() -> ModuleType:
    import triton

    warm_up, platform = "vllm.model_executor.warmup.jit_warmup", {"is_cuda_alike": lambda: True}
    imports = _triton_utils() | {
        "vllm": _unused("envs"),
        "vllm.platforms": SimpleNamespace(current_platform=SimpleNamespace(**platform)),
        "vllm.utils.gpu_sync_debug": SimpleNamespace(gpu_sync_allowed=nullcontext),
        "vllm.utils.math_utils": SimpleNamespace(next_power_of_2=triton.next_power_of_2),
        "vllm.utils.platform_utils": SimpleNamespace(num_compute_units=_multiprocessors),
        warm_up: _unused(
            *("WarmupChoices", "WarmupIntRange", "_when"),
            *("get_ast_full_name", "get_function_source_node"),
            VllmJitKernel=_NeverWarmedUp,
        ),
    }
    launchers = f"{warm_up}_triton_helper"
    imports[launchers] = import_alone("vllm", launchers, imports)
    return import_alone("vllm", "vllm.v1.sample.ops.topk_topp_triton", imports)


@cache
def _rejection() -> ModuleType:
    runner = "vllm.v1.worker.gpu"
    imports = _triton_utils() | {
        f"{runner}.sample.watermark": _unused("philox_gumbel_block_argmax"),
        f"{runner}.spec_decode.draft_logits": _unused("draft_logits_row", DraftLogitsCache=object),
        f"{runner}.spec_decode.fly": _unused("compute_fly_entropy"),
    }
    gumbel = f"{runner}.sample.gumbel"
    imports[gumbel] = import_alone("vllm", gumbel, imports)
    return import_alone("vllm", f"{runner}.spec_decode.rejection_sampler_utils", imports)
