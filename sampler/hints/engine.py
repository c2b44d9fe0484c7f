"""The way in for an engine that keeps its own grammars, and lets the drafter ask them."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from itertools import islice
from typing import Any

import torch

from draftgram.kernels.hints import GrammarHints
from draftgram.kernels.tree import DraftTree
from draftgram.sampler.hints.ahead import HintGraph, Scout
from draftgram.sampler.hints.refining import propose_refined
from draftgram.sampler.hints.spelling import Spelling
from draftgram.sampler.hints.table import HintTable
from draftgram.sampler.hints.tree import HintShape, HintTree
from draftgram.sampler.masks.matcher import UNCONSTRAINED, Path, Scratch
from draftgram.sampler.masks.table import MaskTable
from draftgram.sampler.masks.transfer import Upload

_MAX_REQUEST_NODES = 128
_MASK_ROWS = 1024
_MAX_REFINEMENTS = 2


class EngineGrammar(ABC):
    """An engine's wrapper of an xgrammar or llguidance matcher, as a `Lookahead`.

    The wrapper has `rollback(count)` and `is_terminated()`. `row` is an int32 `[1, words]` tensor
    that it can fill, and `length` counts the tokens that it has seen, the prompt included.
    """

    stop_ids: frozenset[int] = frozenset()
    may_run_on = True

    def __init__(self, grammar: Any, length: int, row: torch.Tensor) -> None:
        self.grammar, self.length, self.row = grammar, length, row
        self._has_moved = self._is_lost = False
        self._ahead: Path = ()
        self._masks: dict[Path, bytes] = {}
        self._bits = row.numpy()[0].data.cast("B")

    @abstractmethod
    def accept(self, token: int) -> bool:
        """Advances by one token, or else changes nothing."""

    @abstractmethod
    def fill(self) -> bool:
        """Writes the next token's mask into `row`. False if every token is allowed."""

    def backend(self) -> Any:
        """What holds the `matcher` or `ll_matcher`. None while the grammar has no say."""
        return self.grammar

    def mask(self, path: Path, scratch: Scratch) -> bytes:
        if path not in self._masks:
            if not self._seek(path):
                return scratch.nothing
            bits = self._bits[: len(scratch.nothing)]
            self._masks[path] = scratch.intern(bits) if self.fill() else UNCONSTRAINED
        return self._masks[path]

    def forced_text(self, path: Path) -> str:
        backend: Any = self.backend() if self._seek(path) else None
        if hasattr(backend, "ll_matcher"):
            return str(backend.ll_matcher.compute_ff_bytes().decode(errors="ignore"))
        return backend.matcher.find_jump_forward_string() if hasattr(backend, "matcher") else ""

    def forced_tokens(self, path: Path) -> Sequence[int]:
        backend: Any = self.backend() if self._seek(path) else None
        return backend.matcher.find_jump_forward_tokens() if hasattr(backend, "matcher") else ()

    def rewind(self) -> None:
        """Leaves the grammar as the engine had it."""
        self._masks.clear()
        self._seek(())

    def _seek(self, path: Path) -> bool:
        """Moves to the end of the path, and says whether the grammar goes on after it."""
        if path and not self._has_moved:
            self.grammar, self._has_moved = _safe_to_move(self.grammar), True
        while not self._is_lost and self._ahead != path[: len(self._ahead)]:
            try:
                self.grammar.rollback(1)
            except ValueError:
                self._is_lost = True
            self._ahead = self._ahead[:-1]
        if self._is_lost:
            return False
        for token in path[len(self._ahead) :]:
            if self.grammar.is_terminated() or not self.accept(token):
                return False
            self._ahead += (token,)
        return not self.grammar.is_terminated()


def _safe_to_move(wrapper: Any) -> Any:
    """Copies llguidance's matchers. Some cannot roll back, and an attempt ends them."""
    inner = getattr(wrapper, "grammar", None)
    if not hasattr(wrapper, "ll_matcher") and not hasattr(inner, "ll_matcher"):
        return wrapper
    twin = copy.copy(wrapper)
    vars(twin).update({k: list(v) for k, v in vars(wrapper).items() if isinstance(v, list)})
    if inner is None:
        twin.ll_matcher = wrapper.ll_matcher.deep_copy()
    else:
        twin.grammar = _safe_to_move(inner)
    return twin


def make_scout(tokenizer: Any, vocab_size: int) -> Scout:
    """For a process that has the grammars but no device. It sends what it finds to `publish`."""
    # Equal masks become one object, which is hashed once and pickled once.
    first_seen = lru_cache(_MASK_ROWS)(bytes)
    scratch = Scratch(1, -(-vocab_size // 32), lambda bits: first_seen(bits.tobytes()))
    return Scout(Spelling(tokenizer, vocab_size), scratch, vocab_size, _MAX_REQUEST_NODES)


class EngineHints:
    """Every slot's hints, on the drafter's device. `tensors` is for `Drafter.propose`."""

    def __init__(
        self, tokenizer: Any, vocab_size: int, slots: int, max_nodes: int, device: torch.device
    ) -> None:
        words = -(-vocab_size // 32)
        with torch.inference_mode(False):
            upload = Upload(device, words, direct=device.type == "cpu")
            masks = MaskTable(words, 1, _MASK_ROWS, upload, device)
            self._table = HintTable(slots, _MAX_REQUEST_NODES, masks, upload)
        self._spelling = Spelling(tokenizer, vocab_size)
        limits = Scratch(1, words, masks.intern), _MAX_REQUEST_NODES, max_nodes - 1
        self._shape = partial(HintShape.for_batch, self._spelling, *limits)
        self.tensors, self.drop = self._table.tensors, self._table.drop
        self.nbytes = upload.nbytes + masks.tensor.nbytes + self._table.nbytes

    def in_use(self) -> GrammarHints | None:
        """None while no slot has hints, which spares the drafter a look at them."""
        return self.tensors if len(self._table) else None

    def publish(self, graphs: Mapping[int, HintGraph]) -> None:
        """Takes the hints that were found a step ahead, by slot. It waits for no device."""
        self._table.publish({slot: one.spell_out(self._spelling) for slot, one in graphs.items()})

    def propose(
        self,
        propose: Callable[..., DraftTree],
        grammars: Mapping[int, EngineGrammar],
        slots: Sequence[int],
        questions: int,
    ) -> DraftTree:
        """Drafts with `propose(hints=...)`, asking the grammars of some rows about their trees.

        The device idles meanwhile, so the batch puts about `questions` questions. That bound counts
        no time, so that all ranks draft alike.
        """
        grammars = dict(islice(grammars.items(), questions))
        share, shape = questions // len(grammars), self._shape(len(grammars))
        trees = {row: HintTree(grammar, shape) for row, grammar in grammars.items()}

        def has_had_its_share(row: int) -> bool:
            return trees[row].questions >= share

        def grow(drafts: Mapping[int, tuple[Sequence[int], Sequence[int]]]) -> bool:
            grown = {
                slots[row]: trees[row]
                for row, (tokens, parents) in drafts.items()
                if trees[row].grow(tokens, parents, partial(has_had_its_share, row))
            }
            self._table.publish(grown)
            return bool(grown)

        def refine(tree: DraftTree) -> bool:
            if not (rows := [row for row in trees if not has_had_its_share(row)]):
                return False
            tokens, parents = torch.stack((tree.tokens, tree.parents)).tolist()
            return grow({row: (tokens[row], parents[row]) for row in rows})

        try:
            grow(dict.fromkeys(trees, ((0,), (-1,))))
            return propose_refined(partial(propose, hints=self.tensors), refine, _MAX_REFINEMENTS)
        finally:
            for grammar in grammars.values():
                grammar.rewind()
