"""Gathers all the figures: a quick glance on the loop, and then the rest on the reader's thread."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from itertools import compress
from typing import NamedTuple

from moorage.adapters.telemetry import figures
from moorage.adapters.telemetry.census import Waits, gpu_figures
from moorage.adapters.telemetry.figures import Figures
from moorage.adapters.telemetry.plugin_time import PluginTime
from moorage.adapters.telemetry.queues import queue_figures, shown_queues
from moorage.adapters.telemetry.tallies import Tallies
from moorage.core.counters import cycle_seconds, plugin_failures
from moorage.core.events import PolicyRecord
from moorage.core.model.gpus import GPU
from moorage.core.nodes.arrays import NodeInfo
from moorage.core.planning.view import View
from moorage.core.ports import ControllerStatus
from moorage.core.state.cluster import ClusterState

# Another thread still takes its time from the loop. So a census stands for so many times as long as it took.
_REST_PER_SECOND_SPENT = 100

# These are there from the start, since a rate misses the first rise of a series that was not.
_USUAL_API_ERRORS = {(method, 0): 0 for method in ("GET", "POST", "PATCH")}


class Glance(NamedTuple):
    figures: Figures
    # None unless this replica speaks for the cluster.
    state: ClusterState | None = None
    queues: Collection[str] = ()
    gpu_nodes: Sequence[NodeInfo] = ()


class Metrics:
    def __init__(
        self, policy: PolicyRecord, vitals: Callable[[], ControllerStatus], tallies: Tallies, plugin_time: PluginTime
    ) -> None:
        self._plugins = [plugin.name for plugin in policy.plugins]
        self._vitals = vitals
        self._tallies = tallies
        self._plugin_time = plugin_time
        self._cluster: Glance | None = None
        self._counting = threading.Lock()
        self._waits, self._gpus, self._next_census = Waits(Counter(), {}), Figures(), 0.0

    def glance(self) -> Glance:
        """Call it on the loop."""
        vitals = self._vitals()
        own = self._of_the_process(vitals)
        if not vitals.leading or vitals.unsynced:
            self._cluster = None
        # While the planner catches up, the last figures stand. A gap would reset the alerts that are pending.
        elif view := vitals.view():
            self._cluster = self._of_the_cluster(view)
        own |= self._tallies.figures()
        if self._cluster is None:
            return Glance(own)
        return self._cluster._replace(figures=own | self._cluster.figures, state=vitals.state)

    def _of_the_cluster(self, view: View) -> Glance:
        queues, nodes = shown_queues(view), view.nodes
        names = dict.fromkeys(queue.spec.name for queue in queues)
        self._tallies.keep(names)
        ours = (nodes.in_pool() & (nodes.allocatable(GPU) > 0)).tolist()
        return Glance(queue_figures(queues, view), None, names, list(compress(nodes, ours)) if any(ours) else [])

    def complete(self, glance: Glance) -> Figures:
        if glance.state is None:
            return glance.figures
        with self._counting:
            if time.monotonic() >= self._next_census:
                began = time.thread_time()
                self._waits, self._gpus = Waits.of(glance.state, glance.queues), gpu_figures(glance.gpu_nodes)
                self._next_census = time.monotonic() + (time.thread_time() - began) * _REST_PER_SECOND_SPENT
            return glance.figures | self._waits.figures(glance.queues, time.time()) | self._gpus

    def _of_the_process(self, vitals: ControllerStatus) -> Figures:
        api_errors = {**_USUAL_API_ERRORS, **vitals.api_errors}
        # A policy that a queue names fails under that queue's name, which would be one more label without a bound.
        failures = Counter(dict.fromkeys(self._plugins, 0))
        for plugin, count in list(plugin_failures.items()):
            failures[plugin if plugin in failures else figures.OTHER] += count
        return {
            figures.LEADER: {(): int(vitals.leading)},
            figures.OUT_OF_SYNC: {(): len(vitals.unsynced)},
            figures.API_ERRORS: {(method, str(code)): count for (method, code), count in api_errors.items()},
            figures.LOG_LAG: {(): vitals.log_lag},
            figures.LOG_FAILING: {(): int(vitals.log_failing)},
            figures.LOGS_SET_ASIDE: {(): vitals.logs_set_aside},
            figures.CYCLE: {(): cycle_seconds.copy()},
            figures.PLUGIN_TIME: self._plugin_time.seconds(),
            figures.PLUGIN_FAILURES: {(plugin,): count for plugin, count in failures.items()},
        }
