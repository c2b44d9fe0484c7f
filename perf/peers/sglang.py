"""SGLang's n-gram core behind its own Python wrapper, given the calls that its worker makes.

Two things differ from a server. Tokens go in as soon as they are accepted, not a step later, which
helps its drafts. And each insert is waited for, so that its thread's work is counted.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np

from perf.peers.contender import Contender, Draft, Sizes, Tokens
from perf.peers.installed import PEERS, import_alone
from perf.timer import seconds

# The server's defaults.
_DEPTH = 18
_CAPACITY = 10_000_000
_PROMPT_WINDOW = 1024
_SEPARATOR = -(2**31)


class SGLang(Contender):
    def __init__(self, sizes: Sizes, match_type: str, breadth: int) -> None:
        super().__init__()
        self._nodes = nodes = sizes.shape.nodes
        self._earlier_nodes = np.tril(np.arange(nodes), -1)
        # Its nodes take seconds and gigabytes to allocate, so leave out those that cannot be used.
        tokens = sizes.response_tokens + sum(min(n, _PROMPT_WINDOW) for n in sizes.prompt_lengths)
        self._core = _corpus_class()(
            max_trie_depth=_DEPTH,
            max_bfs_breadth=1 if sizes.shape.chain else breadth,
            draft_token_num=nodes,
            match_type=match_type,
            capacity=min(_DEPTH * (tokens + 2 * _PROMPT_WINDOW), _CAPACITY),
            external_sam_budget=nodes // 2,
        )

    def load_corpus(self, documents: Sequence[Tokens]) -> float:
        chunks = [[_SEPARATOR, *document.tolist()] for document in documents]
        del chunks[0][0]
        return seconds(lambda: self._core.load_external_corpus_named("corpus", chunks))

    def remember(self, responses: Sequence[Tokens]) -> None:
        for response in responses:
            self._insert([response.tolist()])

    def start(self, slot: int, prompt: Tokens) -> None:
        tails = [prompt[-_PROMPT_WINDOW:].tolist()]
        self.timed("intake", lambda: self._insert(tails))

    def propose(self, slots: list[int], contexts: list[Tokens]) -> list[Draft]:
        tails, lengths = _tails(contexts), [len(context) for context in contexts]
        tokens, mask = self.timed("propose", lambda: self._core.batch_get(slots, tails, lengths))
        nodes = self._nodes
        # A node's parent is its latest ancestor.
        parents = (mask.reshape(-1, nodes, nodes) * self._earlier_nodes).max(axis=2) - 1
        return list(map(Draft, tokens.reshape(-1, nodes)[:, 1:].tolist(), parents[:, 1:].tolist()))

    def commit(self, slots: list[int], contexts: list[Tokens], counts: list[int]) -> None:
        tails = _tails(contexts)
        self.timed("commit", lambda: self._insert(tails))

    def finish(self, slot: int) -> None:
        self.timed("finish", lambda: self._core.erase_match_state([slot]))

    def _insert(self, tails: list[list[int]]) -> None:
        self._core.batch_put(tails)
        self._core.synchronize()


def _tails(contexts: list[Tokens]) -> list[list[int]]:
    return [context[-_DEPTH:].tolist() for context in contexts]


@cache
def _corpus_class() -> type:
    jit = SimpleNamespace(cache_once=cache, load_jit=_build)
    name = "sglang.kernels.ops.speculative.ngram_corpus"
    binding = import_alone("sglang", name, {"sglang.kernels.jit.utils": jit})
    binding.get_ngram_corpus_cls()
    wrapper = "sglang.srt.speculative.cpp_ngram.ngram_corpus"
    return import_alone("sglang", wrapper, {name: binding}).NgramCorpus


def _build(name: str, cpp_files: list[str], header_only: bool) -> Any:
    """Compiles with SGLang's own flags. A library is good for one version of TVM FFI."""
    import tvm_ffi.cpp

    sources = PEERS / "sglang/sglang/kernels/jit"
    library = tvm_ffi.cpp.build(
        name,
        cpp_files=[str(sources / "csrc" / file) for file in cpp_files],
        extra_cflags=["-std=c++20", "-O3"],
        extra_include_paths=[str(sources / "include")],
        build_directory=str(PEERS / f"sglang/core-{tvm_ffi.__version__}"),
    )
    return tvm_ffi.load_module(library)
