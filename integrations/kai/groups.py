"""A pod's queue, priority and topology, by its PodGroup or else as the pod grouper would have made one."""

from collections.abc import Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from moorage.core.api import (
    INVALID_WORKLOAD,
    AffinityTerm,
    Cause,
    Conduct,
    Lookup,
    Membership,
    Object,
    Pod,
    PodSet,
    Reading,
    Requirement,
    Selector,
    Topology,
    View,
    within_levels,
)
from moorage.integrations.jobs import ray
from moorage.integrations.kai import keys
from moorage.integrations.kai.objects import POD_GROUP, TOPOLOGY, Constraint, GroupSpec, SubGroup
from moorage.integrations.shared.policies import default_priority, priority_of
from moorage.integrations.shared.schema import whole_number

GROUP = "KaiGroup"

# Its chart installs these, and they may have gone with it.
_CLASSES = {"train": 50, "build-preemptible": 75, "build": 100, "inference": 125}
_NON_PREEMPTIBLE_FROM = 100
_PREFIX = "kai.scheduler/"
_SEGMENTS = f"{_PREFIX}segment-topology-required-placement"
_REVISION, _MIN_SCALE = "serving.knative.dev/revision", "autoscaling.knative.dev/min-scale"
# The planner alone sees it.
_OF_GROUP = f"{_PREFIX}pod-group"


def read(pod: Pod, owners: Sequence[Object[Any]], lookup: Lookup, conduct: Conduct) -> Reading:
    """Read a KAI pod. `owners` are the jobs that it descends from, the nearest first."""
    name = pod.annotations.get(keys.GROUP_NAME, "")
    found = lookup.get(POD_GROUP, name, pod.namespace) if name else None
    spec = found.body.spec if found and found.body else _implied(pod, owners, lookup)
    priority, preemptible = priority_and_preemptibility(spec, lookup)
    reading = Reading(
        queue=keys.ours(spec.queue or "default-queue"),
        priority=priority,
        conduct=conduct if preemptible else replace(conduct, moves=0),
        preemptible=preemptible,
        precedence=whole_number(pod.labels.get(f"{_PREFIX}task-priority"), 0),
    )
    try:
        if found and found.problem:
            raise ValueError(f"PodGroup {found.key} cannot be read: {found.problem}")
        if any(_SEGMENTS in each.annotations for each in (pod, *owners[-1:])) and not found:
            raise ValueError(f"{_SEGMENTS} is not implemented")
        reading = replace(reading, topology=_topology(spec.topology_constraint, lookup))
        if found:
            reading = _in_group(reading, pod, name, spec, lookup)
            return replace(reading, group=reading.group and replace(reading.group, created=found.created))
    except ValueError as error:
        invalid = Cause(INVALID_WORKLOAD, str(error))
        return replace(reading, obstacle=invalid, group=Membership(kind="pod", name=pod.name))
    if name and not pod.owners:
        missing = Cause("WaitingForGang", f"there is no PodGroup {pod.namespace}/{name[:253]}")
        return replace(reading, obstacle=missing, group=Membership(kind=GROUP, name=name))
    if _REVISION in pod.labels and (least := whole_number(pod.annotations.get(_MIN_SCALE), 1)) > 1:
        return replace(reading, group=Membership(kind="Revision", name=pod.labels[_REVISION], minimum=least))
    return reading


def priority_and_preemptibility(spec: GroupSpec, lookup: Lookup | View) -> tuple[int, bool]:
    """Return its priority, and whether it is preemptible."""
    priority = _class(spec.priority_class_name, lookup)
    priority = default_priority(lookup) if priority is None else priority
    priority = _CLASSES["train"] if priority is None else priority
    said = {"preemptible": True, "non-preemptible": False}
    return priority, said.get(spec.preemptibility, priority < _NON_PREEMPTIBLE_FROM)


def _class(name: str, lookup: Lookup | View) -> int | None:
    return _CLASSES.get(name) if (priority := priority_of(name, lookup)) is None else priority


def _implied(pod: Pod, owners: Sequence[Object[Any]], lookup: Lookup) -> GroupSpec:
    """Return the PodGroup spec that KAI's grouper would write. The minimum is left to the job's kind."""
    keyed: list[Object[Any] | Pod] = [*owners[-1:], pod]

    def labels(key: str) -> list[str]:
        return [each.labels[key] for each in keyed if each.labels.get(key)]

    project = [f"{name}-{pool}" if (pool := pod.labels.get(keys.NODE_POOL)) else name for name in labels("project")]
    named = [*labels(ray.PRIORITY_CLASS), *labels(keys.PRIORITY_CLASS), pod.priority_class]
    asked = next(filter(None, named), "")
    said = (each for each in labels(keys.PREEMPTIBILITY) if each in ("preemptible", "non-preemptible"))
    placement = ("topology", "topology-required-placement", "topology-preferred-placement")
    return GroupSpec(
        queue=next(iter([*labels(keys.QUEUE), *project]), ""),
        priority_class_name=_usual_class(pod, owners) if _class(asked, lookup) is None else asked,
        preemptibility=next(said, ""),
        topology_constraint=Constraint(*(keyed[0].annotations.get(_PREFIX + name, "") for name in placement)),
    )


def _usual_class(pod: Pod, owners: Sequence[Object[Any]]) -> str:
    if owners and (above := owners[-1].controller) and above.kind == "Notebook":
        return "build"
    return "inference" if _REVISION in pod.labels or (owners and owners[-1].kind == "Deployment.apps") else "train"


def _topology(asked: Constraint | None, lookup: Lookup) -> Topology | None:
    if asked is None or not (asked.topology and (asked.required_topology_level or asked.preferred_topology_level)):
        return None
    if (found := lookup.get(TOPOLOGY, asked.topology)) is None or found.body is None:
        raise ValueError(f"there is no Topology {asked.topology[:253]}")
    levels = tuple(level.node_label for level in found.body.spec.levels)
    named = (asked.required_topology_level, asked.preferred_topology_level)
    if unknown := [level for level in named if level and level not in levels]:
        raise ValueError(f"Topology {found.name} has no level {unknown[0][:253]}")
    required, preferred = ((level,) if level else () for level in named)
    return within_levels(Topology(required, preferred), levels)


def _in_group(reading: Reading, pod: Pod, name: str, spec: GroupSpec, lookup: Lookup) -> Reading:
    if not spec.sub_groups:
        return replace(reading, group=Membership(kind=GROUP, name=name, minimum=max(spec.min_member, 1)))
    every, own = spec.parents_first(), pod.labels.get(keys.SUBGROUP, "")
    parents = {each.parent for each in every.values()}
    if own not in every or own in parents:
        raise ValueError(f"its label {keys.SUBGROUP} must name a subgroup of PodGroup {name} that has none below it")
    sets = tuple(
        PodSet(each.name, 0 if each.name in parents else each.min_member, each.parent or "") for each in every.values()
    )
    minimum = max(sum(each.minimum for each in sets), 1)
    group = Membership(kind=GROUP, name=name, minimum=minimum, pod_sets=sets, pod_set=own)
    ancestry = [every[own]]
    while ancestry[-1].parent:
        ancestry.append(every[ancestry[-1].parent])
    terms = tuple(term for each in ancestry for term in _affinity_within(each, name, pod.namespace, lookup))
    labels = {f"{_OF_GROUP}/{each.name}": name for each in ancestry} if terms else {}
    return replace(reading, group=group, labels=labels, affinity=terms)


def _affinity_within(subgroup: SubGroup, group: str, namespace: str, lookup: Lookup) -> Iterator[AffinityTerm]:
    """Express a subgroup's topology as its pods' affinity to each other, since a workload has only one topology."""
    topology = _topology(subgroup.topology_constraint, lookup) or Topology()
    selector = Selector((Requirement(f"{_OF_GROUP}/{subgroup.name}", "In", (group,)),))
    for levels, weight in ((topology.required, None), (topology.preferred, 100)):
        for level in levels:
            yield AffinityTerm(topology_key=level, selector=selector, namespaces=(namespace,), weight=weight)
