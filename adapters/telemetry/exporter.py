"""Creates spans, and exports them over OTLP through a bounded queue. While that is full, no span is even created.

A span's ids follow from what it is about, so that any leader adds to the same trace.
"""

import logging
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from hashlib import blake2b
from typing import Any, NamedTuple

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExportResult
from opentelemetry.sdk.trace.sampling import Decision, Sampler, SamplingResult
from opentelemetry.trace import Link, SpanContext, Status, StatusCode, TraceFlags
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from moorage.adapters.telemetry.resource import SCOPE, resource_of
from moorage.core.errors import MoorageError
from moorage.core.events import PolicyRecord

log = logging.getLogger(__name__)

# The SDK's 2,048 are half a second of a backlog's.
_MOST_QUEUED = 8192


class SpanSink(NamedTuple):
    """Where finished spans go, with the sampler and the resource that they are made with."""

    send: Callable[[ReadableSpan], None]
    sampler: Sampler
    resource: Resource
    has_capacity: Callable[[], bool] = lambda: True


def export_spans(policy: PolicyRecord) -> tuple[SpanSink, Callable[[], object]]:
    """Start exporting, the planner's own spans too. Return the sink, and a function that stops it."""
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
    """Counts the spans that have left the queue."""

    taken = 0

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        self.taken += len(spans)
        return super().export(spans)


class _Queue(BatchSpanProcessor):
    """A span processor that knows how full it is, which the SDK's does not say. Each count has one writing thread."""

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
    """A sampler that drops every span while the queue is full."""

    def __init__(self, sink: SpanSink) -> None:
        self._sink = sink

    def should_sample(self, *arguments: Any, **named: Any) -> SamplingResult:
        if not self._sink.has_capacity():
            return SamplingResult(Decision.DROP)
        return self._sink.sampler.should_sample(*arguments, **named)

    def get_description(self) -> str:
        return self._sink.sampler.get_description()


ROOT = "lifetime"
# In one trace, from one leader.
MOST_OF_A_NAME = 32

Attributes = Mapping[str, str | int | Sequence[str]]

_LONGEST_TEXT = 512
_SAMPLED, _UNSET = TraceFlags(TraceFlags.SAMPLED), Status(StatusCode.UNSET)
_W3C = TraceContextTextMapPropagator()


class Trace:
    """Creates the spans of one trace directly. The SDK's tracer draws its own ids, and costs several times as much."""

    __slots__ = ("_counts", "_seed", "_shared", "_sink", "caller", "root", "sampled")

    def __init__(self, sink: SpanSink, seed: str, annotations: Mapping[str, str], shared: Attributes) -> None:
        """`shared` goes on every span."""
        self._sink, self._seed, self._shared = sink, seed, shared
        self._counts: Counter[str] = Counter()
        headers = {key: annotations[key][:_LONGEST_TEXT] for key in ("traceparent", "tracestate") if key in annotations}
        context = _W3C.extract(headers) if headers else Context()
        caller = trace.get_current_span(context).get_span_context()
        self.caller = caller if caller.is_valid else None
        trace_id = caller.trace_id or _digest(seed, 16)
        verdict = sink.sampler.should_sample(context, trace_id, ROOT)
        self.sampled = verdict.decision is Decision.RECORD_AND_SAMPLE
        self.root = SpanContext(trace_id, _digest(f"{seed}/{ROOT}", 8), False, _SAMPLED, verdict.trace_state)

    def reserve(self, name: str, mark: object) -> SpanContext | None:
        """Return the ids for a span that `mark` tells from others of its name, or None if it is not to be sent."""
        self._counts[name] += 1
        if not self.sampled or self._counts[name] > MOST_OF_A_NAME or not self._sink.has_capacity():
            return None
        span_id = _digest(f"{self._seed}/{name}/{mark}", 8)
        return SpanContext(self.root.trace_id, span_id, False, _SAMPLED, self.root.trace_state)

    def add(self, name: str, start: float, end: float, attributes: Attributes | None = None) -> None:
        self.send(self.reserve(name, (start, end, self._counts[name])), name, start, end, attributes)

    def finish(self, start: float, end: float, attributes: Attributes, error: str) -> None:
        left_out = sum(max(count - MOST_OF_A_NAME, 0) for count in self._counts.values())
        attributes = {**attributes, "moorage.spans_left_out": left_out} if left_out else attributes
        self.send(self.root if self.sampled else None, ROOT, start, end, attributes, error=error)

    def send(
        self,
        context: SpanContext | None,
        name: str,
        start: float,
        end: float,
        attributes: Attributes | None = None,
        *,
        parent: SpanContext | None = None,
        links: Sequence[SpanContext] = (),
        error: str = "",
    ) -> None:
        if context is None:
            return
        own = {key: each[:_LONGEST_TEXT] if isinstance(each, str) else each for key, each in (attributes or {}).items()}
        span = ReadableSpan(
            name,
            context,
            self.caller if context is self.root else parent or self.root,
            self._sink.resource,
            {**self._shared, **own},
            links=[Link(each) for each in links[:MOST_OF_A_NAME]],
            status=Status(StatusCode.ERROR, error[:_LONGEST_TEXT]) if error else _UNSET,
            # The API server's clock may be ahead of ours.
            start_time=int(min(start, end) * 1e9),
            end_time=int(end * 1e9),
            instrumentation_scope=SCOPE,
        )
        self._sink.send(span)


def _digest(text: str, size: int) -> int:
    return int.from_bytes(blake2b(text.encode(), digest_size=size).digest()) or 1
