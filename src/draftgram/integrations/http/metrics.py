"""Prometheus metrics, kept apart from the host's registry so that names never clash."""

from __future__ import annotations

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from draftgram.integrations.http.backend import CorpusReport

_PER_CORPUS = (
    (GaugeMetricFamily, "tokens", "tokens", "Tokens in a corpus."),
    (GaugeMetricFamily, "bytes", "nbytes", "Memory of a corpus's index."),
    (CounterMetricFamily, "offered_tokens", "offered", "Draft tokens that a corpus offered."),
    (CounterMetricFamily, "accepted_tokens", "accepted", "Those of them that were accepted."),
)


class Snapshot(Collector):
    """`changes` counts by kind of change and outcome."""

    def __init__(self, report: CorpusReport, changes: dict[tuple[str, str], int]) -> None:
        self._report = report
        self._changes = changes

    def collect(self) -> Iterator[Metric]:
        for family_type, name, field, meaning in _PER_CORPUS:
            family = family_type(f"draftgram_corpus_{name}", meaning, labels=["corpus"])
            for corpus_id, info in self._report.corpora.items():
                family.add_metric([corpus_id], getattr(info, field))
            yield family
        yield GaugeMetricFamily(
            "draftgram_corpus_budget_tokens", "The budget of all corpora.", self._report.max_tokens
        )
        yield GaugeMetricFamily(
            "draftgram_corpus_free_tokens",
            "The budget that neither corpora nor loads have taken.",
            self._report.free_tokens,
        )
        changes = CounterMetricFamily(
            "draftgram_corpus_changes", "Changes asked for over HTTP.", labels=["kind", "outcome"]
        )
        for labels, count in self._changes.items():
            changes.add_metric(labels, count)
        yield changes
