"""What scheduling needs to know of a job, whatever its kind."""

from collections.abc import Mapping
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from moorage.core.model.base import NOTHING, Value, seal
from moorage.core.model.meta import Path
from moorage.core.model.pod import AffinityTerm, Pod
from moorage.core.model.selectors import Requirement, Selector

# Our annotations on jobs, by which a controller that has lost its log can finish what it began.
UNDO = "moorage.dev/undo"
REQUEUED = "moorage.dev/requeued"
ENDED = "moorage.dev/ended"
# Beside ENDED while the job's pods stop, and it has yet to be failed or suspended.
ENDING = "moorage.dev/ending"
# The fields that had to change for a job to be requeued, with their former values.
RESTORE = "moorage.dev/restore"
# Our annotations on pods: the finalizer that was taken off for an eviction, and a gang's minimum when it was bound.
UNTRACKED = "moorage.dev/untracked"
GANG_MINIMUM = "moorage.dev/gang-minimum"
# Who submitted a job or a pod. The webhook sets it.
USER = "moorage.dev/user"
# On a job that `moorage release` has handed back. From then on, only its owner suspends it.
RELEASED = "moorage.dev/released"

_OF_A_TEMPLATE = (
    *("namespace", "labels", "annotations", "scheduler", "priority", "requests", "tolerations", "node_terms"),
    *("node_preferences", "affinity", "spread", "host_ports", "never_preempts", "node_features"),
)

Outcome = Literal["", "Succeeded", "Failed"]


class Exclusive(Value, frozen=True, kw_only=True):
    """A role's division into groups of equal size, each of which must have a topology domain to itself."""

    # The node label whose values are the domains.
    topology_key: str
    # The pod label that names a pod's group, and its value for each group.
    label: str
    groups: tuple[str, ...]

    def confine(self, pod: Pod, group: str) -> Pod:
        """Return the pod as a member of this group: drawn to the group's other pods, and kept from other groups'."""
        own = Selector((Requirement(self.label, "In", (group,)),))
        others = Selector((Requirement(self.label, "Exists"), Requirement(self.label, "NotIn", (group,))))
        terms = (
            AffinityTerm(topology_key=self.topology_key, selector=selector, namespace_selector=Selector(), anti=anti)
            for selector, anti in ((own, False), (others, True))
        )
        return replace(pod, labels={**pod.labels, self.label: group}, affinity=(*pod.affinity, *terms))


class Role(Value, frozen=True, kw_only=True):
    """The pods of a job that come from one template: a decoded `RoleSpec`, which describes the fields that both have.

    Attributes:
        sizing: The template's resources by container, and its runtime class, to which a cluster's defaults apply.
        claims: The PersistentVolumeClaims that the template names.
    """

    name: str
    template: Pod
    count: int = 1
    left: int = 1
    minimum: int = 1
    labels: Mapping[str, str] = NOTHING
    later: bool = False
    after: tuple[str, ...] = ()
    priority_class: str = ""
    sizing: Mapping[str, Any] = NOTHING
    claims: tuple[str, ...] = ()
    replaceable: bool = True
    blocks_restart: bool = False
    fewest: int | None = None
    exclusive: Exclusive | None = None

    def __post_init__(self) -> None:
        seal(self, "labels", "sizing")

    def slot(self, group: str) -> str:
        """Name the set that its pods are counted in: the role, or one of its exclusive groups."""
        return f"{self.name}#{group}" if self.exclusive and group else self.name

    @classmethod
    def like(
        cls,
        pod: Pod,
        name: str,
        count: int,
        *,
        left: int | None = None,
        minimum: int | None = None,
        labels: Mapping[str, str] = NOTHING,
    ) -> "Role":
        """Return a role of so many pods like this one."""
        template = Pod(name=name, **{field: getattr(pod, field) for field in _OF_A_TEMPLATE})
        if pod.problem:
            # They may be what is past the limits, and each pod that is expected would have them.
            template = replace(template, labels=NOTHING)
        left, minimum = (count if each is None else each for each in (left, minimum))
        return cls(name=name, template=template, count=count, left=left, minimum=minimum, labels=labels)


class Indexes(Value, frozen=True, kw_only=True):
    """How far each pod of an Indexed Job has come, so that another job can wait for just some of them.

    Attributes:
        label: The pod label that has the index.
        count: How many indexes there are.
        succeeded, failed: Rising ranges, each as its first index and the one after its last.
        all_started: Every index runs or has ended.
    """

    label: str
    count: int
    succeeded: tuple[tuple[int, int], ...] = ()
    failed: tuple[tuple[int, int], ...] = ()
    all_started: bool = False


class Job(Value, frozen=True, kw_only=True):
    """A job's roles and status: a decoded `JobSpec`, which describes the fields that both have.

    Attributes:
        edited: The `grants_digest` of the admission whose changes its object has, if it has any.
        requeueable: It is not `suspendable` as it is, but can be made so for an eviction.
        presumed: A forecast has ended it, so its real `outcome` may be either.
    """

    roles: tuple[Role, ...] = ()
    minimum: int | None = None
    priority_class: str = ""
    outcome: Outcome = ""
    ready: bool = False
    objection: str = ""
    suspendable: bool = False
    suspended: bool = False
    edited: str = ""
    start_only: bool = False
    preemptible: bool = True
    needs_disruption_target: bool = False
    requeueable: bool = False
    scaled_in: str = ""
    apart: bool = False
    presumed: bool = False
    indexes: Indexes | None = None

    @property
    def is_gang(self) -> bool:
        return self.minimum != 1 or any(role.minimum for role in self.roles)

    def role_of(self, pod: Pod) -> str:
        """Name the pod's role by its labels, or return an empty name."""
        own = pod.labels.items()
        matching = (role.name for role in self.roles if not role.labels or not own.isdisjoint(role.labels.items()))
        return next(matching, "")


class Undo(msgspec.Struct):
    """The annotation `UNDO`, which says what an admission changed in a job.

    Attributes:
        grants: The `grants_digest` of that admission.
        fields: Each field's path, its value before, and the number that it was set to, if it was set to one.
    """

    grants: str
    fields: list[tuple[Path, Any, int | None]]
