"""The replay loop: plays conversations to a drafter, with the recording in the model's place."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from draftgram.replay.outcomes import Outcome
from draftgram.replay.trace import Conversation, Request

Tokens = NDArray[np.int32]


class Admission(NamedTuple):
    """What a server knows of a request when it starts."""

    prompt: Tokens
    schema: Any = None
    prediction: Sequence[int] = ()
    begun: Sequence[int] = ()
    """What it has generated already."""


class Draft(NamedTuple):
    """A tree without its root: the root's children have parent -1. Parents come first."""

    tokens: list[int]
    parents: list[int]

    @staticmethod
    def chain(tokens: list[int]) -> Draft:
        return Draft(tokens, list(range(-1, len(tokens) - 1)))

    def path_along(self, text: Sequence[int]) -> list[int]:
        """The longest path that spells a start of `text`."""
        paths: dict[int, list[int]] = {-1: []}
        for node, parent in enumerate(self.parents):
            if parent in paths:
                depth = len(paths[parent])
                if depth < len(text) and self.tokens[node] == text[depth]:
                    paths[node] = [*paths[parent], node]
        return max(paths.values(), key=len)


class Player(Protocol):
    """A drafter under replay. `contexts` hold what is committed, and never a later token."""

    def admit(self, slot: int, admission: Admission) -> None: ...

    def propose(self, slots: list[int], contexts: list[Tokens]) -> list[Draft]: ...

    def commit(self, slots: list[int], contexts: list[Tokens], counts: list[int]) -> None:
        """The last `counts` tokens of the contexts are new."""

    def finish(self, slot: int) -> None: ...


def advance(draft: Draft, text: Tokens, length: int) -> int:
    """How many tokens a step gains when `text[:length]` is known: its path, and one more."""
    end = min(length + len(draft.tokens), len(text) - 1)
    return len(draft.path_along(text[length:end].tolist())) + 1


@dataclass
class _Playing:
    text: Tokens
    length: int
    outcome: Outcome


class Replay:
    """Keeps a conversation in flight in each of `batch` slots, in order, for one pass."""

    def __init__(self, player: Player, conversations: Iterable[Conversation], batch: int) -> None:
        self.requests = self.tokens = self.nodes = 0
        self.steps = 0
        """Summed over requests."""
        self.outcomes: list[Outcome] = []
        """One for each conversation."""
        self._player = player
        waiting = iter(conversations)
        self._queues = [self._requests(waiting) for _ in range(batch)]
        self._free = list(range(batch))
        self._playing: dict[int, _Playing] = {}

    @property
    def tokens_per_step(self) -> float:
        return self.tokens / self.steps

    def run(self) -> Replay:
        while self.step():
            pass
        return self

    def step(self) -> int:
        """Returns the tokens gained, which are 0 once every conversation has ended."""
        self._admit()
        if not self._playing:
            return 0
        slots = sorted(self._playing)
        rows = [self._playing[slot] for slot in slots]
        drafts = self._player.propose(slots, [row.text[: row.length] for row in rows])
        counts, nodes = [], sum(len(draft.tokens) + 1 for draft in drafts)
        for row, draft in zip(rows, drafts, strict=True):
            counts.append(advance(draft, row.text, row.length))
            row.length += counts[-1]
            row.outcome.add(counts[-1], len(draft.tokens) + 1, nodes / len(slots))
        self._player.commit(slots, [row.text[: row.length] for row in rows], counts)
        for slot, row in zip(slots, rows, strict=True):
            if row.length == len(row.text):
                self._player.finish(slot)
                del self._playing[slot]
                self._free.append(slot)
        self.steps += len(slots)
        self.nodes += nodes
        self.tokens += sum(counts)
        return sum(counts)

    def _admit(self) -> None:
        for slot in self._free:
            if upcoming := next(self._queues[slot], None):
                (prompt, response, prediction, begun), schema, outcome = upcoming
                self._player.admit(slot, Admission(prompt, schema, prediction, begun))
                text = np.concatenate([prompt, [*begun, *response]], dtype=np.int32)
                self._playing[slot] = _Playing(text, len(text) - len(response), outcome)
                self.requests += 1
        self._free.clear()

    def _requests(self, waiting: Iterator[Conversation]) -> Iterator[tuple[Request, Any, Outcome]]:
        for requests, schema in waiting:
            self.outcomes.append(outcome := Outcome())
            yield from ((request, schema, outcome) for request in requests)
