"""The telemetry of one `moorage run`, configured by OpenTelemetry's standard environment variables."""

import asyncio
import logging
import os
import threading
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Literal

from moorage.adapters.telemetry.counters import RecordCounters
from moorage.adapters.telemetry.definitions import Samples
from moorage.adapters.telemetry.metrics import LoopSnapshot, Metrics
from moorage.adapters.telemetry.plugin_metrics import PluginMetrics
from moorage.adapters.telemetry.plugin_time import PluginTime
from moorage.core.events import PolicyRecord, Record
from moorage.core.policy import Policy
from moorage.core.ports import ControllerStatus, RecordListener
from moorage.core.state.cluster import ClusterState

log = logging.getLogger(__name__)

# For the last spans and metrics to be sent.
_SHUTDOWN_SECONDS = 2.0
_READING_SECONDS = 30.0


class Telemetry:
    """A `RecordListener` that feeds metrics and traces. Create it on the event loop, before any controller."""

    def __init__(self, policy: PolicyRecord, status: Callable[[], ControllerStatus], *, scraped: bool) -> None:
        self._policy = policy
        self._loop = asyncio.get_running_loop()
        self._pushed = export_wanted("METRICS")
        self._metered = scraped or self._pushed
        self._plugin_time, counters = PluginTime(), RecordCounters()
        self._of_plugins = PluginMetrics()
        self._metrics = Metrics(policy, status, counters, self._plugin_time, self._of_plugins)
        self._listeners: list[RecordListener] = [counters, self._of_plugins] if self._metered else []
        self._closers: list[Callable[[], object]] = []
        self._exposition: Callable[[], bytes] | None = None
        # Scrapes take turns, so that they cannot use up the threads that the log is written on.
        self._scraping = asyncio.Lock()
        if export_wanted("TRACES"):
            self._trace()

    def timed(self, policy: Policy) -> Policy:
        """Return the policy that a controller should be given."""
        self._of_plugins.follow(policy)
        return self._plugin_time.timed(policy) if self._metered else policy

    def saw(self, record: Record, before: ClusterState, after: ClusterState) -> None:
        for listener in self._listeners:
            try:
                listener.saw(record, before, after)
            except Exception:
                log.exception("telemetry misses a record", extra={"seq": record.seq})

    async def scrape(self) -> bytes:
        async with self._scraping:
            return await asyncio.to_thread(self._expose)

    @asynccontextmanager
    async def exporting(self) -> AsyncIterator[None]:
        """Send metrics, if that is wanted, and at the end whatever is left. `status` must answer throughout."""
        if self._pushed:
            from moorage.adapters.telemetry.metric_readers import push

            self._closers.append(push(self._read, self._policy))
        try:
            yield
        finally:
            await asyncio.to_thread(_close, self._closers)

    def _trace(self) -> None:
        from moorage.adapters.telemetry.exporter import export_spans
        from moorage.adapters.telemetry.traces import Traces

        sink, close = export_spans(self._policy)
        self._listeners.append(Traces(sink))
        self._closers.append(close)

    def _expose(self) -> bytes:
        from moorage.adapters.telemetry.metric_readers import exposition

        self._exposition = self._exposition or exposition(self._read, self._policy)
        return self._exposition()

    def _read(self) -> Samples:
        """Collect all samples. It is for other threads, and runs on the event loop only what must run there."""

        async def snapshot() -> LoopSnapshot:
            return self._metrics.snapshot()

        return self._metrics.complete(asyncio.run_coroutine_threadsafe(snapshot(), self._loop).result(_READING_SECONDS))


def _close(closers: Sequence[Callable[[], object]]) -> None:
    """Flush the exporters, but abandon any that hangs: the SDK would wait half a minute for a collector."""
    threads = [threading.Thread(target=close, name="telemetry-close", daemon=True) for close in closers]
    deadline = time.monotonic() + _SHUTDOWN_SECONDS
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(deadline - time.monotonic())
    if any(thread.is_alive() for thread in threads):
        log.warning("stopping with telemetry unsent")


def export_wanted(signal: Literal["TRACES", "METRICS"]) -> bool:
    if _setting("OTEL_SDK_DISABLED") == "true":
        return False
    if exporters := _setting(f"OTEL_{signal}_EXPORTER"):
        wanted = "otlp" in (name.strip() for name in exporters.split(","))
    else:
        wanted = bool(_setting(f"OTEL_EXPORTER_OTLP_{signal}_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT"))
    protocol = _setting(f"OTEL_EXPORTER_OTLP_{signal}_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
    if wanted and protocol not in ("", "http/protobuf"):
        log.warning("not exporting over OTLP: only http/protobuf is supported", extra={"protocol": protocol})
        return False
    return wanted


def _setting(*names: str) -> str:
    """Return the first of these environment variables that is set, in lower case."""
    return next((value for name in names if (value := os.environ.get(name, "").strip().lower())), "")
