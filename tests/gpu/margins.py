"""Plain decoding that refuses a near-tie, where two back ends may round to different tokens."""

from types import SimpleNamespace
from unittest import mock

import numpy as np

from tests.reference import sample as reference


class NearTieError(AssertionError):
    """The test needs another seed or input. It shows no fault of the kernels."""


def decode_clear_of_ties(model, grammar, params, prompt, steps, margin):
    """The reference's tokens, if no weight or threshold that is off by `margin` could change one.

    The margin is relative. Top-k is not checked, since it compares logits and computes nothing.
    """
    race, filters, choose = reference.race, reference.filters, reference.choose

    def clear_race(stream, weights):
        winner = race(stream, weights)
        if race(stream, weights | {winner: weights[winner] * (1 - margin)}) != winner:
            raise NearTieError("a draw is nearly tied")
        return winner

    def choose_with_thresholds_times(factor, *arguments):
        moved = SimpleNamespace(
            temperature=params.temperature,
            top_k=params.top_k,
            top_p=params.top_p * factor if params.top_p < 1 else 1,
            min_p=params.min_p * factor,
        )
        with mock.patch.object(reference, "filters", lambda values, _: filters(values, moved)):
            return choose(*arguments)

    def clear_choice(values, *rest):
        second, best = np.sort(values)[-2:]
        if params.temperature == 0 and best - second < margin:
            raise NearTieError("the best two logits are nearly tied")
        low, high = (choose_with_thresholds_times(1 + m, values, *rest) for m in (-margin, margin))
        if low != high:
            raise NearTieError("a drawn token lies at the edge of top-p or min-p")
        return low

    with mock.patch.multiple(reference, race=clear_race, choose=clear_choice):
        return reference.decode(model, grammar, params, prompt, steps)[0]
