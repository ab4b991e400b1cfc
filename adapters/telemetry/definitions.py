"""The definition of every metric. Prometheus has underscores for the dots, then the unit and `_total` as usual."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from moorage.core.counters import Distribution

# The label value that stands for all the names beyond a limit on cardinality.
OTHER = "(other)"
MOST_QUEUES = 500


class Definition(NamedTuple):
    """A metric's name, type, help text, label names and unit."""

    name: str
    kind: Literal["gauge", "counter", "histogram"]
    description: str
    labels: tuple[str, ...] = ()
    unit: str = ""


# By the values of the metric's labels.
Series = Mapping[tuple[str, ...], float | Distribution]
Samples = dict[Definition, Series]

_QUEUE, _MODEL = ("queue",), ("model",)
_ACCOUNT = ("queue", "parent", "pool", "resource")

LEADER = Definition("moorage.leader", "gauge", "1 on the replica that decides")
OUT_OF_SYNC = Definition("moorage.kinds.out_of_sync", "gauge", "Kinds that are not listed or not watched")
API_ERRORS = Definition("moorage.api.errors", "counter", "Failed requests; code 0 is no answer", ("method", "code"))
LOG_LAG = Definition("moorage.log.lag", "gauge", "Age of the oldest record that is not stored yet", unit="s")
LOG_FAILING = Definition("moorage.log.failing", "gauge", "1 while history is being lost")
LOGS_SET_ASIDE = Definition("moorage.logs.set_aside", "counter", "Logs that this process has set aside")
CYCLE = Definition("moorage.cycle.duration", "histogram", "One turn of the planner", unit="s")
PLUGIN_TIME = Definition("moorage.plugin.time", "counter", "Time in a plugin's functions", ("plugin", "hook"), "s")
PLUGIN_FAILURES = Definition("moorage.plugin.failures", "counter", "Calls that raised or answered wrongly", ("plugin",))

POD_WAIT = Definition("moorage.pod.wait", "histogram", "From a pod's creation to its bind", _QUEUE, "s")
ADMISSION_WAIT = Definition("moorage.admission.wait", "histogram", "How long a job waited for admission", _QUEUE, "s")
EVICTIONS = Definition("moorage.evictions", "counter", "Pods whose eviction was decided", ("queue", "ground"))
WRITE_FAILURES = Definition(
    "moorage.decision.failures", "counter", "Pods that could not be bound or evicted", ("action",)
)

PODS_WAITING = Definition("moorage.pods.waiting", "gauge", "Pods that were tried and wait", ("queue", "reason"))
OLDEST_WAIT = Definition("moorage.queue.oldest_wait", "gauge", "The longest wait that waiting could end", _QUEUE, "s")
WORKLOADS = Definition("moorage.queue.workloads", "gauge", "Workloads in and below it", ("queue", "parent", "state"))
USAGE = Definition("moorage.queue.usage", "gauge", "What it holds", _ACCOUNT)
PENDING = Definition("moorage.queue.pending", "gauge", "What its pending pods ask for", _ACCOUNT)
GUARANTEE = Definition("moorage.queue.guarantee", "gauge", "What it is guaranteed", _ACCOUNT)
SHARE = Definition("moorage.queue.share", "gauge", "Its fair share", _ACCOUNT)
LIMIT = Definition("moorage.queue.limit", "gauge", "The most that it may hold", _ACCOUNT)

GPU_CAPACITY = Definition("moorage.gpu.capacity", "gauge", "GPUs on nodes that are not cordoned", _MODEL)
GPU_ALLOCATED = Definition("moorage.gpu.allocated", "gauge", "Those that any pods hold, shares included", _MODEL)
GPU_FRAGMENTED = Definition("moorage.gpu.fragmented", "gauge", "Those that are free on partly used nodes", _MODEL)
GPU_LARGEST_FREE = Definition("moorage.gpu.largest_free", "gauge", "The most whole GPUs free on one node", _MODEL)
