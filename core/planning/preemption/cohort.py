"""The victims of a job that wants admission, by Kueue's rules: jobs of its own queue, and borrowers in its cohort."""

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from msgspec.structs import replace

from moorage.core.errors import blame
from moorage.core.framework.eviction import Victim
from moorage.core.framework.jobs import Phase
from moorage.core.framework.queues import Contest
from moorage.core.model.pod import Pod
from moorage.core.model.queue import Account, Amounts
from moorage.core.model.resources import accrue
from moorage.core.model.workload import Workload
from moorage.core.planning.context import CycleContext
from moorage.core.planning.flavors import FlavorAssigner
from moorage.core.planning.preemption.victims import Cost, EvictablePods, RunningPod, VictimGroup
from moorage.core.planning.quota.available import AvailableQuota
from moorage.core.planning.quota.borrowing import branch_towards
from moorage.core.planning.quota.tree import QueueNode
from moorage.core.planning.quota.usage import VictimRank

# An admitted job's priority, the time of its admission negated, and its key.
_Job = tuple[int, float, str]


class _Admitted(NamedTuple):
    """An admitted job's queue, when it was admitted, and when it was created."""

    queue_node: QueueNode
    since: float
    created: float


class CohortVictims(EvictablePods):
    """The admitted jobs that the preemptor may evict. Its queue's `Admission.judge` gives each one's cost.

    Attributes:
        _asked: The quota that the preemptor needs.
        _contested: The accounts that it lacks. Only jobs that hold some of them count.
        _usage: The tree's usage with the preemptor, and without the victims so far.
        _entitled: The lowest queue on the preemptor's path that need not borrow in the accounts `to_cover`, and those
            above it.
        _last_resorts: The jobs that were passed over at first. They are the first to be spared.
    """

    def __init__(
        self,
        ctx: CycleContext,
        flavors: FlavorAssigner,
        asked: Amounts,
        contested: set[Account],
        to_cover: set[Account],
        *,
        within_guarantee: bool,
    ) -> None:
        super().__init__(ctx)
        self._admission = flavors.policy
        self._asked = asked
        self._contested = contested
        self._usage = flavors.usage_with(asked)
        path = ctx.queue_node.path
        covering = (each for each in path[:-1] if within_guarantee or not self._usage.borrows(each, to_cover))
        self._entitled = lowest.path if (lowest := next(covering, None)) else ()
        self._last_resorts: set[str] = set()
        self._quota_by_job: dict[str, dict[Account, int]] = {}
        self._workloads: dict[str, Workload] = {}
        self._job_costs: dict[str, Cost | None] = {}
        self._open_queues: dict[QueueNode, bool] = {}

    def could_suffice(self, quota: AvailableQuota) -> bool:
        """Say whether there is any victim, and whether the job might have its quota if all of them went.

        Other queues count by their totals, so that a failure costs the same however many jobs they run.
        """
        own = (member.pod for job in self._own_jobs() for member in self._state.workloads[job].holding())
        left = quota.left([*self._running_pods.terminating.values(), *own])
        for other in self._other_queues():
            for limit in (limit for limit in left if limit.queue_node in other.path):
                left[limit] += other.own.allocated.get(limit.account, 0)
        return not quota.exceeded(left) and any(self._cost_of_job(job) is not None for job in self._jobs)

    def candidates(self) -> list[Pod]:
        """List the pods of every job that might be a victim, without asking for their costs."""
        return [member.pod for job in self._jobs for member in self._state.workloads[job].holding()]

    @property
    def any_foreign(self) -> bool:
        """Whether any victim is from another queue."""
        return any(queue_node is not self._ctx.queue_node for queue_node in self._queues_of_victims())

    @property
    def all_reclaimed(self) -> bool:
        """Whether a guarantee entitles the preemptor to all the victims from other queues."""
        mine = self._ctx.queue_node
        return all(each is mine or branch_towards(mine, each) in self._entitled for each in self._queues_of_victims())

    def _queues_of_victims(self) -> set[QueueNode]:
        return {running.queue_node for running in filter(None, map(self._look_up, self.taken))}

    def may_be_victim(self, pod: Pod) -> bool:
        charge = self._quota_cache.pod_charges.get(pod.key)
        return pod.terminating or (charge is not None and charge.workload in self._jobs)

    def group_of(self, pod: Pod) -> VictimGroup | None:
        if pod.terminating:
            return super().group_of(pod)
        cost = self._cost_of_job(self._quota_cache.pod_charges[pod.key].workload) if self.may_be_victim(pod) else None
        group = None if cost is None else super().group_of(pod)
        if group is None or cost is None:
            return None
        return group._replace(cost=(self._quota_cache.pod_charges[pod.key].workload in self._last_resorts, *cost))

    def _ranked(self) -> Iterator[VictimRank]:
        """Yield the jobs whose cost starts with 0 or less, and then those that were passed over and may now go.

        The victims from its own queue lower its share, so a job that had to stay at first may be allowed in the end.
        """
        passed_over: dict[QueueNode, list[_Job]] = defaultdict(list)
        yield from self._merged(
            {queue_node: list(jobs) for queue_node, jobs in self._jobs_by_queue.items()}, passed_over
        )
        yield from self._merged({queue_node: jobs[::-1] for queue_node, jobs in passed_over.items()}, None)

    def _merged(
        self, by_queue: dict[QueueNode, list[_Job]], passed_over: dict[QueueNode, list[_Job]] | None
    ) -> Iterator[VictimRank]:
        """Merge the queues' jobs by cost, anew at each step, since a job's cost changes as others are taken."""
        while True:
            firsts = []
            for queue_node, jobs in by_queue.items():
                while jobs:
                    cost = self._cost_of_job(jobs[-1][-1])
                    if cost is not None and (passed_over is None or cost[:2] <= (0, 0)):
                        firsts.append((cost, jobs[-1], jobs))
                        break
                    last = jobs.pop()
                    if passed_over is not None and (cost is not None or self._admission.order):
                        passed_over[queue_node].append(last)
            if not firsts:
                return
            priority, since, job = min(firsts, key=lambda first: first[:2])[2].pop()
            if passed_over is None:
                self._last_resorts.add(job)
            yield from ((priority, since, member.pod.key) for member in self._state.workloads[job].holding())

    @cached_property
    def _jobs_by_queue(self) -> dict[QueueNode, list[_Job]]:
        """Each queue's jobs, with the lowest victim rank last, and of those the one that was admitted last."""
        by_queue = defaultdict(list)
        for key, admitted in self._jobs.items():
            by_queue[admitted.queue_node].append((self._state.workloads[key].priority, -admitted.since, key))
        return {
            queue_node: sorted(jobs, key=lambda job: (self._victim_rank(job[-1]), job), reverse=True)
            for queue_node, jobs in by_queue.items()
        }

    def _victim_rank(self, job: str) -> tuple[float, ...]:
        if self._jobs[job].queue_node.queue.by_past_usage:
            return self._ranks_by_usage[job]
        return (priority := self._state.workloads[job].priority), 0, priority

    @cached_property
    def _ranks_by_usage(self) -> dict[str, tuple[float, ...]]:
        """The victim ranks in the queues that go by past usage, where the tenant with the highest score goes first.

        Scores say nothing across queues. There, a job counts with the lowest priority of those that it goes before.
        """
        keyed, lowest, ranks = [], dict[QueueNode, float](), dict[str, tuple[float, ...]]()
        for job, admitted in self._jobs.items():
            if admitted.queue_node.queue.by_past_usage:
                score = self._queues.tenants.score_of_holder(job)
                keyed.append((-score, self._state.workloads[job].priority, job))
        for usage, priority, job in sorted(keyed, reverse=True):
            queue_node = self._jobs[job].queue_node
            lowest[queue_node] = min(lowest.get(queue_node, math.inf), priority)
            ranks[job] = lowest[queue_node], usage, priority
        return ranks

    @cached_property
    def _jobs(self) -> dict[str, _Admitted]:
        """The jobs that might be victims, by key. The judge has the last word."""
        others = (key for queue_node in self._other_queues() for key in queue_node.own.running)
        return {key: admitted for key in (*self._own_jobs(), *others) if (admitted := self._admitted(key))}

    def _own_jobs(self) -> list[str]:
        below = self._ctx.pending.workload.priority if self._admission.only_lower_priorities else math.inf
        # A job's growth does not evict that job.
        itself = self._state.jobs[self._ctx.pending.key].resolved.id.of_whole.key
        running = self._ctx.queue_node.own.running
        return [key for key in running if self._state.workloads[key].priority < below and key != itself]

    def _other_queues(self) -> Iterator[QueueNode]:
        """Yield the queues that it may reclaim from, found by going down each branch for as long as that borrows."""
        path = self._entitled if self._admission.only_if_entitled else self._ctx.queue_node.path
        stack = [each for own, parent in pairwise(path) for each in parent.children.values() if each is not own]
        while stack:
            if self._borrows(queue_node := stack.pop()):
                yield queue_node
                stack += queue_node.children.values()

    def _admitted(self, workload: str) -> _Admitted | None:
        """Describe a workload that holds quota: an admitted job, or what still runs of one that was deleted."""
        job_state, workload_pods = self._state.jobs.get(workload), self._state.workloads[workload]
        if job_state and job_state.phase is Phase.ADMITTED and (status := job_state.admission_status):
            return _Admitted(
                self._quota_cache.queue_node(status.queue), status.since, job_state.resolved.source.created
            )
        orphans = [member for member in workload_pods.holding() if member.pod.key in self._state.orphans]
        if not orphans:
            return None
        first = orphans[0].pod.key
        queue_node = self._quota_cache.queue_node(self._state.orphans[first].queue)
        return _Admitted(queue_node, self._state.starts[first], workload_pods.oldest[0])

    def _may_lose_jobs(self, queue_node: QueueNode) -> bool:
        """Say whether the judge need be asked about any of a queue's jobs, beside the victims so far."""
        if queue_node not in self._open_queues:
            self._open_queues[queue_node] = self._is_reclaimable(queue_node) and not self._is_behind(queue_node)
        return self._open_queues[queue_node]

    def _is_behind(self, queue_node: QueueNode) -> bool:
        """Say whether the promise `only_by_order` keeps all of a queue's jobs safe."""
        mine, key_with = self._ctx.queue_node, self._queues.order.key_with
        ours, theirs = branch_towards(mine, queue_node), branch_towards(queue_node, mine)
        if not self._admission.only_by_order or ours is theirs or ours in self._entitled:
            return False
        return key_with(ours, self._usage.of(ours)) > key_with(theirs, self._usage.of(theirs))

    def _is_reclaimable(self, queue_node: QueueNode) -> bool:
        """Say whether a queue's jobs may be victims. Those of the preemptor's own queue always may.

        Another queue must borrow something contested at every level below the ancestor that the two have in common.
        """
        return all(self._borrows(each) for each in queue_node.path if each not in self._ctx.queue_node.path)

    def _borrows(self, queue_node: QueueNode) -> bool:
        return self._usage.borrows(queue_node, self._contested)

    def _cost_of_job(self, job: str) -> Cost | None:
        """Return what evicting the job costs, beside the victims so far. None means that it may not be evicted."""
        if job not in self._job_costs:
            self._job_costs[job] = self._judge(job)
        return self._job_costs[job]

    def _judge(self, job: str) -> Cost | None:
        admitted, mine = self._jobs[job], self._ctx.queue_node
        queue_node = admitted.queue_node
        if not self._may_lose_jobs(queue_node) or self._contested.isdisjoint(held := self._quota_of(job)):
            return None
        ours, theirs = branch_towards(mine, queue_node), branch_towards(queue_node, mine)
        our_usage = dict(self._usage.of(ours))
        accrue(our_usage, self._asked, -1)
        if job not in self._workloads:
            # Its age is that of its job, and not that of the pods that it has now.
            self._workloads[job] = replace(self._state.workloads[job].workload(), created=admitted.created)
        contest = Contest(
            asker=self._ctx.pending.workload,
            victim=self._workloads[job],
            asked=self._asked,
            held=held,
            ours=self._queues.info(ours),
            theirs=self._queues.info(theirs),
            our_usage=our_usage,
            their_usage=our_usage if theirs is ours else self._usage.of(theirs),
            entitled=ours in self._entitled,
            lacking=self._contested,
            victim_rank=self._victim_rank(job),
            branch=[self._queues.info(each, self._usage.of(each)) for each in reversed(queue_node.path[:-1])],
        )
        assert self._admission.judge is not None
        with blame(f"of queue {mine.name}"):
            cost = self._admission.judge(contest)
            return None if cost is None else (0, *map(float, cost))

    def _quota_of(self, job: str) -> Amounts:
        if job not in self._quota_by_job:
            self._quota_by_job[job] = {}
            for member in self._state.workloads[job].holding():
                accrue(self._quota_by_job[job], dict(member.charges), 1)
        return self._quota_by_job[job]

    def _tier(self, running: RunningPod, extra: bool) -> int:
        return 0

    def _cost(self, victim: Victim) -> Cost:
        return ()

    def _on_counted(self, running: RunningPod, times: int) -> None:
        self._job_costs.clear()
        self._open_queues.clear()
        self._usage.add(running.queue_node, dict(self._quota_cache.pod_charges[running.key].in_flavors), -times)
