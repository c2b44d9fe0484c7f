"""The drafter of one scheduler, over SGLang's batches, whichever of its workers it serves.

A request's slot is its row in SGLang's request pool. Every step runs on the forward stream, which
orders it behind the step before, so nothing here waits for that step's tokens.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from sglang.srt.runtime_context import get_parallel, get_spec, max_speculative_num_draft_tokens
from sglang.srt.sampling.verify_accept import TreeAccept
from sglang.srt.speculative.cpp_ngram.external_corpus import iter_external_corpus_chunks

from draftgram import __version__
from draftgram.corpus.index.file import is_index_file
from draftgram.integrations.serving.drafting import Drafting
from draftgram.integrations.sglang.external_corpora import ExternalCorpora
from draftgram.integrations.sglang.grammars import SglangGrammar
from draftgram.integrations.sglang.options import server_options
from draftgram.integrations.sglang.recurrent import verifies_trees
from draftgram.integrations.sglang.registry import apply_hooks
from draftgram.integrations.sglang.requests import add_request
from draftgram.integrations.sglang.verifier import Verifier, unpack
from draftgram.kernels.tree import DraftTree

_logger = logging.getLogger("draftgram")


class Trees:
    def __init__(self, target: Any, table: torch.Tensor) -> None:
        spec, model, parallel = get_spec(), target.model_runner.model_config, get_parallel()
        self.group = parallel.attn_tp_group if parallel.attn_dp_enabled else parallel.tp_group
        """The ranks that have the same requests."""
        options = server_options()
        self.drafting = drafting = Drafting(
            options,
            seed=target.random_seed,
            vocab_size=model.vocab_size,
            max_requests=table.shape[0],
            max_context=table.shape[1],
            max_nodes=max_speculative_num_draft_tokens(),
            # At breadth 1, attention back ends ignore the mask and take the drafts for a chain.
            chain=spec.speculative_eagle_topk == 1 or not verifies_trees(model),
            device=table.device,
            tokenizer=target.tokenizer,
            process_group=self.group.cpu_group if self.group.world_size > 1 else None,
        )
        self.drafter = drafter = drafting.drafter
        self.corpora = ExternalCorpora(drafter.corpora, evicts=options.evict_corpora)
        end_token = min(model.hf_eos_token_id or (0,))
        self.verifier = Verifier(drafting, end_token) if options.sampler else None
        self.proposed: DraftTree | None = None
        """The trees of the step under way. A prefill and an idle rank have none."""
        self._rids: dict[int, str] = {}
        self._admitted: list[Any] = []
        self._mask_row: torch.Tensor | None = None
        self._ones = torch.ones(drafter.max_requests, dtype=torch.int32, device=drafter.device)
        if spec.speculative_ngram_external_corpus_path is not None:
            self._load_first_corpus(spec.speculative_ngram_external_corpus_path)
        shape = "chains" if drafter.chain else "trees"
        _logger.info("draftgram is drafting %s %s", shape, drafting.describe())

    def describe(self) -> dict[str, Any]:
        return {
            "version": __version__,
            "device": str(self.drafter.device),
            "sampler": self.verifier is not None,
            "memory_bytes": self.drafting.memory_bytes,
            "drafts": self.drafter.stats(),
            "totals": self.drafter.totals(),
            "report": self.drafting.report().to_json(),
        }

    def clear(self) -> None:
        """Follows a flush of the cache, as in a sleep or a reload of the weights."""
        self._rids.clear()
        self._admitted = []
        if not self.drafting.options.keep_history:
            self.drafter.history.clear()

    def renew(self, reqs: list[Any]) -> None:
        """Follows every prefill, a retracted request's too. The next decode step uploads them."""
        self._admitted = []
        for req in reqs:
            self._rids.pop(req.kv.req_pool_idx, None)

    def admit(self, batch: Any, last_tokens: Any, stride: int = 1) -> None:
        """Uploads the requests that are new to their slots.

        `last_tokens[row * stride]` is the token from a row's prefill. Under the overlap scheduler
        it may not have reached the host.
        """
        if batch.reqs == self._admitted:
            return
        self._admitted = list(batch.reqs)
        behind = np.full(len(batch.reqs), -1, np.int64)
        for row, req in enumerate(batch.reqs):
            slot = req.kv.req_pool_idx
            if self._rids.get(slot) != req.rid:
                self._add(slot, req)
                behind[row] = slot if req.inflight_steps > 1 else -1
        if behind.max() >= 0:
            slots = _upload(behind, self.drafter.device)
            tokens, counts = last_tokens.view(-1, stride), self._ones[: len(behind)]
            self.drafter.commit(slots, tokens, counts, defer_learning=False)

    def propose(self, batch: Any, **how: Any) -> DraftTree:
        """`how` has keywords of `Drafter.propose`."""
        propose = partial(self.drafter.propose, batch.req_pool_indices, **how)
        hints, questions = self.drafting.hints, self.drafting.options.hint_nodes
        if hints and batch.sampling_info.facts.grammar and (grammars := self._grammars(batch)):
            slots = [req.kv.req_pool_idx for req in batch.reqs]
            self.proposed = hints.propose(propose, grammars, slots, questions)
        else:
            self.proposed = propose()
        return self.proposed

    def accept(self, stock: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
        """Stands around SGLang's `accept_draft_tree`."""
        if self.verifier is None or (tree := self.proposed) is None:
            return stock(batch, *args, **kwargs)
        packed = self.verifier.accept(batch, tree, kwargs["logits_output"].gather_vocab_shard())
        if not batch.sampling_info.facts.all_greedy:
            # As SGLang does: a rounding error in one rank's logits must not part the ranks.
            self.group.broadcast(packed, src=0)
        return TreeAccept(**unpack(packed, tree))

    def commit(self, batch: Any, result: Any) -> bool:
        """Says if the step had trees. `result` then has each row's tokens at its block's front."""
        tree, self.proposed = self.proposed, None
        if tree is None:
            return False
        logits = result.logits_output
        # SGLang may drop the logits, or leave each rank a shard that costs too much to gather.
        is_whole = logits.next_token_logits is not None and logits.next_token_logits_layout is None
        if self.drafting.lacks_guesses and is_whole:
            self.drafting.read_guesses(tree, logits.next_token_logits)
        tokens = result.next_token_ids.view(tree.tokens.shape)
        self.drafting.commit(batch.req_pool_indices, tokens, result.accept_lens)
        return True

    def _add(self, slot: int, req: Any) -> None:
        self._rids[slot] = req.rid
        add_request(self.drafting, slot, req)
        if self.verifier:
            sampled = len(req.output_ids) + (req.inflight_steps > 1)
            self.verifier.admit(slot, req.sampling_params, sampled)

    def _grammars(self, batch: Any) -> dict[int, SglangGrammar]:
        grammars = {}
        for row, req in enumerate(batch.reqs):
            # The grammar of a request with a step in flight is behind its tokens.
            if req.grammar is not None and req.inflight_steps <= 1:
                if self._mask_row is None:  # A server has one back end, which sets the width.
                    vocab_size = self.drafter.vocab_size
                    self._mask_row = req.grammar.allocate_vocab_mask(vocab_size, 1, "cpu")
                grammars[row] = SglangGrammar(req.grammar, req.seqlen, self._mask_row)
        return grammars

    def _load_first_corpus(self, path: str) -> None:
        store = self.drafter.corpora
        if is_index_file(path):
            store.add(path, path, pinned=True)
        else:
            chunks = iter_external_corpus_chunks(path, store.tokenizer, store.max_tokens)
            self.corpora.load_external_corpus_named(path, chunks, pinned=True)


class DraftingWorker:
    """What the scheduler asks of either worker, besides its steps."""

    target_worker: Any

    def start_drafting(self) -> None:
        """The request pool decides the sizes, so it must exist."""
        pool, *_ = self.target_worker.get_memory_pool()
        self.trees = Trees(self.target_worker, pool.req_to_token)
        apply_hooks(around={"speculative.eagle_worker_common.accept_draft_tree": self.trees.accept})

    def clear_cache_pool(self) -> None:
        self.trees.clear()

    def add_external_corpus(self, corpus_id: str, token_chunks: list[list[int]]) -> int:
        return self.trees.corpora.load_external_corpus_named(corpus_id, token_chunks)

    def commit_corpus_load(self, corpus_id: str, loaded_token_count: int) -> None:
        """A load takes its share of the budget as it finishes."""

    def remove_external_corpus(self, corpus_id: str) -> None:
        self.trees.corpora.remove_external_corpus(corpus_id)

    def list_external_corpora(self) -> dict[str, int]:
        return self.trees.corpora.list_external_corpora()


def _upload(values: Any, device: torch.device) -> torch.Tensor:
    host = torch.from_numpy(values)
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host
