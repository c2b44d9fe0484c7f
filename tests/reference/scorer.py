"""The features and the network of kernels/csrc/drafting/scorer.cuh."""

from bisect import bisect
from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np

from draftgram.kernels.runtime.layout import constants
from tests.reference.history import ORDERS, f32
from tests.reference.sources import (
    OWN_CONTEXT,
    PREDICTION,
    agreement,
    log_bucket,
    own_occurrences,
    run_length,
)
from tests.reference.trie_build import ORDERS as CORPUS_ORDERS

KNOWN = constants("drafting/features.cuh")
SIGNS = np.resize([1, -1], 16)
# Among matches of one length, the greatest of these gets the credit.
CLOSENESS = {"prediction": 4, "context": 3, "history": 2, "recycled": 0}


class Hint(NamedTuple):
    forced: int | None = None
    allowed: set | None = None

    def allows(self, token):
        return self.allowed is None or token in self.allowed


class Merged(NamedTuple):
    """A child in another drafter's tree."""

    token: int
    rank: int
    odds: int
    chance: float
    run: int
    """The guesses below it."""


def row(family, *index):
    """`index` alternates between a bucket and the number of buckets of the next."""
    offset = int(index[0])
    for buckets, bucket in zip(index[1::2], index[2::2], strict=True):
        offset = offset * buckets + int(bucket)
    return KNOWN[f"feature::k{family}"] + offset


def bits(value):
    return int(f32(value).view(np.int32))


def scramble(x):
    x %= 2**32
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        x = (x ^ x >> shift) * factor % 2**32
    return x


def length_bucket(length):
    return bisect((1, 2, 3, 4, 5, 7, 10, 16, 32), length)


def size_bucket(total):
    return (log_bucket(total, 15) + 1) // 2


def fraction_bucket(count, total):
    below = bits(0.97) - bits(f32(count) * (f32(1) / f32(total)))
    return min(max(min((below >> 22) + 1 + (below >= 2**21), (below >> 23) + 5), 0), 11)


def share_bucket(count, total):
    return 12 * (log_bucket(count, 7) - 1) + fraction_bucket(count, total)


def odds(hidden, forced):
    score = int(hidden[0] + np.maximum(hidden, 0)[1:] @ SIGNS[1:]) + forced * (9 << 8)
    octave, fraction = divmod(min(max(score + (14 << 8), 0), 25 << 8), 1 << 8)
    x = f32(fraction / 2**8)
    return int(f32(2**octave) * (f32(1) + x * (f32(0.6565) + f32(0.3435) * x)))


class Scoring:
    """What may follow `path`. `step` is a tests.reference.rounds.Step."""

    def __init__(self, step, path, reach):
        self.step, self.path, self.text = step, path, step.context + path
        self.rows, self.position = {}, []
        # The greater credit wins: standing, match length, closeness, count, and the source's name
        # or a corpus's place. So does the greater lead: length, text, position.
        self.credits = defaultdict(lambda: (0, 0, 0, 0, "context"))
        self.leads = defaultdict(lambda: (-1, -1, 0))
        self.hint = hint = step.hint_at(path)

        if hint.forced is not None:
            self._vote(hint.forced, row("Forced", 0), credit=(2, 0, 1, 0, "grammar"))
        for kind in (OWN_CONTEXT, PREDICTION):
            self._follow(kind)
        self._merged()
        self._context()
        levels = 1 + min(reach, 5) + (reach >= 7) + (reach >= 11)
        seen = [step.history.successors(step.salt, self.text[-18:], o) for o in ORDERS[:levels]]
        matched = max((level + 1 for level, found in enumerate(seen) if found), default=0)
        is_open = not path or len(self.rows) + matched < 8
        levels = range(matched - 1, -1 if is_open else 0, -1)
        self._history(seen, matched, levels[:2])
        self._recycled()
        self._corpora()
        self._history(seen, matched, levels[2:4])
        for token in step.recent.frequent if is_open else ():
            self._vote(token)
        self._setting(matched)

        self.hidden = {
            t: step.weights[self.position + rows].sum(axis=0) for t, rows in self.rows.items()
        }
        self.odds = {t: odds(h, t == hint.forced) * hint.allows(t) for t, h in self.hidden.items()}
        self.to_prob = f32(1) / f32(sum(self.odds.values()) + 2**14)

    def _vote(self, token, *rows, credit=None, lead=None):
        """Returns whether the token is among the first 64, which alone are candidates."""
        if token >= self.step.vocab_size or (token not in self.rows and len(self.rows) == 64):
            return False
        self.rows.setdefault(token, []).extend(rows)
        if credit and len(credit) == 2:
            credit = 0, credit[1], CLOSENESS[credit[0]], 0, credit[0]
        self.credits[token] = max(self.credits[token], credit or ())
        self.leads[token] = max(self.leads[token], lead or ())
        return True

    def _follow(self, kind):
        followed, cursor = self.step.followed[kind], self.step.cursors[kind]
        gap = len(self.text) - cursor.length
        if not self.step.is_following(kind, len(self.text)):
            return
        in_step = cursor.position + gap
        flags = agreement(followed, in_step, self.text) if in_step < len(followed) else []
        matched = run_length(flags)
        unbroken = matched >= min(gap, 32)
        setting = kind, 6, bisect((1, 4, 8, 16, 32), cursor.run), 8, log_bucket(gap, 8)
        state = 5 if unbroken else log_bucket(matched, 5)
        agreeing = row("InStepAgreement", kind, 2, unbroken, 9, sum(flags[:16]) // 2)
        offers = [(in_step, matched, [row("InStep", *setting, 6, state), agreeing])]
        if not unbroken and gap <= 32:
            offers.append((cursor.position, 0, [row("Resumed", *setting)]))
        length, end = cursor.rejoin(followed, self.text)
        if length and not unbroken:
            far, late = (
                log_bucket(end - cursor.position, 8),
                log_bucket(gap - 1, 8) // 2 + (gap == 2),
            )
            place = kind, 2, cursor.run >= 8, 4, length - 1, 8, far, 4, late
            offers.append((end, length, [row("Rejoined", *place)]))
        for end, length, rows in offers:
            reach = 32 if kind == PREDICTION and unbroken and not cursor.run else length
            credited = min(reach + (gap <= 4 + reach) * cursor.run // 4, 32)
            credit = ("context", "prediction")[kind], credited
            if end < len(followed):
                self._vote(followed[end], *rows, credit=credit, lead=(credited, kind, end))

    def _merged(self):
        trust, depth = self.step.trust, log_bucket(len(self.path), 4)
        for child in self.step.merged_children(self.path):
            belief = trust, 14, child.odds or 4 * (child.rank > 0)
            place = row("MergedRank", child.odds > 0, 4, depth, 4, log_bucket(child.rank, 4))
            rows = [row("MergedOdds", *belief), *[place] * (trust > 0)]
            if self._vote(child.token, *rows, credit=(1, 0, 1, 0, "merged")) and not child.rank:
                self.position.append(row("MergedBest", *belief))

    def _context(self):
        context, mine = self.step.context, defaultdict(list)
        for found in own_occurrences(context, self.path):
            if self._vote(context[found.position]):
                mine[context[found.position]].append(found)
        everyone = [found for own in mine.values() for found in own]
        best, totals = max(everyone, default=None), np.sum([o.classes for o in everyone], axis=0)
        for token, own in mine.items():
            length, agreeing, position, _ = max(own)
            standing = (length < best.length) + (max(own)[:3] < best[:3])
            reach, distance = (
                (length >= 2) + (length >= 4),
                log_bucket(len(self.text) - position, 16),
            )
            counts = enumerate(np.sum([o.classes for o in own], axis=0).tolist())
            self._vote(
                token,
                row(
                    "Match", length_bucket(length), 3, standing, 6, log_bucket(agreeing - length, 6)
                ),
                row("Distance", reach, 2, position < self.step.prompt_length, 16, distance),
                *(row("Occurrences", k, 72, share_bucket(n, totals[k])) for k, n in counts if n),
                credit=("context", length),
                lead=(length, OWN_CONTEXT, position),
            )
        longest = (
            (1 + length_bucket(best.length), 8, log_bucket(int(totals[3]), 8)) if best else (0,)
        )
        self.position.append(row("LongestMatch", *longest))

    def _history(self, seen, matched, levels):
        for level in levels:
            total = sum(seen[level].values())
            for way, (token, count) in enumerate(seen[level].items()):
                vote = row("HistoryShare", level, 2, way == 0, 72, share_bucket(count, total))
                self._vote(token, vote, credit=("history", ORDERS[level]))
            shape = log_bucket(len(seen[level]), 6), 8, size_bucket(total)
            self.position.append(row("HistoryShape", level == matched - 1, 8, level, 6, *shape))

    def _recycled(self):
        for level in (3, 2, 1, 0):
            sightings, guesses = self.step.recycled.find(self.step.salt, self.text[-4:], level + 1)
            for rank, (mass, was_top, token) in enumerate(guesses):
                bucket, seen = fraction_bucket(mass, 2047), (sightings > 1) + (sightings > 3)
                rows = (
                    row("RecycledMass", level, 3, seen, 12, bucket),
                    row("RecycledRank", level, 2, was_top, 6, log_bucket(rank, 6)),
                )
                if self._vote(token, *rows, credit=("recycled", level + 1)) and not rank:
                    self.position.append(row("RecycledBest", level, 12, bucket))

    def _corpora(self):
        pool = self.step.pool
        self.levels = [corpus.levels(self.text[-16:]) for corpus in pool.corpora]
        trusted = [pool.trusts(corpus) for corpus in pool.corpora]
        reached = [
            (len(f) - 1, t) for f, t in zip(self.levels, trusted, strict=True) if t or len(f) > 4
        ]
        if not reached:
            return
        depth, is_trusted = max(reached)
        for level in range(depth, max(depth - 3, -1), -1):
            total, counts = 0, Counter()
            for place, levels in enumerate(self.levels):
                if level < len(levels) and (trusted[place] or level >= 4):
                    total += levels[level].total
                    for token, count in levels[level].counts.items():
                        if self._vote(token, credit=(0, CORPUS_ORDERS[level], 1, count, place)):
                            counts[token] += count
            for token, count in counts.items():
                self._vote(token, row("CorpusShare", level, 72, share_bucket(count, total)))
            if level == depth:
                self.position.append(
                    row("CorpusShape", depth, 2, is_trusted, 8, size_bucket(total))
                )
        self.position.append(row("CorpusHitRate", pool.hit_rate // 32))

    def _setting(self, matched):
        step, hint = self.step, self.hint

        def kind_rows(token, family, *roles):
            prompt, response = (log_bucket(count, 6) for count in step.recent.counts(token))
            yield row(family, bisect((256, 512, 2048, 8192), token), 6, prompt, 6, response)
            for role in roles if step.salt else ():
                yield row("Token", scramble(token + (role << 20) + (step.salt >> 32)) % 2**14)

        for token, rows in self.rows.items():
            _, length, _, _, origin = self.credits[token]
            rows += kind_rows(
                token, "RecentCount", 1, 2 + 2 * log_bucket(length, 4) + (origin == "context")
            )
        grammar = 2 if hint.forced is not None else hint.allowed is not None
        self.position += [
            row("Setting", grammar, 4, log_bucket(len(self.path), 4)),
            row("HistoryDepth", matched),
            row("Progress", log_bucket(len(self.text) - step.prompt_length, 12)),
            row("Pace", min(max((bits(step.pace / 256) >> 22) - 253, 0), 7)),
            *kind_rows(self.text[-1], "LastCount", 0),
        ]
