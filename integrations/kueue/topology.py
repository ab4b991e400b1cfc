"""The topology that a job's pod templates ask for with Kueue's annotations."""

from collections.abc import Mapping, Sequence
from typing import Any

from moorage.core.api import Job, Object, PodSetGroup, Role, Topology
from moorage.integrations.kueue.keys import GROUP

REQUIRED, PREFERRED = f"{GROUP}/podset-required-topology", f"{GROUP}/podset-preferred-topology"
_GROUP_NAME = f"{GROUP}/podset-group-name"
_LEADER_WORKER_SET = "LeaderWorkerSet.leaderworkerset.x-k8s.io"


def topology_of(source: Object[Any], job: Job) -> Topology | None:
    """Return a domain for each role that asks for one, or for each group of them, or None if no role does."""
    groups: dict[object, list[Role]] = {}
    for role in job.roles:
        asked = role.template.annotations
        # To Kueue, a leader that has no template of its own is one of the workers.
        alone = tuple(sorted(asked.items())) if source.kind == _LEADER_WORKER_SET else (role.name,)
        groups.setdefault(asked.get(_GROUP_NAME, "").strip() or alone, []).append(role)
    found = tuple(filter(None, map(_group_of, groups.values())))
    return Topology(groups=found) if found else None


def topology_request(asked: Mapping[str, str]) -> dict[str, Any]:
    """Return a Workload's `topologyRequest` for a template with these annotations."""
    fields = (("required", REQUIRED), ("preferred", PREFERRED))
    request: dict[str, Any] = {field: asked[key].strip() for field, key in fields if key in asked}
    if request and _GROUP_NAME in asked:
        request["podSetGroupName"] = asked[_GROUP_NAME].strip()
    return request


def _group_of(roles: Sequence[Role]) -> PodSetGroup | None:
    asked = [role.template.annotations for role in roles]
    required, preferred = (
        tuple(dict.fromkeys(each[key].strip() for each in asked if key in each)) for key in (REQUIRED, PREFERRED)
    )
    topology = Topology(required, preferred)
    return PodSetGroup(tuple(role.name for role in roles), topology) if topology != Topology() else None
