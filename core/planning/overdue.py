"""Decides when a terminating pod is overdue, and so stops counting in its job and its queue.

A pod on a dead node stays Terminating until somebody deletes the Node. Its job would wait for it for ever, and its
queue would go on paying for it. It may still be running, so it is never force-deleted, and still counts on its node.
"""

import math
from collections.abc import Iterator

from sortedcontainers import SortedList

from moorage.core.events import Overdue
from moorage.core.model.node import NO_USAGE
from moorage.core.model.pod import Binding, Pod
from moorage.core.planning.cache.changes import Changes
from moorage.core.planning.quota.holds import OVERDUE_SECONDS
from moorage.core.planning.quota.usage import RunningPodIndex
from moorage.core.state.cluster import ClusterState

# After the end of the grace period, where the node is unreachable or gone. It outlasts a kubelet's restart.
UNREACHABLE_SECONDS = 60.0

_MOST_NAMED = 3


class OverduePods:
    """The terminating pods, each with the time at which it will be overdue."""

    def __init__(self, running_pods: RunningPodIndex) -> None:
        self._running_pods = running_pods
        self._state = ClusterState()
        self._times: dict[str, float] = {}
        self._in_order: SortedList[tuple[float, str]] = SortedList()

    def catch_up(self, state: ClusterState, changes: Changes) -> None:
        self._state, terminating = state, self._running_pods.terminating
        if not (terminating or self._times or changes.jobs):
            return
        on_changed_nodes = (pod.key for node in changes.nodes for pod in state.loads.get(node, NO_USAGE).pods)
        for key in changes.pods.union(on_changed_nodes):
            if key in self._times:
                self._in_order.remove((self._times.pop(key), key))
            if (pod := terminating.get(key) or self._blocking_restart(key)) and pod.leaves and self._still_counts(key):
                node = state.nodes.get(pod.node)
                self._times[key] = pod.leaves + (UNREACHABLE_SECONDS if not node or node.is_down else OVERDUE_SECONDS)
                self._in_order.add((self._times[key], key))

    @property
    def next_time(self) -> float:
        return next((time for time, _ in self._deleted()), math.inf)

    def due(self, now: float) -> Overdue | None:
        """Return the decision for one workload's overdue pods."""
        if not self._times or self.next_time > now:
            return None
        pods: list[Pod] = []
        for time, pod in self._deleted():
            if time > now:
                break
            if not pods or self._workload_of(pod) == self._workload_of(pods[0]):
                pods.append(pod)
        return Overdue(self._workload_of(pods[0]), tuple(Binding(pod.key, pod.uid, pod.node) for pod in pods))

    def _deleted(self) -> Iterator[tuple[float, Pod]]:
        """Yield the pods in time order, but for those of a stopped job that its operator has yet to delete."""
        pods = ((time, self._state.pods.get(key)) for time, key in self._in_order)
        return ((time, pod) for time, pod in pods if pod and pod.terminating)

    def _blocking_restart(self, key: str) -> Pod | None:
        """Return the pod if it is terminating and its job cannot restart while it exists, even if it has ended."""
        member = self._state.members.get(key)
        job_state = self._state.jobs.get(member.job) if member and member.pod.terminating else None
        job_pod = job_state.pods.by_key.get(key) if job_state else None
        return self._state.pods[key] if job_pod and job_pod.blocks_restart else None

    def _still_counts(self, key: str) -> bool:
        member = self._state.members[key]
        return bool(member.membership or member.job) and key not in self._state.overdue

    def _workload_of(self, pod: Pod) -> str:
        member = self._state.members[pod.key]
        return member.workload_key or member.job


def stuck_pods(state: ClusterState, workload: str) -> str:
    """Return a clause that names the workload's overdue pods, or nothing if it has none."""
    pods = [state.pods[key] for key, own in sorted(state.overdue.items()) if own == workload]
    if not pods:
        return ""
    named = ", ".join(f"{pod.name} on node {pod.node}" for pod in pods[:_MOST_NAMED])
    more = f" and {len(pods) - _MOST_NAMED} more" if len(pods) > _MOST_NAMED else ""
    return (
        f"; {named}{more} cannot finish terminating, and an operator may wait for that. "
        "Once such a node is known to be off, delete the Node"
    )
