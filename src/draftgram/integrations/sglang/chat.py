"""OpenAI's `prediction` field on SGLang's chat completions."""

from __future__ import annotations

import json
from typing import Any

from draftgram.integrations.serving.openai import PredictedChat
from draftgram.integrations.sglang.options import server_options
from draftgram.kernels.errors import InputError


async def handle_chat(stock: Any, handler: Any, request: Any, http_request: Any) -> Any:
    """Stands around `OpenAIServingChat.handle_request`."""
    from fastapi.responses import JSONResponse, StreamingResponse
    from sglang.srt.entrypoints.http_server import model_json_response

    # SGLang's request drops unknown fields. The web framework still has the parsed body.
    is_chat = http_request is not None and http_request.url.path.endswith("/chat/completions")
    given = (await http_request.json()).get("prediction") if is_chat else None
    tokenizer = handler.tokenizer_manager.tokenizer
    if given is None or tokenizer is None:
        return await stock(handler, request, http_request)
    try:
        chat = PredictedChat(given, tokenizer, server_options().max_prediction)
    except InputError as error:
        return handler.create_error_response(str(error))
    request.custom_params = chat.added_to(request.custom_params)
    response = model_json_response(await stock(handler, request, http_request))
    if isinstance(response, StreamingResponse):
        events: Any = response.body_iterator
        response.body_iterator = chat.counted_stream(events)
    elif response.status_code == 200:
        body = json.loads(response.body)
        await chat.add_counts(body["usage"], (one["message"]["content"] for one in body["choices"]))
        headers = {k: v for k, v in response.headers.items() if k != "content-length"}
        return JSONResponse(body, headers=headers)
    return response
