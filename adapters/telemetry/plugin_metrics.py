"""Collects the metrics of the plugins' `MetricSource`s."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator

from moorage.adapters.telemetry.definitions import OTHER, Definition, Samples
from moorage.core.counters import Distribution, plugin_failures
from moorage.core.events import Record
from moorage.core.fold.jobs.building import job_info
from moorage.core.framework.exports import Metric, MetricSource, Sample
from moorage.core.framework.jobs import JobInfo, Lookup
from moorage.core.framework.view import View
from moorage.core.policy import Policy
from moorage.core.state.cluster import JOB, ClusterState
from moorage.core.state.jobs import JobState

log = logging.getLogger(__name__)

# For each metric. Label values may come from what tenants write.
MOST_SERIES = 10_000

_Series = dict[Metric, dict[tuple[str, ...], float | Distribution]]


class PluginMetrics:
    """A `RecordListener` that keeps the plugins' counters and histograms, and asks for their gauges."""

    def __init__(self) -> None:
        self._sources: list[tuple[str, MetricSource]] = []
        self._counted: _Series = defaultdict(dict)

    def follow(self, policy: Policy) -> None:
        """Go by this policy, so that a dialect whose real scheduler runs exports nothing under that one's names."""
        self._sources = [(plugin, each) for plugin, each in policy.projectors if isinstance(each, MetricSource)]

    def saw(self, record: Record, before: ClusterState, after: ClusterState) -> None:
        if not self._sources or before.jobs is after.jobs:
            return
        for kind, key in after.change_log.since(before.change_log) or ():
            if kind != JOB or (old := before.jobs.get(key)) is None or (new := after.jobs.get(key)) is None:
                continue
            if _stage(old) != _stage(new) and old.resolved.terms.queue:
                for _, source in self._sources:
                    self._add(_counted(source, job_info(old, before), job_info(new, after), Lookup(after.objects)), {})

    def gauges(self, view: View) -> Samples:
        gauges: _Series = defaultdict(dict)
        for plugin, source in self._sources:
            try:
                self._add(source.gauges(view), gauges)
            except Exception:
                plugin_failures[plugin] += 1
                log.exception("a plugin's metrics are missing", extra={"plugin": plugin})
        return _samples(gauges)

    def counts(self) -> Samples:
        return _samples(self._counted)

    def _add(self, samples: Iterable[Sample], gauges: _Series) -> None:
        for metric, labels, value in samples:
            series = (gauges if metric.kind == "gauge" else self._counted)[metric]
            key = labels if labels in series or len(series) < MOST_SERIES else (OTHER,) * len(labels)
            if key not in series:
                series[key] = Distribution(metric.bounds) if metric.kind == "histogram" else 0.0
            if isinstance(so_far := series[key], Distribution):
                so_far.add(value)
            else:
                series[key] = so_far + value


def _counted(source: MetricSource, before: JobInfo, after: JobInfo, lookup: Lookup) -> Iterator[Sample]:
    for sample in source.count(before, after):
        yield from source.relabel(sample, after, lookup) if source.relabel else [sample]


def _samples(found: _Series) -> Samples:
    """Return a copy, which another thread may read."""
    return {
        Definition(metric.name, metric.kind, metric.description, metric.labels): {
            labels: value.copy() if isinstance(value, Distribution) else value for labels, value in series.items()
        }
        for metric, series in found.items()
    }


def _stage(job_state: JobState) -> tuple[object, bool]:
    return job_state.phase, bool(job_state.admission_status and job_state.admission_status.awaits_checks)
