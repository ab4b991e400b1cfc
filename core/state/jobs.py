"""The plain data that the state keeps about jobs. `core/fold/jobs` works it out."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from msgspec.structs import replace
from rpds import HashTrieMap

from moorage.core.framework.jobs import JobKind, Phase, PodJobKind
from moorage.core.model.admission import AdmissionStatus, Grant
from moorage.core.model.job import Job, Role
from moorage.core.model.limits import MOST_ENTRIES
from moorage.core.model.meta import Meta
from moorage.core.model.objects import Object
from moorage.core.model.pod import Cause
from moorage.core.model.reading import Reading
from moorage.core.model.resources import Resources, add
from moorage.core.model.stage import Stage, Step
from moorage.core.model.terms import ResourceTransformations, Terms
from moorage.core.model.workload import Member, Membership

Reads = frozenset[tuple[str, str]]


class JobId(NamedTuple):
    # The name of its `JobKind` or `PodJobKind`.
    kind: str
    namespace: str
    name: str
    part: str = ""

    @property
    def title(self) -> str:
        return f"{self.name}-{self.part}" if self.part else self.name

    @property
    def full_title(self) -> str:
        return f"{self.kind} {self.namespace}/{self.title}"

    @property
    def key(self) -> str:
        """It is that of its workload too, unless it has several."""
        return f"{self.namespace}/{self.kind}/{self.title}"


class OwnerId(NamedTuple):
    """An object of a job kind, in the namespace of the pod that descends from it."""

    # Its `Kind.id`.
    kind: str
    name: str


class InheritedMetadata(NamedTuple):
    labels: Mapping[str, str] = {}
    annotations: Mapping[str, str] = {}

    @classmethod
    def of(cls, nearest_first: Iterable[Meta]) -> InheritedMetadata:
        labels: dict[str, str] = {}
        annotations: dict[str, str] = {}
        # Each pod gets a copy, so nothing comes from a job that is past the limit, and is refused for it.
        for each in (each for each in nearest_first if max(len(each.labels), len(each.annotations)) <= MOST_ENTRIES):
            labels, annotations = {**each.labels, **labels}, {**each.annotations, **annotations}
        return cls(labels, annotations)

    def merged_into(self, heir: Any) -> Any:
        """Return the pod or object with these keys wherever it has none of its own."""
        if not any(self):
            return heir
        return replace(
            heir, labels={**self.labels, **heir.labels}, annotations={**self.annotations, **heir.annotations}
        )


class PodOwnership(NamedTuple):
    job: JobId | None
    inherited: InheritedMetadata
    reads: Reads
    # Its controller or a label names a job that is not in the state. It waits a little for that, and evicts nobody.
    orphan: bool = False
    # If it is another system's pod.
    reading: Reading | None = None
    # The jobs that it descends from, less those that are being deleted.
    owners: tuple[OwnerId, ...] = ()
    # Why it must not start, if an owner is missing or is being deleted.
    obstacle: Cause | None = None
    # When its job was created, which gives the pod its place in its queue.
    created: float | None = None

    def applied(self, member: Member) -> Member:
        """Return the member with its job's age, and without the rights that it could have only from a missing job."""
        pod, membership = member.pod, member.membership
        if membership is None:
            return member
        if self.obstacle:
            membership = replace(membership, obstacle=self.obstacle)
        if self.created is not None and (membership.created is None or self.created < membership.created):
            membership = replace(membership, created=self.created)
        return replace(member, pod=replace(pod, never_preempts=True) if self.orphan else pod, membership=membership)


class ResolvedJob(NamedTuple):
    id: JobId
    kind: JobKind | PodJobKind
    # As translators are given it.
    source: Object[Any]
    job: Job
    terms: Terms
    reads: Reads
    # A pod that is older did not succeed for this job, but for an earlier one of its name.
    since: float = -math.inf
    # For a part of a job: by role, the requests of its pods that have no node yet.
    unplaced: Mapping[str, tuple[Resources, ...]] = {}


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
    blocks_restart: bool
    # It has been terminating for so long that it counts only on its node.
    overdue: bool


class JobPods(NamedTuple):
    by_key: HashTrieMap[str, JobPod] = HashTrieMap()
    counts: Mapping[JobPod, int] = {}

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
    def any_blocks_restart(self) -> bool:
        return any(job_pod.blocks_restart for job_pod in self.counts)

    def overdue_blockers(self) -> list[str]:
        """Name the overdue pods that must have gone before the job starts again."""
        stuck = {job_pod for job_pod in self.counts if job_pod.blocks_restart and job_pod.overdue}
        return (
            sorted(key.partition("/")[2] for key, job_pod in self.by_key.items() if job_pod in stuck) if stuck else []
        )


class PodOverrides(NamedTuple):
    """All of a job that its real pods' members depend on."""

    # By role, and under WHOLE for a pod that has none.
    memberships: Mapping[str, Membership]
    priority: int | None
    queue: str
    grants: Mapping[str, Grant]
    exchange: ResourceTransformations
    # When its pods should have gone, if it is being stopped.
    leaves: float | None
    # Its eldest pod's, unless it needs admission; and whether its roles have ceased to be a gang.
    reading: Reading | None
    dissolved: bool
    # Why none of its pods may start, whatever gang they are in; and whether it has finished, and so evicts nobody.
    stopped: Cause | None
    finished: bool
    # By role, the gang that its pods join in place of the job's own: one that their labels or a dialect name.
    gangs: Mapping[str, Membership]
    # As the job has them; and the roles whose pods it cannot lose.
    start_only: bool
    preemptible: bool
    irreplaceable: frozenset[str]
    fewest: Mapping[str, int | None]

    def guarded(self, role: str, membership: Membership) -> Membership:
        """Add what keeps an eviction or a gang release from failing the job, whatever gang the pod is in."""
        if self.preemptible and not (self.start_only or role in self.irreplaceable):
            return membership
        return replace(
            membership,
            start_only=self.start_only,
            preemptible=membership.preemptible and self.preemptible,
            replaceable=role not in self.irreplaceable,
            fewest=self.fewest.get(role) if membership.pod_set == role else None,
        )


class OldestPod(NamedTuple):
    """What a job has from its eldest pod."""

    pod: str
    reading: Reading
    stage: Stage | None = None

    @property
    def step(self) -> Step | None:
        return self.stage.step if self.stage else None


class BudgetRequest(NamedTuple):
    rank: tuple[bool, int, float]
    job: str
    pods: int


# In order.
BudgetQueue = tuple[BudgetRequest, ...]


class ExpectedPods(NamedTuple):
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
    expected: Mapping[str, ExpectedPods]
    oldest_pod: OldestPod | None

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

    def requests(self, role: Role) -> Resources:
        return self.resolved.terms.sizes.get(role.name, role.template.requests)
