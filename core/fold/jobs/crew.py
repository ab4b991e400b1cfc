"""A job's real pods, counted by role and by how far they have come."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from rpds import HashTrieMap

from moorage.core.fold.jobs.charter import ResolvedJob
from moorage.core.framework.jobs import PodJobKind
from moorage.core.model.job import UNTRACKED
from moorage.core.model.pod import Pod
from moorage.core.model.resources import add
from moorage.core.policy import Policy
from moorage.core.state.cluster import EMPTY, ClusterState


class PodPhase(enum.StrEnum):
    GATED = enum.auto()
    PENDING = enum.auto()
    PLACED = enum.auto()
    # Terminating on a node.
    LEAVING = enum.auto()
    SUCCEEDED = enum.auto()
    # Failed, deleted before it had a node, or overdue.
    GONE = enum.auto()


# It runs, or still may.
LIVE = (PodPhase.GATED, PodPhase.PENDING, PodPhase.PLACED)
# It has its place in its role, so no other is expected for that.
ARRIVED = (*LIVE, PodPhase.SUCCEEDED)


class JobPod(NamedTuple):
    role: str
    phase: PodPhase
    # We bind it, as a member of its job's workload.
    ours: bool
    # We bind it, as a member of a gang that its labels or a dialect's group name.
    grouped: bool
    # Its role, or its exclusive group within that.
    slot: str
    # It runs without the finalizer that we took off for an eviction that did not happen.
    untracked: bool
    # It is being deleted, and its job cannot start again until it has gone.
    in_the_way: bool
    # It has been terminating for so long that it counts only on its node.
    overdue: bool


class JobPods(NamedTuple):
    by_key: HashTrieMap[str, JobPod] = EMPTY
    counts: Mapping[JobPod, int] = {}

    @classmethod
    def of(cls, keys: Iterable[str], resolved: ResolvedJob, state: ClusterState, policy: Policy) -> JobPods:
        job_pods = cls()
        for key in keys:
            job_pods = job_pods.having(key, job_pod_of(state.pods[key], resolved, state, policy))
        return job_pods

    def having(self, key: str, job_pod: JobPod | None) -> JobPods:
        if (former := self.by_key.get(key)) == job_pod:
            return self
        counts = self.counts
        for each, times in ((former, -1), (job_pod, 1)):
            counts = add(counts, {each: times}) if each else counts  # type: ignore[arg-type,assignment,dict-item]
        return JobPods(self.by_key.insert(key, job_pod) if job_pod else self.by_key.remove(key), counts)

    def count(
        self,
        *presences: PodPhase,
        role: str | None = None,
        ours: bool | None = None,
        grouped: bool | None = None,
        slot: str | None = None,
    ) -> int:
        return sum(
            count
            for job_pod, count in self.counts.items()
            if job_pod.phase in presences
            and role in (None, job_pod.role)
            and slot in (None, job_pod.slot)
            and ours in (None, job_pod.ours)
            and grouped in (None, job_pod.grouped)
        )

    @property
    def any_untracked(self) -> bool:
        return any(job_pod.untracked for job_pod in self.counts)

    @property
    def any_in_the_way(self) -> bool:
        return any(job_pod.in_the_way for job_pod in self.counts)

    def stuck_in_the_way(self) -> list[str]:
        """Name the overdue pods that must have gone before the job starts again."""
        stuck = {job_pod for job_pod in self.counts if job_pod.in_the_way and job_pod.overdue}
        return (
            sorted(key.partition("/")[2] for key, job_pod in self.by_key.items() if job_pod in stuck) if stuck else []
        )


def job_pod_of(pod: Pod, resolved: ResolvedJob, state: ClusterState, policy: Policy) -> JobPod:
    placed, going = pod.node or pod.key in state.assumed, pod.terminating or pod.key in state.evicting
    overdue = going and pod.key in state.overdue
    if pod.finished or overdue or (going and not placed):
        phase = PodPhase.SUCCEEDED if pod.succeeded and pod.created >= resolved.since else PodPhase.GONE
    elif placed:
        phase = PodPhase.LEAVING if going else PodPhase.PLACED
    else:
        phase = PodPhase.GATED if pod.gates else PodPhase.PENDING
    reading, bound_by_us = state.ownerships[pod.key].reading, pod.scheduler in policy.record.scheduler_names
    grouped = bound_by_us and not resolved.terms.queue and bool((reading and reading.group) or policy.grouped(pod))
    role = slot = _role_of(pod, resolved)
    for each in resolved.job.roles:
        if each.exclusive and each.name == role:
            slot = each.slot(pod.labels.get(each.exclusive.label, ""))
    untracked = phase is PodPhase.PLACED and UNTRACKED in pod.annotations
    in_the_way = pod.terminating and _blocks_restart(resolved, role)
    return JobPod(role, phase, bound_by_us and not grouped, grouped, slot, untracked, in_the_way, overdue)


def _blocks_restart(resolved: ResolvedJob, role: str) -> bool:
    """A pod of no role, as one whose role an edit has removed, does if those of every role do."""
    return {each.blocks_restart for each in resolved.job.roles if role in ("", each.name)} == {True}


def _role_of(pod: Pod, resolved: ResolvedJob) -> str:
    if isinstance(resolved.kind, PodJobKind) and resolved.kind.role_of:
        try:
            return str(resolved.kind.role_of(pod))
        except Exception:  # noqa: BLE001 - a pod with no role is admitted with none
            return ""
    return resolved.job.role_of(pod)
