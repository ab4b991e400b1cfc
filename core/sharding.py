"""Which shard has a node, and which a pod.

A label has one value, so no node is in two shards. A pod's shard is the one that its node selector or affinity confines
it to, which cannot change once it may be scheduled. The shard with no name has all the rest.
"""

from collections.abc import Collection

from msgspec.structs import replace

from moorage.core.events import AnyObject, PolicyRecord
from moorage.core.model.job import Job
from moorage.core.model.objects import Object
from moorage.core.model.pod import Pod
from moorage.core.model.selectors import Requirement, Selector

SHARD = "moorage.dev/shard"

# No scheduler's name can have it.
_ELSEWHERE = "@"


def node_selector_of(record: PolicyRecord) -> Selector:
    given = Selector.parse(record.node_selector)
    if record.shard is None:
        return given
    own = Requirement(SHARD, "In", (record.shard,)) if record.shard else Requirement(SHARD, "DoesNotExist")
    return Selector((*given.requirements, own))


def as_seen_by_shard(observed: AnyObject, shard: str, schedulers: Collection[str]) -> AnyObject:
    """To the rest of the core, another shard's pods and templates are simply another scheduler's."""
    if isinstance(observed, Pod):
        return _pod(observed, shard, schedulers) if observed.node_terms or shard else observed
    if isinstance(observed, Object) and observed.job:
        roles = tuple(replace(role, template=_pod(role.template, shard, schedulers)) for role in observed.job.roles)
        return observed if roles == observed.job.roles else replace(observed, job=replace(observed.job, roles=roles))
    return observed


def is_left_to_other_shards(job: Job) -> bool:
    return bool(job.roles) and all(_ELSEWHERE in role.template.scheduler for role in job.roles)


def _pod(pod: Pod, own: str, schedulers: Collection[str]) -> Pod:
    if pod.scheduler not in schedulers or (shard := _shard_of(pod)) == own:
        return pod
    return replace(pod, scheduler=f"{pod.scheduler}{_ELSEWHERE}{shard}")


def _shard_of(pod: Pod) -> str:
    demands = (
        {
            each.values[0]
            for each in term.match_expressions
            if (each.key, each.operator, len(each.values)) == (SHARD, "In", 1)
        }
        for term in pod.node_terms or ()
    )
    return min(set.intersection(*demands), default="") if pod.node_terms else ""
