"""Job kinds: how to read them, what to make of them, and what to write about them."""

import enum
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, TypeVar

from moorage.core.model.job import Exclusive, Job, Outcome
from moorage.core.model.meta import object_key
from moorage.core.model.objects import Kind, Object
from moorage.core.model.pod import Cause, Pod
from moorage.core.model.resources import Resources
from moorage.core.model.tenure import Grant, Tenure
from moorage.core.model.terms import Terms

T = TypeVar("T")

# An object as JSON has it, and a place in one.
Manifest = Mapping[str, Any]
Path = tuple[str | int, ...]


@dataclass(frozen=True, kw_only=True)
class RoleSpec:
    """The pods of a job that come from one template."""

    name: str
    template: Manifest
    # Where the job has the template's pod spec, so that a node selector and a scheduler name can be written there.
    path: Path = ()
    # Labels that tell its pods. A pod is of the first role that has one of its labels, or none at all.
    labels: Mapping[str, str] = field(default_factory=dict)
    # How many run at once; how many of those are still needed; and how many must start together. None means `count`.
    count: int = 1
    left: int | None = None
    minimum: int | None = None
    # Its pods are created only once the others run. Room for its minimum is held until then.
    later: bool = False
    # The roles that must have succeeded first. Those with the same ones are a gang of their own.
    after: tuple[str, ...] = ()
    # For simulations: how many must succeed in all, whether the job ends with them, and the label that numbers them.
    runs: int | None = None
    leads: bool = False
    index_label: str = ""
    # False if its operator would fail the job, or spend a retry, when one of these pods is evicted. The job is then
    # suspended instead, and so never loses such a pod alone.
    replaceable: bool = True
    # True if its operator cannot start the job again while one of these pods is still terminating, as when the new pod
    # would have its name. A job that was stopped is then resumed only once those have gone, even from a dead node.
    blocks_restart: bool = False
    # In a `start_only` job: how many must stay when some are preempted. None means its minimum.
    fewest: int | None = None
    # Set where its pods form groups that each have a topology domain to themselves.
    exclusive: Exclusive | None = None


@dataclass(frozen=True, kw_only=True)
class JobSpec:
    roles: Sequence[RoleSpec] = ()
    # How many pods must start together. None means the roles' minimums together.
    minimum: int | None = None
    # The PriorityClass of the whole job.
    priority_class: str = ""
    outcome: Outcome = ""
    # Its pods are ready, as far as its status says.
    ready: bool = False
    # Why it cannot be admitted on quota, if that is so.
    objection: str = ""
    # False where this one job could not be suspended, though its kind can.
    suspendable: bool = True
    # For simulations: how many parts it has.
    parts: int = 1
    # It needs its minimum only to start, and goes on below that. Its gang is then never released.
    start_only: bool = False
    # False if it would fail however it was stopped. It then counts as not preemptible.
    preemptible: bool = True
    # It would fail unless its pods have the condition DisruptionTarget by the time that it is suspended.
    needs_disruption_target: bool = False
    # For one that is not `suspendable`: the values that would make it so. They are set while it is requeued.
    to_suspend: Sequence[tuple[Path, Any]] = ()


@dataclass(frozen=True)
class JobKind:
    """A pod is a job's own if it descends from it by controller references, or else has its `label`.

    A job that another job controls is a part of that one.
    """

    kind: Kind[Any]
    # It may raise ValueError for a job that makes no sense.
    read: Callable[[Manifest], JobSpec]
    _: KW_ONLY
    # The pod label that names the job; and how to get the name, where that is not the label's value.
    label: str = ""
    name_of: Callable[[Pod], str] | None = None
    suspend: Path = ()
    # A number of seconds after which its operator fails it.
    deadline: Path = ()
    # A field of its status that must be cleared before its templates may change.
    latch: Path = ()
    # What it controls are workloads of their own, which only inherit its labels and annotations.
    apart: bool = False
    # Where it has the template of those, if they are jobs and not pods.
    child: Path = ()
    # A pod with one of these labels is a workload of its own, and starts even while the job is suspended or is being
    # deleted, as one that cleans up after the job must.
    standalone: Mapping[str, str] = field(default_factory=dict)
    # Each value of this pod label is a job of its own, with all the roles.
    part: str = ""
    # Returns a part's job, given the whole one's and the part's pods, which may be of an earlier revision.
    read_part: Callable[[Job, Sequence[Pod]], Job] | None = None
    # Its controller counts a deleted pod as failed only if that has this finalizer, so an eviction takes it off first.
    pod_finalizer: str = ""
    # Its roles are those of the job of this kind that has its name.
    through: Kind[Any] | None = None
    # The fields to set on admission, beside the roles' node selectors and tolerations.
    adjust: Callable[[Manifest, Sequence[Grant]], Iterable[tuple[Path, Any]]] | None = None
    # For simulations: the job that its operator makes of it, given the manifests of the kinds in `draws_on`.
    spawn: Callable[[Manifest, Sequence[Manifest]], Manifest] | None = None
    draws_on: tuple[str, ...] = ()
    # For simulations: what its operator's webhook makes of a new pod, given the job.
    mutate_pod: Callable[[Manifest, Pod], Pod] | None = None
    # What its jobs are called, where another kind has its name.
    title: str = ""
    # Its operator's pod webhook, and not a template, gives the pods that have its `label` their scheduler name.
    webhook_names_scheduler: bool = False

    @property
    def name(self) -> str:
        return self.title or self.kind.name


@dataclass(frozen=True, kw_only=True)
class PodJobKind:
    """Jobs that have no object but their pods. It is asked about the pods that are no `JobKind`'s, or are `apart`."""

    name: str
    # Only pods with this label are asked about. `name_of` names the pod's job, or returns an empty name.
    # Without them it has just the pods whose `Reading` names it, and `read` is given the eldest alone.
    label: str = ""
    name_of: Callable[[Pod], str] | None = None
    read: Callable[[Collection[Pod]], Job]
    # By default, it goes by the roles' labels.
    role_of: Callable[[Pod], str] | None = None


class Lookup:
    """Finds watched objects. Whatever was worked out with its help is worked out again when one of those changes."""

    def __init__(self, objects: Callable[[str], Mapping[str, Object[Any]]]) -> None:
        self._objects = objects
        self.reads: set[tuple[str, str]] = set()

    def get(self, kind: Kind[T], name: str, namespace: str = "") -> Object[T] | None:
        self.reads.add((kind.id, key := object_key(namespace, name)))
        return self._objects(kind.id).get(key)

    def all(self, kind: Kind[T]) -> list[Object[T]]:
        self.reads.add((kind.id, ""))
        return sorted(self._objects(kind.id).values(), key=lambda each: each.key)


@dataclass(frozen=True)
class Translator:
    """Returns a job's terms, changed or not.

    The job has the labels and annotations of its owners below its own. Its `owners` are what stands for it in the
    cluster: its object, or else its pods, whose scheduling gates are then in `extra["gates"]`.
    """

    translate: Callable[[Object[Any], Terms, Lookup], Terms]
    _: KW_ONLY
    # The label of the jobs that it admits. Without one, other schedulers' pods are not traced to their jobs.
    label: str = ""


class Phase(enum.Enum):
    FREE = enum.auto()
    """It needs no admission."""
    WAITING = enum.auto()
    ADMITTED = enum.auto()
    STOPPING = enum.auto()
    """It is not admitted, and has yet to be suspended or to lose its pods."""
    FINISHED = enum.auto()


@dataclass(frozen=True, kw_only=True, slots=True)
class JobInfo:
    # As translators were given it.
    source: Object[Any]
    job: Job
    terms: Terms
    phase: Phase
    tenure: Tenure | None
    # What one pod of each role costs in quota.
    quota: Mapping[str, Resources]
    # Why it waits for admission, once it has been tried.
    cause: Cause | None
    # The time of the state.
    time: float


@dataclass(frozen=True, kw_only=True)
class Companion:
    """What must be written for an object that mirrors a job to be up to date. It is in the job's namespace."""

    kind: Kind[Any]
    name: str
    exists: bool
    # The object, or a merge patch if it exists. A function is given each role's pod template, as the cluster has it.
    body: Manifest | Callable[[Mapping[str, Manifest]], Manifest] | None = None
    # Tells one body from another, so that none is sent twice.
    stamp: str = ""
    status: Manifest | None = None
    # False where more must be written once this has been.
    final: bool = True


@dataclass(frozen=True)
class JobProjector:
    """It is asked whenever a job that needs admission, or is delegated, changes. None resumes before its writes."""

    project: Callable[[JobInfo, Lookup], Companion | None]
