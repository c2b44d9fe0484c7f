"""The drafter: proposes trees of likely next tokens, and learns from those committed."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any, Self

import numpy as np
import torch

from draftgram.corpus.fleet.exchange import Exchange
from draftgram.corpus.fleet.history_store import Vocabulary
from draftgram.corpus.fleet.location import Location, parse_location
from draftgram.corpus.history import MAX_HISTORY_BYTES, MIN_HISTORY_BYTES, History
from draftgram.corpus.paths import PathLike
from draftgram.corpus.store.store import CorpusStore
from draftgram.corpus.store.table import CorpusTable
from draftgram.drafter.cost import CostCurve
from draftgram.drafter.slots import Slots, Sources
from draftgram.drafter.weights import load_weights
from draftgram.kernels.checks import TokenIds, check_int, check_memory
from draftgram.kernels.drafting.commit import Committer
from draftgram.kernels.drafting.network import Network
from draftgram.kernels.drafting.propose import Proposer
from draftgram.kernels.drafting.recycle import Recycler
from draftgram.kernels.drafting.state import MAX_CONTEXT, DrafterState, Sizes
from draftgram.kernels.errors import InputError, allocating
from draftgram.kernels.hints import GrammarHints
from draftgram.kernels.limits import MAX_CORPORA, MAX_NODES, MAX_REQUESTS, MAX_VOCAB
from draftgram.kernels.runtime.device import is_capturing, resolve_device
from draftgram.kernels.runtime.nvtx import traced
from draftgram.kernels.tree import DraftTree

_DEFAULT_MAX_PREDICTION = 16384


class Drafter:
    """Drafts from each request's context, from other requests' responses, and from corpora.

    `corpora` is safe from any thread. All else belongs to the thread and stream that decode.

    Args:
        vocab_size: Ids from here up are media placeholders: matched, but never drafted.
        max_requests: The number of slots, and the most rows in a batch.
        max_context: A request that grows beyond this many tokens gets no more drafts.
        max_nodes: The largest tree, its root included: 1 to 64.
        chain: Draft chains instead of trees.
        max_corpus_tokens: The budget that all corpora share.
        device: "cpu" or "cuda"; by default CUDA where there is one.
        history_bytes: Memory for other requests' responses, about 80 bytes a token. An eighth as
            much again holds recycled guesses.
        history_store: Where drafters share their responses and find them after a restart: the path
            of an SQLite file, or a redis://, rediss:// or unix:// URL. It may end in options, as
            in `?max_tokens=32000000&max_age=7d`.
        max_prediction: The longest `prediction`; by default `max_context`, up to 16,384.
        max_corpora: The most corpora at once: 1 to 256.
        evict_corpora: Make room for a corpus by dropping the least useful unpinned ones.
        tokenizer: Needed only to read text corpora, and to check that files fit the model.
        process_group: The ranks that must draft alike. Corpus changes happen on all or none.
        token_buffer: An engine's own int32 `[max_requests, >= max_context]` tokens, read in place
            of a copy. Requests then come by `attach_request`, and `commit` takes `tokens=None`.
    """

    def __init__(
        self,
        vocab_size: int,
        max_requests: int = 256,
        max_context: int = 32768,
        max_nodes: int = 16,
        chain: bool = False,
        max_corpus_tokens: int = 100_000_000,
        device: str | torch.device | None = None,
        *,
        history_bytes: int = 128 << 20,
        max_corpora: int = 64,
        evict_corpora: bool = False,
        tokenizer: Any = None,
        process_group: Any = None,
        token_buffer: torch.Tensor | None = None,
        max_prediction: int | None = None,
        history_store: PathLike | None = None,
    ) -> None:
        self.vocab_size = check_int("vocab_size", vocab_size, 1, MAX_VOCAB)
        self.max_requests = check_int("max_requests", max_requests, 1, MAX_REQUESTS)
        self.max_context = check_int("max_context", max_context, 1, MAX_CONTEXT)
        self.max_nodes = check_int("max_nodes", max_nodes, 1, MAX_NODES)
        self.chain = bool(chain)
        max_corpus_tokens = check_int("max_corpus_tokens", max_corpus_tokens, 0, 1 << 48)
        max_corpora = check_int("max_corpora", max_corpora, 1, MAX_CORPORA)
        history_bytes = check_int(
            "history_bytes", history_bytes, MIN_HISTORY_BYTES, MAX_HISTORY_BYTES
        )
        if max_prediction is None:
            max_prediction = min(self.max_context, _DEFAULT_MAX_PREDICTION)
        self.max_prediction = check_int("max_prediction", max_prediction, 0, MAX_CONTEXT)
        location = None if history_store is None else parse_location(history_store)
        self.device = device = resolve_device(device)
        self._external_tokens = token_buffer is not None

        sizes = Sizes(
            vocab_size=self.vocab_size,
            max_requests=self.max_requests,
            max_context=self.max_context,
            max_prediction=self.max_prediction,
            max_nodes=self.max_nodes,
            recycled_bytes=history_bytes // 8,
        )
        slot_tokens = self.max_prediction + (0 if self._external_tokens else self.max_context)
        culprits = "max_requests x (max_context + max_prediction), and history_bytes,"
        nbytes = 4 * self.max_requests * slot_tokens + history_bytes + sizes.recycled_bytes
        check_memory(culprits, nbytes, device)

        # Buffers made in inference mode could not be written outside it.
        with torch.inference_mode(False), allocating("the drafter"):
            self.history = History(history_bytes, self.vocab_size, tokenizer, device)
            table = CorpusTable(max_corpora, device)
            self._network = Network(*load_weights(), device)
            self._state = state = DrafterState(
                sizes, self._network.pairs, self.history.sets, table.fields(), token_buffer
            )
            self._slots = Slots(state, self.history, not self._external_tokens)
            self._propose = Proposer(state, self.chain)
            self.history.writer = self._commit = Committer(
                state, self._network, self.history.log_fields()
            )
            self._recycle = Recycler(state, self._commit.latest)
            self._costs = torch.ones(
                self.max_requests * self.max_nodes + 1, dtype=torch.float32, device=device
            )
        self._cost: CostCurve | None = None
        self._rows = self._committed_rows = 0
        self._has_unanswered_propose = False
        self._added_since_propose = 0
        self._on_cuda = device.type == "cuda"
        self._closed = False
        self.corpora = CorpusStore(
            table,
            self.vocab_size,
            max_corpus_tokens,
            evict=evict_corpora,
            tokenizer=tokenizer,
            process_group=process_group,
            history=self.history,
        )
        self._leave_store: weakref.finalize[[], Drafter] | None = None
        if location:
            self._join_store(location, tokenizer, process_group)
        self._settle()

    @traced("add_request")
    def add_request(
        self,
        slot: int,
        prompt_ids: TokenIds,
        output_ids: TokenIds = (),
        *,
        corpora: Iterable[str] | None = None,
        namespace: str = "",
        history: bool = True,
        prediction: TokenIds | None = None,
    ) -> None:
        """Puts a request into `slot`, in place of any that was there.

        Args:
            slot: From 0 to `max_requests - 1`.
            prompt_ids: The whole prompt, on the host.
            output_ids: What it generated before it was preempted. The history has these already.
            corpora: The ids of the corpora that it may draft from, loaded yet or not. None: all.
            namespace: It shares history only with requests of the same namespace.
            history: If False, it neither reads the history nor adds to it.
            prediction: Text that the response will probably resemble, from its first token. Only
                this request drafts from it.
        """
        self._check_open()
        if self._external_tokens:
            raise InputError("this drafter reads a token_buffer: use attach_request")
        self._slots.add(
            slot, prompt_ids, output_ids, Sources(corpora, namespace, history, prediction)
        )
        self._added_since_propose += 1

    def attach_request(
        self,
        slot: int,
        length: int,
        prompt_length: int | None = None,
        *,
        corpora: Iterable[str] | None = None,
        namespace: str = "",
        history: bool = True,
        prediction: TokenIds | None = None,
    ) -> None:
        """Like `add_request`, for a request whose first `length` tokens are in `token_buffer`."""
        self._check_open()
        if not self._external_tokens:
            raise InputError("attach_request needs a drafter with a token_buffer")
        self._slots.attach(
            slot, length, prompt_length, Sources(corpora, namespace, history, prediction)
        )
        self._added_since_propose += 1

    def finish_request(self, slot: int) -> None:
        """Frees `slot`. What the request generated stays in the history."""
        self._check_open()
        self._slots.finish(slot)
        self.history.flush()

    @traced("propose")
    def propose(
        self,
        slots: torch.Tensor,
        *,
        width: int | None = None,
        sizes: torch.Tensor | None = None,
        budget: int | None = None,
        cost: CostCurve | None = None,
        hints: GrammarHints | None = None,
        merge: DraftTree | None = None,
        keep_merged: bool | torch.Tensor = False,
        out: DraftTree | None = None,
    ) -> DraftTree:
        """Returns a tree for each row, in buffers that the next call overwrites.

        Args:
            slots: `[B]`, in any order. -1 is padding.
            width: The tree tensors' second dimension; by default `max_nodes`.
            sizes: `[B]`: the most nodes for each row.
            budget: The most nodes for the whole batch. Roots and kept chains always stand; the rest
                go where they are likeliest to be accepted.
            cost: Keep as many nodes as give the most tokens a second, in an engine that packs
                them. A graph reads the curve last passed outside a capture.
            hints: From `Sampler.hints`.
            merge: Another drafter's trees for the same rows, to confirm, replace and continue. A
                malformed row is drafted without it, has `BAD_TREE` in `row_status`, and is counted
                in `stats`.
            keep_merged: For all rows, or bool `[B]`. Such a row's `merge` must be a chain. It
                begins the draft, whole and with its own `probs`, and n-grams only continue it.
                Sampled drafts need this. Unless it is malformed, only `width` and `sizes` cut it.
            out: Buffers of the caller's, with at least B rows.
        """
        self._check_open()
        capturing = self._on_cuda and is_capturing(self.device)
        if not capturing:
            self.corpora.sync()
        if cost is not None and cost is not self._cost:
            self._upload_costs(cost, capturing)
        costs = None if cost is None else self._costs
        tree = self._propose(slots, width, sizes, budget, costs, hints, merge, keep_merged, out)
        self._rows = slots.shape[0]
        self._has_unanswered_propose, self._added_since_propose = True, 0
        return tree

    @traced("commit")
    def commit(
        self,
        slots: torch.Tensor,
        tokens: torch.Tensor | None,
        counts: torch.Tensor,
        *,
        defer_learning: bool | None = None,
    ) -> None:
        """Extends each row's request by the first `counts[row]` of `tokens[row]`.

        A row with a bad slot, count or token changes nothing, and says so in `row_status`.

        `defer_learning=True` is for decoding steps: other requests see the tokens after the next
        commit that has rows. With False they see them at once, which takes a second launch. By
        default, a commit defers if it is the first since a `propose`, and has more rows than
        requests were added in between.

        Whatever is passed, a commit whose `tokens` has more than 110 columns never defers, and any
        other in a CUDA graph always does. With a `token_buffer`, a commit that defers gives the
        history only each row's last 110 tokens.
        """
        self._check_open()
        if (tokens is None) != self._external_tokens:
            raise InputError("tokens must be None with a token_buffer, and a tensor without one")
        rows = self._commit.set_batch(slots, tokens, counts)
        if defer_learning is None:
            # Reading `slots` would wait for the device, so a decoding step is known by number:
            # with more rows than new requests, some row must be older than the last `propose`.
            defer_learning = self._has_unanswered_propose and rows > self._added_since_propose
        self._commit.launch(defer_learning=defer_learning)
        self._rows = self._committed_rows = rows
        self._has_unanswered_propose = False

    @traced("recycle")
    def recycle(
        self, tree: DraftTree, guesses: torch.Tensor, probs: torch.Tensor | None = None
    ) -> None:
        """Keeps the model's top tokens at every node of `tree`, for the namespace to draft from.

        Call it after the tree's `commit`, before the next `propose` or `add_request`.

        Args:
            tree: The tree that was verified, with the commit's rows.
            guesses: `[B, N, k]`, best first, with k at most 8. A guess of -1 is ignored.
            probs: float32 `[B, N, k]`: their probabilities.
        """
        self._check_open()
        self._recycle.from_tree(self._committed_rows, tree, guesses, probs)

    @traced("recycle_prompt")
    def recycle_prompt(
        self, slot: int, guesses: torch.Tensor, probs: torch.Tensor | None = None, start: int = 0
    ) -> None:
        """Like `recycle`, for a prompt: row i of `[T, k]` has the guesses after token `start + i`.

        Other requests of the namespace draft from them too. Rows beyond the context are ignored.
        """
        self._check_open()
        self._recycle.from_prompt(self._slots.check_in_use(slot), guesses, probs, start)

    def sync(self) -> None:
        """Applies corpus changes and a store's tokens. `propose` does, unless it is in a graph."""
        self._check_open()
        self.corpora.sync()

    @property
    def status(self) -> torch.Tensor:
        """int32 `[max_requests]`: RUNNING, CONTEXT_FULL, or BAD_SLOT for a free slot."""
        self._check_open()
        return self._slots.status

    @property
    def row_status(self) -> torch.Tensor:
        """int32 `[B]`: the `Status` of each row of the last `propose` or `commit`."""
        self._check_open()
        return self._state.row_status[: self._rows]

    def stats(self) -> dict[str, dict[str, int]]:
        """Drafts offered and accepted so far, by source. On CUDA this waits for the device.

        Once a merged row has been malformed, "merged" also has "malformed_rows".
        """
        self._check_open()
        outcomes = self._commit.outcomes()
        if malformed := self._propose.malformed_rows():
            outcomes["merged"]["malformed_rows"] = malformed
        return outcomes

    def totals(self) -> dict[str, float]:
        """Sums over all drafts that a commit has answered. On CUDA this waits for the device.

        "steps" counts rows, "tokens" is what they gained, and "predicted_tokens" what their `probs`
        promised.
        """
        self._check_open()
        return self._commit.totals()

    @property
    def memory_bytes(self) -> int:
        """All that the drafter holds, staging and corpora included."""
        if self._closed:
            return 0
        parts = self._state, self._slots.staging, self.history, self.corpora, self._costs
        return sum(part.nbytes for part in (*parts, self._propose, self._commit))

    def close(self) -> None:
        """Cancels loads and releases the memory. Graphs that captured the drafter are void."""
        if not self._closed:
            self._closed = True
            if self._leave_store:
                # A store's thread sends the last tokens once the device has written them.
                self._settle()
                self._leave_store()
                self.history.sharing = None
            self.corpora.close()
            self._settle()
            del self._slots, self.history, self._state, self._network, self._costs
            del self._propose, self._commit, self._recycle

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _check_open(self) -> None:
        if self._closed:
            raise InputError("this drafter is closed")

    def _join_store(self, location: Location, tokenizer: Any, process_group: Any) -> None:
        vocabulary = Vocabulary.of(self.vocab_size, tokenizer)
        try:
            with torch.inference_mode(False), allocating("the drafter"):
                exchange = Exchange(location, vocabulary, self.history, self.corpora, process_group)
        except BaseException:
            self.close()
            raise
        self.history.sharing = exchange
        self.corpora.take_from(exchange.inbox)
        self._settle()
        exchange.start()
        # Also if the drafter is dropped or the interpreter ends without a `close`.
        self._leave_store = weakref.finalize(self, exchange.close)

    def _settle(self) -> None:
        """Buffers belong to the stream that made them, which need not be the one that decodes."""
        if self._on_cuda:
            torch.cuda.current_stream(self.device).synchronize()

    def _upload_costs(self, cost: CostCurve, capturing: bool) -> None:
        if not isinstance(cost, CostCurve):
            raise InputError(f"cost must be a CostCurve, not {type(cost).__name__}")
        if capturing:
            raise InputError("pass this cost curve to propose once before capturing it")
        self._slots.staging.upload(self._costs, cost(np.arange(len(self._costs))))
        self._cost = cost
