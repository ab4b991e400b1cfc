"""All that is known of one job, and what follows for its pods: those that exist, and those that are expected.

An expected pod is a member like any other, so the planner admits, places and evicts it without knowing better.
`expected.py` says which pods those are. When a real one comes for us to bind, an expected one yields its room to that.
In an admitted job it keeps the quota until the real one is bound.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from moorage.core.fold.jobs.charter import ResolvedJob
from moorage.core.fold.jobs.crew import JobPods, PodPhase
from moorage.core.fold.jobs.gathering import Lead
from moorage.core.fold.jobs.treatment import PodOverrides, unganged, with_annotators
from moorage.core.framework.jobs import JobInfo, Phase
from moorage.core.model.admission import AdmissionStatus
from moorage.core.model.job import Role
from moorage.core.model.pod import Cause, Pod
from moorage.core.model.resources import Resources
from moorage.core.model.workload import WHOLE, Member
from moorage.core.policy import Policy
from moorage.core.state.cluster import ClusterState

_NO_NODE = "(no node yet)"


class Expected(NamedTuple):
    """They are numbered from `first` to before `end`. Those before `yielded` have given their room up."""

    model: Member
    first: int
    yielded: int
    end: int


class JobState(NamedTuple):
    resolved: ResolvedJob
    pods: JobPods
    admission_status: AdmissionStatus | None
    phase: Phase
    overrides: PodOverrides
    # By slot, which is a role or one of its exclusive groups.
    expected: Mapping[str, Expected]
    lead: Lead | None

    @property
    def key(self) -> str:
        return self.resolved.id.key

    def expected_key(self, slot: str, index: int) -> str:
        """No real pod can have it."""
        identity = self.resolved.id
        return f"{identity.namespace}/{identity.title}:{slot}:{index:05} ({identity.kind}, expected)"

    @staticmethod
    def numbered(expected_key: str) -> tuple[str, int]:
        slot, _, rest = expected_key.partition(":")[2].rpartition(":")
        return slot, int(rest.partition(" ")[0])

    def expected_keys(self) -> Iterator[tuple[str, str, int]]:
        for slot, expected in self.expected.items():
            for index in range(expected.first, expected.end):
                yield self.expected_key(slot, index), slot, index

    def expected_member(self, slot: str, index: int, state: ClusterState) -> Member | None:
        expected = self.expected.get(slot)
        if expected is None or not expected.first <= index < expected.end:
            return None
        key, model = self.expected_key(slot, index), expected.model
        pod = replace(model.pod, name=key.partition("/")[2], uid=f"{self.resolved.source.uid}/{key}")
        if node := state.assumed.get(key):
            pod = replace(pod, node=node, allotted=state.allotments.get(key, ()))
        elif self.phase is Phase.ADMITTED:
            # The gate keeps it from counting towards its gang's minimum.
            pod = replace(pod, node=f"{_NO_NODE} {self.key}".replace("/", " "), gates=(_NO_NODE,))
        return replace(model, pod=pod)

    def member(self, pod: Pod, state: ClusterState, policy: Policy) -> Member:
        """`pod` is as `Policy.seen` gives it."""
        overrides, job_pod = self.overrides, self.pods.by_key[pod.key]
        claim = state.ownerships[pod.key]
        heir = claim.inherited.below(pod)
        if overrides.finished:
            pod = replace(pod, never_preempts=True)
        if not pod.node and (seat := state.nominated_nodes.get(pod.key)):
            pod = replace(pod, nominated=seat)
        if pod.scheduler not in policy.record.scheduler_names:
            if not (overrides.grants and job_pod.phase in (PodPhase.PLACED, PodPhase.LEAVING)):
                return Member(pod, None, self.key)
        elif not job_pod.ours:
            pod, own = claim.alone(pod, policy)
            own = replace(own, obstacle=overrides.stopped) if overrides.stopped else own
            return Member(pod, overrides.guarded(job_pod.role, own), self.key)
        membership = overrides.memberships.get(job_pod.role) or overrides.memberships[WHOLE]
        membership = with_annotators(
            heir, membership if job_pod.ours else unganged(membership), overrides.queue, policy
        )
        if pod.finished and pod.created < self.resolved.since:
            pod = replace(pod, succeeded=False, created=self.resolved.since)
        if overrides.priority is not None:
            pod = replace(pod, priority=overrides.priority)
        if overrides.reading and claim.reading:
            pod, membership = overrides.reading.for_member(claim.reading).applied(pod, membership)
        if overrides.leaves is not None and not pod.finished:
            pod = replace(pod, terminating=True, leaves=pod.leaves or overrides.leaves)
        charges = overrides.exchange.charges(pod.requests, overrides.grants.get(job_pod.role))
        return Member(pod, overrides.guarded(job_pod.role, membership), self.key, charges)

    def requests(self, role: Role) -> Resources:
        return self.resolved.terms.sizes.get(role.name, role.template.requests)

    def cause(self, state: ClusterState) -> Cause | None:
        terms, first = self.resolved.terms, next(self.expected_keys(), None)
        return (state.causes.get(first[0]) if first else None) or terms.halt or terms.obstacle

    def info(self, state: ClusterState) -> JobInfo:
        resolved = self.resolved
        return JobInfo(
            source=resolved.source,
            job=resolved.job,
            terms=resolved.terms,
            phase=self.phase,
            admission_status=self.admission_status,
            quota={role.name: resolved.terms.exchange.quota(self.requests(role)) for role in resolved.job.roles},
            cause=self.cause(state),
            time=state.time,
        )
