"""OpenAI's `prediction` field of a chat completion, and its counts in the answer's `usage`."""

from __future__ import annotations

import asyncio
import json
from collections import defaultdict
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from contextlib import aclosing
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from draftgram.integrations.serving import predictions
from draftgram.kernels.errors import InputError

_SHORTEST_RUN = 4
"""Any two texts share single words. Tokens count as having appeared only in runs this long."""
_EVENT = "data: "


class _TextPart(BaseModel):
    type: Literal["text"]
    text: str


class _Prediction(BaseModel):
    type: Literal["content"]
    content: str | list[_TextPart]


class PredictedChat:
    """One request's prediction. A malformed one raises InputError."""

    def __init__(self, prediction: Any, tokenizer: Any, max_tokens: int) -> None:
        try:
            content = _Prediction.model_validate(prediction).content
        except ValidationError:
            raise InputError(
                'prediction must be {"type": "content", "content": ...}, with text or text parts'
            ) from None
        self._text = content if isinstance(content, str) else "".join(p.text for p in content)
        self._tokenizer, self._max_tokens = tokenizer, max_tokens

    def added_to(self, fields: Mapping[str, Any] | None) -> dict[str, Any]:
        """An engine's free-form parameters, with the prediction unless they have their own."""
        return {predictions.FIELD: self._text, **(fields or {})}

    async def add_counts(self, usage: dict[str, Any], completions: Iterable[str | None]) -> None:
        """Adds the prediction's counts, summed over the choices, to an answer's `usage`."""
        counts = await asyncio.to_thread(self._counts, [text or "" for text in completions])
        usage["completion_tokens_details"] = (usage.get("completion_tokens_details") or {}) | counts

    async def counted_stream(self, events: AsyncGenerator[str, None]) -> AsyncGenerator[str, None]:
        """Passes server-sent events on, with the counts in the closing one that holds the usage."""
        pieces: defaultdict[int, list[str]] = defaultdict(list)
        async with aclosing(events):
            async for event in events:
                chunk = json.loads(event[len(_EVENT) :]) if event.startswith(_EVENT + "{") else {}
                for choice in chunk.get("choices", ()):
                    pieces[choice["index"]].append(choice.get("delta", {}).get("content") or "")
                if chunk.get("usage") and not chunk.get("choices"):
                    await self.add_counts(chunk["usage"], map("".join, pieces.values()))
                    event = f"{_EVENT}{json.dumps(chunk)}\n\n"
                yield event

    def _counts(self, completions: Sequence[str]) -> dict[str, int]:
        predicted = predictions.text_ids(self._text, self._tokenizer, self._max_tokens)
        written = (self._tokenizer.encode(text, add_special_tokens=False) for text in completions)
        accepted = sum(_appeared(predicted, ids) for ids in written)
        return {
            "accepted_prediction_tokens": accepted,
            "rejected_prediction_tokens": len(predicted) * len(completions) - accepted,
        }


def _appeared(predicted: Sequence[int], written: Sequence[int]) -> int:
    length = min(_SHORTEST_RUN, len(predicted))

    def runs(ids: Sequence[int]) -> Iterable[tuple[int, ...]]:
        return zip(*(ids[start:] for start in range(length)), strict=False)

    known = set(runs(written))
    starts = [start for start, run in enumerate(runs(predicted)) if run in known]
    # A prediction that repeats itself may find one written run many times.
    return min(len({start + step for start in starts for step in range(length)}), len(written))
