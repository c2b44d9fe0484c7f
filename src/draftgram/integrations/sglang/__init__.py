"""Drafting inside SGLang. Every SGLang process imports this package, so it imports nothing."""

from typing import Any

__all__ = ["NgramCorpus"]


def __getattr__(name: str) -> Any:
    if name != "NgramCorpus":
        raise AttributeError(name)
    from draftgram.integrations.sglang.ngram_corpus import NgramCorpus

    return NgramCorpus
