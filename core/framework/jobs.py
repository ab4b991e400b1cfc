"""Job kinds: how a job's manifest is read, how its settings are resolved, and what is written about it."""

import enum
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, TypeVar

from moorage.core.model.admission import AdmissionStatus, Grant
from moorage.core.model.job import Exclusive, Indexes, Job, Outcome
from moorage.core.model.meta import Manifest, Path, object_key
from moorage.core.model.objects import Kind, Object
from moorage.core.model.pod import Cause, Pod
from moorage.core.model.resources import Resources
from moorage.core.model.terms import Terms

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class RoleSpec:
    """The pods of a job that come from one template, such as its workers. Kueue calls this a pod set.

    Attributes:
        path: Where the job has the template's pod spec, so that a node selector and a scheduler name can be written
            there.
        labels: Labels that identify its pods. A pod has the first role that has one of its labels, or has no labels.
        count: How many pods run at once.
        left: How many of those are still needed. None means `count`.
        minimum: How many must start together. None means `count`.
        later: Its pods are created only once the others run. Capacity for its minimum is held until then.
        after: The roles that must have succeeded first. Those with the same ones are a gang of their own.
        runs: For simulations: how many pods must succeed in all.
        leads: For simulations: the job ends with these pods.
        index_label: For simulations: the label that numbers them.
        replaceable: False if its operator would fail the job, or spend a retry, when one of these pods is evicted. The
            job is then suspended instead, and so never loses such a pod alone.
        blocks_restart: True if its operator cannot start the job again while one of these pods is still terminating, as
            when the new pod would have its name. A job that was stopped is then resumed only once those have gone, even
            from a dead node.
        fewest: In a `start_only` job: how many must stay when some are preempted. None means its minimum.
        exclusive: Set where its pods form groups that each have a topology domain to themselves.
    """

    name: str
    template: Manifest
    path: Path = ()
    labels: Mapping[str, str] = field(default_factory=dict)
    count: int = 1
    left: int | None = None
    minimum: int | None = None
    later: bool = False
    after: tuple[str, ...] = ()
    runs: int | None = None
    leads: bool = False
    index_label: str = ""
    replaceable: bool = True
    blocks_restart: bool = False
    fewest: int | None = None
    exclusive: Exclusive | None = None


@dataclass(frozen=True, kw_only=True)
class JobSpec:
    """What a `JobKind` reads from one job's manifest.

    Attributes:
        minimum: How many pods must start together. None means the roles' minimums together.
        priority_class: The PriorityClass of the whole job.
        ready: Its pods are ready, as far as its status says.
        objection: Why it cannot be admitted on quota. Empty if it can.
        suspendable: False where this one job could not be suspended, though its kind can.
        parts: For simulations: how many parts it has.
        start_only: It needs its minimum only to start, and goes on below that. Its gang is then never released.
        preemptible: False if it would fail however it was stopped. It then counts as not preemptible.
        needs_disruption_target: It would fail unless its pods have the condition DisruptionTarget by the time that it
            is suspended.
        to_suspend: For one that is not `suspendable`: the values that would make it so. They are set while it is
            requeued.
        scaled_in: The name of the job of its kind's `scaled_in` that has its pods now.
        apart: This one object is no job, as if its kind were `apart`.
        indexes: Set if its pods are numbered, and each succeeds or fails by itself.
    """

    roles: Sequence[RoleSpec] = ()
    minimum: int | None = None
    priority_class: str = ""
    outcome: Outcome = ""
    ready: bool = False
    objection: str = ""
    suspendable: bool = True
    parts: int = 1
    start_only: bool = False
    preemptible: bool = True
    needs_disruption_target: bool = False
    to_suspend: Sequence[tuple[Path, Any]] = ()
    scaled_in: str = ""
    apart: bool = False
    indexes: Indexes | None = None


@dataclass(frozen=True)
class JobKind:
    """A kind of job with an object of its own, such as a Job or a RayCluster: how to read it and to suspend it.

    A pod belongs to a job if it descends from it by controller references, or else has its `label`. A job that another
    job controls is a part of that one. An empty path means that the kind has no such field.

    Attributes:
        read: Reads a manifest. It may raise ValueError for a job that makes no sense.
        label: The pod label that names the job.
        name_of: Returns the name of a pod's job, where that is not the label's value.
        suspend: The path of its suspend flag.
        deadline: The path of a number of seconds after which its operator fails it.
        reset_status_field: A field of its status that must be cleared before its templates may change.
        apart: What it controls are independent workloads, as a Deployment's pods are. They only inherit its labels and
            annotations.
        child: For a kind that is `apart`: the path of the template of what it controls, if those are jobs and not pods.
        standalone: A pod with one of these labels is a workload of its own, and starts even while the job is suspended
            or is being deleted, as one that cleans up after the job must.
        part: A pod label that splits the job, as a LeaderWorkerSet's groups do. Each value is a job of its own, with
            all the roles.
        read_part: Returns a part's job, given the whole one's and the part's pods, which may be of an earlier revision.
        pod_finalizer: Its controller counts a deleted pod as failed only if that has this finalizer, so an eviction
            takes it off first.
        child_kind: Its roles are those of the job of this kind that has its name.
        adjust: Returns the fields to set on admission, beside the roles' node selectors and tolerations.
        spawn: For simulations: returns the job that its operator makes of it, given the manifests of the kinds in
            `draws_on`.
        mutate_pod: For simulations: returns what its operator's webhook makes of a new pod, given the job.
        title: What its jobs are called, where another kind has its name.
        webhook_names_scheduler: Its operator's pod webhook, and not a template, gives the pods that have its `label`
            their scheduler name.
        scaled_in: The kind of a job that it controls, in which its roles are scaled while it runs. A role has the count
            of the one there with the same labels.
        wraps: For a kind that is made of whole objects, as an AppWrapper is: returns their manifests. Their templates
            cannot change, so `adjust` alone writes an admission. Unless it is `apart`, all their pods are its own.
        placeholder: It asks for quota for pods that something else creates, as a Kueue Workload does. It is a job only
            while no pod or other job owns it. One that `adopts` it takes over its admission.
    """

    kind: Kind[Any]
    read: Callable[[Manifest], JobSpec]
    _: KW_ONLY
    label: str = ""
    name_of: Callable[[Pod], str] | None = None
    suspend: Path = ()
    deadline: Path = ()
    reset_status_field: Path = ()
    apart: bool = False
    child: Path = ()
    standalone: Mapping[str, str] = field(default_factory=dict)
    part: str = ""
    read_part: Callable[[Job, Sequence[Pod]], Job] | None = None
    pod_finalizer: str = ""
    child_kind: Kind[Any] | None = None
    adjust: Callable[[Manifest, Sequence[Grant]], Iterable[tuple[Path, Any]]] | None = None
    spawn: Callable[[Manifest, Sequence[Manifest]], Manifest] | None = None
    draws_on: tuple[str, ...] = ()
    mutate_pod: Callable[[Manifest, Pod], Pod] | None = None
    title: str = ""
    webhook_names_scheduler: bool = False
    scaled_in: Kind[Any] | None = None
    wraps: Callable[[Manifest], Sequence[Manifest]] | None = None
    placeholder: bool = False

    @property
    def encloses(self) -> bool:
        """Whether a pod that has its label is its own, whatever job is nearer to that pod."""
        return bool(self.wraps or self.placeholder)

    @property
    def name(self) -> str:
        return self.title or self.kind.name


@dataclass(frozen=True, kw_only=True)
class PodJobKind:
    """A kind of job that has no object, only pods, such as Kueue's pod groups.

    It is asked about the pods that belong to no `JobKind`, or to one that is `apart`.

    Attributes:
        label: Only pods with this label are asked about. Without it, the kind has just the pods whose `Reading` names
            it, and `read` is given the oldest alone.
        name_of: Returns the name of the pod's job, or an empty name.
        read: Builds the job from its pods.
        role_of: Returns the name of a pod's role. By default, that goes by the roles' labels.
    """

    name: str
    label: str = ""
    name_of: Callable[[Pod], str] | None = None
    read: Callable[[Collection[Pod]], Job]
    role_of: Callable[[Pod], str] | None = None


def controlled_index(kind: str, uid: str) -> str:
    """Return the id under which the objects of a kind that have one controller are found, as if they were a kind."""
    return f"{kind}@{uid}"


class Lookup:
    """Finds watched objects and records what was read, so that a result is computed again when that changes.

    For a `Translator`, `time` is the present. Nothing is computed again because time has passed, so its one use is to
    put it in `Terms.notes`.
    """

    def __init__(
        self,
        objects: Callable[[str], Mapping[str, Object[Any]]],
        counted: Callable[[Resources], Resources] = dict,
        job_kinds: Iterable[JobKind] = (),
        time: float = 0.0,
    ) -> None:
        self._objects, self._counted, self._job_kinds, self.time = objects, counted, job_kinds, time
        self.reads: set[tuple[str, str]] = set()

    def get(self, kind: Kind[T], name: str, namespace: str = "") -> Object[T] | None:
        self.reads.add((kind.id, key := object_key(namespace, name)))
        return self._objects(kind.id).get(key)

    def all(self, kind: Kind[T]) -> list[Object[T]]:
        self.reads.add((kind.id, ""))
        return sorted(self._objects(kind.id).values(), key=lambda each: each.key)

    def jobs(self, name: str, namespace: str, kind: str = "") -> list[Object[Any]]:
        """For a `Translator`: list the jobs with this name, of any kind that can end or of the one that is named."""
        kinds = (each for each in self._job_kinds if not (each.apart or each.part or each.placeholder))
        meant = (each.kind for each in kinds if kind.lower() in ("", each.name.lower()))
        return [found for each in meant if (found := self.get(each, name, namespace))]

    def controlled(self, kind: Kind[T], uid: str) -> list[Object[T]]:
        """List the objects of a `placeholder` kind whose controller has this uid. Other kinds have no such index."""
        self.reads.add((index := controlled_index(kind.id, uid), ""))
        return sorted(self._objects(index).values(), key=lambda each: each.key)

    def counted(self, quota: Resources) -> Resources:
        """For a `QueueForest`: put each DeviceClass that a quota names under the resource that its devices count as."""
        return self._counted(quota)


@dataclass(frozen=True)
class Translator:
    """Resolves a job's settings: it is given the job and its `Terms` so far, and returns those, changed or not.

    The job has its owners' labels and annotations, under its own. Its `owners` are what stands for it in the cluster:
    its object, or else its pods, whose scheduling gates are then in `extra["gates"]`.

    Attributes:
        label: The label of the jobs that it admits. Without one, other schedulers' pods are not traced to their jobs.
    """

    translate: Callable[[Object[Any], Terms, Lookup], Terms]
    _: KW_ONLY
    label: str = ""


class Phase(enum.Enum):
    """How far a job's admission has come."""

    FREE = enum.auto()
    """It needs no admission."""
    WAITING = enum.auto()
    ADMITTED = enum.auto()
    """It holds quota. It starts unless its `AdmissionStatus` still `awaits_checks`."""
    STOPPING = enum.auto()
    """It is not admitted, and has yet to be suspended or to lose its pods."""
    FINISHED = enum.auto()


@dataclass(frozen=True, kw_only=True, slots=True)
class JobInfo:
    """A job with its settings and its admission, as projectors see it.

    Attributes:
        source: The job's object, as translators were given it.
        quota: What one pod of each role costs in quota.
        cause: Why it waits for admission, once it has been tried.
        time: The time of the state.
        growth: Why the further pods of an elastic job wait, if it has outgrown its admission.
    """

    source: Object[Any]
    job: Job
    terms: Terms
    phase: Phase
    admission_status: AdmissionStatus | None
    quota: Mapping[str, Resources]
    cause: Cause | None
    time: float
    growth: Cause | None = None


@dataclass(frozen=True, kw_only=True)
class Companion:
    """The write that brings a job's mirror object up to date, such as a Kueue Workload. That is in the job's namespace.

    Attributes:
        body: The object, or a merge patch if it exists. A function is given each role's pod template, as the cluster
            has it.
        stamp: Identifies the body, so that the same one is not sent twice.
        revise: For a status that others write too. It is given the status as the API server has it just then, and
            returns the one to write. `status` must be what it makes of the watched one.
        revise_spec: For a change that a merge patch cannot make. It is given the spec as the API server has it, and
            returns the one to write. `stamp` identifies it.
        final: False where more must be written once this has been.
        delete: The object is to be deleted instead.
        not_before: Nothing is written until this time, when the projector is asked again.
        attachments: Objects that it refers to and that are not watched. They are deleted with it, and made anew just
            before it is created. One whose body is empty is left out.
        related: Further objects of the job, which are written after this one.
    """

    kind: Kind[Any]
    name: str
    exists: bool
    body: Manifest | Callable[[Mapping[str, Manifest]], Manifest] | None = None
    stamp: str = ""
    status: Manifest | None = None
    revise: Callable[[Manifest], Manifest] | None = None
    revise_spec: Callable[[Manifest], Manifest] | None = None
    final: bool = True
    delete: bool = False
    not_before: float = 0.0
    attachments: "tuple[Companion, ...]" = ()
    related: "tuple[Companion, ...]" = ()


@dataclass(frozen=True)
class JobProjector:
    """Keeps a mirror object for each job that needs admission or is delegated. It is asked whenever such a job changes.

    A job is not unsuspended until these writes have succeeded.
    """

    project: Callable[[JobInfo, Lookup], Companion | None]
