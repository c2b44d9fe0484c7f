"""Trimming and learning, one node at a time."""

import numpy as np

from draftgram.kernels.drafting import network
from tests.reference.history import f32
from tests.reference.scorer import SIGNS, scramble

ERROR_UNITS = 32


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


def add_gradients(gradients, seen, truth, seed):
    """Adds the slopes of one Scoring's log-likelihood to a dict, by row."""
    for number, (token, odds) in enumerate(seen.odds.items()):
        error = f32(token == truth) - f32(odds) * seen.to_prob
        rounded = int(error * f32(ERROR_UNITS << 16)) + (scramble(seed + number) >> 16) >> 16
        if rounded and odds not in (0, 2**25 if token == truth else 1):
            slopes = SIGNS * ((seen.hidden[token] > 0) | (np.arange(16) == 0)) * rounded
            for row in seen.position + seen.rows[token]:
                gradients[row] = gradients.get(row, 0) + slopes


def adapt(weights, priors, energies, gradients):
    """One Adagrad step, in place, with a pull towards the starting weights."""
    for row, gradient in gradients.items():
        size = f32(np.abs(gradient).max() / ERROR_UNITS)
        energy = energies[row] + size * size
        step = f32(network.LEARNING_RATE) * f32(2**16 // ERROR_UNITS) / np.sqrt(energy)
        move = step * gradient.astype(f32) + f32(network.PULL) * (
            priors[row] - weights[row]
        ).astype(f32)
        weights[row] = np.clip(weights[row] + move.astype(np.int64), -(8 << 16), 8 << 16)
        energies[row] = min(energy, network.MAX_ENERGY)
