"""Our sampler in vLLM's place, and the logits that recycling needs.

Bans, temperature, top-k, top-p, min-p, the draw and verification are ours. Grammars, bias,
penalties and other logits processors stay vLLM's and come first, as do its logprobs.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from vllm.logger import init_logger
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler

from draftgram.integrations.vllm.chains import Chains
from draftgram.integrations.vllm.memory import build_awake
from draftgram.integrations.vllm.verifier import Verifier, take_options
from draftgram.kernels.errors import InputError

_logger = init_logger("vllm.draftgram")


def check_sampler(config: Any) -> None:
    model, method = config.model_config, config.speculative_config.rejection_sample_method
    for name, is_set in (
        ("--return-sampling-mask", model.return_sampling_mask),
        ("--enable-trace-replay", model.enable_trace_replay),
        ("--enable-batch-sharded-sampling", config.parallel_config.enable_batch_sharded_sampling),
        ("--watermark-config", config.watermark_config is not None),
        (f"rejection_sample_method {method!r}", method not in ("standard", "block")),
    ):
        if is_set:
            raise InputError(f"speculator_options.sampler does not work with {name}")


def join_samplers(runner: Any, chains: Chains) -> OurSampler | None:
    """Replaces the runner's samplers as the options ask. A model that has its own keeps them."""
    if type(runner.rejection_sampler) is not RejectionSampler:
        return None
    if chains.drafting.sampler is None:
        runner.rejection_sampler = _Recycling(runner.rejection_sampler, chains)
        return None
    _logger.info("draftgram is sampling")
    ours = OurSampler(runner.sampler, chains, bool(runner.model_config.logits_processors))
    runner.rejection_sampler = _Verifying(runner.rejection_sampler, chains)
    runner.sampler = runner.rejection_sampler.sampler = ours
    return ours


class OurSampler(Sampler):  # type: ignore[misc]
    def __init__(self, stock: Any, chains: Chains, has_processors: bool) -> None:
        # The runner reads and updates the stock sampler's states, so they carry over.
        self.__dict__.update(vars(stock))
        self.drafting = chains.drafting
        self.verifier = build_awake(lambda: Verifier(chains.drafting), chains.drafter.device)
        self.has_prefill = True
        self._has_processors = has_processors

    def add_request(self, req_idx: int, sampling_params: Any) -> None:
        """The speculator has admitted each real request, with its output. Profiling adds others."""
        if req_idx not in self.req_states.index_to_req_id:
            self.admit(req_idx, sampling_params, ())

    def admit(self, req_idx: int, sampling_params: Any, output: Sequence[int]) -> None:
        theirs = copy.copy(sampling_params)
        ours = take_options(
            theirs,
            self.req_states.vocab_size,
            logprobs_are_processed=self.logprobs_mode.startswith("processed"),
            has_processors=self._has_processors,
        )
        super().add_request(req_idx, theirs)
        seed = int(self.sampling_states.seeds.np[req_idx])  # Alike on all ranks.
        self.drafting.start_sampling(req_idx, replace(ours, seed=seed), output)

    def __call__(self, logits: torch.Tensor, input_batch: Any) -> Any:
        self.has_prefill = input_batch.has_prefill
        return super().__call__(logits, input_batch)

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
            logits, expanded_idx_mapping, idx_mapping, idx_mapping_np, pos, *context
        )
        slots = self.past_prefill(idx_mapping, pos) if self.has_prefill else idx_mapping
        return self.verifier.sample(slots, logits).view(-1), logits

    def past_prefill(self, idx_mapping: torch.Tensor, last_positions: torch.Tensor) -> torch.Tensor:
        """Makes padding of unfinished prefills: a draw would count as an output token."""
        is_over = last_positions + 1 >= self.req_states.prefill_len.gpu[idx_mapping]
        return torch.where(is_over, idx_mapping, -1)


class _Recycling(RejectionSampler):  # type: ignore[misc]
    def __init__(self, stock: Any, chains: Chains) -> None:
        self.__dict__.update(vars(stock))
        self._chains = chains

    def __call__(self, logits: torch.Tensor, input_batch: Any, *args: Any) -> Any:
        self._batch = input_batch
        output = super().__call__(logits, input_batch, *args)
        self._chains.read_guesses(input_batch, logits)
        return output


class _Verifying(_Recycling):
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
        sampler, batch, slots = self.sampler, self._batch, idx_mapping
        logits = sampler.apply_sampling_params(
            logits, expanded_idx_mapping, idx_mapping, idx_mapping_np, pos, draft_sampled, *context
        )
        if batch.has_prefill:
            slots = sampler.past_prefill(idx_mapping, pos[cu_num_logits[1:] - 1])
        tree, _ = self._chains.reader.unpack(draft_sampled, cu_num_logits)
        # vLLM verifies a very large batch in parts. Its guesses then take a pass of their own.
        is_whole = len(idx_mapping_np) == batch.num_reqs
        return logits, *sampler.verifier.verify(slots, tree, logits, cu_num_logits, is_whole)
