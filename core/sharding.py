"""Which shard a node or a pod belongs to.

A label has one value, so no node is in two shards. A pod's shard is the one that its node selector or affinity confines
it to, which cannot change once it may be scheduled. The shard with no name has all the rest.
"""

from collections.abc import Collection

from msgspec.structs import replace

from moorage.core.events import AnyObject, PolicyRecord
from moorage.core.model.job import Job
from moorage.core.model.objects import Object
from moorage.core.model.pod import Pod
from moorage.core.model.selectors import NodeTerm, Requirement, Selector

SHARD = "moorage.dev/shard"

# Joins the scheduler name of another shard's pod to that shard's name. No real scheduler name can contain it.
_ELSEWHERE = "@"


def node_selector_of(record: PolicyRecord) -> Selector:
    """Return the selector of the nodes that this controller schedules on: `--node-selector`, within its shard."""
    given = Selector.parse(record.node_selector)
    if record.shard is None:
        return given
    own = Requirement(SHARD, "In", (record.shard,)) if record.shard else Requirement(SHARD, "DoesNotExist")
    return Selector((*given.requirements, own))


def as_seen_by_shard(observed: AnyObject, shard: str, schedulers: Collection[str]) -> AnyObject:
    """Rename the scheduler of other shards' pods and templates, so that the core takes them for another scheduler's."""
    if isinstance(observed, Pod):
        return _pod_as_seen(observed, shard, schedulers) if observed.node_terms or shard else observed
    if isinstance(observed, Object) and (job := observed.job):
        roles = tuple(replace(role, template=_pod_as_seen(role.template, shard, schedulers)) for role in job.roles)
        return observed if roles == job.roles else replace(observed, job=replace(job, roles=roles))
    return observed


def is_left_to_other_shards(job: Job) -> bool:
    """Say whether all the job's templates belong to other shards."""
    return bool(job.roles) and all(is_of_another_shard(role.template) for role in job.roles)


def is_of_another_shard(pod: Pod) -> bool:
    return _ELSEWHERE in pod.scheduler


def _pod_as_seen(pod: Pod, own: str, schedulers: Collection[str]) -> Pod:
    if pod.scheduler not in schedulers or (shard := _shard_of(pod)) == own:
        return pod
    return replace(pod, scheduler=f"{pod.scheduler}{_ELSEWHERE}{shard}", terms=None)


def _shard_of(pod: Pod) -> str:
    """Name the shard that every one of the pod's node terms demands, or else the shard with no name."""
    demands = [_demanded_shards(term) for term in pod.node_terms or ()]
    return min(set.intersection(*demands), default="") if demands else ""


def _demanded_shards(term: NodeTerm) -> set[str]:
    on_shard = (each for each in term.match_expressions if each.key == SHARD and each.operator == "In")
    return {each.values[0] for each in on_shard if len(each.values) == 1}
