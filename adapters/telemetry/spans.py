"""Spans whose ids follow from what they are about, so that any leader adds to the same trace."""

from collections import Counter
from collections.abc import Mapping, Sequence
from hashlib import blake2b

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.sampling import Decision
from opentelemetry.trace import Link, SpanContext, Status, StatusCode, TraceFlags
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from moorage.adapters.telemetry.exporter import SpanSink
from moorage.adapters.telemetry.resource import SCOPE

ROOT = "lifetime"
# In one trace, from one leader.
MOST_OF_A_NAME = 32

Attributes = Mapping[str, str | int | Sequence[str]]

_LONGEST_TEXT = 512
_SAMPLED, _UNSET = TraceFlags(TraceFlags.SAMPLED), Status(StatusCode.UNSET)
_W3C = TraceContextTextMapPropagator()


class Trace:
    """The SDK's tracer draws its own ids and costs several times as much, so the spans are made here, whole."""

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
