"""The plain data that the state keeps about jobs. `core/fold/jobs` works it out. Start at `JobState`, at the end."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from msgspec.structs import replace
from rpds import HashTrieMap

from moorage.core.framework.jobs import JobKind, Phase, PodJobKind
from moorage.core.model.admission import AdmissionStatus, Grant
from moorage.core.model.devices import DeviceNeeds
from moorage.core.model.job import USER, Job, Role
from moorage.core.model.limits import MOST_ENTRIES
from moorage.core.model.meta import Meta
from moorage.core.model.objects import Object
from moorage.core.model.pod import Cause, Pod
from moorage.core.model.reading import Reading
from moorage.core.model.resources import Resources, accrue
from moorage.core.model.scheduling_group import SchedulingGroup
from moorage.core.model.stage import Stage, Step
from moorage.core.model.terms import ResourceTransformations, Terms
from moorage.core.model.workload import Member, Membership

# The objects that were looked up to work something out, as (kind id, key). An empty key stands for the whole kind.
Reads = frozenset[tuple[str, str]]


class JobId(NamedTuple):
    """The identity of a job. `kind` is the name of its `JobKind` or `PodJobKind`.

    `part` is set where one object makes several jobs, as a LeaderWorkerSet makes one of each group. `is_growth` marks
    the pods that an elastic job lacks quota for; see `core/fold/jobs/growth.py`.
    """

    kind: str
    namespace: str
    name: str
    part: str = ""
    is_growth: bool = False

    @property
    def of_growth(self) -> JobId:
        return self._replace(is_growth=True)

    @property
    def of_whole(self) -> JobId:
        """The job that this is the growth of, or else this one."""
        return self._replace(is_growth=False)

    @property
    def title(self) -> str:
        if self.is_growth:
            # No object can have such a name.
            return f"{self.name}+more"
        return f"{self.name}-{self.part}" if self.part else self.name

    @property
    def full_title(self) -> str:
        return f"{self.kind} {self.namespace}/{self.title}"

    @property
    def key(self) -> str:
        """Its key in `ClusterState.jobs`. That is the key of its workload too, unless it has several."""
        return f"{self.namespace}/{self.kind}/{self.title}"


class OwnerId(NamedTuple):
    """An object of a job kind, by `Kind.id` and name, in the namespace of the pod that descends from it."""

    kind: str
    name: str


class InheritedMetadata(NamedTuple):
    """The labels and annotations that a pod or a job inherits from its owners. The nearest owner's value wins.

    The submitter is the exception: there the farthest wins, since whatever is nearer was made by a controller.
    """

    labels: Mapping[str, str] = {}
    annotations: Mapping[str, str] = {}

    @classmethod
    def of(cls, nearest_first: Iterable[Meta]) -> InheritedMetadata:
        labels: dict[str, str] = {}
        annotations: dict[str, str] = {}
        for owner in nearest_first:
            # Each pod gets a copy, so nothing is inherited from a job that is refused for having too many.
            if max(len(owner.labels), len(owner.annotations)) <= MOST_ENTRIES:
                labels, annotations = {**owner.labels, **labels}, _merged(owner.annotations, annotations)
        return cls(labels, annotations)

    def merged_into(self, child: Any) -> Any:
        """Return the pod or object with these keys wherever it has none of its own."""
        if not any(self):
            return child
        labels, annotations = {**self.labels, **child.labels}, _merged(self.annotations, child.annotations)
        return replace(child, labels=labels, annotations=annotations)


def _merged(owner: Mapping[str, str], child: Mapping[str, str]) -> dict[str, str]:
    return {**owner, **child, USER: owner[USER]} if USER in owner else {**owner, **child}


class PodOwnership(NamedTuple):
    """Which job a pod belongs to, and what it gets from its owners.

    Attributes:
        job: Its job, if it has one.
        inherited: Its owners' labels and annotations.
        reads: The objects that this was worked out from.
        orphan: Its controller or a label names a job that is not in the state. It waits a little, and evicts nobody.
        reading: What its dialect makes of it, if it names another system as its scheduler.
        owners: The jobs that it descends from, less those that are being deleted.
        obstacle: Why it must not start, if an owner is missing or is being deleted.
        created: When its job was created, which gives the pod its place in its queue.
        group: The terms of the scheduling group that it names, unless its dialect or a grouper gives it a workload.
    """

    job: JobId | None
    inherited: InheritedMetadata
    reads: Reads
    orphan: bool = False
    reading: Reading | None = None
    owners: tuple[OwnerId, ...] = ()
    obstacle: Cause | None = None
    created: float | None = None
    group: SchedulingGroup | None = None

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
    """A job's object and roles, with the settings that plugins give it.

    Attributes:
        source: Its object as translators are given it. For a job that is only pods, one is made up from those.
        job: Its roles and its status.
        terms: The translators' settings: its queue, priority, time limit and so on.
        reads: The objects that this was worked out from.
        since: A succeeded pod that is older than this belongs to an earlier job of the same name.
        unplaced: Only for a part of a job: by role, the requests of its pods that have no node yet.
        needs: By role, what DRA adds to its pods.
        adds_to: Only for a job's growth: by role, the grants that the job has already.
    """

    id: JobId
    kind: JobKind | PodJobKind
    source: Object[Any]
    job: Job
    terms: Terms
    reads: Reads
    since: float = -math.inf
    unplaced: Mapping[str, tuple[Resources, ...]] = {}
    needs: Mapping[str, DeviceNeeds] = {}
    adds_to: Mapping[str, Grant] = {}

    @property
    def is_placeholder(self) -> bool:
        return isinstance(self.kind, JobKind) and self.kind.placeholder

    def pod_of(self, role: Role) -> Pod:
        """Return a pod of the role as it will be once created, with the cluster's defaults and its claims."""
        return self.terms.as_created(role.name, role.template).needing(self.needs.get(role.name))

    def quota_of(self, role: Role) -> Resources:
        """Return the quota that one such pod needs for the job's admission."""
        return self.terms.exchange.quota_of(self.pod_of(role))


class PodPhase(enum.StrEnum):
    """How far a job's pod has come. A bind or an eviction counts from when it is decided."""

    GATED = enum.auto()
    PENDING = enum.auto()
    PLACED = enum.auto()
    LEAVING = enum.auto()
    """Terminating on a node."""
    SUCCEEDED = enum.auto()
    GONE = enum.auto()
    """Failed, deleted before it had a node, or overdue."""


# The pod runs, or still may.
LIVE = (PodPhase.GATED, PodPhase.PENDING, PodPhase.PLACED)
# The pod counts towards its role, so no other is expected in its place.
ARRIVED = (*LIVE, PodPhase.SUCCEEDED)


class JobPod(NamedTuple):
    """What a job needs to know of one of its pods. Pods that are alike in this are counted together.

    Attributes:
        ours: We bind it, as a member of its job's workload.
        grouped: We bind it, as a member of a gang that its labels or a dialect's group name.
        slot: Its role, or its exclusive group within that role.
        untracked: It runs without the finalizer that we took off for an eviction that did not happen.
        blocks_restart: It is being deleted, and its job cannot start again until it has gone.
        overdue: It has been terminating for so long that it counts only on its node.
        requeued_run: When it was bound, if it has ended by asking for its job to be requeued.
        lost: It belongs in its job's record of evictions.
    """

    role: str
    phase: PodPhase
    ours: bool
    grouped: bool
    slot: str
    untracked: bool
    blocks_restart: bool
    overdue: bool
    requeued_run: float = 0.0
    lost: bool = False


class JobPods(NamedTuple):
    """A job's real pods by key, and how many there are of each sort, so that a count need not visit every pod."""

    by_key: HashTrieMap[str, JobPod] = HashTrieMap()
    counts: Mapping[JobPod, int] = {}

    def with_pod(self, key: str, job_pod: JobPod | None) -> JobPods:
        """Add or replace the pod, or with None remove it. Return the same object if that changes nothing."""
        if (former := self.by_key.get(key)) == job_pod:
            return self
        counts = dict(self.counts)
        for each, times in ((former, -1), (job_pod, 1)):
            if each:
                accrue(counts, {each: 1}, times)
        return JobPods(self.by_key.insert(key, job_pod) if job_pod else self.by_key.remove(key), counts)

    def count(
        self,
        *phases: PodPhase,
        role: str | None = None,
        ours: bool | None = None,
        grouped: bool | None = None,
        slot: str | None = None,
    ) -> int:
        """Count the pods that are in one of the phases, and match each other argument that is given."""
        return sum(
            count
            for job_pod, count in self.counts.items()
            if job_pod.phase in phases
            and role in (None, job_pod.role)
            and slot in (None, job_pod.slot)
            and ours in (None, job_pod.ours)
            and grouped in (None, job_pod.grouped)
        )

    def keys_in(self, *phases: PodPhase) -> list[str]:
        """List the keys of the pods that are in one of the phases, in order."""
        return sorted(key for key, job_pod in self.by_key.items() if job_pod.phase in phases)

    @property
    def any_untracked(self) -> bool:
        return any(job_pod.untracked for job_pod in self.counts)

    @property
    def any_lost(self) -> bool:
        return any(job_pod.lost for job_pod in self.counts)

    @property
    def any_blocks_restart(self) -> bool:
        return any(job_pod.blocks_restart for job_pod in self.counts)

    def overdue_blockers(self) -> list[str]:
        """Name the overdue pods that must have gone before the job starts again."""
        if not (stuck := {job_pod for job_pod in self.counts if job_pod.blocks_restart and job_pod.overdue}):
            return []
        return sorted(key.partition("/")[2] for key, job_pod in self.by_key.items() if job_pod in stuck)


class PodOverrides(NamedTuple):
    """What a job imposes on its pods. While this stays the same, their members need not be worked out again.

    Attributes:
        memberships: The gang of each role's pods, and under `WHOLE` that of a pod with no role.
        priority: In place of each pod's own.
        queue: The queue that admitted the job, or is to. Empty if the job needs no admission.
        grants: By role, what the job was admitted with.
        exchange: How requests become quota.
        sizes: As in the `AdmissionStatus` that has those grants.
        admitted_claims: The `PodClaim.spec`s that the job was admitted with.
        leaves: When its pods should have gone, if the job is being stopped.
        reading: Its oldest pod's, unless the job needs admission.
        dissolved: Its roles have ceased to be a gang. See `gang_timeout.py`.
        stopped: Why none of its pods may start, whatever gang they are in.
        finished: The job has finished, so its pods evict nobody.
        named_gangs: By role, a gang that labels or a dialect name, which the pods join in place of the job's own.
        start_only, preemptible: As in `JobSpec`.
        irreplaceable: The roles of which the job cannot lose a pod.
        fewest: By role, as in `RoleSpec`.
    """

    memberships: Mapping[str, Membership]
    priority: int | None
    queue: str
    grants: Mapping[str, Grant]
    exchange: ResourceTransformations
    sizes: Mapping[str, Resources]
    admitted_claims: frozenset[str]
    leaves: float | None
    reading: Reading | None
    dissolved: bool
    stopped: Cause | None
    finished: bool
    named_gangs: Mapping[str, Membership]
    start_only: bool
    preemptible: bool
    irreplaceable: frozenset[str]
    fewest: Mapping[str, int | None]

    def with_eviction_limits(self, role: str, membership: Membership) -> Membership:
        """Add what keeps an eviction or a gang release from failing the job, whatever gang the pod is in."""
        if self.preemptible and not (self.start_only or role in self.irreplaceable):
            return membership
        return replace(
            membership,
            start_only=self.start_only,
            preemptible=membership.preemptible and self.preemptible,
            replaceable=membership.replaceable and role not in self.irreplaceable,
            fewest=self.fewest.get(role) if membership.pod_set == role else None,
        )


class OldestPod(NamedTuple):
    """In a dialect's job: the key of the oldest pod, its reading, which all the pods follow, and the gang's stage."""

    pod: str
    reading: Reading
    stage: Stage | None = None

    @property
    def step(self) -> Step | None:
        return self.stage.step if self.stage else None


class BudgetRequest(NamedTuple):
    """A large job's request for `pods` of its namespace's budget of expected pods. The lowest rank is served first."""

    rank: tuple[bool, int, float]
    job: str
    pods: int


# One namespace's requests, sorted.
BudgetQueue = tuple[BudgetRequest, ...]


class ExpectedPods(NamedTuple):
    """Pods that a job will have, and for which capacity and quota are held. Each is a copy of `prototype`.

    They are numbered from `first` to before `end`. Those before `yielded` have handed their node to a real pod that is
    pending, and hold only quota until that is bound.
    """

    prototype: Member
    first: int
    yielded: int
    end: int


class JobState(NamedTuple):
    """All that is known of one job. `expected` goes by slot, which is a role or one of its exclusive groups."""

    resolved: ResolvedJob
    pods: JobPods
    admission_status: AdmissionStatus | None
    phase: Phase
    overrides: PodOverrides
    expected: Mapping[str, ExpectedPods]
    oldest_pod: OldestPod | None

    @property
    def key(self) -> str:
        return self.resolved.id.key

    def expected_key(self, slot: str, index: int) -> str:
        """Return the key of an expected pod. No real pod can have such a name."""
        job = self.resolved.id
        return f"{job.namespace}/{job.title}:{slot}:{index:05} ({job.kind}, expected)"

    @staticmethod
    def parse_expected_key(key: str) -> tuple[str, int]:
        slot, _, rest = key.partition(":")[2].rpartition(":")
        return slot, int(rest.partition(" ")[0])

    def expected_keys(self) -> Iterator[tuple[str, str, int]]:
        """Yield the key, slot and index of each expected pod."""
        for slot, expected in self.expected.items():
            for index in range(expected.first, expected.end):
                yield self.expected_key(slot, index), slot, index
