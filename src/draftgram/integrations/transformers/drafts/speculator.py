"""Everything of a call's steps but the choice of tokens: prefill, drafts, forward pass, upkeep."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from draftgram.drafter.cost import CostCurve
from draftgram.drafter.drafter import Drafter
from draftgram.integrations.transformers.drafts import sizing
from draftgram.integrations.transformers.drafts.assistant import Assistant
from draftgram.integrations.transformers.drafts.step_costs import StepCosts
from draftgram.integrations.transformers.forward import Forward
from draftgram.integrations.transformers.support import Support, tree_limit
from draftgram.integrations.transformers.tree_batch import SavedRow, StepLogits, TreeBatch, chains
from draftgram.kernels.limits import MAX_NODES
from draftgram.kernels.sampling.top_tokens import top_tokens
from draftgram.kernels.tree import DraftTree
from draftgram.sampler.hints.refining import propose_refined
from draftgram.sampler.sampler import Sampler

_PROMPT_GUESSES = 512
"""Guesses are recycled from at most this many of a prompt's last positions."""
_NARROW, _WIDE = 2, 16
"""Nodes a row."""
_WIDTH_GROWTH = 4
_ASSISTANT_DEPTH = 8
_ASSISTANT_BRANCHES = 3
_ASSISTANT_YIELD = 0.5
"""The share of a chain's probability that one more level adds to what n-grams find anyway."""
_UNTIMED_MIN_PROB = 0.4


@dataclass(eq=False)
class Row:
    context: list[int]
    """The prompt, then the output so far."""
    end: int
    """The context's length at which the output is cut off."""
    prediction: Sequence[int] = ()
    slot: int = -1
    """-1 is a row that the drafter does not know."""


@dataclass(frozen=True, slots=True)
class Drafting:
    """What drafts come from. It outlives a call, and holds no reference to the model."""

    drafter: Drafter
    recycle: int
    corpora: Sequence[str] | None = None
    assistant: Assistant | None = None


class Speculator:
    """A step is `draft`, `forward` and `keep`, over the `live` rows in their order."""

    def __init__(
        self,
        forward: Forward,
        support: Support,
        cost: CostCurve | StepCosts,
        drafting: Drafting | None,
        rows: Sequence[Row],
        max_rows: int,
    ) -> None:
        """`rows` are all that the call may start. Without `drafting`, steps hold only roots."""
        self.live: list[Row] = []
        self.batch = TreeBatch(forward, max_rows, packed=support.packed)
        self.limit = tree_limit(forward.config)
        """No draft takes a position from here on."""
        self._device = forward.device
        self._cost = cost
        self._drafting = drafting
        self._assistant = drafting.assistant if drafting else None
        self._max_rows = max_rows
        self._uses_left = Counter(tuple(row.context) for row in rows)
        self._prefills: dict[tuple[int, ...], tuple[SavedRow, torch.Tensor]] = {}
        self._started = self._assistant_seconds = 0.0
        self._assistant_passes = 0
        self._last_width = MAX_NODES
        self._min_prob = _UNTIMED_MIN_PROB

    def admit(self, row: Row, slot: int) -> None:
        if drafting := self._drafting:
            drafter = drafting.drafter
            prediction = row.prediction[: drafter.max_prediction] or None
            drafter.add_request(slot, row.context, corpora=drafting.corpora, prediction=prediction)
        row.slot = slot

    def release(self, row: Row) -> None:
        slot, row.slot = row.slot, -1
        if self._drafting and slot >= 0:
            self._drafting.drafter.finish_request(slot)

    def start(self, row: Row) -> torch.Tensor:
        """Makes the row live, and returns [1, vocab] logits. Equal prompts share one pass."""
        prompt = tuple(row.context)
        self._uses_left[prompt] -= 1
        if prompt in self._prefills:
            saved, logits = self._prefills[prompt]
            self.batch.add_saved(saved)
            if not self._uses_left[prompt]:
                del self._prefills[prompt]
        else:
            logits = self._prefill(row)
            if self._uses_left[prompt] and len(self._prefills) < self._max_rows:
                self._prefills[prompt] = self.batch.save_last(), logits
        self.live.append(row)
        if assistant := self._able_assistant():
            assistant.add(prompt)
        return logits

    def remove(self, index: int) -> None:
        """The last live row takes its place."""
        self.batch.remove(index)
        if self._assistant:
            self._assistant.remove(index)
        self.live[index] = self.live[-1]
        self.live.pop()

    def close(self) -> None:
        self._prefills.clear()
        if self._assistant:
            self._assistant.clear()

    def slots(self, rows: Iterable[Row]) -> torch.Tensor:
        return torch.tensor([row.slot for row in rows], dtype=torch.int32, device=self._device)

    def draft(
        self,
        slots: torch.Tensor,
        *,
        draining: bool,
        in_lockstep: bool = False,
        sampler: Sampler | None = None,
    ) -> DraftTree:
        """Returns the trees that promise most for their time.

        Args:
            slots: Those of the live rows.
            draining: No prompt waits for a row, so the call lasts as long as its slowest.
            in_lockstep: All rows will advance by the same number of tokens.
            sampler: Gives the grammars' hints.
        """
        self._started = time.perf_counter()
        guesses = self._ask_assistant()
        curve = self._curve()
        if self._drafting is None or curve is None:
            return self._roots()
        drafter, rows = self._drafting.drafter, len(self.live)
        room = min(self.limit, drafter.max_context) - max(self.batch.lengths)
        if (width := min(drafter.max_nodes, room, self.batch.widest())) <= 1:
            return self._roots()

        if rows > 1 and slots.is_cpu and isinstance(self._cost, StepCosts):
            # A CPU pays for each node that it drafts, so widths grow from those in use.
            width = min(width, _WIDTH_GROWTH * self._last_width)
        hints = sampler.hints(slots) if sampler else None
        options: dict[str, Any] = {"width": width, "hints": hints}
        if guesses is not None:
            options["merge"] = guesses
        even = rows == 1 or (self.batch.packed and not draining and not in_lockstep)
        if even:
            options["cost"] = curve
        propose = partial(drafter.propose, slots, **options)
        # Asking the grammar at every node takes a round trip a level, which only a CPU affords.
        if sampler and hints is not None and slots.is_cpu:
            tree = propose_refined(propose, partial(sampler.refine_hints, slots))
        else:
            tree = propose()
        if even:
            return tree
        # The drafter learns from the tree that it offered, so it must make the cut itself.
        sizes = self._sizes(tree, curve, draining, in_lockstep)
        options |= {"sizes": slots.new_tensor(sizes), "width": max(sizes)}
        return drafter.propose(slots, **options)

    def forward(self, tree: DraftTree) -> StepLogits:
        logits = self.batch.step(tree)
        self._last_width = int(np.diff([*logits.starts, len(logits.values)]).max())
        return logits

    def commit(self, slots: torch.Tensor, tokens: Sequence[list[int]]) -> None:
        """Tells the drafter each row's new tokens."""
        if self._drafting:
            width = max(1, *map(len, tokens))
            padded = slots.new_tensor([row + [0] * (width - len(row)) for row in tokens])
            self._drafting.drafter.commit(slots, padded, slots.new_tensor([*map(len, tokens)]))

    def keep(
        self,
        slots: torch.Tensor,
        tree: DraftTree,
        logits: StepLogits,
        paths: Sequence[Sequence[int]],
        tokens: Sequence[list[int]],
    ) -> None:
        """Ends a step. Each row's `tokens` came from the logits of the nodes of its path."""
        self.commit(slots, tokens)
        # On a CPU, a batch that has hardly room for drafts gains less than its guesses cost.
        narrow = slots.is_cpu and len(paths) > 1 and len(logits.values) < _NARROW * len(paths)
        if self._drafting and self._drafting.recycle and not narrow:
            self._recycle(self._drafting, tree, logits)
        self.batch.keep(paths)
        if isinstance(self._cost, StepCosts):
            if self._device.type == "cuda":
                # Restoring the cache is part of a step's cost, and the next step waits anyway.
                torch.cuda.current_stream(self._device).synchronize()
            seconds = time.perf_counter() - self._started
            self._cost.record(len(logits.values), seconds - self._assistant_seconds)
            if self._assistant_passes:
                # One more pass must gain the tokens that its time would have made otherwise.
                pace = sum(map(len, tokens)) / len(tokens) / seconds
                needed = pace * self._assistant_seconds / self._assistant_passes
                self._min_prob += (needed / _ASSISTANT_YIELD - self._min_prob) / 8

    def _prefill(self, row: Row) -> torch.Tensor:
        drafting, curve = self._drafting, self._curve()
        # The prompt's other logits are extra work, which pays only where wide trees are cheap.
        wide = self._device.type == "cuda"
        if curve is not None:
            wide = bool(curve(_WIDE * self._max_rows) < 2 * curve(self._max_rows))
        if not (drafting and drafting.recycle and wide):
            return self.batch.add(row.context)
        logits = self.batch.add(row.context, last=min(len(row.context), _PROMPT_GUESSES))
        guesses = _guesses(logits, drafting.recycle)
        drafting.drafter.recycle_prompt(row.slot, *guesses, start=len(row.context) - len(logits))
        return logits[-1:].clone()

    def _roots(self) -> DraftTree:
        return chains([row.context[-1:] for row in self.live], self._device)

    def _curve(self) -> CostCurve | None:
        if isinstance(self._cost, CostCurve):
            return self._cost
        return self._cost.curve(extra_seconds=self._assistant_seconds)

    def _sizes(
        self, tree: DraftTree, curve: CostCurve, draining: bool, in_lockstep: bool
    ) -> list[int]:
        assert tree.probs is not None
        gains, rows = tree.probs.cpu().numpy().astype(float), len(self.live)
        if in_lockstep:
            drafted = [row.slot >= 0 for row in self.live]
            return [sizing.shared_width(gains[drafted].prod(axis=0), rows, curve)] * rows
        if draining:
            left = [row.end - len(row.context) for row in self.live]
            gains *= sizing.urgencies(left, curve)[:, None]
        if self.batch.packed:
            return sizing.packed_sizes(gains, curve)
        return [sizing.shared_width(gains.sum(axis=0), rows, curve)] * rows

    def _able_assistant(self) -> Assistant | None:
        """An assistant that runs out of positions sits out the rest of the call."""
        longest = max(len(row.context) for row in self.live)
        if self._assistant and longest + _ASSISTANT_DEPTH > self._assistant.max_context:
            self._assistant.clear()
            self._assistant = None
        return self._assistant

    def _ask_assistant(self) -> DraftTree | None:
        self._assistant_seconds, self._assistant_passes = 0.0, 0
        if not (self._drafting and (assistant := self._able_assistant())):
            return None
        drafter = self._drafting.drafter
        branches = 1 if drafter.chain else _ASSISTANT_BRANCHES
        tree = assistant.guess(
            [row.context for row in self.live],
            max(1, min(_ASSISTANT_DEPTH, drafter.max_nodes - 1)),
            branches=branches,
            min_prob=self._min_prob,
        )
        assert tree.probs is not None
        self._assistant_passes = (tree.tokens.shape[1] - 1) // branches
        self._assistant_seconds = time.perf_counter() - self._started
        parts = tree.tokens, tree.parents, tree.probs, tree.sizes
        return DraftTree(*(part.to(self._device) for part in parts))

    def _recycle(self, drafting: Drafting, tree: DraftTree, logits: StepLogits) -> None:
        """Reads rejected nodes too, which costs little beside their forward pass."""
        # The drafter ignores what stands past a row's size.
        nodes = np.add.outer(logits.starts, np.arange(tree.tokens.shape[1]))
        tokens = torch.from_numpy(nodes.clip(max=len(logits.values) - 1)).to(self._device)
        guesses, probs = _guesses(logits.values, drafting.recycle)
        drafting.drafter.recycle(tree, guesses[tokens], probs[tokens])


def _guesses(logits: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    if logits.dtype is torch.float64:
        logits = logits.float()
    probs = logits.new_empty(len(logits), count, dtype=torch.float32)
    return top_tokens(logits, count, probs=probs), probs
