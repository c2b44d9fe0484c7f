"""The history table and the recycled guesses of kernels/csrc/drafting/sources, as lists."""

from collections import defaultdict

import numpy as np

ORDERS = (0, 1, 2, 3, 4, 6, 10, 18)
WAYS = 16
BEFORE_START = -2
f32 = np.float32


def key(salt, context, order, set_count):
    """The set and the tag of a context's last tokens."""
    state = salt % 2**64
    for token in [*context[::-1][:order], *[BEFORE_START] * order][:order]:
        state = (state + token % 2**32 + 1) * 0x9E3779B97F4A7C15 % 2**64
    mixed = (state ^ state >> 32) * 0xD6E8FEB86659FD93 % 2**64
    mixed ^= mixed >> 32
    return (mixed >> 32) * set_count >> 32, mixed % 2**32 | 1


class History:
    def __init__(self, set_count):
        self.set_count = set_count
        # Ways are [tag, token, count], the latest used first.
        self.sets = defaultdict(lambda: [[0, 0, 0] for _ in range(WAYS)])

    def successors(self, salt, context, order):
        """Token to count, the latest first."""
        index, tag = key(salt, context, order, self.set_count)
        return {token: count for held, token, count in self.sets[index] if held == tag and salt}

    def count(self, salt, context, order, token):
        index, tag = key(salt, context, order, self.set_count)
        ways = self.sets[index]
        known = [i for i, way in enumerate(ways) if way[:2] == [tag, token]]
        freed = known[0] if known else min(range(2, WAYS), key=lambda i: (ways[i][2], -i))
        before = ways.pop(freed)[2] * bool(known)
        ways.insert(0, [tag, token, before + 1])
        if not known and ways[-1][2] > 1:
            ways[-1][2] -= 1
        for way in ways if before >= 1023 else ():
            way[2] -= way[2] // 2 if way[0] == tag else 0

    def remember(self, additions, order_zero_tokens=32):
        """Takes one commit's (salt, context, token), for at most 256 rows."""
        additions = [addition for addition in additions if addition[0]]
        for first in range(0, len(additions), 256):
            for order in ORDERS:
                for salt, context, token in additions[
                    first : first + (256 if order else order_zero_tokens)
                ]:
                    self.count(salt, context, order, token)

    def words(self):
        rows = (self.sets[index] for index in range(self.set_count))
        return [[way[0] for way in row] + [way[1] | way[2] << 20 for way in row] for row in rows]


class Recycled:
    def __init__(self, entry_count):
        self.entry_count = entry_count
        self.entries = {}

    def find(self, salt, context, order):
        """The sightings, and each guess's (mass, whether it was last on top, token)."""
        index, tag = key(salt, context, order, self.entry_count)
        held, sightings, guesses = self.entries.get((order, index), (None, 0, []))
        return (sightings, guesses) if held == tag >> 4 and salt else (0, [])

    def recycle(self, places):
        """Takes (claim, salt, context, guesses, probs). An entry's greatest claim alone counts."""
        for order in (1, 2, 3, 4):
            keyed = {key(p[1], p[2], order, self.entry_count)[0]: p for p in sorted(places) if p[1]}
            for _, salt, context, guesses, probs in keyed.values():
                self._merge(salt, context, order, guesses, probs)

    def _merge(self, salt, context, order, guesses, probs):
        sightings, old = self.find(salt, context, order)
        share = 256 // min(sightings + 1, 6)
        pool = {token: (mass * (256 - share) // 256, False) for mass, _, token in old}
        for rank, token in enumerate(guesses):
            prob = f32(probs[rank]) if probs else f32(0.5) / f32((rank + 1) ** 2)
            mass = int((f32(0.875) * prob + f32(0.125 * (rank == 0))) * f32(2047))
            if token >= 0:
                known, _ = pool.get(token, (0, False))
                pool[token] = min(known + mass * share // 256 + 1, 2047), rank == 0
        kept = sorted(((*guess, token) for token, guess in pool.items() if guess[0]), reverse=True)
        index, tag = key(salt, context, order, self.entry_count)
        self.entries[order, index] = tag >> 4, min(sightings + 1, 15), kept[:14]
