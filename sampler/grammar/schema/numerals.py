"""Constraints on numbers, as automata over their decimal spelling."""

from __future__ import annotations

import functools
import math
from fractions import Fraction
from typing import NamedTuple, cast

from draftgram.sampler.grammar.regular.automaton import NOTHING, Dfa, any_of, explore
from draftgram.sampler.grammar.regular.patterns import search_language

# A bound is moved inwards until it has at most this many digits on either side of the point.
_DIGITS = 40
_CUTS = range(ord("-"), ord("9") + 2)


class Bound(NamedTuple):
    """A lower (`side` 1) or upper (`side` -1) limit."""

    value: float
    side: int
    exclusive: bool

    def admits(self, number: float) -> bool:
        if number == self.value:
            return not self.exclusive
        return (number > self.value) == (self.side > 0)

    def opposite(self) -> Bound:
        return Bound(self.value, -self.side, not self.exclusive)


def exact(number: float) -> Fraction:
    """The number as it was written: 0.1 is a tenth."""
    return Fraction(int(number)) if number == int(number) else Fraction(repr(number))


def spellings(integers: bool, fractions: bool) -> Dfa:
    if not fractions:
        return search_language(r"^(0|-?[1-9]\d*)$")
    if integers:
        return search_language(r"^-?(0|[1-9]\d*)(\.\d+)?$")
    # With 15 digits at most, no parser rounds the number to an integer.
    return search_language(r"^-?(0|[1-9]\d{0,8})\.\d{0,5}[1-9]$")


@functools.lru_cache(maxsize=256)
def within(bound: Bound, integers_only: bool, exponent: int = 0) -> Dfa:
    """The digits that keep to the bound, if that exponent follows them."""
    # Mirrored, every bound is a lower one.
    limit = exact(bound.value) * bound.side
    if integers_only:
        limit = Fraction(math.floor(limit) + 1 if bound.exclusive else math.ceil(limit))
    elif bound.exclusive and abs(limit) < 10**_DIGITS:
        # A parser reads 0.99999999999999999 as 1, so stay a whole float away.
        limit = exact(math.nextafter(float(limit), math.inf))
    limit /= Fraction(10) ** exponent
    if limit >= 10**_DIGITS:
        return NOTHING
    scaled = max(math.ceil(limit * 10**_DIGITS), 1 - 10 ** (2 * _DIGITS)) * bound.side
    digits = str(abs(scaled)).zfill(_DIGITS + 1)
    return _compare(scaled, digits[:-_DIGITS], digits[-_DIGITS:].rstrip("0"), bound.side)


@functools.lru_cache(maxsize=256)
def scientific(bounds: tuple[Bound, ...]) -> list[tuple[Dfa, Dfa]]:
    """Numbers such as 2.5e-05 that keep to the bounds, as digits and the exponents for them."""
    exponents: dict[Dfa, list[str]] = {}
    for power in range(1 - _DIGITS, _DIGITS - 1):
        texts = [f"{power:{form}}" for form in ("d", "+d", "02d", "+03d")]
        for sign in ("", "-"):
            digits = search_language(rf"^{sign}[1-9](\.\d+)?$")
            ends = [float(f"{sign}{end}e{power}") for end in (1, 10)]
            if not all(any(map(bound.admits, ends)) for bound in bounds):
                continue
            for bound in bounds:
                if not all(map(bound.admits, ends)) or bound.value in ends:
                    digits &= within(bound, False, power)
            exponents.setdefault(digits, []).extend(texts)
    return [(digits, any_of(texts)) for digits, texts in exponents.items() if digits]


def _compare(limit: int, whole: str, fraction: str, side: int) -> Dfa:
    """A state is: negative, past the point, digits read there, and how the magnitudes compare."""

    def step(state: tuple[bool, bool, int, int], code: int) -> tuple[bool, bool, int, int]:
        negative, past_point, read, order = state
        character = chr(code)
        if character == "-":
            return True, past_point, read, order
        if character == "." and not past_point:
            return negative, True, 0, -1 if read < len(whole) else order
        if not "0" <= character <= "9" or (past_point and order):
            return state
        if not past_point and read == len(whole):
            return negative, True, 0, 1
        digits = fraction if past_point else whole
        other = digits[read : read + 1] or "0"
        order = order or (character > other) - (character < other)
        return negative, past_point, min(read + 1, len(digits)), order

    def accepts(state: tuple[bool, bool, int, int]) -> bool:
        negative, past_point, read, order = state if state[1] else step(state, ord("."))
        if past_point and not order and read < len(fraction):
            order = -1
        if limit and negative != (limit < 0):
            order = 1
        return (-order if negative else order) * side >= 0

    return explore((False, False, 0, 0), lambda _: _CUTS, step, accepts)


@functools.lru_cache(maxsize=256)
def multiples_of(divisor: float) -> Dfa:
    """A state is the remainder so far, and the decimals read (-1 before the point)."""
    places = 0
    while (exact(divisor) * 10**places).denominator > 1:
        places += 1
    modulus = int(exact(divisor) * 10**places)

    def step(state: tuple[int, int] | None, code: int) -> tuple[int, int] | None:
        if state is None or code == ord("-"):
            return state
        remainder, decimals = state
        digit = code - ord("0")
        if code == ord(".") and decimals < 0:
            return remainder, 0
        if decimals == places:
            return state if digit == 0 else None
        if not 0 <= digit <= 9:
            return None
        return (remainder * 10 + digit) % modulus, decimals + (decimals >= 0)

    def accepts(state: tuple[int, int] | None) -> bool:
        return state is not None and state[0] * 10 ** (places - max(state[1], 0)) % modulus == 0

    return explore(cast("tuple[int, int] | None", (0, -1)), lambda _: _CUTS, step, accepts)
