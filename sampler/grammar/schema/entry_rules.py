"""Lays out an array's items or an object's members: their brackets, commas, order and number."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple, TypeAlias

from draftgram.sampler.grammar.regular.ebnf import Rules, Symbol, repeat

# Any order takes rules for every subset.
_MOST_IN_ANY_ORDER = 5


class Others(Enum):
    """Where entries may come that the schema does not name."""

    LAST = auto()
    AFTER_REQUIRED = auto()
    ANYWHERE = auto()


class Entry(NamedTuple):
    symbols: tuple[Symbol, ...]
    required: bool


# Groups of entries. The groups keep their order, and within a group any order will do.
Order: TypeAlias = tuple[tuple[Entry, ...], ...]


def call_orders(entries: Mapping[str, Entry], required: Sequence[str], sort: bool) -> list[Order]:
    """The orders in which models write a tool's arguments."""

    def fixed(keys: Iterable[str]) -> Order:
        return tuple((entries[key],) for key in keys)

    def free_if_few(keys: Sequence[str]) -> Order:
        if len(keys) > _MOST_IN_ANY_ORDER:
            return fixed(keys)
        return (tuple(entries[key] for key in entries if key in keys),) if keys else ()

    if len(entries) <= _MOST_IN_ANY_ORDER:
        return [free_if_few(list(entries))]
    optional = free_if_few([key for key, entry in entries.items() if not entry.required])
    as_declared = [key for key, entry in entries.items() if entry.required]
    orders = [fixed(entries), *(free_if_few(keys) + optional for keys in (as_declared, required))]
    return list(dict.fromkeys(orders + [fixed(sorted(entries, key=str.lower))] * sort))


class EntryRules:
    """`space` stands inside the two `brackets`, which are EBNF and may be empty."""

    def __init__(
        self, rules: Rules, brackets: tuple[str, str], space: Symbol, comma: list[Symbol]
    ) -> None:
        self._rules = rules
        self._opening = brackets[0]
        self._space = space
        self._comma = comma
        self._close: list[Symbol] = [space, brackets[1]]
        self._any_number = functools.cache(self._write_any_number)

    def listed(self, first: Sequence[int], rest: int, low: int, high: int | None) -> int:
        """From `low` to `high` entries: those of `first`, and then any number of `rest`."""
        room = None if high is None else high - len(first)
        tail = self._repeated(rest, low - len(first), room)
        for index in reversed(range(len(first))):
            lead = self._comma if index else [self._space]
            tail = self._rules.shared([*lead, first[index], tail], *[self._close] * (index >= low))
        return self._rules.shared([self._opening, tail])

    def chosen(
        self,
        orders: Sequence[Order],
        other: int | None,
        low: int,
        high: int | None,
        others_come: Others = Others.LAST,
    ) -> int:
        """From `low` to `high` entries: each of an order at most once, and `other` many times."""
        rules, comma, close = self._rules, self._comma, self._close
        size = sum(map(len, orders[0]))
        top = min(low if high is None else high, size)
        if others_come is not Others.LAST or len(orders[0]) < size:
            # The many rules below then read nothing, so there are no masks to work out for each.
            comma = [rules.shared([*comma, rules.empty])]
            close = [rules.shared([*close, rules.empty])]
        if low or high is not None:
            others_come = Others.LAST  # Anywhere else they could not be counted.
        # By the entries that are left and the number written, the rule from the next entry on.
        following: dict[tuple[Order, int], int] = {}
        pending: list[tuple[Order, int]] = []

        def next_entry(left: Order, count: int) -> int:
            if (left, count) not in following:
                following[left, count] = rules.new()
                pending.append((left, count))
            return following[left, count]

        def others_before(left: Order) -> Symbol:
            is_early = others_come is Others.AFTER_REQUIRED and _has_required(left)
            if other is None or others_come is Others.LAST or is_early:
                return ""
            return self._any_number(other, *comma)

        def after_entry(left: Order, count: int) -> int:
            more: list[Symbol] = [*comma, others_before(left), next_entry(left, min(count, top))]
            return rules.shared(more, *[close] * (count >= low and not _has_required(left)))

        starts: list[list[Symbol]] = [[next_entry(order, 0)] for order in orders]
        for left, count in pending:
            rule = following[left, count]
            if count == high:
                continue
            if not left and other is not None:
                room = None if high is None else high - count - 1
                is_last = others_come is not Others.LAST
                rest = close if is_last else [self._repeated(other, low - count - 1, room)]
                rules.add(rule, other, *rest)
            for index, entry in enumerate(left[0] if left else ()):
                group = left[0][:index] + left[0][index + 1 :]
                later = (group, *left[1:]) if group else left[1:]
                rules.add(rule, *entry.symbols, after_entry(later, count + 1))
            if left and not _has_required(left[:1]):
                rules.add(rule, next_entry(left[1:], count))
        first = [self._opening, self._space, others_before(orders[0]), rules.shared(*starts)]
        empty: list[Symbol] = [self._opening, *close]
        return rules.shared(first, *[empty] * (not low and not _has_required(orders[0])))

    def _write_any_number(self, *symbols: Symbol) -> int:
        rule = self._rules.new([])
        self._rules.add(rule, *symbols, rule)
        return rule

    def _repeated(self, entry: int, low: int, high: int | None) -> int:
        """From `low` to `high` entries, each after a comma, and then the end."""
        alternatives = [self._close] if low <= 0 else []
        if high != 0:
            one = self._rules.shared([*self._comma, entry])
            alternatives.append([one, repeat(max(low, 1), high), *self._close])
        return self._rules.shared(*alternatives)


def _has_required(order: Order) -> bool:
    return any(entry.required for group in order for entry in group)
