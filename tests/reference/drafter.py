"""Best-first expansion, trimming and learning, one request and one node at a time."""

from typing import NamedTuple

import numpy as np

from tests.reference.predictor import SIGNS, Hint, Prediction, f32


class Node(NamedTuple):
    prob: float
    parent: int
    path: list
    history_levels: int = 8


def propose(weights, discount, query, history, size, chain, hints):
    """`hints` maps a path, as a tuple, to its Hint. Returns the tree's nodes."""
    tree, frontier = [Node(f32(1), -1, [])], []
    while len(tree) < size:
        node = tree[-1]
        hint = hints.get(tuple(node.path), Hint())
        seen = Prediction(weights, query, node.path, history, node.history_levels, hint)
        if chain:
            frontier.clear()
        for token, odds in seen.odds.items():
            prob = min(f32(odds) * (seen.to_prob * discount * node.prob), node.prob)
            rounded = (prob.view(np.int32) & ~3).view(f32)
            levels = max(seen.matched, 1) + 1
            frontier += [Node(rounded, len(tree) - 1, [*node.path, token], levels)] * bool(prob)
        if not frontier:
            break
        frontier.sort(key=lambda node: (node.prob, -node.parent, -node.path[-1]))
        tree.append(frontier.pop())
    return tree


def trim(probs, budget, costs=None):
    """Returns each row's size. Probabilities are compared to 1/64 of an octave."""
    bins = [[(0x3F800000 - int(f32(p).view(np.int32))) >> 17 for p in row[1:]] for row in probs]
    ranked = sorted((min(b, 2047), row) for row, drafts in enumerate(bins) for b in drafts)
    roots = sum(map(bool, probs))
    ranked = ranked[: max(budget - roots, 0)]
    if costs is not None:
        middles = np.array([0x3F800000 - (b << 17) - 2**16 for b, _ in ranked], np.int32).view(f32)
        gains = roots + np.cumsum([0, *middles])
        ranked = ranked[: np.argmax(gains / costs(roots + np.arange(len(gains))))]
    return [bool(row) + sum(r == i for _, r in ranked) for i, row in enumerate(probs)]


def examples(begins, counts):
    """Which of a commit's tokens are learned from, by their number in the commit."""
    total = sum(counts)
    taken = min(total, 2 * len(counts), 16)
    seed = sum(begins)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        seed = (seed ^ seed >> shift) * factor % 2**32
    return [(k * total + seed % total) // taken for k in range(taken)]


def learn(weights, energies, lessons, importance):
    """One Adagrad step, in place, on the log-likelihood of each (Prediction, true token)."""
    gradients = np.zeros(weights.shape, np.int64)
    for seen, truth in lessons:
        for token, odds in seen.odds.items():
            error = f32(token == truth) - f32(odds) * seen.to_prob
            if not -f32(0.002) < error < 0:
                slopes = SIGNS * ((seen.hidden[token] > 0) | (np.arange(16) == 0))
                scaled = int(error * (f32(2**14) * min(f32(importance), f32(8))))
                gradients[seen.position + seen.rows[token]] += slopes * scaled
    sizes = (np.abs(gradients).max(axis=1) / 2**14).astype(f32)
    energies += sizes * sizes
    steps = f32(0.1) * f32(4) / np.sqrt(energies)
    weights += (steps[:, None] * gradients.astype(f32)).astype(np.int64)
    np.minimum(energies, 1e4, out=energies)
