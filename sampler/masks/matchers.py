"""Every slot's matcher, and the way by which accepted tokens and new trees reach them."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from draftgram.kernels.checks import TokenIds, check_int, token_array
from draftgram.kernels.errors import GrammarError, InputError
from draftgram.kernels.masks.grammar_feed import FeedEntry, GrammarFeed
from draftgram.kernels.tree import DraftTree
from draftgram.sampler.masks.budget import MOST_STRIKES, Budget
from draftgram.sampler.masks.marker import Markers
from draftgram.sampler.masks.matcher import Matcher
from draftgram.sampler.masks.task import Batch, Task
from draftgram.sampler.masks.transfer import Download
from draftgram.sampler.params import SamplingParams

_log = logging.getLogger("draftgram")


class ParkedGrammar(NamedTuple):
    matcher: Matcher
    log: torch.Tensor
    """The slot's row of the device's log, with the tokens that the matcher has yet to take."""
    idle: Callable[[], object]
    """Waits until no worker holds the matcher."""


def _nobody() -> None:
    pass


class Matchers:
    """They belong to the calling thread, except from `lend` until the next `take_back`."""

    def __init__(self, feed: GrammarFeed, budget: Budget, *, slots_on_host: bool) -> None:
        self.by_slot: dict[int, Matcher] = {}
        self.feed = feed
        self.budget = budget
        self._slots_on_host = slots_on_host
        self._download = Download(feed.entries)
        self._markers = Markers()
        self._idle: Callable[[], object] = _nobody
        self.nbytes = feed.nbytes + self._download.nbytes

    def make(
        self, params: SamplingParams, prompt_ids: TokenIds, output_ids: TokenIds, token_count: int
    ) -> tuple[Matcher, SamplingParams]:
        """Returns a request's matcher, and its parameters with the stop ids that the two share."""
        grammar, vocab_size = params.grammar, self.feed.vocab_size
        assert grammar is not None
        vocabulary = grammar.compiled.tokenizer_info
        if vocabulary.vocab_size != vocab_size:
            raise GrammarError(
                f"grammar was compiled for vocab_size {vocabulary.vocab_size}, not {vocab_size}"
            )
        own_stops = vocabulary.stop_token_ids
        if not params.stop_token_ids:
            params = replace(params, stop_token_ids=own_stops)
        stops, output = params.stop_token_ids, token_array("output_ids", output_ids).tolist()
        for name, ids in (("stop_token_ids", stops), ("output_ids", output)):
            check_int(f"an id of {name}", max(ids, default=0), 0, vocab_size - 1)
        if not stops:
            raise InputError("stop_token_ids is empty, and the tokenizer has no end token")
        if min(stops) >= token_count:
            raise InputError("stop_token_ids holds no id of the tokenizer: the grammar cannot end")
        marker = self._markers.get(params.grammar_after, grammar)
        length = len(token_array("prompt_ids", prompt_ids))
        account = self.budget.open_account(grammar)
        matcher = Matcher(grammar, own_stops, stops, marker, length, account)
        matcher.take_output(tuple(output))
        return matcher, params

    def assign(self, slot: int, grammar: Matcher | ParkedGrammar | None) -> None:
        """Gives the slot a matcher, or none. Work on its last one is never published."""
        self.by_slot.pop(slot, None)
        if grammar is None:
            return
        self.feed.reset(slot)
        if isinstance(grammar, ParkedGrammar):
            grammar.idle()
            self.feed.log[slot].copy_(grammar.log)
            grammar = grammar.matcher.fork()
        self.by_slot[slot] = grammar

    def copy_out(self, slot: int) -> ParkedGrammar | None:
        if (matcher := self.by_slot.get(slot)) is None:
            return None
        return ParkedGrammar(matcher, self.feed.log[slot].clone(), self._idle)

    def began(self, slot: int) -> bool:
        matcher = self.by_slot.get(slot)
        if matcher is not None and not matcher.began:
            self.take_back()
            matcher.catch_up(self.feed.read_log(slot))
        return matcher is None or matcher.began

    def without_grammar(
        self, slots: torch.Tensor, host_slots: Sequence[int] | None
    ) -> Sequence[int] | None:
        """The batch's slots, if the host knows them and none has a grammar."""
        if not slots.shape[0]:
            return ()
        known: Any = slots if self._slots_on_host else host_slots
        if known is None:
            return None
        if isinstance(known, torch.Tensor) and known.is_cuda:
            raise InputError("host_slots must be on the host")
        try:
            listed = known.tolist() if hasattr(known, "tolist") else list(known)
            return listed if self.by_slot.keys().isdisjoint(listed) else None
        except TypeError:
            raise InputError(f"host_slots must be a sequence of slots, not {known!r}") from None

    def start_reading(self, slots: torch.Tensor, tree: DraftTree | None) -> Callable[[], Batch]:
        """Queues the copy of a checked batch to the host, and returns the wait for it."""
        self.take_back()
        self.feed.pack(slots, tree)
        self._download.start(slots.shape[0])
        return partial(self._read, dict(self.by_slot), tree is not None)

    def lend(self, idle: Callable[[], object]) -> None:
        """Leaves the matchers and the pinned copy to workers, until `idle` has returned."""
        self._idle = idle

    def take_back(self) -> None:
        idle, self._idle = self._idle, _nobody
        idle()

    def _read(self, matchers: dict[int, Matcher], has_trees: bool) -> Batch:
        entries = FeedEntry.unpack_all(self._download.wait(), has_trees)
        slots, tasks = [entry.slot for entry in entries], {}
        for place, entry in enumerate(entries):
            # Popping leaves a slot's later rows out, as the kernels do.
            if matcher := matchers.pop(entry.slot, None):
                if matcher.account.strikes >= MOST_STRIKES:
                    _strike_out(matcher, entry.slot, slots)
                tasks[place] = Task(entry, matcher, matcher.account.stopwatch())
        return Batch(slots, tasks)


def _strike_out(matcher: Matcher, slot: int, batch: Sequence[int]) -> None:
    """Ends a request that is too slow even without drafts, unless it holds up nobody."""
    matcher.account.strikes = MOST_STRIKES - 1
    if set(batch) - {slot, -1}:
        _log.warning("the grammar of slot %d is too slow for mask_budget, and ends", slot)
        matcher.end()
