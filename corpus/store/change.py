"""One change to the corpora or the history, from the call until its outcome."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Generator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from draftgram.corpus.index.trie import Trie

Kind: TypeAlias = Literal["add", "replace", "remove", "clear", "extend"]
Stage: TypeAlias = Literal["reading", "building", "uploading", "agreeing", "done", "failed"]

CANCELLED = "the load was cancelled"
CLOSED = "the drafter is closed"


def _running_future() -> Future[int]:
    future: Future[int] = Future()
    # A running future ignores `cancel`, so a waiter that gives up does not decide the outcome.
    future.set_running_or_notify_cancel()
    return future


@dataclass(eq=False)
class Change:
    kind: Kind
    corpus_id: str
    pinned: bool | None
    stage: Stage = "reading"
    tokens: int = 0
    trie: Trie | None = None
    checksum: int = 0
    eviction_order: list[str] = field(default_factory=list)
    schedule: Callable[[int], None] | None = None
    """For a change to the history: is given the step that is to make it."""
    stopped: bool = False
    """Tells the loading thread that its work is no longer wanted."""
    outcome: Future[int] = field(default_factory=_running_future)


class CorpusLoad:
    """A load under way in the background. Awaiting it gives `result()`."""

    def __init__(self, change: Change, cancel: Callable[[], None]) -> None:
        self._change = change
        self._cancel = cancel

    @property
    def corpus_id(self) -> str:
        return self._change.corpus_id

    @property
    def tokens(self) -> int:
        """The tokens read so far."""
        return self._change.tokens

    @property
    def stage(self) -> Stage:
        return self._change.stage

    def done(self) -> bool:
        return self._change.outcome.done()

    def cancel(self) -> None:
        """Stops the load, unless it has already succeeded. `result()` tells which."""
        self._cancel()

    def result(self, timeout: float | None = None) -> int:
        """Waits, and returns the tokens loaded. After a TimeoutError, the load goes on."""
        return self._change.outcome.result(timeout)

    def __await__(self) -> Generator[Any, None, int]:
        return asyncio.wrap_future(self._change.outcome).__await__()

    def __repr__(self) -> str:
        return f"CorpusLoad({self.corpus_id!r}, stage={self.stage!r}, tokens={self.tokens})"
