"""A PodGroup's subgroups as pod sets, and its topology constraints and a job's segments as a topology."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from moorage.core.api import (
    AffinityTerm,
    Lookup,
    Membership,
    Object,
    Pod,
    PodSet,
    PodSetGroup,
    Reading,
    Requirement,
    Selector,
    Slice,
    Topology,
    within_levels,
)
from moorage.integrations.kai import keys
from moorage.integrations.kai.objects import TOPOLOGY, Constraint, GroupSpec, SubGroup
from moorage.integrations.shared.schema import whole_number

GROUP = "KaiGroup"

# The pod set round all the subgroups, where only some are needed. No subgroup's name has a space.
_ALL = "its subgroups"
_SEGMENT_SIZE = "kai.scheduler/segment-size"
_SEGMENT_LEVELS = tuple(f"kai.scheduler/segment-topology-{each}-placement" for each in ("required", "preferred"))
# The planner alone sees it.
_SEGMENT = "kai.scheduler/segment"
_RANK = "training.kubeflow.org/replica-index"


def membership_in(name: str, spec: GroupSpec, subgroup: str) -> Membership:
    """Return the membership of a pod that names this subgroup of this PodGroup."""
    if not spec.sub_groups:
        return Membership(kind=GROUP, name=name, minimum=max(spec.min_member, 1))
    every = spec.parents_first()
    parents = {each.parent for each in every.values()}
    if subgroup not in every or subgroup in parents:
        raise ValueError(f"its label {keys.SUBGROUP} must name a subgroup of PodGroup {name} that has none below it")
    sets = [] if spec.min_sub_group is None else [PodSet(_ALL, 0, least_sets=spec.min_sub_group)]
    top = _ALL if sets else ""
    for each in every.values():
        minimum = 0 if each.name in parents else each.min_member
        sets.append(PodSet(each.name, minimum, each.parent or top, each.min_sub_group))
    return Membership(kind=GROUP, name=name, minimum=max(_fewest(sets), 1), pod_sets=tuple(sets), pod_set=subgroup)


def _fewest(sets: Sequence[PodSet]) -> int:
    """Return the fewest pods that could make up the minimum of these sets, each of which is after its parent."""
    below = defaultdict[str, list[int]](list)
    for each in reversed(sets):
        below[each.parent].append(each.minimum + sum(sorted(below[each.name])[: each.least_sets]))
    return sum(below[""])


def topology_of(spec: GroupSpec, lookup: Lookup) -> Topology | None:
    """Return the topology of the whole group, with those of its subgroups within it."""
    below = defaultdict[str, list[PodSetGroup]](list)
    subgroups: list[SubGroup] = list(spec.parents_first().values())
    for each in reversed(subgroups):
        inner = below[each.name]
        if own := _constrained(each.topology_constraint, lookup):
            inner = [PodSetGroup((each.name,), replace(own, groups=tuple(inner)))]
        below[each.parent or ""][:0] = inner
    whole = _constrained(spec.topology_constraint, lookup)
    return replace(whole or Topology(), groups=tuple(below[""])) if below[""] else whole


def _constrained(asked: Constraint | None, lookup: Lookup) -> Topology | None:
    if asked is None or not (asked.topology and (asked.required_topology_level or asked.preferred_topology_level)):
        return None
    if (found := lookup.get(TOPOLOGY, asked.topology)) is None or found.body is None:
        raise ValueError(f"there is no Topology {asked.topology[:253]}")
    levels = found.body.spec.levels
    labels = {each.alias: each.node_label for each in levels} | {each.node_label: each.node_label for each in levels}
    named = (asked.required_topology_level, asked.preferred_topology_level)
    if unknown := [level for level in named if level and level not in labels]:
        raise ValueError(f"Topology {found.name} has no level {unknown[0][:253]}")
    required, preferred = ((labels[level],) if level else () for level in named)
    return within_levels(Topology(required, preferred), tuple(each.node_label for each in levels))


def with_segments(reading: Reading, pod: Pod, owners: Sequence[Object[Any]], lookup: Lookup) -> Reading:
    """Add the segments of a PyTorchJob: runs of so many workers, by rank, that each share a topology domain.

    A slice is always required, so a preferred level is the workers' affinity to the others of their segment.
    """
    owner = owners[-1] if owners else None
    roles = owner.job.roles if owner and owner.job else ()
    workers = next((role for role in roles if role.name == "worker"), None)
    given = {**(owner.annotations if owner else {}), **(workers.template if workers else pod).annotations}
    required, preferred = (given.get(key, "") for key in _SEGMENT_LEVELS)
    if not (required or preferred):
        return reading
    if not (owner and owner.job and workers and owner.kind == "PyTorchJob.kubeflow.org"):
        raise ValueError("without a PodGroup from KAI's pod grouper, only the workers of a PyTorchJob have segments")
    if (size := whole_number(given.get(_SEGMENT_SIZE), 0)) < 1:
        raise ValueError(f"its segments need the annotation {_SEGMENT_SIZE}, with a number of pods")
    if (asked := _constrained(Constraint(given.get(keys.TOPOLOGY, ""), required, preferred), lookup)) is None:
        raise ValueError(f"its segments need the annotation {keys.TOPOLOGY}")
    if asked.required:
        sliced = Topology(slices=(Slice(asked.required, size),))
        parts = {"groups": (PodSetGroup((workers.name,), sliced),)} if len(roles) > 1 else {"slices": sliced.slices}
        reading = replace(reading, topology=replace(reading.topology or Topology(), **parts))
    if not (asked.preferred and owner.job.role_of(pod) == workers.name):
        return reading
    segment = f"{owner.name}/{whole_number(pod.labels.get(_RANK), 0) // size}"
    return replace(reading, labels={_SEGMENT: segment}, affinity=tuple(_drawn_to(segment, pod, asked.preferred)))


def _drawn_to(segment: str, pod: Pod, levels: Sequence[str]) -> Iterator[AffinityTerm]:
    selector = Selector((Requirement(_SEGMENT, "In", (segment,)),))
    for level in levels:
        yield AffinityTerm(topology_key=level, selector=selector, namespaces=(pod.namespace,), weight=100)
