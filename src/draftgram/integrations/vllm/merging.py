"""vLLM's neural speculators, with their guesses merged into draftgram's chains.

Each step, a neural speculator first rebuilds its own cache from the tokens that were verified. So
it does not matter to it which drafts those came from.
"""

from __future__ import annotations

from typing import Any

import torch
from vllm.v1.worker.gpu.spec_decode.eagle.speculator import EagleSpeculator
from vllm.v1.worker.gpu.spec_decode.mtp.speculator import MTPSpeculator
from vllm.v1.worker.gpu.spec_decode.standalone_ar.speculator import StandaloneARSpeculator

from draftgram.integrations.serving.chains import ChainReader
from draftgram.integrations.serving.guesses import Guesses
from draftgram.integrations.vllm.memory import build_awake
from draftgram.integrations.vllm.speculator import Speculator


class _Merging(Speculator):
    """vLLM sizes everything for the whole chain, and the draft model runs only its first steps."""

    def __init__(self, vllm_config: Any, device: torch.device, req_states: Any) -> None:
        super().__init__(vllm_config, device)
        self.start_drafting(vllm_config, req_states)
        # It would learn from the verdicts on our drafts as if they were its own.
        self.use_acceptance_estimator = False
        self._steps = self.chains.drafting.options.neural_steps(self.max_drafts)
        self._last_tokens = req_states.last_sampled_tokens
        build_awake(lambda: self._allocate(device), self.chains.drafter.device)

    def _allocate(self, device: torch.device) -> None:
        self._by_depth = [
            ChainReader(self.max_num_reqs, 1 + depth, device) for depth in range(1 + self._steps)
        ]
        self._best = Guesses(self.max_num_reqs, 1, device)
        # Column 0 is the root's, and the others hold each guess's chance given those before it.
        self._chances = torch.ones(
            self.max_num_reqs, 1 + self._steps, dtype=torch.float32, device=device
        )

    def propose(
        self,
        input_batch: Any,
        attn_metadata: Any,
        slot_mappings: Any,
        last_hidden_states: Any,
        aux_hidden_states: Any,
        num_sampled: torch.Tensor,
        *args: Any,
        dummy_run: bool = False,
        num_speculative_tokens: int | None = None,
        **kwargs: Any,
    ) -> torch.Tensor:
        count = self.max_drafts if num_speculative_tokens is None else num_speculative_tokens
        guesses: torch.Tensor = super().propose(
            input_batch,
            attn_metadata,
            slot_mappings,
            last_hidden_states,
            aux_hidden_states,
            num_sampled,
            *args,
            dummy_run=dummy_run,
            # Graphs are captured by chain length, so that is passed on, and the loops cut it.
            num_speculative_tokens=min(count, 1) if self._steps == 1 else count,
            **kwargs,
        )
        if dummy_run:
            return guesses
        slots = self.chains.commit(input_batch, num_sampled)
        depth, probs = min(count, self._steps), None
        tokens = torch.cat((self._last_tokens[input_batch.idx_mapping], guesses[:, :depth]), 1)
        if not self.use_local_argmax_reduction:
            probs = self._chances[: input_batch.num_reqs, : 1 + depth].cumprod(1)
        return self.chains.propose(
            slots,
            count,
            with_confidences=self.enable_adaptive_verification,
            merge=self._by_depth[depth].full(tokens, probs),
        )

    def _maybe_predict_acceptance(
        self, logits: torch.Tensor, idx_mapping: torch.Tensor, draft_step: torch.Tensor
    ) -> None:
        """Runs inside the draft model's graphs, where the step is known only to the device."""
        rows = logits.shape[0]
        _, probs = self._best.read(logits[:, None])
        self._chances[:rows, 1:].scatter_(1, draft_step.expand(rows, 1), probs[:, 0])

    def _configure_decode_metadata_update(self) -> None:
        super()._configure_decode_metadata_update()
        if self._steps == 1:
            # A graph of all the later steps would be empty.
            self.supports_decode_metadata_update = False

    def _multi_step_decode(self, *args: Any) -> None:
        super()._multi_step_decode(*args[:-1], min(args[-1], self._steps))

    def _fused_multi_step_decode(self, *args: Any, num_speculative_steps: int = 0) -> None:
        """The steps come by name in a capture, and otherwise last."""
        *others, steps = (*args, num_speculative_steps) if num_speculative_steps else args
        super()._fused_multi_step_decode(*others, min(steps, self._steps))


class MergingEagle(_Merging, EagleSpeculator):  # type: ignore[misc]
    pass


class MergingMTP(_Merging, MTPSpeculator):  # type: ignore[misc]
    pass


class MergingDraftModel(_Merging, StandaloneARSpeculator):  # type: ignore[misc]
    pass
