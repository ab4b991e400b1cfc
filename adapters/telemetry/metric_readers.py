"""Hands the samples to OpenTelemetry's metric readers, for Prometheus and for OTLP.

They go in by a producer and not by instruments, which have no histogram to observe and never forget a series.
"""

import time
from collections.abc import Callable, Iterable
from functools import partial

from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import (
    AggregationTemporality,
    Gauge,
    Histogram,
    HistogramDataPoint,
    Metric,
    MetricProducer,
    MetricReader,
    NumberDataPoint,
    PeriodicExportingMetricReader,
    ScopeMetrics,
    Sum,
)
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest

from moorage.adapters.telemetry.definitions import Definition, Samples, Series
from moorage.adapters.telemetry.resource import SCOPE, resource_of
from moorage.core.counters import Distribution
from moorage.core.errors import MoorageError
from moorage.core.events import PolicyRecord


def exposition(read: Callable[[], Samples], policy: PolicyRecord) -> Callable[[], bytes]:
    """Return what gives the body of `/metrics`."""
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    _provider(_Scraped(registry, _Producer(read, policy)), policy)
    return partial(generate_latest, registry)


def push(read: Callable[[], Samples], policy: PolicyRecord) -> Callable[[], object]:
    """Start sending over OTLP, and return what stops it."""
    from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter

    try:
        reader = PeriodicExportingMetricReader(OTLPMetricExporter(), metric_producers=[_Producer(read, policy)])
    except ValueError as error:
        raise MoorageError(f"cannot export metrics as the OTEL_ variables ask: {error}") from error
    return _provider(reader, policy).shutdown


def _provider(reader: MetricReader, policy: PolicyRecord) -> MeterProvider:
    return MeterProvider(metric_readers=[reader], resource=resource_of(policy), shutdown_on_exit=False)


class _Scraped(PrometheusMetricReader):
    """The Prometheus reader, fed by a producer."""

    def __init__(self, registry: CollectorRegistry, producer: MetricProducer) -> None:
        super().__init__(scope_info_enabled=False, registry=registry)
        # Its base takes producers, but it passes none on.
        MetricReader.__init__(self, metric_producers=[producer])


class _Producer(MetricProducer):
    """Converts samples to OpenTelemetry's data points at each collection."""

    def __init__(self, read: Callable[[], Samples], policy: PolicyRecord) -> None:
        self._read = read
        self._shard = {"shard": policy.shard} if policy.shard else {}
        self._began = time.time_ns()

    def produce(self, timeout_millis: float = 10_000) -> Iterable[ScopeMetrics]:
        metrics = [
            Metric(metric.name, metric.description, metric.unit, self._data(metric, series))
            for metric, series in self._read().items()
            if series
        ]
        return [ScopeMetrics(SCOPE, metrics, schema_url="")]

    def _data(self, metric: Definition, series: Series) -> Gauge | Sum | Histogram:
        now, numbers, histograms = time.time_ns(), [], []
        for labels, value in series.items():
            attributes = dict(zip(metric.labels, labels, strict=True), **self._shard)
            if isinstance(value, Distribution):
                samples = (sum(value.counts), value.total, value.counts, value.bounds)
                histograms.append(HistogramDataPoint(attributes, self._began, now, *samples, min=None, max=None))
            else:
                numbers.append(NumberDataPoint(attributes, self._began, now, float(value)))
        if metric.kind == "histogram":
            return Histogram(histograms, AggregationTemporality.CUMULATIVE)
        if metric.kind == "counter":
            return Sum(numbers, AggregationTemporality.CUMULATIVE, is_monotonic=True)
        return Gauge(numbers)
