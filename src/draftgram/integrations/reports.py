"""A drafter's state in plain values, which can cross from a worker to the process that serves."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any

from draftgram.corpus.side_stream import beside_decoding
from draftgram.corpus.store.store import CorpusInfo

if TYPE_CHECKING:
    from draftgram.drafter.drafter import Drafter

# A store's figures add up, except these.
_WORST: dict[str, Callable[[list[float]], float]] = {
    "lag_tokens": max,
    "lag_seconds": max,
    "connected": min,
}


@dataclass(frozen=True)
class DraftReport:
    """A drafter's `stats()`, `totals()`, `memory_bytes` and `history.store_stats()`."""

    sources: Mapping[str, Mapping[str, int]]
    totals: Mapping[str, float]
    memory_bytes: int
    history_store: Mapping[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, drafter: Drafter) -> DraftReport:
        """Safe from any thread. It never waits for the decode stream, so it may lag a step."""
        with beside_decoding(drafter.device):
            sources, totals = drafter.stats(), drafter.totals()
        return cls(sources, totals, drafter.memory_bytes, drafter.history.store_stats())

    @classmethod
    def combined(cls, reports: Sequence[DraftReport]) -> DraftReport:
        sources: dict[str, Counter[str]] = defaultdict(Counter)
        totals: Counter[str] = Counter()
        for report in reports:
            totals.update(report.totals)
            for source, counts in report.sources.items():
                sources[source].update(counts)
        memory = sum(report.memory_bytes for report in reports)
        stores = [report.history_store for report in reports if report.history_store]
        store = {
            name: _WORST.get(name, sum)([stats[name] for stats in stores])
            for name in (stores[0] if stores else ())
        }
        by_source = {name: dict(counts) for name, counts in sources.items()}
        return cls(by_source, dict(totals), memory, store)


@dataclass(frozen=True)
class CorpusReport:
    corpora: Mapping[str, CorpusInfo]
    max_tokens: int
    free_tokens: int
    drafts: DraftReport | None = None

    @classmethod
    def of(cls, drafter: Drafter) -> CorpusReport:
        """Safe from any thread."""
        corpora = drafter.corpora
        return cls(corpora.info(), corpora.max_tokens, corpora.free_tokens, DraftReport.of(drafter))

    @classmethod
    def combined(cls, reports: Sequence[CorpusReport]) -> CorpusReport:
        """For engines side by side: the corpora that all have, and the sum of their use."""
        corpora = {}
        for name, info in reports[0].corpora.items():
            copies = [report.corpora[name] for report in reports if name in report.corpora]
            if len(copies) == len(reports):
                offered = sum(copy.offered for copy in copies)
                accepted = sum(copy.accepted for copy in copies)
                corpora[name] = replace(info, offered=offered, accepted=accepted)
        drafts = [report.drafts for report in reports if report.drafts]
        free_tokens = min(report.free_tokens for report in reports)
        summed = DraftReport.combined(drafts) if drafts else None
        return cls(corpora, reports[0].max_tokens, free_tokens, summed)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, plain: Mapping[str, Any]) -> CorpusReport:
        corpora = {name: CorpusInfo(**info) for name, info in plain["corpora"].items()}
        drafts = DraftReport(**plain["drafts"]) if plain.get("drafts") else None
        return cls(corpora, plain["max_tokens"], plain["free_tokens"], drafts)
