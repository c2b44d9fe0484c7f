"""The growth of one tree in rounds (kernels/csrc/drafting/rounds.cuh), with nothing skipped."""

from bisect import bisect
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tests.reference.history import ORDERS, f32
from tests.reference.scorer import Hint, Merged, Scoring, bits
from tests.reference.sources import OWN_CONTEXT, PREDICTION, Pool, Recent, agreement, run_length
from tests.reference.trie_build import ORDERS as CORPUS_ORDERS


@dataclass
class Request:
    context: list
    prompt_length: int
    salt: int
    corpora: list
    prediction: list
    cursors: list
    pace: int = 0
    checked: int = 0


@dataclass
class Step:
    """All that one request's `propose` reads."""

    request: Request
    vocab_size: int
    weights: np.ndarray
    history: Any
    recycled: Any
    discount: float
    merged_trust: float
    hints: dict = field(default_factory=dict)
    """By path, as a tuple."""
    merged: tuple = ((), (), None)
    """Tokens, parents and probabilities."""
    is_kept: bool = False

    def __post_init__(self):
        request = self.request
        self.context, self.prompt_length = list(request.context), request.prompt_length
        self.salt, self.pace = request.salt, request.pace
        self.followed = self.context, request.prediction
        if request.checked != len(self.context):
            pairs = enumerate(zip(request.cursors, self.followed, strict=True))
            request.cursors = [c.moved(kind, text, self.context) for kind, (c, text) in pairs]
        self.cursors, request.checked = request.cursors, len(self.context)
        self.recent = Recent(self.context, self.prompt_length, self.vocab_size)
        self.pool = Pool(request.corpora, self.context)
        self.trust = sum(bool(self.merged_trust > f32(limit)) for limit in (0.08, 0.25, 0.5))
        self.guess_chance = f32((0, 0.25, 0.9, 0.9)[self.trust])

    def is_following(self, kind, length):
        cursor = self.cursors[kind]
        return (
            self.followed[kind]
            if kind == PREDICTION
            else cursor.run and length - cursor.length <= 32
        )

    def hint_at(self, path):
        return self.hints.get(tuple(path), Hint())

    def merged_children(self, path):
        tokens, parents, given = self.merged
        probs, parent = np.array(given or [1] * len(tokens), f32), 0
        for token in path:
            parent = next(
                (i for i, t in enumerate(tokens) if (t, parents[i]) == (token, parent)), None
            )
        siblings = [node for node, above in enumerate(parents) if above == parent]
        for node in (
            n for n in siblings if tokens[n] not in [tokens[o] for o in siblings if o < n]
        ):
            rank = sum(bool((-probs[other], other) < (-probs[node], node)) for other in siblings)
            octave = (bits(probs[node] / max(probs[parent] - probs[node], f32(1e-30))) >> 23) - 127
            chance = np.clip(probs[node] / max(probs[parent], f32(1e-30)), f32(0.4), f32(0.98))
            chance = self.guess_chance if self.trust < 2 else chance if given else f32(0.65)
            run = [node]
            while run[-1] in parents:
                run.append(parents.index(run[-1]))
            odds = min(max(octave + 7, 1), 13) if given else 0
            yield Merged(tokens[node], rank, odds, chance, len(run) - 1)

    def best_merged(self, path):
        return next((child for child in self.merged_children(path) if child.rank == 0), None)


class Lead(NamedTuple):
    text: Any = None
    """OWN_CONTEXT, PREDICTION, a corpus's document, or a Corpus that has no position for it."""
    position: int = 0
    length: int = 0

    def advanced(self):
        return Lead(self.text, self.position + 1, self.length + 1)


@dataclass
class Node:
    prob: float
    parent: int
    """The task that scored it."""
    path: list
    lead: Lead
    reach: int
    origin: Any = None
    task: int | None = None
    scoring: Scoring | None = None


def continuation_prob(length):
    return f32((0.3, 0.45, 0.55, 0.7, 0.85, 0.93)[bisect((2, 3, 4, 8, 16), length)])


def root_lead(step):
    context, leads = step.context, []
    for end in (end for end in range(1, len(context)) if context[end - 1] == context[-1]):
        leads.append((run_length(agreement(context, end, context[-32:])), OWN_CONTEXT, end))
    for kind, (position, length, run) in enumerate(step.cursors):
        gap = len(context) - length
        if (
            step.is_following(kind, len(context))
            and gap <= 4
            and position + gap < len(step.followed[kind])
        ):
            leads.append(
                (8 if not run else run // 4 if gap else min(2 * run, 32), kind, position + gap)
            )
    length, text, position = max(leads, default=(0, None, 0))
    return Lead(text, position, length)


def corpus_lead(corpus, levels, length, rival):
    """A lead to the one occurrence of the deepest level, or to its several if they agree."""
    places = levels[-1].places
    if len(places) == 1 and len(levels) > 1:
        return Lead(*places[0], length)
    if len(levels) == 7 and len(levels[-1].counts) == 1 and rival.length < 4:
        return Lead(*places[0], length) if corpus.version > 1 else Lead(corpus, 0, length)
    return rival


def guesses(step, node, chain):
    """Yields the tokens that follow `node`, for as long as they are worth scoring."""
    path, lead, history_is_behind, total = list(node.path), node.lead, False, f32(1)
    while True:
        text, led = step.context + path, None
        if hasattr(lead.text, "levels"):
            certain = [
                level for level in lead.text.levels(text[-16:])[1:] if len(level.counts) == 1
            ]
            if certain:
                (led,), places = certain[0].counts, certain[0].places
                lead = Lead(*places[0], lead.length) if len(places) == 1 else lead
        elif lead.text is not None:
            source = (
                lead.text if isinstance(lead.text, list) else (text, step.followed[1])[lead.text]
            )
            in_reach = (
                lead.text != OWN_CONTEXT or not len(step.context) <= lead.position < len(text) - 32
            )
            led = source[lead.position] if lead.position < len(source) and in_reach else None
        token, chance = led, f32(0) if led is None else continuation_prob(lead.length)
        if step.salt and (led is None or (not history_is_behind and lead.length < 18)):
            orders = [order for order in ORDERS if order > (0 if led is None else lead.length)]
            found = [
                (o, s) for o in orders if (s := step.history.successors(step.salt, text[-18:], o))
            ]
            if not (history_is_behind := not found):
                order, counts = found[-1]
                token, chance = max(counts, key=counts.get), continuation_prob(order)
        child = step.best_merged(path)
        if child and (told := step.guess_chance if chain else child.chance) > chance:
            token, chance = child.token, told
        hint = step.hint_at(path)
        token, chance = (token, chance) if hint.forced is None else (hint.forced, f32(1))
        if child and step.is_kept:
            token, chance = child.token, f32(1)
        elif token is None or token >= step.vocab_size or not hint.allows(token):
            return
        if (total := total * chance) < f32(0.05):
            return
        lead = lead.advanced() if token == led else Lead()
        path.append(token)
        yield token


def plan(tree, floor, limit):
    """How many of a round's eight tasks each node gets, by its place in the tree."""
    promises, shares = {}, {}
    for i, node in enumerate(tree):
        promise = node.prob * continuation_prob(node.reach)
        if node.task is None and len(node.path) < limit - 1 and min(node.prob, 2 * promise) > floor:
            promises[i] = promise
    while promises and sum(shares.values()) < 8:
        i = max(promises, key=lambda i: (bits(promises[i]) // 64, -i))
        shares[i], promise = shares.get(i, 0) + 1, promises.pop(i)
        if promise > floor and len(tree[i].path) + shares[i] < limit - 1:
            promises[i] = promise * continuation_prob(tree[i].reach + shares[i])
    return shares


def expected_tokens(chance, places):
    return 1 + f32(places) * chance / (1 + f32(max(places - 1, 0)) * (1 - chance))


def most_promising(step, node, room):
    """A chain's child, by the tokens expected of it and of the `room` places below."""
    seen, guess = node.scoring, step.best_merged(node.path)

    def promise(token):
        odds, (_, length, _, _, origin) = f32(seen.odds[token]), seen.credits[token]
        if not guess:
            return odds
        length = max(length, seen.leads[token][0])
        matched = expected_tokens(continuation_prob(length + 1), room)
        if token == guess.token:
            return odds * max(matched, expected_tokens(step.guess_chance, min(guess.run, room)))
        convinces = length >= 5 or origin == "grammar" or step.trust < 2
        return odds * matched * f32(1 if convinces else 1 / 6)

    return max(seen.odds, key=lambda token: bits(promise(token)) // 64)


def children(step, node, limit, chain):
    seen = node.scoring
    chances = {t: f32(odds) * (seen.to_prob * step.discount) for t, odds in seen.odds.items()}
    if step.is_kept and (guess := step.best_merged(node.path)):
        chances = {guess.token: f32(1)}
    elif chain and chances:
        best = most_promising(step, node, limit - 2 - len(node.path))
        chances = {best: chances[best]}
    for token, chance in chances.items():
        prob = np.int32(bits(min(node.prob * chance, node.prob)) & ~3).view(f32)
        _, length, _, _, origin = seen.credits[token]
        lead_length, text, position = seen.leads[token]
        lead = Lead(text, position, lead_length) if text >= 0 else Lead()
        if isinstance(origin, int) and CORPUS_ORDERS[len(seen.levels[origin]) - 1] == length:
            lead = corpus_lead(step.pool.corpora[origin], seen.levels[origin], length, lead)
        reach = max(length, lead.length, {"grammar": 8, "merged": 3}.get(origin, 0))
        yield Node(prob, node.task, [*node.path, token], lead.advanced(), reach + 1, origin)


def propose(step, limit, chain):
    """Returns the tree's nodes, best first."""
    root = Node(f32(1), -1, [], root_lead(step), 32)
    tree = [root]
    for round_number in range(max(-(-limit // 8) + 1, 3)):
        floor = tree[-1].prob if len(tree) == limit else 0
        task, found = 8 * round_number, []
        for i, count in plan(tree, floor, limit).items():
            node, guessed = tree[i], guesses(step, tree[i], chain)
            reach = 32 if node.origin in ("grammar", "merged") else node.reach
            for k in range(count):
                node.task, node.scoring = task + k, Scoring(step, node.path, reach + k)
                below = list(children(step, node, limit, chain))
                found += below
                token = next(guessed, None)
                if (node := next((n for n in below if n.path[-1] == token), None)) is None:
                    break
            task += count
        drafts = tree[1:] + [node for node in found if node.prob > floor]
        drafts.sort(key=lambda node: (-node.prob, node.parent, node.path[-1]))
        tree = [root, *drafts[: limit - 1]]
    if step.is_kept:
        tokens, _, given = step.merged
        scales = np.array(given, f32) if given else np.cumprod([f32(1)] + [f32(0.7)] * len(tokens))
        for place, node in enumerate(tree):
            scaled = node.prob * scales[min(place, len(tokens) - 1)]
            node.prob = np.int32(bits(scaled) & ~3).view(f32)
    return tree
