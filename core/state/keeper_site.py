"""The cluster state as the plugins' pod keepers see it."""

from collections.abc import Callable, Collection

from moorage.core.framework.pod_keeping import UnschedulablePod
from moorage.core.framework.view import View
from moorage.core.model.gpus import cost_of
from moorage.core.model.hold import Purpose
from moorage.core.model.pod import Pod
from moorage.core.model.queue import CLUSTER, charges
from moorage.core.model.selectors import Selector
from moorage.core.model.workload import WHOLE, MemberPhase
from moorage.core.reasons import UNSCHEDULABLE
from moorage.core.state.cluster import ClusterState
from moorage.core.state.site import ClusterSite


class ClusterKeeperSite(ClusterSite):
    """A `KeeperSite` over one state. `followed` has the keys of the keeper's pods."""

    def __init__(
        self, state: ClusterState, pool: Selector, followed: Collection[str], view: Callable[[], View | None]
    ) -> None:
        super().__init__(state, pool)
        self.node_selector = pool
        self._followed = followed
        self._view = view

    def followed(self) -> list[Pod]:
        return [pod for pod in map(self.pod, sorted(self._followed)) if pod and not pod.finished]

    def is_bound(self, pod: Pod) -> bool:
        return bool((observed := self._state.pods.get(pod.key)) and observed.node)

    def queue_of(self, pod: Pod) -> str | None:
        member = self._state.members.get(pod.key)
        return member.membership.queue if member and member.membership else None

    def view(self) -> View | None:
        return self._view()

    def unschedulable(self) -> list[UnschedulablePod]:
        state, found = self._state, list[UnschedulablePod]()
        growing = (hold for hold in state.holds.values() if hold.purpose is Purpose.PROVISIONING)
        pools = {place.pod: hold.pool for hold in growing for place in hold.places}
        started: dict[str, int] = {}
        for key in (key for key, cause in state.causes.items() if cause.reason == UNSCHEDULABLE and key in state.pods):
            member = state.members[key]
            if not (member.membership and (workload := member.workload_key) and member.phase is MemberPhase.PENDING):
                continue
            if workload not in started:
                started[workload] = state.workloads[workload].count(MemberPhase.STARTED)[WHOLE]
            needs_others = member.membership.is_gang and started[workload] < member.membership.minimum
            charged = dict(member.charges)
            if pool := pools.get(key, ""):
                charged |= charges(cost_of(member.pod), (CLUSTER, pool))
            unit = workload if needs_others else key
            found.append(UnschedulablePod(member.pod, member.membership.queue, unit, pool, charged))
        return sorted(found, key=lambda each: (each.pod.created, each.pod.key))
