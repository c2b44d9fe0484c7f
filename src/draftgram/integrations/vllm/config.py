"""What `"method": "draftgram"` stands for. Only an engine that asks for it imports this."""

from __future__ import annotations

import functools
from typing import Any

from vllm.v1.worker.gpu.spec_decode.speculator_config import SpeculatorConfig

from draftgram.integrations.vllm.corpus_calls import WORKER_METHOD, answer_call
from draftgram.integrations.vllm.options import read_options
from draftgram.integrations.vllm.plugin import check_version
from draftgram.kernels.checks import check_int
from draftgram.kernels.errors import BackendError, InputError
from draftgram.kernels.limits import MAX_NODES

_DEFAULT_DRAFTS = 8


class DraftgramConfig(SpeculatorConfig):  # type: ignore[misc]
    speculator_class = f"{__package__}.speculator.DraftgramSpeculator"
    supported_options = frozenset({"speculator_options"})
    prefer_dense_token_history = True
    adaptive_verification_uses_draft_logits = False

    def __init__(self, spec_config: Any) -> None:
        super().__init__(spec_config)
        # The scheduler's process and every worker come by here, before their first request.
        _extend_engine()

    @classmethod
    def configure(cls, spec: Any) -> None:
        from vllm.platforms import current_platform

        check_version()
        if not (current_platform.is_cuda() or current_platform.is_cpu()):
            raise BackendError(
                f"draftgram runs on CUDA or a CPU, not on {current_platform.device_name}"
            )
        for name in ("model", "prompt_lookup_min", "prompt_lookup_max"):
            if getattr(spec, name):
                raise InputError(f"draftgram takes no {name!r} in the speculative config")
        if spec.num_speculative_tokens is None:
            spec.num_speculative_tokens = _DEFAULT_DRAFTS
        check_int("num_speculative_tokens", spec.num_speculative_tokens, 1, MAX_NODES - 1)
        read_options(spec.speculator_options)
        super().configure(spec)


@functools.cache
def _extend_engine() -> None:
    """Lets `cache_salt` and the corpus calls reach the workers."""
    from vllm.v1.core.sched.output import NewRequestData
    from vllm.v1.worker.worker_base import WorkerBase

    stock = NewRequestData.from_request

    def from_request(request: Any, *args: Any, **kwargs: Any) -> Any:
        data = stock(request, *args, **kwargs)
        data.draftgram_namespace = request.cache_salt or ""
        return data

    NewRequestData.from_request = staticmethod(from_request)
    # Not through `worker_extension_cls`: there is only one, and it is the user's.
    setattr(WorkerBase, WORKER_METHOD, answer_call)
