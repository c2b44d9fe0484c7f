"""draftgram, through its public API."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

import draftgram as dg
from draftgram.replay.players import drafts_of
from perf.peers.contender import DeviceContender, Draft, Sizes, Tokens
from perf.timer import seconds


class Draftgram(DeviceContender):
    def __init__(self, sizes: Sizes, **options: Any) -> None:
        super().__init__(sizes)
        options |= {"device": sizes.device, "max_corpus_tokens": 1 << 30}
        self.drafter = dg.Drafter(
            sizes.vocab_size, sizes.slots, sizes.max_context, *sizes.shape, **options
        )

    def load_corpus(self, documents: Sequence[Tokens]) -> float:
        def load() -> None:
            self.drafter.corpora.add("corpus", documents)
            self.drafter.sync()

        return seconds(load, self.clock)

    def remember(self, responses: Sequence[Tokens]) -> None:
        slots = self._slots.new_zeros(1)
        for response in responses:
            self.drafter.add_request(0, [0])
            tokens = torch.from_numpy(response).to(slots.device)
            self.drafter.commit(slots, tokens[None], slots + len(response))
            self.drafter.finish_request(0)

    def start(self, slot: int, prompt: Tokens) -> None:
        self.timed("intake", lambda: self.drafter.add_request(slot, prompt))

    def launch_propose(self) -> None:
        self._tree = self.drafter.propose(self.slots)

    def read_drafts(self) -> list[Draft]:
        return drafts_of(self._tree)

    def launch_commit(self) -> None:
        self.drafter.commit(self.slots, self.tokens, self.counts)

    def launch_recycle(self, guesses: torch.Tensor, probs: torch.Tensor) -> None:
        self.drafter.recycle(self._tree, guesses, probs)

    def finish(self, slot: int) -> None:
        self.timed("finish", lambda: self.drafter.finish_request(slot))

    def close(self) -> None:
        self.drafter.close()
