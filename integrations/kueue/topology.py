"""The topology that a job's pod templates ask for with Kueue's annotations."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Annotated, Any

import msgspec

from moorage.core.api import Grant, Job, Object, PodSetGroup, RankKeys, Role, Slice, Terms, Topology
from moorage.integrations.kueue.keys import GROUP, POD_SET, WORKLOAD_NAME, is_elastic

_PREFIX = f"{GROUP}/podset-"
REQUIRED, PREFERRED = f"{_PREFIX}required-topology", f"{_PREFIX}preferred-topology"
_UNCONSTRAINED = f"{GROUP}/podset-unconstrained-topology"
_GROUP_NAME = f"{_PREFIX}group-name"
_LEADER_WORKER_SET = "LeaderWorkerSet.leaderworkerset.x-k8s.io"
_SLICE_LEVEL, _SLICE_SIZE = f"{_PREFIX}slice-required-topology", f"{_PREFIX}slice-size"
_SLICES = f"{_SLICE_LEVEL}-constraints"
# Its pods' scheduling gates cannot be set in the job.
_NOT_GATED = "SparkApplication.sparkoperator.k8s.io"


class _Constraint(msgspec.Struct, forbid_unknown_fields=True):
    topology: Annotated[str, msgspec.Meta(min_length=1, max_length=317)]
    size: Annotated[int, msgspec.Meta(ge=1, lt=2**31)]


_Constraints = Annotated[list[_Constraint], msgspec.Meta(min_length=1, max_length=3)]


def topology_of(source: Object[Any], job: Job) -> Topology | None:
    """Return a domain for each role that asks for one, or for each group of them, or None if no role does."""
    if not any(key.startswith(_PREFIX) for role in job.roles for key in role.template.annotations):
        return None
    groups: dict[object, list[Role]] = {}
    for role in job.roles:
        asked = role.template.annotations
        if (slices := _slices(asked)) and not assigned_roles(source, job):
            is_exclusive = any(each.exclusive for each in job.roles)
            job_sort = "an elastic job" if is_elastic(source) else f"a {source.kind.partition('.')[0]}"
            what = "an exclusive topology" if is_exclusive else job_sort
            raise ValueError(f"{_SLICE_LEVEL} is not supported with {what}")
        # To Kueue, a leader that has no template of its own is one of the workers.
        is_in_a_set = source.kind == _LEADER_WORKER_SET
        if is_in_a_set and slices and role.name == "leader" and slices[0].size > 1:
            raise ValueError("a LeaderWorkerSet's slices are of its workers, so it needs a leaderTemplate without any")
        alone = (asked.get(REQUIRED), asked.get(PREFERRED), slices) if is_in_a_set else (role.name,)
        groups.setdefault(asked.get(_GROUP_NAME, "").strip() or alone, []).append(role)
    found = tuple(filter(None, map(_group_of, groups.values())))
    return Topology(groups=found) if found else None


def assigned_roles(source: Object[Any], job: Job) -> tuple[str, ...]:
    """Name the roles whose pods we can give their domains. With an exclusive topology, the operator does that.

    An assignment has a place for each pod, so an elastic job has none.
    """
    if source.kind == _NOT_GATED or is_elastic(source) or any(role.exclusive for role in job.roles):
        return ()
    return tuple(role.name for role in job.roles)


def rank_keys(source: Object[Any]) -> RankKeys:
    """A group of pods may name the label that has their indexes."""
    index = f"{GROUP}/pod-group-pod-index"
    return RankKeys(source.annotations.get(f"{index}-label") or index, f"{GROUP}/pod-index-offset")


def lacks_its_domain(terms: Terms) -> bool:
    """Say whether the recorded admission has a role that asks for a domain, and has no assignment to tell which."""
    asked, recorded = terms.topology, terms.recorded
    if not (asked and recorded) or recorded.stop:
        return False
    return any(asked.of_set(grant.role) and not (grant.topology or grant.awaits_domain) for grant in recorded.grants)


def gate_marks(job: Job, workload: str) -> tuple[Grant, ...]:
    """Return what a real Kueue finds gated pods by, so that after a migration it ungates a job's later ones."""
    marks = []
    for role in job.roles:
        asks = not role.template.annotations.keys().isdisjoint(
            (REQUIRED, PREFERRED, _SLICE_LEVEL, _SLICES, _UNCONSTRAINED)
        )
        annotations = {WORKLOAD_NAME: workload} if asks else {WORKLOAD_NAME: workload, _UNCONSTRAINED: "true"}
        marks.append(Grant(role=role.name, count=0, labels={POD_SET: role.name}, annotations=annotations))
    return tuple(marks)


def _slices(asked: Mapping[str, str]) -> tuple[Slice, ...]:
    if _SLICES in asked:
        if _SLICE_LEVEL in asked or _SLICE_SIZE in asked:
            raise ValueError(f"{_SLICES} cannot go with {_SLICE_LEVEL} or {_SLICE_SIZE}")
        try:
            constraints: list[_Constraint] = msgspec.json.decode(asked[_SLICES], type=_Constraints)
        except msgspec.DecodeError as error:
            raise ValueError(f"{_SLICES} cannot be read: {error}") from None
        return tuple(Slice((each.topology,), each.size) for each in constraints)
    if _SLICE_LEVEL not in asked and _SLICE_SIZE not in asked:
        return ()
    size = asked.get(_SLICE_SIZE, "").strip()
    if _SLICE_LEVEL not in asked or not re.fullmatch("[1-9][0-9]{0,8}", size):
        raise ValueError(f"slices need both {_SLICE_LEVEL} and a number of pods in {_SLICE_SIZE}")
    return (Slice((asked[_SLICE_LEVEL].strip(),), int(size)),)


def topology_request(asked: Mapping[str, str]) -> dict[str, Any]:
    """Return a Workload's `topologyRequest` for a template with these annotations."""
    fields = (("required", REQUIRED), ("preferred", PREFERRED))
    request: dict[str, Any] = {field: asked[key].strip() for field, key in fields if key in asked}
    if not request and _UNCONSTRAINED in asked:
        request["unconstrained"] = asked[_UNCONSTRAINED].strip().lower() in ("1", "t", "true")
    if request and _GROUP_NAME in asked:
        request["podSetGroupName"] = asked[_GROUP_NAME].strip()
    with suppress(ValueError):
        # The Workload of a job whose slices cannot be read is still written, to say so.
        slices = [{"topology": each.labels[0], "size": each.size} for each in _slices(asked)]
        if _SLICES in asked:
            request["podsetSliceRequiredTopologyConstraints"] = slices
        elif slices:
            request |= {"podSetSliceRequiredTopology": slices[0]["topology"], "podSetSliceSize": slices[0]["size"]}
    return request


def _group_of(roles: Sequence[Role]) -> PodSetGroup | None:
    asked = [role.template.annotations for role in roles]
    required, preferred = (
        tuple(dict.fromkeys(each[key].strip() for each in asked if key in each)) for key in (REQUIRED, PREFERRED)
    )
    slices = {_slices(each) for each in asked}
    if len(slices) > 1:
        raise ValueError(f"the roles of one {_GROUP_NAME} must have the same slices")
    topology = Topology(required, preferred, slices.pop())
    asks = topology != Topology() or any(_UNCONSTRAINED in each for each in asked)
    return PodSetGroup(tuple(role.name for role in roles), topology) if asks else None
