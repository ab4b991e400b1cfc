"""Kubernetes' own gang API: the PodGroup of 1.36 and later, and the groups of 1.35's Workload.

Each release has changed it, so one schema covers every version, and the watch takes the newest that is served.
"""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

import msgspec

from moorage.core.api import (
    INVALID_WORKLOAD,
    WAITING_FOR_OWNER,
    Cause,
    Kind,
    Lookup,
    Membership,
    Object,
    Pod,
    SchedulingGroup,
    Topology,
)
from moorage.integrations.shared.policies import priority_of
from moorage.integrations.shared.schema import Loose

GROUP = "SchedulingGroup"
_API = "scheduling.k8s.io"
V1ALPHA2 = f"{_API}/v1alpha2"
_NEWEST, _OLDER = f"{_API}/v1beta1", (f"{_API}/v1alpha3", V1ALPHA2)
# These only say where a group came from.
_WITHOUT_EFFECT = ("spec.workloadRef", "spec.podGroupTemplateRef")


class _Gang(Loose, frozen=True):
    min_count: Annotated[int, msgspec.Meta(ge=1, lt=2**31)]


class _Policy(Loose, frozen=True):
    gang: _Gang | None = None

    @property
    def minimum(self) -> int:
        return self.gang.min_count if self.gang else 1


class _Key(Loose, frozen=True):
    key: str


class _Constraints(Loose, frozen=True):
    topology: tuple[_Key, ...] | None = None


class _Mode(Loose, frozen=True):
    all: Loose | None = None


class _Spec(Loose, frozen=True):
    scheduling_policy: _Policy = _Policy()
    scheduling_constraints: _Constraints | None = None
    # A word in v1alpha2, and an object since.
    disruption_mode: Literal["Pod", "PodGroup"] | _Mode | None = None
    priority_class_name: str = ""
    priority: Annotated[int, msgspec.Meta(ge=-(2**31), lt=2**31)] | None = None
    preemption_policy: Literal["PreemptLowerPriority", "Never"] | None = None

    @property
    def is_disrupted_whole(self) -> bool:
        mode = self.disruption_mode
        return mode.all is not None if isinstance(mode, _Mode) else mode == "PodGroup"


class _Status(Loose, frozen=True):
    conditions: tuple[dict[str, Any], ...] = ()


class PodGroup(Loose, frozen=True):
    spec: _Spec = _Spec()
    status: _Status = _Status()


class _Listed(Loose, frozen=True):
    name: str
    policy: _Policy = _Policy()


class _WorkloadSpec(Loose, frozen=True):
    pod_groups: tuple[_Listed, ...] = ()


class Workload(Loose, frozen=True):
    """Only v1alpha1 has groups in it. Later versions have templates, from which controllers make PodGroups."""

    spec: _WorkloadSpec = _WorkloadSpec()


def _remarks(found: Object[PodGroup]) -> Iterator[str]:
    # A controller may have copied its job's keys, which count there.
    for key in sorted({*found.labels, *found.annotations}) if not found.owners else ():
        if key.startswith("moorage.dev/") and not key.startswith("moorage.dev/simulate-"):
            yield f"{key} has no effect on a PodGroup; give it to the pods or their job"


POD_GROUP = Kind(
    _NEWEST,
    "PodGroup",
    "podgroups",
    schema=PodGroup,
    optional=True,
    remarks=_remarks,
    other_versions=_OLDER,
    exhaustive=True,
    unreported=_WITHOUT_EFFECT,
)
WORKLOAD = Kind(
    f"{_API}/v1alpha1",
    "Workload",
    "workloads",
    schema=Workload,
    optional=True,
    bare=True,
    other_versions=(_NEWEST, *_OLDER),
)


def read(pod: Pod, lookup: Lookup) -> SchedulingGroup:
    """Return the terms of the group that the pod names. As under kube-scheduler, it waits until that exists."""
    name, *within = pod.scheduling_group.split("/")
    kind: Kind[Any] = WORKLOAD if within else POD_GROUP
    group = Membership(kind=GROUP, name=pod.scheduling_group.rstrip("/").replace("/", ":"))
    found, title = lookup.get(kind, name, pod.namespace), f"{kind.name} {pod.namespace}/{name}"
    if found is None:
        return _held_back(group, WAITING_FOR_OWNER, f"its {title} of {_API} is gone or has not been seen yet")
    if found.body is None:
        return _held_back(group, INVALID_WORKLOAD, f"its {title} cannot be read: {found.problem}")
    if not within:
        return _of_pod_group(pod, found.body.spec, group, lookup)
    if (listed := next((each for each in found.body.spec.pod_groups if each.name == within[0]), None)) is None:
        return _held_back(group, INVALID_WORKLOAD, f"its {title} has no group {within[0]}")
    return SchedulingGroup(membership=msgspec.structs.replace(group, minimum=listed.policy.minimum))


def _of_pod_group(pod: Pod, spec: _Spec, group: Membership, lookup: Lookup) -> SchedulingGroup:
    priority = None
    if name := spec.priority_class_name:
        # The API server fills the number in, and a simulation does not.
        if (priority := priority_of(name, lookup) if spec.priority is None else spec.priority) is None:
            return _held_back(group, INVALID_WORKLOAD, f"there is no PriorityClass {name}")
        # A ResourceQuota can restrict a class for pods but not for groups. kube-scheduler refuses such a pod too.
        if priority > pod.priority:
            message = f"pod {pod.name} has a lower priority than its PodGroup: give it priorityClassName {name} too"
            return _held_back(group, INVALID_WORKLOAD, message)
    keys = tuple(each.key for each in spec.scheduling_constraints.topology or ()) if spec.scheduling_constraints else ()
    group = msgspec.structs.replace(
        group,
        minimum=spec.scheduling_policy.minimum,
        topology=Topology(keys) if keys else None,
        replaceable=not spec.is_disrupted_whole,
    )
    return SchedulingGroup(membership=group, priority=priority, never_preempts=spec.preemption_policy == "Never")


def _held_back(group: Membership, reason: str, message: str) -> SchedulingGroup:
    return SchedulingGroup(membership=msgspec.structs.replace(group, obstacle=Cause(reason, message)))
