"""Where spans go: a bounded queue, and from there over OTLP. While the queue is full, none is even made."""

import logging
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExportResult
from opentelemetry.sdk.trace.sampling import Decision, Sampler, SamplingResult

from moorage.adapters.telemetry.resource import resource_of
from moorage.core.errors import MoorageError
from moorage.core.events import PolicyRecord

log = logging.getLogger(__name__)

# The SDK's 2,048 are half a second of a backlog's.
_MOST_QUEUED = 8192


class SpanSink(NamedTuple):
    send: Callable[[ReadableSpan], None]
    sampler: Sampler
    resource: Resource
    has_capacity: Callable[[], bool] = lambda: True


def export_spans(policy: PolicyRecord) -> tuple[SpanSink, Callable[[], object]]:
    """Start sending, the planner's spans too. Return also what stops it."""
    try:
        provider = TracerProvider(resource=resource_of(policy), shutdown_on_exit=False)
        queue = _Queue(int(os.environ.get("OTEL_BSP_MAX_QUEUE_SIZE") or _MOST_QUEUED))
    except ValueError as error:
        raise MoorageError(f"cannot export spans as the OTEL_ variables ask: {error}") from error
    sink = SpanSink(queue.on_end, provider.sampler, provider.resource, queue.has_capacity)
    provider.sampler = _DropWhenFull(sink)
    provider.add_span_processor(queue)
    trace.set_tracer_provider(provider)
    return sink, provider.shutdown


_USUAL_BATCH = 512


class _Exporter(OTLPSpanExporter):
    taken = 0

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        self.taken += len(spans)
        return super().export(spans)


class _Queue(BatchSpanProcessor):
    """The SDK does not say how full it is. Each of the two counts has one thread that writes it."""

    def __init__(self, size: int) -> None:
        self._size, self._given, self._was_full = size, 0, False
        self._counting = _Exporter()
        # The SDK refuses a queue that is smaller than its usual batch.
        batch = size if size < _USUAL_BATCH else None
        super().__init__(self._counting, max_queue_size=size, max_export_batch_size=batch)

    def has_capacity(self) -> bool:
        full = self._given - self._counting.taken >= self._size
        if full and not self._was_full:
            log.warning("spans are dropped, since the collector does not keep up")
        self._was_full = full
        return not full

    def on_end(self, span: ReadableSpan) -> None:
        if span.context.trace_flags.sampled and self.has_capacity():
            self._given += 1
            super().on_end(span)


class _DropWhenFull(Sampler):
    def __init__(self, sink: SpanSink) -> None:
        self._sink = sink

    def should_sample(self, *arguments: Any, **named: Any) -> SamplingResult:
        if not self._sink.has_capacity():
            return SamplingResult(Decision.DROP)
        return self._sink.sampler.should_sample(*arguments, **named)

    def get_description(self) -> str:
        return self._sink.sampler.get_description()
