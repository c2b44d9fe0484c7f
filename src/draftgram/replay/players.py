"""The drafters that a replay compares: draftgram, a draft model, and plain prompt lookup."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from draftgram import CostCurve, Drafter, DraftTree
from draftgram.corpus.history import namespace_salt
from draftgram.replay.grammar import GrammarGuide
from draftgram.replay.run import Admission, Draft, Tokens

PROBABILITY_BINS = 10


class OtherDrafter(Protocol):
    """A drafter whose trees are merged into ours."""

    def admit(self, slot: int, admission: Admission) -> None: ...

    def draft(self, slots: list[int], contexts: list[Tokens]) -> DraftTree: ...


def drafts_of(tree: DraftTree) -> list[Draft]:
    rows = tree.tokens.tolist(), (tree.parents - 1).tolist(), tree.sizes.tolist()
    return [
        Draft(tokens[1:size], parents[1:size]) for tokens, parents, size in zip(*rows, strict=True)
    ]


def new_tokens(contexts: list[Tokens], counts: list[int], width: int) -> Tokens:
    """The last `counts` tokens of each context, as `Drafter.commit` takes them."""
    tokens = np.zeros((len(counts), width), np.int32)
    for row, context, count in zip(tokens, contexts, counts, strict=True):
        row[:count] = context[len(context) - count :]
    return tokens


@dataclass
class DrafterPlayer:
    drafter: Drafter
    nodes_per_request: float | None = None
    """The batch shares a budget of this many nodes for each live request."""
    cost: Callable[[int], CostCurve] | None = None
    """Gives the curve for a number of live requests."""
    guide: GrammarGuide | None = None
    other: OtherDrafter | None = None
    history: bool = True
    calibrates: bool = False
    """Whether to fill `calibration`, which takes a good part of a step's time."""
    seconds: float = field(default=0.0, init=False)
    """Spent in `propose` and `commit`, with a grammar's hints but without the other drafter."""
    predicted_tokens: float = field(default=0.0, init=False)
    calibration: NDArray[np.float64] = field(
        default_factory=lambda: np.zeros((3, PROBABILITY_BINS)), init=False
    )
    """By predicted probability: drafts, the sum of their probabilities, and those accepted."""

    def admit(self, slot: int, admission: Admission) -> None:
        options: dict[str, Any] = {"history": self.history}
        if len(admission.prediction):
            options["prediction"] = admission.prediction
        self.drafter.add_request(slot, admission.prompt, admission.begun, **options)
        for helper in (self.guide, self.other):
            if helper:
                helper.admit(slot, admission)

    def propose(self, slots: list[int], contexts: list[Tokens]) -> list[Draft]:
        self._slots = torch.tensor(slots, device=self.drafter.device)
        options = self._propose_options(slots, contexts)
        started = self._now()
        if self.guide:
            self._tree = self.guide.propose(self.drafter, self._slots, **options)
        else:
            self._tree = self.drafter.propose(self._slots, **options)
        self.seconds += self._now() - started
        self._drafts = drafts_of(self._tree)
        return self._drafts

    def commit(self, slots: list[int], contexts: list[Tokens], counts: list[int]) -> None:
        tokens = new_tokens(contexts, counts, self.drafter.max_nodes)
        assert self._tree.probs is not None
        probs = self._tree.probs.cpu().numpy()
        self.predicted_tokens += float(probs.sum())
        if self.calibrates:
            self._calibrate(probs, self._paths(tokens, counts))
        if self.guide:
            self.guide.verify(self._slots, self._tree, self._paths(tokens, counts), tokens)
        device = self.drafter.device
        gained = torch.from_numpy(tokens).to(device), torch.tensor(counts, device=device)
        started = self._now()
        self.drafter.commit(self._slots, *gained, defer_learning=True)
        self.seconds += self._now() - started

    def finish(self, slot: int) -> None:
        self.drafter.finish_request(slot)

    def remember(self, responses: list[list[int]]) -> None:
        """Puts them into the history, without playing them."""
        tokens = torch.from_numpy(np.concatenate(responses, dtype=np.int32))
        offsets = np.cumsum([0, *map(len, responses)])
        self.drafter.history.remember(tokens, offsets, namespace_salt(""))

    def _propose_options(self, slots: list[int], contexts: list[Tokens]) -> dict[str, Any]:
        options: dict[str, Any] = {}
        if self.nodes_per_request is not None:
            options["budget"] = int(self.nodes_per_request * len(slots))
        if self.cost:
            options["cost"] = self.cost(len(slots))
        if self.other:
            options["merge"] = self.other.draft(slots, contexts)
        return options

    def _now(self) -> float:
        if self.drafter.device.type == "cuda":
            torch.cuda.synchronize(self.drafter.device)
        return time.perf_counter()

    def _paths(self, tokens: Tokens, counts: list[int]) -> list[list[int]]:
        return [
            [node + 1 for node in draft.path_along(row[: count - 1])]
            for draft, row, count in zip(self._drafts, tokens.tolist(), counts, strict=True)
        ]

    def _calibrate(self, probs: NDArray[np.float32], paths: list[list[int]]) -> None:
        drafts = probs[:, 1:][probs[:, 1:] > 0]
        accepted = np.array([probs[row, node] for row, path in enumerate(paths) for node in path])
        for total, values, weights in zip(
            self.calibration, (drafts, drafts, accepted), (None, drafts, None), strict=True
        ):
            bins = np.minimum(values * PROBABILITY_BINS, PROBABILITY_BINS - 1).astype(int)
            total += np.bincount(bins, weights, PROBABILITY_BINS)


class _Stateless:
    def admit(self, slot: int, admission: Admission) -> None:
        """It keeps no state."""

    def commit(self, slots: list[int], contexts: list[Tokens], counts: list[int]) -> None:
        """It keeps no state."""

    def finish(self, slot: int) -> None:
        """It keeps no state."""


@dataclass
class OtherAlone(_Stateless):
    other: OtherDrafter

    def admit(self, slot: int, admission: Admission) -> None:
        self.other.admit(slot, admission)

    def propose(self, slots: list[int], contexts: list[Tokens]) -> list[Draft]:
        return drafts_of(self.other.draft(slots, contexts))


class PromptLookup(_Stateless):
    """Copies what first followed the longest match of the last 2 to 5 tokens, as vLLM's does."""

    _SHORTEST, _LONGEST = 2, 5

    def __init__(self, length: int) -> None:
        self._length = length

    def propose(self, slots: list[int], contexts: list[Tokens]) -> list[Draft]:
        return [Draft.chain(self._look_up(context)) for context in contexts]

    def _look_up(self, context: Tokens) -> list[int]:
        ends = np.flatnonzero(context[:-1] == context[-1])
        start = len(context)
        for back in range(1, min(self._LONGEST, len(context))):
            ends = ends[(ends >= back) & (context[ends - back] == context[-1 - back])]
            if not len(ends):
                break
            if back + 1 >= self._SHORTEST:
                start = ends[0] + 1
        return list(context[start : start + self._length].tolist())
