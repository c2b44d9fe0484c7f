"""The speculator that vLLM's model runner builds, on each rank of its last pipeline stage."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from vllm import envs
from vllm.distributed import get_tp_group
from vllm.logger import init_logger
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator

from draftgram.integrations.vllm.chains import Chains
from draftgram.integrations.vllm.corpus_calls import WorkerCorpora
from draftgram.integrations.vllm.options import Options, read_options
from draftgram.integrations.vllm.plugin import METHOD

# Under vLLM's name, since only its own loggers print at INFO.
_logger = init_logger("vllm.draftgram")


class DraftgramSpeculator(BaseSpeculator):  # type: ignore[misc]
    def __init__(self, vllm_config: Any, device: torch.device, req_states: Any) -> None:
        spec = vllm_config.speculative_config
        options = read_options(spec.speculator_options)
        if options.sampler:
            from draftgram.integrations.vllm.sampler import install_sampler

            install_sampler(vllm_config)
        tokenizer = cached_tokenizer_from_config(vllm_config.model_config)
        # This thread may be allocating from the pool that sleep mode unmaps. Corpus calls come
        # during sleep too, and read our tables.
        with ThreadPoolExecutor(1) as thread:
            built = thread.submit(_build, req_states, options, tokenizer)
        self._chains, self.corpora = built.result()
        self._count: int = spec.num_speculative_tokens
        drafter = self._chains.drafter
        self.enable_adaptive_verification: bool = spec.enable_adaptive_verification
        self.draft_token_confidence_probs = self._chains.confidences
        _logger.info(
            "draftgram is drafting %d tokens a step on %s, in %.0f MiB, with the corpora %s",
            self._count,
            drafter.device,
            drafter.memory_bytes / 2**20,
            drafter.corpora.list(),
        )

    def init_cudagraph_manager(self, cudagraph_mode: Any) -> None:
        """The drafter's few launches follow the sampler's, outside vLLM's graphs."""

    def capture(self) -> None:
        """See `init_cudagraph_manager`."""

    def add_request(self, req_index: int, new_req_data: Any) -> None:
        self._chains.add(req_index, new_req_data)

    def on_requests_finished(self, finished_req_ids: set[str]) -> None:
        self._chains.finish(finished_req_ids)

    def reset_state(self) -> None:
        self._chains.drafter.history.clear()

    def propose(
        self,
        input_batch: Any,
        attn_metadata: Any,
        slot_mappings: Any,
        last_hidden_states: Any,
        aux_hidden_states: Any,
        num_sampled: torch.Tensor,
        *unused: Any,
        dummy_run: bool = False,
        num_speculative_tokens: int | None = None,
        **unused_by_name: Any,
    ) -> torch.Tensor:
        if dummy_run:
            # Its rows name slots that real requests may hold.
            return self._chains.drafts[: input_batch.num_reqs]
        return self._chains.step(
            input_batch,
            num_sampled,
            self._count if num_speculative_tokens is None else num_speculative_tokens,
            with_confidences=self.enable_adaptive_verification,
        )

    def shutdown(self) -> None:
        self.corpora.release()
        self._chains.drafter.close()
        super().shutdown()


def _build(states: Any, options: Options, tokenizer: Any) -> tuple[Chains, WorkerCorpora]:
    device = states.all_token_ids.gpu.device
    if device.type == "cuda":
        torch.cuda.set_device(device)
    chains = Chains(states, options, tokenizer, get_tp_group().cpu_group)
    corpora = WorkerCorpora(chains.drafter.corpora)
    if device.type == "cuda":
        if METHOD in (envs.VLLM_PLUGINS or ()):  # The routes are on.
            corpora.reserve(device)
        torch.cuda.synchronize(device)  # The steps run on another stream than this thread's.
    return chains, corpora
