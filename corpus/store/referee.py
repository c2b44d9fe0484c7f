"""Who decides a change's outcome."""

from __future__ import annotations

from typing import Protocol

from draftgram.corpus.store.catalog import Catalog
from draftgram.corpus.store.change import Change


class Referee(Protocol):
    """Is told how each change fares, and settles it in the catalog. No method waits."""

    def begin(self, change: Change, timeout: float) -> None: ...

    def ready(self, change: Change) -> None: ...

    def fail(self, change: Change, reason: str, cause: BaseException | None = None) -> None: ...

    def close(self) -> None: ...


class SoloReferee:
    """With no other rank to ask, a change is settled at once, for the next step."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def begin(self, change: Change, timeout: float) -> None:
        pass

    def ready(self, change: Change) -> None:
        if change.schedule:
            self._catalog.change_history(change, step=0)
        elif change.kind != "remove":
            self._catalog.commit(change, change.eviction_order, step=0)
        else:
            self._catalog.cancel_and_remove(change, step=0)

    def fail(self, change: Change, reason: str, cause: BaseException | None = None) -> None:
        self._catalog.reject(change, reason, cause)

    def close(self) -> None:
        pass
