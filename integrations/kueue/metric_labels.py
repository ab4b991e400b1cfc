"""What the section `metrics` adds to Kueue's metrics: custom labels, and the same figures for each LocalQueue."""

from collections.abc import Iterable, Iterator
from typing import Any

from moorage.core.api import Metric, Object, Sample
from moorage.integrations.kueue.keys import GROUP
from moorage.integrations.kueue.settings import CustomLabel, Metrics

_UNTRACKED = f"{GROUP}/_UNTRACKED_VALUE_"


def custom_labels(source: Object[Any] | None, kind: str, settings: Metrics) -> dict[str, str]:
    """Return the labels that come from an object of this `sourceKind`. One that is missing gives empty values."""
    rules = (each for each in settings.custom_labels if each.source_kind == kind)
    return {f"custom_{rule.name}": _value(rule, source) if source else "" for rule in rules}


def _value(rule: CustomLabel, source: Object[Any]) -> str:
    keys = source.annotations if rule.source_annotation_key else source.labels
    value = keys.get(rule.source_annotation_key or rule.source_label_key or rule.name, "")
    return _UNTRACKED if value and rule.tracked_values and value not in rule.tracked_values else value


def labelled(samples: Iterable[Sample], labels: dict[str, str]) -> Iterator[Sample]:
    for metric, values, value in samples:
        yield Sample(metric._replace(labels=(*metric.labels, *labels)), (*values, *labels.values()), value)


def of_local_queue(samples: Iterable[Sample], local: Object[Any] | None, settings: Metrics) -> Iterator[Sample]:
    """Turn samples of a ClusterQueue's metrics into those of a LocalQueue's, if that is to have any."""
    if local is None or not settings.local_queue_metrics.selects(local.labels):
        return iter(())
    return labelled((_local(each, local) for each in samples), custom_labels(local, "LocalQueue", settings))


def _local(sample: Sample, local: Object[Any]) -> Sample:
    metric, given = sample.metric, dict(zip(sample.metric.labels, sample.labels, strict=True))
    kept = {name: value for name, value in given.items() if name not in ("cluster_queue", "cohort")}
    name = "kueue_local_queue_" + metric.name.removeprefix("kueue_").removeprefix("cluster_queue_")
    local_metric = Metric(name, metric.kind, metric.description, ("name", "namespace", *kept), metric.bounds)
    return Sample(local_metric, (local.name, local.namespace, *kept.values()), sample.value)
