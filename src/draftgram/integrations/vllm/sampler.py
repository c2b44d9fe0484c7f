"""Our sampler in vLLM's place, through `ModelState.custom_sampler`.

Temperature, top-k, top-p, min-p, the draw and verification are ours. Grammars, bias, penalties
and other logits processors stay vLLM's and come first, as do its logprobs.
"""

from __future__ import annotations

import copy
import functools
from typing import Any

import torch
from vllm.logger import init_logger
from vllm.v1.worker.gpu.model_states.interface import ModelState
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler

from draftgram.integrations.vllm.options import read_options
from draftgram.integrations.vllm.plugin import METHOD
from draftgram.integrations.vllm.verifier import Verifier
from draftgram.kernels.errors import InputError
from draftgram.sampler.params import SamplingParams

_logger = init_logger("vllm.draftgram")


def install_sampler(config: Any) -> None:
    model, method = config.model_config, config.speculative_config.rejection_sample_method
    for name, is_set in (
        (f"--logprobs-mode {model.logprobs_mode}", model.logprobs_mode.startswith("processed")),
        ("--return-sampling-mask", model.return_sampling_mask),
        ("--enable-trace-replay", model.enable_trace_replay),
        ("--enable-batch-sharded-sampling", config.parallel_config.enable_batch_sharded_sampling),
        ("--watermark-config", config.watermark_config is not None),
        (f"rejection_sample_method {method!r}", method not in ("standard", "block")),
    ):
        if is_set:
            raise InputError(f"speculator_options.sampler does not work with {name}")
    _hook_model_state()


@functools.cache
def _hook_model_state() -> None:
    """The model chooses its `ModelState` class, so a plugin can reach only their common base."""
    stock = ModelState.custom_sampler

    def custom_sampler(state: Any, sampler: Any) -> Any:
        spec = state.vllm_config.speculative_config
        is_ours = spec is not None and spec.custom_method == METHOD
        if not (is_ours and read_options(spec.speculator_options).sampler):
            return stock(state, sampler)
        _logger.info("draftgram is sampling")
        ours = _Sampler(sampler)
        return ours, _RejectionSampler(ours, spec, sampler.req_states.device)

    ModelState.custom_sampler = custom_sampler


class _Sampler(Sampler):  # type: ignore[misc]
    def __init__(self, stock: Any) -> None:
        # The runner reads and updates the stock sampler's states, so they carry over.
        self.__dict__.update(vars(stock))
        states = stock.req_states
        self.verifier = Verifier(
            states.vocab_size, states.max_num_reqs, stock.num_speculative_tokens, states.device
        )

    def add_request(self, req_idx: int, sampling_params: Any) -> None:
        given, theirs = sampling_params, copy.copy(sampling_params)
        theirs.top_k, theirs.top_p = 0, 1.0
        temperature, min_p = given.temperature, given.min_p
        if temperature and min_p and given.top_p < 1:
            # vLLM applies min-p before top-p, and we after. Its order gives other odds.
            temperature, min_p = 1.0, 0.0
        else:
            theirs.temperature, theirs.min_p = 1.0, 0.0
        super().add_request(req_idx, theirs)
        params = SamplingParams(
            temperature=temperature,
            top_k=min(given.top_k, self.req_states.vocab_size),
            top_p=given.top_p,
            min_p=min_p,
            seed=int(self.sampling_states.seeds.np[req_idx]),  # Alike on all ranks.
        )
        states = self.req_states
        generated = states.prefill_len.np[req_idx] - states.prompt_len.np[req_idx]
        self.verifier.add(req_idx, params, int(generated))

    def sample(
        self,
        logits: torch.Tensor,
        expanded_idx_mapping: torch.Tensor,
        idx_mapping: torch.Tensor,
        idx_mapping_np: Any,
        pos: torch.Tensor,
        *context: Any,
        return_logprobs: bool = False,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        logits = self.apply_sampling_params(
            logits,
            expanded_idx_mapping,
            idx_mapping,
            idx_mapping_np,
            pos,
            *context,
            skip_top_k_top_p=True,
        )
        return self.verifier.sample(self.slots(idx_mapping, pos), logits), logits

    def slots(self, idx_mapping: torch.Tensor, last_positions: torch.Tensor) -> torch.Tensor:
        """Makes padding of unfinished prefills: a draw would count as an output token."""
        is_over = last_positions + 1 >= self.req_states.prefill_len.gpu[idx_mapping]
        return torch.where(is_over, idx_mapping, -1)


class _RejectionSampler(RejectionSampler):  # type: ignore[misc]
    def _verify(
        self,
        logits: torch.Tensor,
        draft_logits: None,
        draft_sampled: torch.Tensor,
        pos: torch.Tensor,
        cu_num_logits: torch.Tensor,
        idx_mapping: torch.Tensor,
        idx_mapping_np: Any,
        expanded_idx_mapping: torch.Tensor,
        *context: Any,
    ) -> tuple[torch.Tensor, ...]:
        sampler = self.sampler
        logits = sampler.apply_sampling_params(
            logits,
            expanded_idx_mapping,
            idx_mapping,
            idx_mapping_np,
            pos,
            draft_sampled,
            *context,
            skip_top_k_top_p=True,
        )
        slots = sampler.slots(idx_mapping, pos[cu_num_logits[1:] - 1])
        return logits, *sampler.verifier.verify(slots, logits, draft_sampled, cu_num_logits)
