"""`dg.Sampler`: masks, samples and verifies for a batch of requests."""

from __future__ import annotations

import os
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

import torch

from draftgram.kernels.checks import TokenIds, check_int
from draftgram.kernels.errors import GrammarError, InputError, allocating
from draftgram.kernels.hints import GrammarHints
from draftgram.kernels.limits import MAX_VOCAB
from draftgram.kernels.runtime.device import is_capturing
from draftgram.kernels.runtime.nvtx import traced
from draftgram.kernels.sampling.output import DEFAULT_MAX_LOGPROBS, SampleOutput
from draftgram.kernels.tree import DraftTree
from draftgram.sampler.grammar.compiler import GrammarCompiler
from draftgram.sampler.hints.source import HintSource
from draftgram.sampler.masks.accepted_path import AcceptedPath
from draftgram.sampler.masks.budget import Budget
from draftgram.sampler.masks.matcher import Matcher
from draftgram.sampler.masks.matchers import ParkedGrammar
from draftgram.sampler.masks.source import MaskSource
from draftgram.sampler.masks.whole_trees import WholeTrees
from draftgram.sampler.params import SamplingParams
from draftgram.sampler.rows import ParkedRow, RowSampler
from draftgram.sampler.slot_encoding import check_seed, child_seed


class _Lineage(NamedTuple):
    """A request's seed, and how many seeds have been derived from it."""

    seed: int
    children: int = 0

    def next_seed(self) -> int:
        return child_seed(self.seed, self.children)

    def with_child(self) -> _Lineage:
        return _Lineage(self.seed, self.children + 1)


@dataclass(frozen=True, slots=True, eq=False)
class ParkedRequest:
    """What `Sampler.park` returns. Opaque; dropping it ends the request."""

    _lineage: _Lineage
    _row: ParkedRow
    _grammar: ParkedGrammar | None


class Sampler:
    """Chooses the tokens that plain decoding would, whatever the drafts and the batch.

    It belongs to one thread at a time (`grammars` to any), and runs on torch's current stream.
    Results are views of fixed buffers, good until that method's next call.

    Args:
        vocab_size: The width of the logits. Ids past the tokenizer's last are never sampled.
        max_requests: Slots run from 0 to this, less one.
        max_nodes: The widest tree, its root included.
        tokenizer: A transformers tokenizer. Without one there are no grammars, and no mask table.
        device: CUDA where there is one, unless given.
        seed: Gives the seeds of requests that have none. Random unless given; ranks pass the same.
        max_logprobs: The most top logprobs that a request may ask for.
        grammars: A compiler with other limits than the default, or one shared between samplers.
        mask_cache_bytes: Device memory for masks beyond one step's: recent ones, and the hints'.
        mask_threads: Threads that fill masks on CUDA. By default half the cores, from 2 to 8.
        mask_deadline: CPU seconds that a request's masks may take in one step before its drafts
            are given up. Ranks that must agree need `process_group` beside it.
        mask_budget: CPU seconds a step that a request's grammar may take on average. Beyond them
            it loses its drafts, and may end with `GRAMMAR_FAILED`. "auto" takes drafts only, and
            ends no request. It is None (no bound) beside `mask_deadline`, and in a distributed job
            without `process_group`.
        process_group: A gloo group of the ranks that must agree. They then compare their clocks.
    """

    # Buffers made in inference mode could not be written outside it.
    @torch.inference_mode(False)
    def __init__(
        self,
        vocab_size: int,
        max_requests: int = 256,
        max_nodes: int = 16,
        tokenizer: Any = None,
        device: str | torch.device | None = None,
        *,
        seed: int | None = None,
        max_logprobs: int = DEFAULT_MAX_LOGPROBS,
        grammars: GrammarCompiler | None = None,
        mask_cache_bytes: int = 32 << 20,
        mask_threads: int | None = None,
        mask_deadline: float | None = None,
        mask_budget: float | Literal["auto"] | None = "auto",
        process_group: Any = None,
    ) -> None:
        cache_bytes = check_int("mask_cache_bytes", mask_cache_bytes, 0, 1 << 36)
        if mask_threads is None:
            mask_threads = min(8, max(2, (os.cpu_count() or 1) // 2))
        threads = check_int("mask_threads", mask_threads, 1, 256)
        budget = Budget(mask_budget, mask_deadline, process_group)
        if grammars is not None and not isinstance(grammars, GrammarCompiler):
            raise InputError(f"grammars must be a GrammarCompiler, not {type(grammars).__name__}")
        self._lineage = _Lineage(secrets.randbits(64) if seed is None else check_seed(seed))
        self._requests: dict[int, _Lineage] = {}
        token_count = _token_count(tokenizer, vocab_size)
        self._rows = rows = RowSampler(
            vocab_size,
            max_requests,
            max_nodes,
            device,
            token_count=token_count,
            max_logprobs=max_logprobs,
        )
        self.vocab_size, self.max_requests = rows.vocab_size, rows.max_requests
        self.max_nodes, self.device = rows.max_nodes, rows.device
        self.grammars = grammars or GrammarCompiler(tokenizer, self.vocab_size)
        self._owns_grammars = grammars is None
        self.memory_bytes: int = rows.memory_bytes
        """The size of all fixed buffers, on the device and pinned."""
        self._masks: MaskSource | None = None
        self._hints: HintSource | None = None
        if tokenizer is not None:
            sizes = self.vocab_size, self.max_requests, self.max_nodes
            with allocating(
                "the masks of vocab_size, max_requests, max_nodes and mask_cache_bytes"
            ):
                kind = choose_mask_source(self.device, process_group)
                self._masks = kind(*sizes, self.device, cache_bytes, budget, threads)
                self._hints = HintSource(self._masks, tokenizer)
            self.memory_bytes += self._masks.nbytes + self._hints.nbytes
        self._closed = False
        self._wait_for_buffers()

    def add_request(
        self, slot: int, prompt_ids: TokenIds, params: SamplingParams, output_ids: TokenIds = ()
    ) -> None:
        """Puts a request into a slot, replacing any other. After an error the slot is as it was.

        `output_ids` are tokens that the request generated earlier. A request with a grammar and
        no `stop_token_ids` stops at the tokenizer's end-of-sequence token.
        """
        slot, matcher = self._check_slot("slot", slot), None
        if not isinstance(params, SamplingParams):
            raise InputError(f"params must be SamplingParams, not {type(params).__name__}")
        if params.grammar is not None:
            if self._masks is None:
                raise GrammarError("grammar needs a Sampler that was given a tokenizer")
            matcher, params = self._masks.matchers.make(
                params, prompt_ids, output_ids, self._rows.token_count
            )
        seed = self._lineage.next_seed() if params.seed is None else params.seed
        self._rows.add_request(slot, prompt_ids, params, output_ids, seed)
        self._lineage = self._lineage.with_child()
        self._requests[slot] = _Lineage(seed)
        self._set_grammar(slot, matcher)

    def finish_request(self, slot: int) -> None:
        """Frees a slot that is in use. `park` frees its slot by itself."""
        slot = self._check_used("slot", slot)
        del self._requests[slot]
        self._rows.clear(slot)
        self._set_grammar(slot, None)

    def park(self, slot: int) -> ParkedRequest:
        """Takes a request out of its slot, which becomes free, with its place in the grammar."""
        slot = self._check_used("slot", slot)
        grammar = self._masks.matchers.copy_out(slot) if self._masks else None
        parked = ParkedRequest(self._requests[slot], self._rows.copy_out(slot), grammar)
        self.finish_request(slot)
        return parked

    def resume(self, slot: int, parked: ParkedRequest) -> None:
        """Puts a parked request into any slot, replacing any other. Nothing is replayed."""
        slot = self._check_slot("slot", slot)
        if not isinstance(parked, ParkedRequest):
            raise InputError(f"parked must come from park(), not be {type(parked).__name__}")
        grammar = parked._grammar
        if grammar and (self._masks is None or len(grammar.log) != 1 + self.max_nodes):
            raise InputError("parked has a grammar: it needs a tokenizer, and the same max_nodes")
        self._rows.copy_in(slot, parked._row)
        self._requests[slot] = parked._lineage
        self._set_grammar(slot, grammar)

    def fork(self, source: int, target: int, *, seed: int | None = None) -> None:
        """Copies a request to another slot. Its seed follows from the source's, unless given."""
        source, target = self._check_used("source", source), self._check_slot("target", target)
        if source == target:
            raise InputError(f"source and target are both slot {source}")
        parent = self._requests[source]
        seed = parent.next_seed() if seed is None else check_seed(seed)
        self._rows.copy(source, target, seed)
        self._requests[source], self._requests[target] = parent.with_child(), _Lineage(seed)
        self._set_grammar(target, self._masks.matchers.copy_out(source) if self._masks else None)

    def grammar_began(self, slot: int) -> bool:
        """False while the request's output lacks its `grammar_after`. May wait for the device.

        Ask it of a request that has ended: if it is false, no grammar constrained the text.
        """
        slot = self._check_used("slot", slot)
        return self._masks is None or self._masks.matchers.began(slot)

    @traced("prepare")
    def prepare(
        self,
        slots: torch.Tensor,
        tree: DraftTree | None = None,
        *,
        host_slots: Sequence[int] | None = None,
    ) -> None:
        """Starts the masks for `verify`, or without a tree for `sample`, and returns.

        Call it before the forward pass, and leave `slots` and `tree` as they are until the step
        has run. `host_slots`, the same slots as a list, spares a batch without grammars all work.
        """
        if self._masks is not None and not is_capturing(self.device):
            self._masks.prepare(slots, tree, host_slots)

    @traced("wait_masks")
    def wait_masks(self) -> None:
        """Waits for the prepared masks and queues their upload. Needed before a graph's replay."""
        if self._masks is not None and not is_capturing(self.device):
            self._masks.wait()

    def sample(
        self,
        slots: torch.Tensor,
        logits: torch.Tensor,
        *,
        row_offsets: torch.Tensor | None = None,
        host_slots: Sequence[int] | None = None,
        out: SampleOutput | None = None,
    ) -> SampleOutput:
        """Samples one token a row from [B, V] logits, or from rows `row_offsets` of [T, V]."""
        source = self._masks
        masks, _ = source.take(slots, None, host_slots) if source else (None, None)
        out = self._rows.run(slots, logits, row_offsets=row_offsets, masks=masks, out=out)
        if source and masks:
            source.log(slots, out)
        return out

    def verify(
        self,
        slots: torch.Tensor,
        tree: DraftTree,
        logits: torch.Tensor,
        *,
        row_offsets: torch.Tensor | None = None,
        host_slots: Sequence[int] | None = None,
        out: SampleOutput | None = None,
        guesses: torch.Tensor | None = None,
        guess_probs: torch.Tensor | None = None,
        all_rows: bool = False,
    ) -> SampleOutput:
        """Emits each row's accepted drafts and the token after them.

        `logits` is [B, N, V], or [T, V] with node i of row b at `row_offsets[b] + i`. The tree
        needs only `parents[i] < i`; the first of two equal siblings wins.

        For `Drafter.recycle`, `guesses` (int32 [B, N, k]) and `guess_probs` (float32) get the top
        tokens of the nodes that the step reads anyway, or with `all_rows` of all. The rest get -1.
        """
        if tree is None:
            raise InputError("tree must be a DraftTree, not None")
        source = self._masks
        masks, masked_tree = source.take(slots, tree, host_slots) if source else (None, tree)
        out = self._rows.run(
            slots,
            logits,
            masked_tree,
            row_offsets=row_offsets,
            masks=masks,
            out=out,
            guesses=guesses,
            guess_probs=guess_probs,
            all_rows=all_rows,
        )
        if source and masks:
            source.log(slots, out)
        return out

    @traced("hints")
    def hints(
        self, slots: torch.Tensor, wait: bool = True, *, host_slots: Sequence[int] | None = None
    ) -> GrammarHints | None:
        """What the grammars force and forbid next, for `propose`. None if the batch has none.

        With `wait`, it waits for the last `verify`. Without, it hands over what the last
        `prepare` worked out for each node, which `prepare` does from such a call on.
        """
        if self._hints is None:
            return None
        if is_capturing(self.device):
            return self._hints.tensors
        return (self._hints.at_root if wait else self._hints.ahead)(slots, host_slots)

    @traced("refine_hints")
    def refine_hints(self, slots: torch.Tensor, tree: DraftTree) -> bool:
        """Waits for the tree and adds its nodes to the hints. If true, propose again."""
        if is_capturing(self.device):
            raise InputError("refine_hints waits for the device, so a graph cannot capture it")
        return self._hints is not None and self._hints.refine(slots, tree)

    def close(self) -> None:
        """Stops the workers and releases the buffers. Closing twice is harmless."""
        if self._closed:
            return
        self._closed = True
        if self._masks is not None:
            self._masks.close()
        if self._owns_grammars:
            self.grammars.close()
        self._wait_for_buffers()
        self._masks = self._hints = None
        self._rows.close()
        self.memory_bytes = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _wait_for_buffers(self) -> None:
        """Buffers belong to the stream that made them, which need not be the one that decodes."""
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()

    def _set_grammar(self, slot: int, grammar: Matcher | ParkedGrammar | None) -> None:
        if self._masks is not None and self._hints is not None:
            self._hints.drop(slot)
            self._masks.matchers.assign(slot, grammar)

    def _check_slot(self, name: str, slot: int) -> int:
        if self._closed:
            raise InputError("the sampler is closed")
        return check_int(name, slot, 0, self.max_requests - 1)

    def _check_used(self, name: str, slot: int) -> int:
        slot = self._check_slot(name, slot)
        if slot not in self._requests:
            raise InputError(f"{name} {slot} is not in use")
        return slot


def choose_mask_source(device: torch.device, process_group: Any) -> type[MaskSource]:
    """Ranks must compare their clocks before the walk, so they fill whole trees on the CPU too."""
    return AcceptedPath if device.type == "cpu" and process_group is None else WholeTrees


def _token_count(tokenizer: Any, vocab_size: int) -> int | None:
    """One past the tokenizer's last id, where the logits are wider than that."""
    if tokenizer is None or hasattr(type(tokenizer), "decoded_vocab"):  # xgrammar.TokenizerInfo
        return None
    if not (hasattr(tokenizer, "get_vocab") and hasattr(tokenizer, "__len__")):
        kind = type(tokenizer).__name__
        raise InputError(f"tokenizer must be a transformers tokenizer, not {kind}")
    if len(tokenizer) >= check_int("vocab_size", vocab_size, 1, MAX_VOCAB):
        return None
    # Ids may have gaps, so the length alone can fall short.
    return min(vocab_size, int(max(tokenizer.get_vocab().values())) + 1)
