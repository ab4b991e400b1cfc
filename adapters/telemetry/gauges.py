"""The gauges of waiting pods, GPUs and queues.

The first two scan pods, but read only immutable values, so any thread may compute them. The queues' gauges need the
planner's view, and so the event loop.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from heapq import nsmallest
from typing import NamedTuple

from moorage.adapters.telemetry import definitions
from moorage.adapters.telemetry.definitions import MOST_QUEUES, OTHER, Definition, Samples, Series
from moorage.core.api import GPU
from moorage.core.framework.queues import QueueInfo
from moorage.core.framework.view import View
from moorage.core.model.gpus import GpuSeat
from moorage.core.model.queue import CLUSTER, Account
from moorage.core.model.workload import DEFAULT_QUEUE, Member
from moorage.core.nodes.arrays import NodeInfo
from moorage.core.state.cluster import ClusterState
from moorage.plugins.vendors import NVIDIA

MOST_REASONS = 32
MOST_MODELS = 64


class Waits(NamedTuple):
    """How many pods wait, and by queue, since when the oldest has waited that waiting could start."""

    by_queue_and_reason: Counter[tuple[str, ...]]
    oldest: dict[str, float]

    @classmethod
    def of(cls, state: ClusterState, queues: Collection[str]) -> "Waits":
        waits, reasons = cls(Counter(), {}), set[str]()
        for key, cause in state.causes.items():
            if (member := state.members.get(key)) is None or member.membership is None:
                continue
            queue = member.membership.queue if member.membership.queue in queues else OTHER
            if len(reasons) < MOST_REASONS:
                reasons.add(cause.reason)
            waits.by_queue_and_reason[queue, cause.reason if cause.reason in reasons else OTHER] += 1
            if key not in state.stuck:
                since = _waits_since(member, state)
                waits.oldest[queue] = min(since, waits.oldest.get(queue, since))
        return waits

    def samples(self, queues: Collection[str], now: float) -> Samples:
        """Return the gauges for these queues, which may have changed since the scan."""
        waiting = {key: count for key, count in self.by_queue_and_reason.items() if key[0] in queues or key[0] == OTHER}
        names = (*queues, *self.oldest.keys() & {OTHER})
        ages: Series = {(queue,): max(now - self.oldest.get(queue, now), 0.0) for queue in names}
        return {definitions.PODS_WAITING: waiting, definitions.OLDEST_WAIT: ages}


def _waits_since(member: Member, state: ClusterState) -> float:
    admission_status = state.jobs[member.job].admission_status if member.pod.expected else None
    return admission_status.stop.time if admission_status and admission_status.stop else member.pod.created


class _Gpus(NamedTuple):
    """One node's GPUs. `whole` are those that nobody has any part of, and `fragmented` those free on a used node."""

    capacity: int
    allocated: float
    whole: int
    fragmented: float

    @classmethod
    def on(cls, node: NodeInfo) -> "_Gpus":
        capacity, taken = node.node.allocatable[GPU], node.requested.get(GPU, 0)
        seats = [seat for pod in node.pods if (seat := GpuSeat.of(pod))]
        shared = {slot for seat in seats for slot in seat.slots}
        allocated = min(taken + float(sum(seat.part * len(seat.slots) for seat in seats)), capacity)
        whole = max(capacity - taken - len(shared), 0)
        return cls(capacity, allocated, whole, fragmented=capacity - allocated if allocated else 0)


def gpu_gauges(nodes: Iterable[NodeInfo]) -> Samples:
    models: dict[tuple[str, ...], list[_Gpus]] = defaultdict(list)
    for node in nodes:
        if node.node.allocatable.get(GPU) and not node.node.unschedulable:
            model = (node.node.labels.get(NVIDIA.model_label, "unknown"),)
            models[model if model in models or len(models) < MOST_MODELS else (OTHER,)].append(_Gpus.on(node))
    return {
        definitions.GPU_CAPACITY: {model: sum(each.capacity for each in gpus) for model, gpus in models.items()},
        definitions.GPU_ALLOCATED: {model: sum(each.allocated for each in gpus) for model, gpus in models.items()},
        definitions.GPU_FRAGMENTED: {model: sum(each.fragmented for each in gpus) for model, gpus in models.items()},
        definitions.GPU_LARGEST_FREE: {model: max(each.whole for each in gpus) for model, gpus in models.items()},
    }


MOST_ACCOUNTS = 16

_USUAL_RESOURCES = ("cpu", "memory", GPU)


def shown_queues(view: View) -> list[QueueInfo]:
    """Choose the queues to export, first those with quota and then the upper ones.

    The number is limited, since a pod may name any queue, and some dialects then create it.
    """
    real = (queue for queue in view.queues() if queue.declared or queue.spec.name == DEFAULT_QUEUE)
    return nsmallest(MOST_QUEUES, real, key=lambda queue: (not (queue.guarantee or queue.spec.limit), len(queue.path)))


def queue_gauges(queues: list[QueueInfo], view: View) -> Samples:
    usual = [(CLUSTER, resource) for resource in _USUAL_RESOURCES if view.capacity((CLUSTER, resource))]
    found: dict[Definition, dict[tuple[str, ...], float]] = defaultdict(dict)
    for queue in queues:
        names = (queue.spec.name, queue.spec.parent)
        found[definitions.WORKLOADS] |= {(*names, "running"): queue.running, (*names, "waiting"): queue.waiting}
        usage, pending, share, limit = queue.usage, queue.pending, queue.fair_share(), queue.spec.limit
        for account in _accounts(queue, usual):
            labels, unit = (*names, *account), 1000 if account[1] == "cpu" else 1
            found[definitions.USAGE][labels] = float(usage.get(account, 0)) / unit
            found[definitions.PENDING][labels] = float(pending.get(account, 0)) / unit
            for metric, amounts in ((definitions.SHARE, share), (definitions.LIMIT, limit)):
                if account in amounts:
                    found[metric][labels] = float(amounts[account]) / unit
            found[definitions.GUARANTEE][labels] = float(queue.guaranteed(account)) / unit
    return {**found}


def _accounts(queue: QueueInfo, usual: list[Account]) -> list[Account]:
    """Choose the pools and resources to export. What only a pod names is left out, as a pod may ask for anything."""
    return list(dict.fromkeys([*usual, *sorted({*queue.guarantee, *queue.spec.limit})]))[:MOST_ACCOUNTS]
