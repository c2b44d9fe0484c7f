"""OpenAI's `prediction` field on vLLM's chat completions."""

from __future__ import annotations

import functools
from collections.abc import AsyncGenerator
from typing import Any

from draftgram.integrations.serving.openai import PredictedChat
from draftgram.integrations.vllm.hooks import around, our_options
from draftgram.kernels.errors import InputError


@functools.cache
def extend_chat() -> None:
    from vllm.entrypoints.openai.chat_completion import serving
    from vllm.exceptions import VLLMValidationError

    @around(serving.OpenAIServingChat)
    async def create_chat_completion(
        stock: Any, handler: Any, request: Any, *args: Any, **kwargs: Any
    ) -> Any:
        given, tokenizer = getattr(request, "prediction", None), handler.renderer.tokenizer
        spec = handler.engine_client.vllm_config.speculative_config
        if given is None or tokenizer is None or (options := our_options(spec)) is None:
            return await stock(handler, request, *args, **kwargs)
        try:
            chat = PredictedChat(given, tokenizer, options.max_prediction)
        except InputError as error:
            refusal = VLLMValidationError(str(error), parameter="prediction")
            return handler.create_error_response(refusal)
        request.vllm_xargs = chat.added_to(request.vllm_xargs)
        answer = await stock(handler, request, *args, **kwargs)
        if isinstance(answer, AsyncGenerator):
            return chat.counted_stream(answer)
        if isinstance(answer, serving.ChatCompletionResponse):
            usage = answer.usage.model_dump()
            await chat.add_counts(usage, (choice.message.content for choice in answer.choices))
            answer.usage = serving.UsageInfo(**usage)
        return answer
