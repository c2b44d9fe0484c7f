"""Compiled grammars, within a byte budget."""

from __future__ import annotations

from collections import OrderedDict

from draftgram.sampler.grammar.compiled import Grammar

# xgrammar counts its arrays, but not the hash tables, names and objects around them.
_ENTRY_OVERHEAD = 4096


class GrammarCache:
    """Evicts the least recently used. The caller does the locking."""

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._entries: OrderedDict[bytes, tuple[Grammar, int]] = OrderedDict()
        self.nbytes = 0

    def get(self, key: bytes) -> Grammar | None:
        if key not in self._entries:
            return None
        self._entries.move_to_end(key)
        return self._entries[key][0]

    def put(self, key: bytes, grammar: Grammar) -> None:
        """Adds a new key. A grammar above the whole budget is not kept, and evicts nothing."""
        size = grammar.compiled.memory_size_bytes + sum(map(len, grammar.unenforced))
        size += _ENTRY_OVERHEAD
        if size > self._budget:
            return
        self._entries[key] = (grammar, size)
        self.nbytes += size
        while self.nbytes > self._budget:
            _, (_, freed) = self._entries.popitem(last=False)
            self.nbytes -= freed

    def clear(self) -> None:
        self._entries.clear()
        self.nbytes = 0
