"""N-gram speculative decoding and grammar-constrained sampling for GPU LLM servers."""

import importlib
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "BackendError": "kernels.errors",
    "CorpusError": "kernels.errors",
    "CostCurve": "cost",
    "DraftTree": "kernels.tree",
    "Drafter": "drafter",
    "DraftgramError": "kernels.errors",
    "Grammar": "sampler.grammar.compiled",
    "GrammarCompiler": "sampler.grammar.compiler",
    "GrammarError": "kernels.errors",
    "GrammarHints": "kernels.hints",
    "InputError": "kernels.errors",
    "SampleOutput": "kernels.sample_output",
    "Sampler": "sampler.sampler",
    "SamplingParams": "sampler.params",
    "Status": "kernels.status",
    "apply_bitmask": "kernels.bitmask",
    "media_pad_values": "corpus.media",
    "read_corpus": "corpus.files",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(name)
    return getattr(importlib.import_module(f"draftgram.{_HOMES[name]}"), name)
