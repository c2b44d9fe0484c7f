"""Carries the first rank's deliveries to the others, through the group's key-value store."""

from __future__ import annotations

from torch.distributed import ProcessGroup

from draftgram.corpus.fleet.delivery import Delivery
from draftgram.corpus.store.ranks.log import drafter_store


class Relay:
    """Holds one delivery at a time: the next is posted once the ranks have settled this one."""

    def __init__(self, group: ProcessGroup) -> None:
        self._store = drafter_store(group, "deliveries")
        self.number = 0
        """Of the delivery that this rank last posted or fetched."""

    def post(self, delivery: Delivery) -> None:
        self.number += 1
        self._store.set("delivery", self.number.to_bytes(8, "little") + delivery.pack())  # type: ignore[arg-type]
        self._store.add("posted", 1)

    def skip(self) -> None:
        """Passes over all that has been posted so far."""
        self.number = self._store.add("posted", 0)

    def fetch(self) -> Delivery | None:
        if self._store.add("posted", 0) <= self.number:
            return None
        data = self._store.get("delivery")
        self.number = int.from_bytes(data[:8], "little")
        return Delivery.unpack(data[8:])
