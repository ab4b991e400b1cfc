"""The victims of a workload whose queue has nodes reserved: the work of other queues that is still on those."""

from collections.abc import Iterator

from moorage.core.framework.eviction import Victim
from moorage.core.model.pod import Pod
from moorage.core.planning.preemption.victims import Cost, EvictablePods, RunningPod
from moorage.core.planning.quota.usage import VictimRank


class OnReservedNodes(EvictablePods):
    """The pods that started before the reservation was made, and that it has no place for."""

    def may_be_victim(self, pod: Pod) -> bool:
        if pod.terminating or (charge := self._quota_cache.pod_charges.get(pod.key)) is None:
            return pod.terminating
        node, path = self._state.nodes.get(pod.node), self._quota_cache.queue_node(charge.queue).path
        return node is not None and any(
            each.covers(node) and all(queue_node.name not in each.queues for queue_node in path)
            for each in self._ctx.calendar.own
        )

    def _ranked(self) -> Iterator[VictimRank]:
        members = self._state.members
        return (rank for rank in self._running_pods.of_every_queue() if self.may_be_victim(members[rank[2]].pod))

    def _tier(self, running: RunningPod, extra: bool) -> int | None:
        # A gang goes whole, with its members on other nodes.
        members = [running.pod] if extra else [member.pod for member in running.gang.running]
        return 0 if any(not pod.terminating and self.may_be_victim(pod) for pod in members) else None

    def _cost(self, victim: Victim) -> Cost:
        return (not victim.extra,)

    def _may_break_budgets(self, running: RunningPod) -> bool:
        return True
