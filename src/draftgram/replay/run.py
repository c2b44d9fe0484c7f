"""Plays conversations through a drafter, with the recording in the model's place."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from draftgram import Drafter, DraftTree
from draftgram.replay.grammar import GrammarGuide
from draftgram.replay.trace import Conversation, Request

PROBABILITY_BINS = 10


@dataclass
class Tally:
    requests: int = 0
    tokens: int = 0
    steps: int = 0
    """Summed over requests."""
    nodes: int = 0
    predicted_tokens: float = 0.0
    calibration: NDArray[np.float64] = field(
        default_factory=lambda: np.zeros((3, PROBABILITY_BINS))
    )
    """By predicted probability: drafts, the sum of their probabilities, and those accepted."""

    @property
    def tokens_per_step(self) -> float:
        return self.tokens / self.steps

    def add_step(self, tree: DraftTree, paths: list[list[int]]) -> None:
        assert tree.probs is not None
        probs = tree.probs.cpu().numpy()
        self.steps += len(paths)
        self.tokens += sum(len(path) + 1 for path in paths)
        self.nodes += int(tree.sizes.sum())
        self.predicted_tokens += float(probs.sum())
        drafts = probs[:, 1:][probs[:, 1:] > 0]
        accepted = np.array([probs[row, node] for row, path in enumerate(paths) for node in path])
        for total, values, weights in zip(
            self.calibration, (drafts, drafts, accepted), (None, drafts, None), strict=True
        ):
            bins = np.minimum(values * PROBABILITY_BINS, PROBABILITY_BINS - 1).astype(int)
            total += np.bincount(bins, weights, PROBABILITY_BINS)


@dataclass
class _Playing:
    response: list[int]
    done: int = 0

    def advance(self, tokens: list[int], parents: list[int]) -> list[int]:
        """Takes the longest path that equals the recording, and one token more."""
        path = [0]
        for node in range(1, len(tokens)):
            on_path = parents[node] == path[-1] and tokens[node] == self.response[self.done]
            if on_path and self.done + 1 < len(self.response):
                path.append(node)
                self.done += 1
        self.done += 1
        return path[1:]


def replay(
    drafter: Drafter,
    conversations: Sequence[Conversation],
    *,
    nodes_per_request: float | None = None,
    guide: GrammarGuide | None = None,
) -> Tally:
    """Keeps a conversation in flight in each of the drafter's slots, in order, for one pass.

    With `nodes_per_request`, the batch shares a budget of that many nodes for each live request.
    """
    tally = Tally()
    waiting = iter(conversations)
    playing: dict[int, _Playing] = {}

    def requests_of_a_slot() -> Iterator[tuple[Request, Any]]:
        for conversation in waiting:
            yield from ((request, conversation.schema) for request in conversation.requests)

    def start_next(slot: int) -> None:
        playing.pop(slot, None)
        if upcoming := next(queues[slot], None):
            request, schema = upcoming
            drafter.add_request(slot, request.prompt)
            if guide:
                guide.add_request(slot, request, schema)
            playing[slot] = _Playing(request.response)
            tally.requests += 1

    queues = [requests_of_a_slot() for _ in range(drafter.max_requests)]
    for slot in range(drafter.max_requests):
        start_next(slot)
    while playing:
        live = sorted(playing)
        slots = torch.tensor(live, device=drafter.device)
        budget = None if nodes_per_request is None else int(nodes_per_request * len(live))
        tree = (
            guide.propose(drafter, slots, budget)
            if guide
            else drafter.propose(slots, budget=budget)
        )
        tokens = np.zeros(tree.tokens.shape, dtype=np.int32)
        paths = []
        rows = zip(live, tree.tokens.tolist(), tree.parents.tolist(), strict=True)
        for row, (slot, drafted, parents) in enumerate(rows):
            state = playing[slot]
            paths.append(state.advance(drafted, parents))
            count = len(paths[row]) + 1
            tokens[row, :count] = state.response[state.done - count : state.done]
        tally.add_step(tree, paths)
        if guide:
            guide.verify(slots, tree, paths, tokens)
        counts = torch.tensor([len(path) + 1 for path in paths], device=drafter.device)
        drafter.commit(slots, torch.from_numpy(tokens).to(drafter.device), counts)
        for slot in live:
            if playing[slot].done == len(playing[slot].response):
                drafter.finish_request(slot)
                start_next(slot)
    return tally
