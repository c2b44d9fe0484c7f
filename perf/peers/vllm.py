"""vLLM's suffix and ngram speculators, which are Triton kernels and draft chains.

They read the engine's own copy of the tokens, so keeping that copy is not charged to them.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence
from functools import cache
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from perf.peers.contender import DeviceContender, Draft, Sizes, Tokens
from perf.peers.installed import import_alone
from perf.timer import seconds


class _Speculator(DeviceContender):
    def __init__(self, sizes: Sizes, speculator_class: type, **options: Any) -> None:
        super().__init__(sizes)
        self._contexts = self._slots.new_zeros(sizes.slots, sizes.max_context)
        self._lengths = torch.zeros_like(self._slots)
        self._last = torch.zeros_like(self._slots, dtype=torch.int64)
        self._sampled = torch.ones_like(self._slots)
        self._prompt_lengths = np.zeros(sizes.slots, np.int32)
        config = SimpleNamespace(
            speculative_config=SimpleNamespace(
                num_speculative_tokens=sizes.shape.nodes - 1, **options
            ),
            scheduler_config=SimpleNamespace(max_num_seqs=sizes.slots),
            model_config=SimpleNamespace(max_model_len=sizes.max_context),
        )
        requests = SimpleNamespace(
            all_token_ids=SimpleNamespace(gpu=self._contexts),
            total_len=SimpleNamespace(gpu=self._lengths),
            prompt_len=SimpleNamespace(np=self._prompt_lengths),
            req_id_to_index={slot: slot for slot in range(sizes.slots)},
        )
        self._speculator = speculator_class(config, sizes.device, requests)
        # Triton compiles anew for these sizes, which must not be timed.
        self._extend(0, np.zeros(1, np.int32), 1)
        self.stage_slots([0])
        self.launch_propose()

    def start(self, slot: int, prompt: Tokens) -> None:
        self._prompt_lengths[slot] = len(prompt)
        self._extend(slot, prompt, len(prompt))

    def launch_propose(self) -> None:
        self._drafts = self._speculator.propose(
            SimpleNamespace(num_reqs=len(self.slots), idx_mapping=self.slots),
            attn_metadata=None,
            slot_mappings=None,
            last_hidden_states=None,
            aux_hidden_states=None,
            num_sampled=self._sampled,
            num_rejected=None,
            last_sampled=self._last,
            next_prefill_tokens=None,
            temperature=None,
            seeds=None,
        )

    def read_drafts(self) -> list[Draft]:
        return [Draft.chain(tokens) for tokens in self._drafts.tolist()]

    def stage_tokens(self, contexts: list[Tokens], counts: list[int]) -> None:
        for slot, context, count in zip(self._staged, contexts, counts, strict=True):
            self._extend(slot, context, count)

    def launch_commit(self) -> None:
        """They learn nothing between steps."""

    def _extend(self, slot: int, context: Tokens, count: int) -> None:
        start, end = len(context) - count, len(context)
        self._contexts[slot, start:end].copy_(torch.from_numpy(context[start:]))
        self._lengths[slot], self._last[slot] = end, int(context[-1])


class VllmNgram(_Speculator):
    def __init__(self, sizes: Sizes) -> None:
        speculator = _module("ngram").NgramGPUSpeculator
        super().__init__(sizes, speculator, prompt_lookup_min=1, prompt_lookup_max=5)

    def load_corpus(self, documents: Sequence[Tokens]) -> float:
        """It drafts from a request's own context alone."""
        return 0.0

    def finish(self, slot: int) -> None:
        """It keeps nothing."""


class VllmSuffix(_Speculator):
    def __init__(self, sizes: Sizes, capacity: int = 1 << 24) -> None:
        """The capacity is more than its default, so that it can hold a corpus of 10M tokens."""
        super().__init__(
            sizes,
            _module("suffix").SuffixSpeculator,
            suffix_decoding_max_tree_depth=24,
            suffix_decoding_corpus_tokens=capacity,
            suffix_decoding_max_cached_requests=10_000,
            enable_adaptive_verification=False,
        )
        self._speculator.on_requests_finished([0])
        self._speculator.reset_state()

    def load_corpus(self, documents: Sequence[Tokens]) -> float:
        """It has no corpora: documents go in as the responses of finished requests."""
        width = self._contexts.shape[1]
        pieces = [d[i : i + width] for d in documents for i in range(0, len(d), width)]

        def load() -> None:
            self._prompt_lengths[0] = 0
            for piece in pieces:
                self._extend(0, piece, len(piece))
                self._speculator.on_requests_finished([0])

        return seconds(load, self.clock)

    def finish(self, slot: int) -> None:
        self.timed("finish", lambda: self._speculator.on_requests_finished([slot]))


@cache
def _module(method: str) -> ModuleType:
    import triton
    import triton.language as tl

    runner = "vllm.v1.worker.gpu"
    imports = {
        "vllm.config": SimpleNamespace(VllmConfig=object),
        "vllm.logger": SimpleNamespace(init_logger=logging.getLogger),
        "vllm.triton_utils": SimpleNamespace(HAS_TRITON=True, tl=tl, triton=triton),
        "vllm.utils.torch_utils": SimpleNamespace(async_tensor_h2d=_upload),
        f"{runner}.input_batch": SimpleNamespace(InputBatch=object),
        f"{runner}.spec_decode.speculator": SimpleNamespace(BaseSpeculator=object),
    }
    return import_alone("vllm", f"{runner}.spec_decode.{method}.speculator", imports)


def _upload(values: list[int], device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    host = torch.tensor(values, dtype=dtype, pin_memory=device.type == "cuda")
    return host.to(device, non_blocking=True)
