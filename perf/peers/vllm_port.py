"""What vLLM's suffix speculator drafts, worked out in NumPy, since its kernels need a GPU.

`make bench-vllm-port` compares it with the real kernels in Triton's interpreter.
"""

from __future__ import annotations

import os
import sys
from collections import Counter
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path

import numpy as np
import torch

from draftgram.replay.run import advance
from perf.peers.contender import Contender, Draft, Shape, Sizes, Tokens
from perf.timer import seconds, write_results

DEFAULT_CAPACITY = 1 << 20
_DEPTH, _WAYS, _PROMPT_TOKENS = 24, 8, 3
_KEY_LENGTHS = (4, 2)
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15).astype(np.int64)


class VllmSuffixPort(Contender):
    def __init__(self, sizes: Sizes, capacity: int = DEFAULT_CAPACITY) -> None:
        super().__init__()
        self._drafts = sizes.shape.nodes - 1
        self._buckets = 1 << (max(16, capacity // 4) - 1).bit_length()
        self._ring = np.full(capacity, -1, np.int32)
        self._index = np.full((len(_KEY_LENGTHS), self._buckets, _WAYS), -1, np.int64)
        self._head = self._documents = 0
        self._starts: dict[int, int] = {}
        self._contexts: dict[int, Tokens] = {}

    def load_corpus(self, documents: Sequence[Tokens]) -> float:
        return seconds(lambda: [self._add(document) for document in documents])

    def start(self, slot: int, prompt: Tokens) -> None:
        self._starts[slot] = max(len(prompt) - _PROMPT_TOKENS, 0)

    def propose(self, slots: list[int], contexts: list[Tokens]) -> list[Draft]:
        drafts = []
        for context in contexts:
            own, shared = self._from_context(context), self._from_ring(context)
            _, tokens = shared if shared[0] > own[0] else own
            drafts.append(Draft.chain(tokens + [int(context[-1])] * (self._drafts - len(tokens))))
        return drafts

    def commit(self, slots: list[int], contexts: list[Tokens], counts: list[int]) -> None:
        self._contexts.update(zip(slots, contexts, strict=True))

    def finish(self, slot: int) -> None:
        self._add(self._contexts.pop(slot)[self._starts[slot] :])

    def _keys(self, text: Tokens, length: int) -> np.ndarray:
        """The bucket of each run of `length` tokens."""
        hashes = np.zeros(max(len(text) - length + 1, 0), np.int64)
        for offset in reversed(range(length)):
            hashes = (hashes ^ text[offset : offset + len(hashes)]) * _MULTIPLIER
        return (hashes >> 29 ^ hashes) & self._buckets - 1

    def _add(self, text: Tokens) -> None:
        text = text[-(len(self._ring) - 1) :]
        start = self._head if self._head + len(text) < len(self._ring) else 0
        self._head = start + len(text) + 1
        self._ring[start : self._head] = np.append(text, -1)
        for index, length in zip(self._index, _KEY_LENGTHS, strict=True):
            entries = self._documents << 32 | start + np.arange(length, len(text))
            np.maximum.at(index[:, self._documents % _WAYS], self._keys(text[:-1], length), entries)
        self._documents += 1

    def _from_context(self, context: Tokens) -> tuple[int, list[int]]:
        """The longest match, and of those the latest."""
        ends, length, best = np.arange(1, len(context)), 0, len(context)
        while length < min(_DEPTH, len(context)):
            ends = ends[ends > length]
            ends = ends[context[ends - 1 - length] == context[-1 - length]]
            if not len(ends):
                break
            length, best = length + 1, ends[-1]
        return length, context[best : best + self._drafts].tolist()

    def _from_ring(self, context: Tokens) -> tuple[int, list[int]]:
        """For each match length, those that match as far vote on a chain. The surest chain wins."""
        tail, found = context[::-1][:_DEPTH].tolist(), {}
        for index, key_length in zip(self._index, _KEY_LENGTHS, strict=True):
            for entry in index[self._keys(context[-key_length:], key_length)].ravel().tolist():
                place = entry & 0xFFFFFFFF
                if entry < 0 or place in found or self._ring[place] < 0:
                    continue
                before = self._ring[max(place - _DEPTH, 0) : place][::-1].tolist()
                agree = [ours == theirs for ours, theirs in zip(tail, before, strict=False)]
                if (length := [*agree, False].index(False)) >= key_length:
                    after = [*self._ring[place : place + self._drafts].tolist(), -1]
                    found[place] = entry, length, after[: after.index(-1)]
        matches = sorted(found.values(), reverse=True)
        chains = [(Fraction(-1), 0, [])]
        for least in {length for _, length, _ in matches}:
            voters = [after for _, length, after in matches if length >= least]
            electorate, chain, votes = len(voters), [], 0
            while voters := [after for after in voters if len(after) > len(chain)]:
                # Of equal counts the first comes first, which is the newest.
                ((token, count),) = Counter(after[len(chain)] for after in voters).most_common(1)
                voters = [after for after in voters if after[len(chain)] == token]
                chain, votes = [*chain, token], votes + count
            chains.append((Fraction(votes, electorate), least, chain))
        return max(chains)[1:]


def compare_with_the_kernels(requests: int = 24) -> dict[str, int]:
    """On repetitive text, in a ring so small that it wraps and its buckets collide."""
    from perf.peers.vllm import VllmSuffix

    sizes, rng = Sizes(50, 1, 128, torch.device("cpu"), shape=Shape(9)), np.random.default_rng(0)
    sides = VllmSuffixPort(sizes, 512), VllmSuffix(sizes, 512)
    phrases = [rng.zipf(1.5, rng.integers(2, 14)) % 50 for _ in range(16)]
    steps = equal = 0
    for _ in range(requests):
        text = np.concatenate([phrases[i] for i in rng.integers(16, size=8)]).astype(np.int32)
        length = 5
        for side in sides:
            side.start(0, text[:length])
        while length < len(text):
            ours, theirs = (side.propose([0], [text[:length]])[0] for side in sides)
            steps, equal = steps + 1, equal + (ours == theirs)
            length += (count := advance(theirs, text, length))
            for side in sides:
                side.commit([0], [text[:length]], [count])
        for side in sides:
            side.finish(0)
    return {"steps": steps, "equal_drafts": equal}


if __name__ == "__main__":
    os.environ["TRITON_INTERPRET"] = "1"
    print(counts := compare_with_the_kernels())
    write_results(Path(sys.argv[1]), counts)
    sys.exit(counts["equal_drafts"] != counts["steps"])
