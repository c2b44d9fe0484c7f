"""A log that all ranks append to and read in one order, in the process group's key-value store."""

from __future__ import annotations

import json
from typing import Any, TypeAlias

from torch.distributed import PrefixStore, ProcessGroup  # type: ignore[attr-defined]

Message: TypeAlias = dict[str, Any]


def drafter_store(group: ProcessGroup, purpose: str) -> PrefixStore:
    """Keys that only this drafter's ranks share, on a new connection."""
    store = group.get_group_store().clone()  # type: ignore[attr-defined]
    # Each rank's n-th drafter on this group meets the others' n-th.
    number = store.add(f"draftgram/{purpose}/count/{group.rank()}", 1)
    return PrefixStore(f"draftgram/{purpose}/{number}", store)


class RankLog:
    """Uses a connection of its own and no collective, so the engine's traffic never meets it."""

    def __init__(self, group: ProcessGroup) -> None:
        self._rank = group.rank()
        self._store = drafter_store(group, "logs")
        self._next = 0
        self._oldest = 0
        self._last_written = [0] * group.size()

    def append(self, message: Message) -> list[Message]:
        """Returns the unread messages, of which this one is the last."""
        entry = json.dumps(message | {"rank": self._rank})
        messages = []
        while True:
            # This writes only into an empty place, and returns what the place then holds.
            found = self._store.compare_set(str(self._next), "", entry)
            messages.append(self._accept(found))
            if messages[-1]["rank"] == self._rank:
                self._trim()
                return messages

    def read(self) -> list[Message]:
        messages = []
        while self._store.check([str(self._next)]):
            messages.append(self._accept(self._store.get(str(self._next))))
        return messages

    def _accept(self, entry: bytes) -> Message:
        message: Message = json.loads(entry)
        self._last_written[message["rank"]] = self._next
        self._next += 1
        return message

    def _trim(self) -> None:
        """A rank has read all that precedes its last message."""
        while self._rank == 0 and self._oldest < min(self._last_written):
            self._store.delete_key(str(self._oldest))
            self._oldest += 1
