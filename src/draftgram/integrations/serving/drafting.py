"""One rank's drafter in a server, with all that the options add to it.

Every rank of an engine must make the same calls in the same order, or their drafts part.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch

from draftgram.drafter.drafter import Drafter
from draftgram.integrations.reports import CorpusReport
from draftgram.integrations.serving.guesses import Guesses
from draftgram.integrations.serving.options import Options
from draftgram.integrations.serving.requests import Tenant, sources
from draftgram.kernels.checks import TokenIds
from draftgram.kernels.sampling.output import SampleOutput
from draftgram.kernels.tree import DraftTree
from draftgram.sampler.hints.engine import EngineHints
from draftgram.sampler.params import SamplingParams
from draftgram.sampler.sampler import Sampler

# The prompt matters only to penalties, and those stay the engine's.
_ANY_PROMPT = (0,)


class Drafting:
    """`layout` has the arguments of `Drafter` that the engine decides: sizes, device and ranks."""

    def __init__(self, options: Options, *, seed: int | None = None, **layout: Any) -> None:
        self.options = options
        store = options.history_store if options.history else None
        self.drafter = drafter = Drafter(
            max_corpus_tokens=options.max_corpus_tokens,
            max_corpora=options.max_corpora,
            evict_corpora=options.evict_corpora,
            history_bytes=options.history_bytes,
            history_store=store.get_secret_value() if store else None,
            max_prediction=options.max_prediction,
            **layout,
        )
        sizes = drafter.vocab_size, drafter.max_requests, drafter.max_nodes
        self.hints: EngineHints | None = None
        self.sampler: Sampler | None = None
        self._guesses: Guesses | None = None
        self._to_recycle: tuple[DraftTree, torch.Tensor, torch.Tensor] | None = None
        try:
            if options.hint_nodes:
                self.hints = EngineHints(drafter.corpora.tokenizer, *sizes, drafter.device)
            if options.sampler:
                self.sampler = Sampler(*sizes, device=drafter.device, seed=seed, max_logprobs=0)
            if count := options.recycled(drafter.max_nodes, chain=drafter.chain):
                cells = drafter.max_requests * drafter.max_nodes
                self._guesses = Guesses(cells, count, drafter.device)
            for corpus_id, path in sorted(options.corpora.items()):
                drafter.corpora.add(corpus_id, path, pinned=True)
        except BaseException:
            drafter.close()
            raise

    def add(
        self, slot: int, prompt: TokenIds, output: TokenIds, tenant: Tenant | None, fields: Any
    ) -> None:
        """Admits a request, new or preempted. `fields` are its engine's free-form parameters."""
        self.drafter.add_request(slot, prompt, output, **self._renew(slot, tenant, fields))

    def attach(
        self, slot: int, length: int, prompt_length: int, tenant: Tenant | None, fields: Any
    ) -> None:
        """Like `add`, where the tokens are in the engine's `token_buffer`."""
        chosen = self._renew(slot, tenant, fields)
        self.drafter.attach_request(slot, length, prompt_length, **chosen)

    def start_sampling(self, slot: int, params: SamplingParams, output: TokenIds) -> None:
        assert self.sampler is not None
        self.sampler.add_request(slot, _ANY_PROMPT, params, output)

    def finish(self, slots: Iterable[int]) -> None:
        # Engines keep request ids in sets, whose order differs between ranks.
        for slot in sorted(slots):
            self.drafter.finish_request(slot)
            if self.hints is not None:
                self.hints.drop(slot)

    def verify(
        self,
        slots: torch.Tensor,
        tree: DraftTree,
        logits: torch.Tensor,
        row_offsets: torch.Tensor | None = None,
        *,
        is_whole_batch: bool = True,
    ) -> SampleOutput:
        """Runs our sampler. The pass that verifies a whole batch also finds its guesses."""
        assert self.sampler is not None
        tokens = probs = None
        if self._guesses is not None and is_whole_batch:
            tokens, probs = self._guesses.buffers(*tree.tokens.shape)
            self._to_recycle = tree, tokens, probs
        return self.sampler.verify(
            slots,
            tree,
            logits,
            row_offsets=row_offsets,
            all_rows=True,
            guesses=tokens,
            guess_probs=probs,
        )

    @property
    def lacks_guesses(self) -> bool:
        return self._guesses is not None and self._to_recycle is None

    def read_guesses(
        self, tree: DraftTree, logits: torch.Tensor, places: torch.Tensor | None = None
    ) -> None:
        """`logits` is `[B * N, V]`, or else `places` `[B, N]` gives the row of each node."""
        assert self._guesses is not None
        if places is None:
            tokens, probs = self._guesses.read(logits.view(*tree.tokens.shape, -1))
        else:
            tokens, probs = (found[places, 0] for found in self._guesses.read(logits[:, None]))
        self._to_recycle = tree, tokens, probs

    def commit(
        self, slots: torch.Tensor, tokens: torch.Tensor | None, counts: torch.Tensor
    ) -> None:
        """Takes in a step's tokens, and the guesses that were found in its logits."""
        self.drafter.commit(slots, tokens, counts, defer_learning=True)
        found, self._to_recycle = self._to_recycle, None
        if found is not None:
            self.drafter.recycle(*found)

    def report(self) -> CorpusReport:
        report = CorpusReport.of(self.drafter)
        assert report.drafts is not None
        return replace(report, drafts=replace(report.drafts, memory_bytes=self.memory_bytes))

    @property
    def memory_bytes(self) -> int:
        parts = self.hints, self._guesses
        sampling = self.sampler.memory_bytes if self.sampler else 0
        return self.drafter.memory_bytes + sampling + sum(part.nbytes for part in parts if part)

    def describe(self) -> str:
        """The end of the line that an engine logs at start-up."""
        merged = f", merged with {self.options.merge}" if self.options.merge else ""
        return (
            f"on {self.drafter.device}{merged}, in {self.memory_bytes >> 20} MiB, "
            f"with the corpora {self.drafter.corpora.list()}"
        )

    def _renew(self, slot: int, tenant: Tenant | None, fields: Any) -> dict[str, Any]:
        if self.hints is not None:
            self.hints.drop(slot)
        return sources(tenant, fields, self.options, self.drafter.vocab_size)
