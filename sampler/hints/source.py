"""The three ways in which a sampler works out hints: at the root, at every node, and ahead."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, TypeAlias

import torch

from draftgram.kernels.hints import GrammarHints
from draftgram.kernels.tree import DraftTree
from draftgram.sampler.hints.ahead import STEP_QUESTIONS, Scout
from draftgram.sampler.hints.spelling import Spelling
from draftgram.sampler.hints.table import HintTable, SlotHints
from draftgram.sampler.hints.tree import HintShape, HintTree, Stem
from draftgram.sampler.masks.budget import Stopwatch
from draftgram.sampler.masks.matcher import Scratch
from draftgram.sampler.masks.source import MaskSource
from draftgram.sampler.masks.task import Batch, Task

_MAX_NODES = 256


_Found: TypeAlias = tuple[Task, SlotHints | None]
"""A request's hints, or None if its grammar failed or had no time at all."""


class HintSource:
    def __init__(self, masks: MaskSource, tokenizer: Any) -> None:
        self._masks = masks
        self._matchers = masks.matchers
        self._feed = feed = masks.matchers.feed
        capacity = min(_MAX_NODES, 8 * feed.max_nodes)
        self._table = HintTable(feed.max_requests, capacity, masks.table, masks.upload)
        self._spelling = spelling = Spelling(tokenizer, feed.vocab_size)
        scratch = Scratch(1, masks.table.words, masks.table.intern)
        self._shape = partial(HintShape.for_batch, spelling, scratch, capacity, feed.max_nodes)
        self._make_scout = partial(Scout, spelling, scratch, feed.vocab_size, capacity)
        self._scout: Scout | None = None
        self._latest: dict[int, _Found] = {}
        self._ahead: dict[int, _Found] = {}
        self.tensors = self._table.tensors
        self.nbytes = self._table.nbytes

    def at_root(self, slots: torch.Tensor, host_slots: Sequence[int] | None) -> GrammarHints | None:
        """Waits for the last step's tokens, and asks about what follows them."""
        self._masks.follow_up = None
        if not self._has_grammar(slots, host_slots):
            return None
        tasks = self._matchers.start_reading(slots, None)().tasks.values()
        self._ahead.clear()
        spelling, shape = self._spelling, self._shape(len(tasks))
        found: list[_Found] = []
        for task in tasks:
            # Prose leaves free text free, so there the matcher can take its tokens later.
            length, token, mask = task.matcher.last_choice(task.entry)
            if mask and spelling.is_free_text(mask) and spelling.is_prose(token):
                found.append((task, Stem(length, (), ())))
            elif task.watch.allowance > 0 and (stem := task.run(Stem.of, task.matcher, shape)):
                found.append((task, stem))
            else:
                found.append(_grow(task, HintTree(task.matcher, shape)))
        self._table.publish(self._settle(found))
        return self.tensors

    def refine(self, slots: torch.Tensor, tree: DraftTree) -> bool:
        """Waits for the trees, and adds the nodes that are new to the hints."""
        if not self._matchers.by_slot:
            return False
        self._feed.check(slots, tree)
        tasks = self._matchers.start_reading(slots, tree)().tasks.values()
        grown, shape = [], self._shape(len(tasks))
        for task in tasks:
            last, hints = self._latest.get(task.entry.slot, (task, None))
            if not isinstance(hints, HintTree) or last.entry.total != task.entry.total:
                grown.append(_grow(task, HintTree(task.matcher, shape)))
            elif last.entry != task.entry:
                grown.append(_grow(task, hints))
        news = {slot: tree for slot, tree in self._settle(grown).items() if _has_news(tree)}
        self._table.publish(news)
        return bool(news)

    def ahead(self, slots: torch.Tensor, host_slots: Sequence[int] | None) -> GrammarHints | None:
        """Hands over what was found below the last prepared trees, and has the next searched."""
        self._scout = self._scout or self._make_scout()
        self._masks.follow_up = partial(self._look_ahead, self._scout)
        if not self._has_grammar(slots, host_slots):
            return None
        self._matchers.take_back()
        found, self._ahead, matchers = self._ahead, {}, self._matchers.by_slot
        grown = [new for slot, new in found.items() if matchers.get(slot) is new[0].matcher]
        self._table.publish(self._settle(grown))
        return self.tensors

    def drop(self, slot: int) -> None:
        self._latest.pop(slot, None)
        self._table.drop(slot)

    def _has_grammar(self, slots: torch.Tensor, host_slots: Sequence[int] | None) -> bool:
        if not self._matchers.by_slot:
            return False
        self._feed.check(slots, None)
        return self._matchers.without_grammar(slots, host_slots) is None

    def _look_ahead(self, scout: Scout, batch: Batch) -> None:
        for task in batch.tasks.values():
            # The masks' own watch is being read by the step meanwhile.
            entry, watch, graph = task.entry, Stopwatch(task.watch.allowance), None
            own, share = Task(entry, task.matcher, watch), STEP_QUESTIONS // len(batch.tasks)
            if watch.allowance > 0:
                drafts = entry.tokens, entry.parents
                graph = own.run(scout.search, task.matcher, *drafts, share, watch.expired)
            self._ahead[entry.slot] = own, graph and graph.spell_out(self._spelling)

    def _settle(self, found: Sequence[_Found]) -> dict[int, SlotHints]:
        """Charges each request for its hints, and returns those that were finished in time."""
        self._matchers.budget.agree([task.watch for task, _ in found])
        finished = {}
        for task, hints in found:
            slot, watch = task.entry.slot, task.watch
            task.matcher.account.charge(watch)
            if hints is None or watch.ran_out:
                self.drop(slot)
            else:
                self._latest[slot], finished[slot] = (task, hints), hints
        return finished


def _has_news(hints: SlotHints) -> bool:
    return isinstance(hints, HintTree) and bool(hints.new_masks)


def _grow(task: Task, tree: HintTree) -> _Found:
    entry, watch = task.entry, task.watch
    if watch.allowance <= 0:
        return task, None
    is_news = task.run(tree.grow, entry.tokens, entry.parents, watch.expired)
    return task, None if is_news is None else tree
