"""One request's place in its grammar."""

from __future__ import annotations

import copy
from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from draftgram.kernels.errors import InputError
from draftgram.kernels.masks.grammar_feed import FeedEntry
from draftgram.sampler.grammar.compiled import Grammar
from draftgram.sampler.masks.budget import Account, Stopwatch
from draftgram.sampler.masks.marker import Marker, Steps

Path: TypeAlias = tuple[int, ...]
"""Tokens that might follow the accepted ones."""

UNCONSTRAINED = b""
"""Stands for a mask that allows every token."""

_LONGEST_TRAVERSAL = 3600.0


def allows(mask: bytes, token: int) -> bool:
    return not mask or bool(mask[token >> 3] >> (token & 7) & 1)


def _set_bit(bits: memoryview, token: int, allowed: bool) -> None:
    bits[token >> 3] = bits[token >> 3] & ~(1 << (token & 7)) | allowed << (token & 7)


class Scratch:
    """Where one thread has xgrammar write masks."""

    def __init__(self, nodes: int, words: int, intern: Callable[[memoryview], bytes]) -> None:
        self.masks = np.empty((nodes, words), np.int32)
        self.rows = [row.data.cast("B") for row in self.masks]
        self.intern = intern
        self.nothing = bytes(4 * words)
        """The mask that allows no token."""


class Matcher:
    """An xgrammar matcher that takes each accepted token once, and looks ahead by rollback.

    It belongs to one thread at a time. Callers offer it a control token only where its mask allows
    that, because xgrammar logs a line when it refuses one.
    """

    def __init__(
        self,
        grammar: Grammar,
        own_stops: Sequence[int],
        stop_ids: Sequence[int],
        marker: Marker | None,
        prompt_length: int,
        account: Account,
    ) -> None:
        import xgrammar

        self._inner: Any = xgrammar.GrammarMatcher(grammar.compiled)
        self.stop_ids = frozenset(stop_ids)
        self.may_run_on = grammar.may_grow_slow
        """The text that it forces may be very long, or have no end."""
        # xgrammar can be given other stop ids, but then still allows them as text. So it keeps
        # the tokenizer's, and `_move_stops` moves their bits to the request's.
        self._own_stops = tuple(own_stops)
        self._named_stops = grammar.control_tokens & {*stop_ids, *own_stops}
        self._moves_stops = self.stop_ids != set(own_stops)
        self._marker = marker
        """The marker, for as long as it is awaited."""
        self._seen = 0
        self._seen_ahead: int | None = None
        """The marker's state where `_seek` last led, or None if the grammar has begun there."""
        self._masks_before_marker: dict[int, bytes] = {}
        self.length = prompt_length
        """Accepted tokens, the prompt included."""
        self.ended = False
        """A stop token was accepted, or the matcher failed: nothing is allowed any more."""
        self.account = account
        self._logged = 0
        self._ahead: Steps = ()
        self._masks: dict[Path, bytes] = {}
        self._forced_next: str | None = None

    @property
    def began(self) -> bool:
        return self._marker is None

    def take_output(self, output: Path) -> None:
        """Accepts the tokens that a request brings along."""
        text = output[:-1] if output and output[-1] in self.stop_ids else output
        if not self._seek(text):
            bad = bisect_left(range(len(text)), True, key=lambda n: not self._seek(text[: n + 1]))
            raise InputError(f"the grammar forbids output_ids[{bad}], token {text[bad]}")
        self._accept(output)

    def catch_up(self, entry: FeedEntry) -> None:
        """Accepts the tokens that the device has logged since the last call."""
        first = self._logged
        if first != entry.total and not self.ended:
            self._logged = entry.total
            self._accept(entry.logged_since(first))

    def last_choice(self, entry: FeedEntry) -> tuple[int, int, bytes | None]:
        """Without taking the logged tokens: the new length, the last token and its known mask."""
        if self.ended or self._logged == entry.total:
            return self.length, -1, None
        tokens = entry.logged_since(self._logged)
        return self.length + len(tokens), tokens[-1], self._masks.get(tokens[:-1])

    def end(self) -> None:
        self.ended, self._forced_next = True, None
        self._masks.clear()

    def fork(self) -> Matcher:
        self._seek(())
        twin = copy.copy(self)
        twin._inner = self._inner.fork()
        twin._masks, twin.account = {}, copy.copy(self.account)
        return twin

    def mask(self, path: Path, scratch: Scratch) -> bytes:
        """The tokens allowed after the path."""
        mask = self._masks.get(path)
        if mask is None:
            if self.ended or not self._seek(path):
                mask = scratch.nothing
            elif self._seen_ahead is not None:
                mask = self._mask_before_marker(self._seen_ahead, scratch)
            else:
                self._inner.fill_next_token_bitmask(scratch.masks, 0)
                mask = self._read(scratch, 0)
            self._masks[path] = mask
        return mask

    def tree_masks(
        self, entry: FeedEntry, scratch: Scratch, watch: Stopwatch
    ) -> list[bytes | None]:
        """The mask of each node, or None where none can be reached or time ran out."""
        tokens, parents, known = entry.tokens, entry.parents, self._masks
        masks: list[bytes | None] = [None] * len(tokens)
        paths: list[Path] = [()] * len(tokens)
        traversed = None
        for node, (token, parent) in enumerate(zip(tokens, parents, strict=True)):
            if node:
                above = masks[parent] if parent >= 0 else None
                if above is None or not allows(above, token) or token in self.stop_ids:
                    continue
                paths[node] = (*paths[parent], token)
            path = paths[node]
            mask = known.get(path)
            if mask is None:
                if traversed is None:
                    traversed = self._traverse(tokens, parents, scratch, watch.left())
                if traversed:
                    mask = known[path] = self._read(scratch, node)
                elif node and watch.expired():
                    break
                else:
                    mask = self.mask(path, scratch)
            masks[node] = mask
        return masks

    def forced_text(self, path: Path) -> str:
        """The whole characters that must follow the path."""
        if not path and self._forced_next is not None:
            return self._forced_next
        text: str = self._inner.find_jump_forward_string() if self._constrains(path) else ""
        if not path:
            self._forced_next = text
        return text

    def forced_tokens(self, path: Path) -> Sequence[int]:
        """xgrammar's own split of the forced bytes, longest token first."""
        return self._inner.find_jump_forward_tokens() if self._constrains(path) else ()

    def _constrains(self, path: Path) -> bool:
        return not self.ended and self._seek(path) and self._seen_ahead is None

    def _read(self, scratch: Scratch, row: int) -> bytes:
        """Returns a mask that xgrammar has just filled, with the request's stop ids."""
        bits = scratch.rows[row]
        if self._moves_stops:
            self._move_stops(bits)
        return scratch.intern(bits)

    def _move_stops(self, bits: memoryview) -> None:
        own, named = self._own_stops, self._named_stops
        if own and not named:
            can_end = bool(bits[own[0] >> 3] >> (own[0] & 7) & 1)
        else:
            can_end = self._inner.is_completed()
        closing = {
            token
            for token in named & self.stop_ids
            if bits[token >> 3] >> (token & 7) & 1 and (token in own or self._completes(token))
        }
        for token in own:
            _set_bit(bits, token, False)
        for token in self.stop_ids:
            _set_bit(bits, token, can_end or token in closing)

    def _completes(self, token: int) -> bool:
        """Whether a token that the grammar names would be its last."""
        if not self._inner.accept_token(token):
            return False
        completed = bool(self._inner.is_completed())
        self._inner.rollback(1)
        return completed

    def _mask_before_marker(self, seen: int, scratch: Scratch) -> bytes:
        """Forbids only the tokens that go past the marker with text that the grammar refuses."""
        if seen not in self._masks_before_marker:
            assert self._marker is not None
            scratch.masks[0] = -1
            bits, refused = scratch.rows[0], False
            for token, text in self._marker.overshoots(seen):
                if self._inner.accept_string(text):
                    self._inner.rollback(1)
                elif token not in self.stop_ids:
                    _set_bit(bits, token, False)
                    refused = True
            self._masks_before_marker[seen] = scratch.intern(bits) if refused else UNCONSTRAINED
        return self._masks_before_marker[seen]

    def _traverse(
        self, tokens: Sequence[int], parents: Sequence[int], scratch: Scratch, seconds: float
    ) -> bool:
        """Tries to fill a whole tree in one native call, which frees the GIL for that long."""
        size = len(tokens)
        stops_need_the_node = self._moves_stops and (self._named_stops or not self._own_stops)
        if (
            size == 1
            or seconds <= 0
            or stops_need_the_node
            or not (self.began and self._constrains(()))
        ):
            return False
        children, siblings = [-1] * size, [-1] * size
        for node in range(size - 1, 0, -1):
            if (parent := parents[node]) >= 0:
                siblings[node], children[parent] = children[parent], node
        links = np.array((children, siblings, tokens), np.int64)
        # xgrammar reads the wall clock. If that stops it too soon, the caller goes on node by node.
        seconds = min(seconds, _LONGEST_TRAVERSAL)
        if self._inner.traverse_draft_tree(*links, scratch.masks[:size], seconds):
            return True
        self._masks[()] = self._read(scratch, 0)
        return False

    def _accept(self, tokens: Path) -> None:
        self._masks.clear()
        self._forced_next = None
        stopped = bool(tokens) and tokens[-1] in self.stop_ids
        if not self._seek(tokens[:-1] if stopped else tokens):
            self.ended = True
            return
        self.ended, self._ahead = stopped, ()
        self.length += len(tokens) - stopped
        if self._seen_ahead is None:
            self._marker = None
        else:
            self._seen = self._seen_ahead

    def _seek(self, path: Path) -> bool:
        """Moves to the end of the path, and keeps what it shares with the last one."""
        ahead = self._ahead
        steps: Steps = path
        if self._marker is not None:
            self._seen_ahead, steps = self._marker.scan(self._seen, path)
        elif path == ahead:
            return True
        if not self.stop_ids.isdisjoint(path):
            return False
        inner, shared = self._inner, len(ahead)
        if steps[:shared] != ahead:
            shared = min(shared - 1, len(steps))
            while steps[:shared] != ahead[:shared]:
                shared -= 1
            inner.rollback(len(ahead) - shared)
        own_stops, accept_token = self._own_stops, inner.accept_token
        for step in steps[shared:]:
            accept = accept_token if type(step) is int else inner.accept_string
            if step in own_stops or not accept(step):
                self._ahead = steps[:shared]
                return False
            shared += 1
        self._ahead = steps
        return True
