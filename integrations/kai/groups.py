"""A pod's queue, priority and topology, by its PodGroup or else as the pod grouper would have made one."""

import math
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from moorage.core.api import INVALID_WORKLOAD, Cause, Conduct, Lookup, Membership, Object, Pod, Reading, Terms, View
from moorage.integrations.jobs import ray
from moorage.integrations.kai import keys, pools
from moorage.integrations.kai.objects import POD_GROUP, QUEUE, Constraint, GroupSpec, SubGroup, seconds_of
from moorage.integrations.kai.subgroups import GROUP, membership_in, topology_of, with_segments
from moorage.integrations.shared.policies import default_priority, priority_of
from moorage.integrations.shared.schema import whole_number

# Its chart installs these, and they may have gone with it.
_CLASSES = {"train": 50, "build-preemptible": 75, "build": 100, "inference": 125}
_NON_PREEMPTIBLE_FROM = 100
_PREFIX = "kai.scheduler/"
_DELAY, _GRACE = f"{_PREFIX}preemption-delay", f"{_PREFIX}staleness-grace-period"
_MIN_MEMBER = f"{_PREFIX}batch-min-member"
_REVISION, _MIN_SCALE = "serving.knative.dev/revision", "autoscaling.knative.dev/min-scale"


def read(pod: Pod, owners: Sequence[Object[Any]], lookup: Lookup, conduct: Conduct) -> Reading:
    """Read a KAI pod. `owners` are the jobs that it descends from, the nearest first."""
    name = pod.annotations.get(keys.GROUP_NAME, "")
    found = lookup.get(POD_GROUP, name, pod.namespace) if name else None
    spec = found.body.spec if found and found.body else _implied(pod, owners, lookup)
    priority, preemptible = priority_and_preemptibility(spec, lookup)
    queue = spec.queue or "default-queue"
    pool = pools.pool_in(found.labels if found else {**(owners[-1].labels if owners else {}), **pod.labels})
    reading = Reading(
        queue=keys.ours(queue),
        obstacle=_in_another_pool(queue, pool, lookup),
        node_terms=pools.nodes_of(pool),
        priority=priority,
        conduct=conduct if preemptible else replace(conduct, moves=0),
        preemptible=preemptible,
        precedence=whole_number(pod.labels.get(f"{_PREFIX}task-priority"), 0),
    )
    try:
        if found and found.problem:
            raise ValueError(f"PodGroup {found.key} cannot be read: {found.problem}")
        if found:
            reading = _with_times(reading, spec.preemption_delay, spec.staleness_grace_period)
            group = replace(membership_in(name, spec, pod.labels.get(keys.SUBGROUP, "")), created=found.created)
            return replace(reading, topology=topology_of(spec, lookup), group=group)
        reading = _with_times(reading, *(_annotation(key, pod, owners) for key in (_DELAY, _GRACE)))
        reading = replace(reading, topology=topology_of(spec, lookup), group=_group_of_job_set(pod, owners))
        reading = with_segments(reading, pod, owners, lookup)
    except ValueError as error:
        invalid = Cause(INVALID_WORKLOAD, str(error))
        return replace(reading, obstacle=invalid, group=Membership(kind="pod", name=pod.name))
    if name and not pod.owners:
        missing = Cause("WaitingForGang", f"there is no PodGroup {pod.namespace}/{name[:253]}")
        return replace(reading, obstacle=missing, group=Membership(kind=GROUP, name=name))
    if _REVISION in pod.labels and (least := whole_number(pod.annotations.get(_MIN_SCALE), 1)) > 1:
        return replace(reading, group=Membership(kind="Revision", name=pod.labels[_REVISION], minimum=least))
    return reading


def _in_another_pool(queue: str, pool: str, lookup: Lookup) -> Cause | None:
    if (found := lookup.get(QUEUE, queue)) is None or (its_own := pools.pool_in(found.labels)) == pool:
        return None
    return Cause(
        "InvalidQueue", f"queue {queue} is in node pool {its_own}, not in {pool}: see the label {keys.NODE_POOL}"
    )


def _annotation(key: str, pod: Pod, owners: Sequence[Object[Any]]) -> str | None:
    keyed: list[Object[Any] | Pod] = [*reversed(owners), pod]
    return next((each.annotations[key] for each in keyed if key in each.annotations), None)


def _with_times(reading: Reading, delay: str | None, grace: str | None) -> Reading:
    """Add how long it waits before it may evict, and how long it may be below its minimum: if negative, for ever."""
    if delay is None and grace is None:
        return reading
    conduct = replace(reading.conduct, evicts_after=max(seconds_of(delay or "0", "its preemption delay"), 0))
    if grace is not None:
        seconds = seconds_of(grace, "its staleness grace period")
        conduct = replace(conduct, release_after=math.inf if seconds < 0 else seconds)
    return replace(reading, conduct=conduct)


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


def job_minimum(job: Object[Any], terms: Terms, lookup: Lookup) -> Terms:
    """Give a Job the minimum of its annotation `batch-min-member`, which makes a gang of it."""
    given = job.annotations.get(_MIN_MEMBER)
    if given is None or job.kind != "Job.batch" or not job.job or job.job.roles[0].template.scheduler != keys.SCHEDULER:
        return terms
    if (minimum := whole_number(given, -1)) < 0:
        message = f"Job {job.name} has {_MIN_MEMBER} {given[:64]!r}, which is no number of pods"
        return replace(terms, obstacle=Cause(INVALID_WORKLOAD, message))
    return replace(terms, minimum=max(minimum, 1))


def _group_of_job_set(pod: Pod, owners: Sequence[Object[Any]]) -> Membership | None:
    """On a JobSet, `batch-min-member` says how many of its replicated jobs are enough to start."""
    if not owners or (owner := owners[-1]).kind != "JobSet.jobset.x-k8s.io" or not owner.job:
        return None
    if len(owners) > 1 and _MIN_MEMBER in owners[0].annotations:
        raise ValueError(f"{_MIN_MEMBER} on the template of a replicated job needs a PodGroup from KAI's pod grouper")
    if (given := owner.annotations.get(_MIN_MEMBER)) is None:
        return None
    if (least := whole_number(given, 0)) < 1:
        raise ValueError(f"JobSet {owner.name} has {_MIN_MEMBER} {given[:64]!r}, which is no number of replicated jobs")
    subgroups = tuple(SubGroup(role.name, role.count) for role in owner.job.roles if role.count)
    spec = GroupSpec(sub_groups=subgroups, min_sub_group=min(least, len(subgroups)))
    return replace(membership_in(owner.name, spec, owner.job.role_of(pod)), kind="JobSet")
