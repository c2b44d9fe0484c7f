"""What the drafting benchmarks ask of a drafter. Only the drafter's own calls are timed."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from draftgram.replay.players import new_tokens
from draftgram.replay.run import Admission, Draft, Tokens
from perf.timer import seconds

NODES = 16
PHASES = ("intake", "propose", "commit", "finish")


class Shape(NamedTuple):
    nodes: int
    """The root included."""
    chain: bool = False


TREE_16 = Shape(NODES)


@dataclass(frozen=True)
class Sizes:
    vocab_size: int
    slots: int
    max_context: int
    device: torch.device
    prompt_lengths: Sequence[int] = ()
    response_tokens: int = 0
    shape: Shape = TREE_16


class Contender(ABC):
    """A `Player` of the replay loop that keeps its own times."""

    clock = "cpu"
    by_cpu_time = False

    def __init__(self) -> None:
        self.spent = dict.fromkeys(PHASES, 0.0)

    @abstractmethod
    def load_corpus(self, documents: Sequence[Tokens]) -> float:
        """Returns the seconds that it took."""

    @abstractmethod
    def start(self, slot: int, prompt: Tokens) -> None: ...

    @abstractmethod
    def propose(self, slots: list[int], contexts: list[Tokens]) -> list[Draft]: ...

    @abstractmethod
    def commit(self, slots: list[int], contexts: list[Tokens], counts: list[int]) -> None: ...

    @abstractmethod
    def finish(self, slot: int) -> None: ...

    def remember(self, responses: Sequence[Tokens]) -> None:
        """Takes the responses of earlier requests. Most peers have no other kind of corpus."""
        self.load_corpus(responses)

    def admit(self, slot: int, admission: Admission) -> None:
        self.start(slot, admission.prompt)

    def close(self) -> None:  # noqa: B027
        """Frees what would outlive the object, and disturb the next measurement."""

    def timed(self, phase: str, run: Callable[[], Any]) -> Any:
        if self.by_cpu_time:
            started = time.process_time()
            result = run()
            self.spent[phase] += time.process_time() - started
            return result
        results = []
        self.spent[phase] += seconds(lambda: results.append(run()), self.clock)
        return results[0]


class DeviceContender(Contender):
    """Keeps copies to and from the device apart from the launches, which a graph can capture."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.clock = sizes.device
        self._slots = torch.zeros(sizes.slots, dtype=torch.int32, device=sizes.device)
        self._counts = torch.zeros_like(self._slots)
        self._tokens = self._slots.new_zeros(sizes.slots, sizes.shape.nodes)
        self._staged: list[int] = []

    @abstractmethod
    def launch_propose(self) -> None: ...

    @abstractmethod
    def launch_commit(self) -> None: ...

    @abstractmethod
    def read_drafts(self) -> list[Draft]: ...

    def stage_slots(self, slots: list[int]) -> None:
        if slots != self._staged:
            self._staged, rows = slots, len(slots)
            self.slots = self._slots[:rows].copy_(torch.tensor(slots))
            self.tokens, self.counts = self._tokens[:rows], self._counts[:rows]

    def stage_tokens(self, contexts: list[Tokens], counts: list[int]) -> None:
        tokens = new_tokens(contexts, counts, self.tokens.shape[1])
        self.tokens.copy_(torch.from_numpy(tokens))
        self.counts.copy_(torch.from_numpy(np.array(counts, np.int32)))

    def propose(self, slots: list[int], contexts: list[Tokens]) -> list[Draft]:
        self.stage_slots(slots)
        self.timed("propose", self.launch_propose)
        return self.read_drafts()

    def commit(self, slots: list[int], contexts: list[Tokens], counts: list[int]) -> None:
        self.stage_slots(slots)
        self.stage_tokens(contexts, counts)
        self.timed("commit", self.launch_commit)
