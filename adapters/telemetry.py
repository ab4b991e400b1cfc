"""Logs as JSON lines, and spans over OTLP."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

from opentelemetry import trace
from pythonjsonlogger.msgspec import MsgspecFormatter

log = logging.getLogger(__name__)


def log_as_json(level: str) -> None:
    handler = logging.StreamHandler()
    names = {"levelname": "level", "name": "logger"}
    handler.setFormatter(MsgspecFormatter(["levelname", "name", "message"], rename_fields=names, timestamp="time"))
    # Libraries' debug output can hold request headers and bodies.
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("moorage").setLevel(level.upper())
    logging.captureWarnings(True)


@contextmanager
def exporting_spans(version: str) -> Iterator[None]:
    """Export spans if the standard variables ask for that. Otherwise the SDK is not even imported."""
    if not _export_wanted():
        yield
        return
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    resource = Resource.create({"service.name": "moorage", "service.version": version})
    provider = TracerProvider(resource=resource.merge(OTELResourceDetector().detect()), shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    trace.set_tracer_provider(provider)
    try:
        yield
    finally:
        provider.shutdown()


def _export_wanted() -> bool:
    def setting(*names: str) -> str:
        return next((value for name in names if (value := os.environ.get(name, "").strip().lower())), "")

    if setting("OTEL_SDK_DISABLED") == "true":
        return False
    if exporters := setting("OTEL_TRACES_EXPORTER"):
        wanted = "otlp" in (name.strip() for name in exporters.split(","))
    else:
        wanted = bool(setting("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT"))
    protocol = setting("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
    if wanted and protocol not in ("", "http/protobuf"):
        log.warning("spans are not exported: only http/protobuf is supported", extra={"protocol": protocol})
        return False
    return wanted
