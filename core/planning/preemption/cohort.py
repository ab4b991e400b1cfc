"""The admitted jobs that may have to make way for another: those of its own queue, and borrowers in its tree."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from msgspec.structs import replace

from moorage.core.errors import PluginError
from moorage.core.framework.eviction import Victim
from moorage.core.framework.jobs import Phase
from moorage.core.framework.queues import Admission, Contest
from moorage.core.model.pod import Pod
from moorage.core.model.queue import Account, Amounts
from moorage.core.model.resources import accrue
from moorage.core.planning.context import CycleContext
from moorage.core.planning.preemption.victims import Cost, EvictablePods, RunningPod, VictimGroup
from moorage.core.planning.quota.tree import QueueNode
from moorage.core.planning.quota.usage import VictimRank


class _Admitted(NamedTuple):
    queue: str
    # When it was admitted, and when it was created.
    since: float
    created: float


class CohortVictims(EvictablePods):
    def __init__(
        self,
        ctx: CycleContext,
        admission: Admission,
        asked: Amounts,
        contested: set[Account],
        unborrowed: QueueNode | None,
    ) -> None:
        """Only jobs that hold some of the `contested` count. The asker keeps to the guarantee of `unborrowed`."""
        super().__init__(ctx)
        self._admission = admission
        self._asked = asked
        self._contested = contested
        self._unborrowed = unborrowed
        self._change: dict[QueueNode, dict[Account, int]] = defaultdict(dict)
        self._held: dict[str, dict[Account, int]] = {}

    @property
    def any(self) -> bool:
        return next(self._places(), None) is not None

    @property
    def any_foreign(self) -> bool:
        """Whether any that is taken is from beyond the queue whose guarantee the asker keeps to."""
        tenants = filter(None, map(self._tenant, self.taken))
        return any(self._unborrowed not in tenant.queue_node.path for tenant in tenants)

    def might_go(self, pod: Pod) -> bool:
        entry = self._quota_cache.pods.get(pod.key)
        return pod.terminating or (entry is not None and entry.workload in self._ctx.queue_node.path[-1].total.running)

    def unit(self, pod: Pod) -> VictimGroup | None:
        if pod.terminating:
            return super().unit(pod)
        cost = self._judged(self._quota_cache.pods[pod.key].workload) if self.might_go(pod) else None
        unit = None if cost is None else super().unit(pod)
        return unit._replace(cost=cost) if unit and cost is not None else None

    def _places(self) -> Iterator[VictimRank]:
        """Each time, the cheapest of every queue's first. What a queue's job costs can change as its others go."""
        lines = {queue_node: list(line) for queue_node, line in self._lines.items()}
        while True:
            firsts = []
            for line in lines.values():
                while line and (cost := self._judged(line[-1][-1])) is None:
                    line.pop()
                firsts += [(cost, line[-1], line)] if line else []
            if not firsts:
                return
            priority, since, job = min(firsts, key=lambda first: first[:2])[2].pop()
            yield from ((priority, since, member.pod.key) for member in self._state.workloads[job].holding())

    @cached_property
    def _lines(self) -> dict[QueueNode, list[tuple[int, float, str]]]:
        """Each queue's jobs, with the lowest priority last, and of those the one that was admitted last."""
        lines = defaultdict(list)
        for key in self._ctx.queue_node.path[-1].total.running:
            if admitted := self._admitted(key):
                place = (self._state.workloads[key].priority, -admitted.since, key)
                lines[self._quota_cache.queue_node(admitted.queue)].append(place)
        return {
            queue_node: sorted(line, reverse=True) for queue_node, line in lines.items() if self._is_exposed(queue_node)
        }

    def _admitted(self, workload: str) -> _Admitted | None:
        """Describe a workload that holds quota: an admitted job, or what still runs of one that was deleted."""
        job_state, workload_pods = self._state.jobs.get(workload), self._state.workloads[workload]
        if job_state and job_state.phase is Phase.ADMITTED and job_state.admission_status:
            return _Admitted(
                job_state.admission_status.queue, job_state.admission_status.since, job_state.resolved.source.created
            )
        orphans = [member for member in workload_pods.holding() if member.pod.key in self._state.orphans]
        if not orphans:
            return None
        first = orphans[0].pod.key
        return _Admitted(self._state.orphans[first].queue, self._state.starts[first], workload_pods.oldest[0])

    def _is_exposed(self, queue_node: QueueNode) -> bool:
        """Another queue is, while it borrows something contested at every level up to where their paths part."""
        apart = [each for each in queue_node.path if each not in self._ctx.queue_node.path]
        return all(
            any(self._used(each, account) > each.guarantee.get(account, 0) for account in self._contested)
            for each in apart
        )

    def _judged(self, job: str) -> Cost | None:
        if (admitted := self._admitted(job)) is None:
            return None
        queue_node, mine = self._quota_cache.queue_node(admitted.queue), self._ctx.queue_node
        if not self._is_exposed(queue_node) or self._contested.isdisjoint(held := self._holdings(job)):
            return None
        ours = next((each for each in reversed(mine.path) if each not in queue_node.path), mine)
        theirs = next((each for each in reversed(queue_node.path) if each not in mine.path), mine)
        contest = Contest(
            asker=self._ctx.pending.workload,
            # It is as old as its job, and not as the pods that it has now.
            victim=replace(self._state.workloads[job].workload(), created=admitted.created),
            asked=self._asked,
            held=held,
            ours=self._queues.info(ours),
            theirs=self._queues.info(theirs),
            our_usage=self._usage(ours),
            their_usage=self._usage(theirs),
            entitled=self._unborrowed is not None and ours in self._unborrowed.path,
        )
        assert self._admission.judge is not None
        try:
            cost = self._admission.judge(contest)
            return None if cost is None else (0, *map(float, cost))
        except Exception as error:
            raise PluginError(f"of queue {mine.name}", error) from error

    def _holdings(self, job: str) -> Amounts:
        if job not in self._held:
            self._held[job] = {}
            for member in self._state.workloads[job].holding():
                accrue(self._held[job], dict(member.charges), 1)
        return self._held[job]

    def _used(self, queue_node: QueueNode, account: Account) -> int:
        usage = queue_node.total
        return (
            usage.allocated.get(account, 0) + usage.promised.get(account, 0) + self._change[queue_node].get(account, 0)
        )

    def _usage(self, queue_node: QueueNode) -> Amounts:
        usage = dict(queue_node.total.usage())
        accrue(usage, self._change[queue_node], 1)
        for entry in self._ctx.own_charges if queue_node in self._ctx.queue_node.path else ():
            accrue(usage, dict(entry.charges), -1)
        return usage

    def _standing(self, tenant: RunningPod, extra: bool) -> int:
        return 0

    def _cost(self, victim: Victim) -> Cost:
        return ()

    def _counted(self, tenant: RunningPod, times: int) -> None:
        for queue_node in tenant.queue_node.path:
            accrue(self._change[queue_node], dict(self._quota_cache.pods[tenant.key].charges), -times)
