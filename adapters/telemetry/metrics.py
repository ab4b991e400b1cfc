"""Collects all metrics in two steps: a quick snapshot on the event loop, and the rest on the reader's thread."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from itertools import compress
from typing import NamedTuple

from moorage.adapters.telemetry import definitions
from moorage.adapters.telemetry.counters import RecordCounters
from moorage.adapters.telemetry.definitions import Samples
from moorage.adapters.telemetry.gauges import Waits, gpu_gauges, queue_gauges, shown_queues
from moorage.adapters.telemetry.plugin_metrics import PluginMetrics
from moorage.adapters.telemetry.plugin_time import PluginTime
from moorage.core.api import GPU
from moorage.core.counters import cycle_seconds, plugin_failures
from moorage.core.events import PolicyRecord
from moorage.core.framework.view import View
from moorage.core.nodes.arrays import NodeInfo
from moorage.core.ports import ControllerStatus
from moorage.core.state.cluster import ClusterState

# A scan of the pods takes the GIL from the loop, so its result is reused for so many times as long as it took.
_REST_PER_SECOND_SPENT = 100

# These are there from the start, since a rate misses the first rise of a series that was not.
_USUAL_API_ERRORS = {(method, 0): 0 for method in ("GET", "POST", "PATCH")}


class LoopSnapshot(NamedTuple):
    """What must be read on the event loop. `state` is None unless this replica reports the cluster's metrics."""

    samples: Samples
    state: ClusterState | None = None
    queues: Collection[str] = ()
    gpu_nodes: Sequence[NodeInfo] = ()


class Metrics:
    """The source of every sample. Only a leader that is in sync reports on the cluster."""

    def __init__(
        self,
        policy: PolicyRecord,
        status: Callable[[], ControllerStatus],
        counters: RecordCounters,
        plugin_time: PluginTime,
        of_plugins: PluginMetrics,
    ) -> None:
        self._plugins = [plugin.name for plugin in policy.plugins]
        self._status = status
        self._counters = counters
        self._plugin_time = plugin_time
        self._of_plugins = of_plugins
        self._cluster: LoopSnapshot | None = None
        self._counting = threading.Lock()
        self._waits, self._gpus, self._next_scan = Waits(Counter(), {}), Samples(), 0.0

    def snapshot(self) -> LoopSnapshot:
        """Read what is cheap, or not thread-safe. Call it on the event loop."""
        status = self._status()
        own = self._of_the_process(status)
        if not status.leading or status.unsynced:
            self._cluster = None
        # While the planner catches up, the last samples stand. A gap would reset the alerts that are pending.
        elif view := status.view():
            self._cluster = self._of_the_cluster(view)
        own |= self._counters.samples() | self._of_plugins.counts()
        if self._cluster is None:
            return LoopSnapshot(own)
        return self._cluster._replace(samples=own | self._cluster.samples, state=status.state)

    def _of_the_cluster(self, view: View) -> LoopSnapshot:
        queues, nodes = shown_queues(view), view.nodes
        names = dict.fromkeys(queue.spec.name for queue in queues)
        self._counters.keep(names)
        ours = (nodes.in_pool() & (nodes.allocatable(GPU) > 0)).tolist()
        samples = queue_gauges(queues, view) | self._of_plugins.gauges(view)
        return LoopSnapshot(samples, None, names, list(compress(nodes, ours)) if any(ours) else [])

    def complete(self, snapshot: LoopSnapshot) -> Samples:
        """Add the gauges that take a scan of the pods. Call it on another thread."""
        if snapshot.state is None:
            return snapshot.samples
        with self._counting:
            if time.monotonic() >= self._next_scan:
                began = time.thread_time()
                self._waits, self._gpus = Waits.of(snapshot.state, snapshot.queues), gpu_gauges(snapshot.gpu_nodes)
                self._next_scan = time.monotonic() + (time.thread_time() - began) * _REST_PER_SECOND_SPENT
            return snapshot.samples | self._waits.samples(snapshot.queues, time.time()) | self._gpus

    def _of_the_process(self, status: ControllerStatus) -> Samples:
        api_errors = {**_USUAL_API_ERRORS, **status.api_errors}
        # A policy that a queue names fails under that queue's name, which would be one more label without a bound.
        failures = Counter(dict.fromkeys(self._plugins, 0))
        for plugin, count in list(plugin_failures.items()):
            failures[plugin if plugin in failures else definitions.OTHER] += count
        return {
            definitions.LEADER: {(): int(status.leading)},
            definitions.OUT_OF_SYNC: {(): len(status.unsynced)},
            definitions.API_ERRORS: {(method, str(code)): count for (method, code), count in api_errors.items()},
            definitions.LOG_LAG: {(): status.log_lag},
            definitions.LOG_FAILING: {(): int(status.log_failing)},
            definitions.LOGS_SET_ASIDE: {(): status.logs_set_aside},
            definitions.CYCLE: {(): cycle_seconds.copy()},
            definitions.PLUGIN_TIME: self._plugin_time.seconds(),
            definitions.PLUGIN_FAILURES: {(plugin,): count for plugin, count in failures.items()},
        }
