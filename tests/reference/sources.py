"""What a request's context, prediction and corpora say of the next token, by brute force."""

from collections import Counter
from itertools import takewhile
from typing import NamedTuple

from tests.reference.trie_build import MAX_COUNT, ORDERS

NEAR, PER_CLASS, ANCHORS, RECENT, FREQUENT, POOLED = 4096, 16, 16, 255, 8, 8
OWN_CONTEXT, PREDICTION = range(2)


def log_bucket(value, buckets):
    return min((value - 1).bit_length() + 1, buckets - 1) if value > 0 else 0


def short_hash(token, bits=16):
    return token * 0x9E3779B1 % 2**32 >> 32 - bits


def agreement(source, end, text, start=0, view=int):
    """For up to 32 tokens back, whether source[start:end] and `text` have the same."""
    backwards = zip(source[max(start, end - 32) : end][::-1], text[::-1], strict=False)
    return [view(a) == view(b) for a, b in backwards]


def run_length(flags):
    return len(list(takewhile(bool, flags)))


def classes(flags):
    length = run_length(flags)
    return length >= 4, length >= 2, flags[:3] == [False, True, True], length >= 1


class Occurrence(NamedTuple):
    length: int
    agreeing: int
    position: int
    classes: tuple


def own_occurrences(context, path):
    """In the order in which they are offered."""
    text, near = (context + path)[-32:], max(len(context) - NEAR, 0)
    listed = [[], [], [], []]
    for end in range(len(context) - 1, near, -1):
        kinds = classes(agreement(context, end, text[-4:], near, lambda t: short_hash(t, 12)))
        if any(kinds):
            listed[kinds.index(True)].append(end)
    ends = [end for kind in listed for end in kind[:PER_CLASS]]
    found = [(end, agreement(context, end, text, view=short_hash)) for end in ends]

    anchors = {}
    for last in (last for last in range(near) if context[last] == context[-1]):
        match = run_length(agreement(context, last + 1, context[-32:])), last + 1 + len(path)
        anchors[last // 8 % ANCHORS] = max(match, anchors.get(last // 8 % ANCHORS, match))
    ends = [end for _, (_, end) in sorted(anchors.items()) if end <= near]
    for end, flags in found + [(end, agreement(context, end, text)) for end in ends]:
        if any(classes(flags)):
            yield Occurrence(run_length(flags), sum(flags[:16]), end, classes(flags))


class Cursor(NamedTuple):
    position: int
    length: int
    run: int

    def moved(self, kind, followed, context):
        """To the best match that ends with the context's last token, or just before it."""
        moves = []
        for last in range(len(context) - 2 if kind == OWN_CONTEXT else len(followed)):
            if len(context) - 1 > self.length and [followed[last]] == context[-2:-1]:
                goes_on = followed[last + 1 : last + 2] == context[-1:]
                end, length = last + 1 + goes_on, len(context) - 1 + goes_on
                run = run_length(agreement(followed, end, context[:length][-32:]))
                beyond = end - self.position
                distance = min(abs(beyond - (length - self.length)), abs(beyond - run))
                merit = 2 * run - log_bucket(distance, 8)
                if merit >= (3 if kind == PREDICTION else 6) and end < len(followed):
                    moves.append((merit, goes_on, Cursor(end, length, run)))
        return max(moves)[-1] if moves else self

    def rejoin(self, followed, text):
        """The length and the position of the longest match a little beyond the cursor."""
        in_step = self.position + len(text) - self.length
        ends = range(max(self.position - 2, 0), min(self.position + 30, len(followed)))
        matches = [(run_length(agreement(followed, e, text[-4:])), e) for e in ends if e != in_step]
        return max(matches, key=lambda match: match[0], default=(0, 0))


class Recent:
    """Frequencies at the end of prompt and response, by token hash."""

    def __init__(self, context, prompt_length, vocab_size):
        parts = context[:prompt_length][-RECENT:], context[prompt_length:][-RECENT:]
        self._counts = [Counter(map(self._counter, part)) for part in parts]
        tokens = [token for part in parts for token in part if token < vocab_size]
        ranked = sorted(tokens, key=lambda token: (sum(self.counts(token)), token))
        stripes = {self._counter(token) % FREQUENT: token for token in ranked}
        self.frequent = [token for _, token in sorted(stripes.items())]

    def counts(self, token):
        return [counts[self._counter(token)] for counts in self._counts]

    @staticmethod
    def _counter(token):
        return token * 0x85EBCA6B % 2**32 >> 21


class Level(NamedTuple):
    total: int
    counts: dict
    places: list
    """The document and the position of each occurrence."""


class Corpus:
    def __init__(self, documents, vocab_size, version=2):
        self.trials = self.hits = 0
        self.version = version
        self._places = {}
        for document in documents:
            for end, token in enumerate(document):
                for order in (order for order in ORDERS if order <= end and token < vocab_size):
                    context = tuple(document[end - order : end])
                    self._places.setdefault(context, []).append((document, end))

    @property
    def hit_rate(self):
        return 256 * self.hits // self.trials if self.trials >= 64 else -1

    def levels(self, text):
        found = []
        for order in ORDERS:
            places = order <= len(text) and self._places.get(tuple(text[len(text) - order :]))
            if not places:
                break
            counts, scale = Counter(d[end] for d, end in places), min(len(places), MAX_COUNT)
            top = sorted(counts, key=lambda token: (-counts[token], token))[:8]
            found.append(
                Level(scale, {t: max(1, counts[t] * scale // len(places)) for t in top}, places)
            )
        return found


class Pool:
    """The corpora that a step consults."""

    def __init__(self, corpora, context):
        self.hit_rate = max([0, *(corpus.hit_rate for corpus in corpora)])

        def merit(corpus):
            depth = len(corpus.levels(context[-16:])) - 1
            speaks = self.trusts(corpus) or depth >= 4
            return (2 * depth + self.trusts(corpus)) * speaks * (len(corpora) > POOLED)

        self.corpora = sorted(corpora, key=merit, reverse=True)[:POOLED]

    def trusts(self, corpus):
        return corpus.hit_rate < 0 or 4 * corpus.hit_rate >= 3 * self.hit_rate
