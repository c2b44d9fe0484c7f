"""What a database must do to hold a store: a header, and a log of opaque records."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol, TypeAlias

from draftgram.corpus.fleet.location import Retention
from draftgram.kernels.errors import CorpusError

POLL_SECONDS = 0.05
TIMEOUT_SECONDS = 2.0

Position: TypeAlias = str
"""A record's place in the log, in the database's own spelling."""
START: Position = "0"


class StoreFault(CorpusError):
    """The store is down, slow or damaged. A later attempt may succeed."""


class StoreFull(StoreFault):
    """It has no room for another record."""


class Entry(NamedTuple):
    position: Position
    first: int | None
    """How many tokens were ever appended before it. None if that is damaged."""
    record: bytes


class Page(NamedTuple):
    """A header and some entries, as they were at one moment."""

    header: dict[str, str]
    """Empty if there is no store yet."""
    entries: list[Entry]


class Append(NamedTuple):
    records: Sequence[tuple[int, bytes]]
    """Each with its number of tokens."""
    epoch: str
    """What the header must still say, or else nothing is appended."""
    receipt: tuple[int, int]
    """Numbers for the sender and for this append, so that a second attempt adds nothing."""


class Backend(Protocol):
    """Belongs to one thread at a time, and connects whenever it must. Calls raise `StoreFault`."""

    def read(self, after: Position, limit: int) -> Page: ...

    def complete_header(self, fields: Mapping[str, str]) -> None:
        """Sets the fields that the header lacks. Records that have no header are deleted."""

    def append(self, append: Append, retention: Retention) -> bool:
        """All or nothing. It moves the header's "total" and "last" on, and then trims."""

    def trim(self, retention: Retention) -> None:
        """Deletes the oldest records, down to the retention."""

    def delete(self, positions: Sequence[Position]) -> None: ...

    def begin_epoch(self, epoch: str) -> None:
        """Sets the header's "epoch", even in a store that is full."""

    def close(self) -> None: ...
