"""Drafts inside vLLM. Every vLLM process imports this package, so it imports nothing."""

from typing import Any

__all__ = ["LLMDrafter"]


def __getattr__(name: str) -> Any:
    if name != "LLMDrafter":
        raise AttributeError(name)
    from draftgram.integrations.vllm.offline import LLMDrafter

    return LLMDrafter
