"""What draftgram adds to vLLM's classes, in memory, where vLLM offers no way in."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from vllm.v1.core.sched.output import NewRequestData

from draftgram.integrations.serving import predictions
from draftgram.integrations.serving.options import Options
from draftgram.integrations.vllm.plugin import drafts_with_us
from draftgram.integrations.vllm.routes.corpus_calls import WORKER_METHOD, answer_call
from draftgram.kernels.errors import InputError


@dataclass(repr=False, kw_only=True)
class SaltedRequestData(NewRequestData):  # type: ignore[misc]
    """What the scheduler tells the workers of a new request. vLLM leaves out its salt."""

    cache_salt: str | None


def around(owner: type) -> Callable[[Callable[..., Any]], None]:
    """Puts `hook(stock, *arguments)` in the place of the method that has the hook's name."""

    def install(hook: Callable[..., Any]) -> None:
        stock = getattr(owner, hook.__name__)

        @functools.wraps(stock)
        def method(*args: Any, **kwargs: Any) -> Any:
            return hook(stock, *args, **kwargs)

        setattr(owner, hook.__name__, method)

    return install


def our_options(spec: Any) -> Options | None:
    return Options(**spec.speculator_options) if drafts_with_us(spec) else None


@functools.cache
def extend_engine() -> None:
    """Lets `cache_salt`, predictions and the corpus calls reach the workers."""
    from vllm.exceptions import VLLMValidationError
    from vllm.v1.engine.input_processor import InputProcessor
    from vllm.v1.worker.worker_base import WorkerBase

    # Not through `worker_extension_cls`: there is only one, and it is the user's.
    setattr(WorkerBase, WORKER_METHOD, answer_call)

    @around(NewRequestData)
    def from_request(stock: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        data = stock(request, *args, **kwargs)
        return SaltedRequestData(**vars(data), cache_salt=request.cache_salt)

    @around(InputProcessor)
    def process_inputs(stock: Any, processor: Any, *args: Any, **kwargs: Any) -> Any:
        request = stock(processor, *args, **kwargs)
        params = request.sampling_params
        fields: Any = getattr(params, "extra_args", None)
        if predictions.is_in(fields) and (options := our_options(processor.speculative_config)):
            fields = predictions.encoded(fields, processor.tokenizer, options.max_prediction)
            try:
                predictions.check(fields, processor.model_config.get_vocab_size())
            except InputError as error:
                raise VLLMValidationError(str(error), parameter="vllm_xargs") from None
            params.extra_args = fields
        return request
