"""PodGroups: a pod's group, queue and priority, and the action enqueue.

A group is enqueued, and its operator may then create pods, once its minResources are to be had.
"""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache, partial
from itertools import groupby
from typing import Any

from msgspec.structs import replace

from moorage.core.api import (
    CLUSTER,
    INVALID_WORKLOAD,
    NAMESPACE,
    Booking,
    BookingSource,
    Cause,
    Conduct,
    Lookup,
    Membership,
    Object,
    Pod,
    PodSet,
    QueueInfo,
    Reading,
    Resources,
    View,
    format_amount,
    parse_seconds,
)
from moorage.integrations.shared.policies import default_priority, priority_of
from moorage.integrations.shared.schema import LARGEST_AMOUNT, amounts, whole_number
from moorage.integrations.volcano import keys, subgroups
from moorage.integrations.volcano.conf import SLA, Conf, ConfSource
from moorage.integrations.volcano.node_groups import affinity_of
from moorage.integrations.volcano.objects import POD_GROUP, GroupSpec, NetworkTopology, PodGroup
from moorage.integrations.volcano.placement import topology_of
from moorage.integrations.volcano.queues import dominant_share

GROUP = "VolcanoGroup"

_PREEMPTABLE, _TASK_PRIORITY = "volcano.sh/preemptable", "volcano.sh/task-priority"
# Of the groups that Volcano's controller makes for pods that name none.
_AUTOMATIC = "podgroup-"


def read(pod: Pod, owners: Sequence[Object[Any]], lookup: Lookup, source: ConfSource) -> Reading:
    """Read a Volcano pod. `owners` are the jobs that it descends from, the nearest first."""
    conf = source.read(lookup)
    reading = _read_group(pod, owners, lookup, conf)
    terms, preferences = affinity_of(reading.queue, conf, lookup)
    return replace(reading, node_terms=terms, node_preferences=preferences) if terms else reading


def _read_group(pod: Pod, owners: Sequence[Object[Any]], lookup: Lookup, conf: Conf) -> Reading:
    name = pod.annotations.get(keys.GROUP_NAME, "")
    found = lookup.get(POD_GROUP, name, pod.namespace) if name else None
    has_minimum = not (found and found.body) or found.body.spec.min_member > 0
    reading = partial(
        Reading,
        conduct=_conduct(conf, (found or pod).annotations.get(f"volcano.sh/{SLA}", ""), has_minimum),
        labels={} if has_minimum else {keys.NO_MINIMUM: "true"},
        preemptible=(_key(pod, _PREEMPTABLE) or "true") in ("1", "t", "T", "true", "True", "TRUE"),
        precedence=whole_number(pod.annotations.get(_TASK_PRIORITY), pod.priority)
        * conf.on("priority", "enableTaskOrder"),
    )
    if found and found.body:
        spec = found.body.spec
        return reading(
            queue=queue_of(spec.queue, pod.namespace, lookup),
            priority=priority(spec, lookup),
            topology=subgroups.topology_with_subgroups(spec, lookup)
            if conf.on("gang", "enableJobReady")
            else topology_of(spec.network_topology, lookup),
            group=replace(_group(name, spec, pod, conf), created=found.created),
        )
    queue = queue_of(_asked(pod, owners, keys.QUEUE_ANNOTATION, keys.QUEUE_LABEL), pod.namespace, lookup)
    if found or (name and not name.startswith(_AUTOMATIC)):
        title = f"PodGroup {pod.namespace}/{name[:253]}"
        why = Cause(INVALID_WORKLOAD, f"{title} cannot be read: {found.problem}") if found else None
        obstacle = why or Cause("WaitingForGang", f"there is no {title}")
        return reading(queue=queue, obstacle=obstacle, group=Membership(kind=GROUP, name=name))
    topology = topology_of(_asked_topology(pod, owners), lookup)
    return reading(queue=queue, topology=topology, group=_automatic(pod, owners))


def queue_of(named: str, namespace: str, lookup: Lookup | View) -> str:
    if named in ("", keys.DEFAULT) and (found := lookup.get(NAMESPACE, namespace)):
        named = found.annotations.get(keys.QUEUE_ANNOTATION, "")
    return keys.ours(named or keys.DEFAULT)


def priority(spec: GroupSpec, lookup: Lookup) -> int:
    own = priority_of(spec.priority_class_name, lookup)
    return (default_priority(lookup) or 0) if own is None else own


def _key(pod: Pod, key: str) -> str:
    return pod.annotations.get(key) or pod.labels.get(key, "")


def _asked(pod: Pod, owners: Sequence[Object[Any]], annotation: str, label: str) -> str:
    """Return a setting from the pod or its jobs. The label counts only on a job, where KubeRay reads it."""
    given = (each.annotations.get(annotation) or each.labels.get(label) for each in owners)
    return pod.annotations.get(annotation) or next(filter(None, given), "")


def _asked_topology(pod: Pod, owners: Sequence[Object[Any]]) -> NetworkTopology | None:
    mode = _asked(pod, owners, keys.TOPOLOGY_MODE, keys.TOPOLOGY_MODE).lower()
    tier = whole_number(_asked(pod, owners, keys.HIGHEST_TIER, keys.HIGHEST_TIER_ALLOWED), -1)
    if not mode and tier < 0:
        return None
    return NetworkTopology("soft" if mode == "soft" else "hard", None if tier < 0 else tier)


def _group(name: str, spec: GroupSpec, pod: Pod, conf: Conf) -> Membership:
    if not conf.on("gang", "enableJobReady"):
        return Membership(kind=GROUP, name=name)
    tasks, task = spec.task_minimums, _key(pod, keys.TASK)
    sets = (*(PodSet(*each) for each in tasks.items()), *subgroups.pod_sets(spec, tasks))
    own = subgroups.pod_set_of(pod.labels, spec) or (task if task in tasks else "")
    return Membership(kind=GROUP, name=name, minimum=max(spec.min_member, 1), pod_sets=sets, pod_set=own)


def _automatic(pod: Pod, owners: Sequence[Object[Any]]) -> Membership | None:
    """Return the group that Volcano's controller would make, or None to leave the pod to its job."""
    least = whole_number(owners[0].annotations.get(keys.MIN_MEMBER), 1) if owners else 1
    if least <= 1 or (owner := pod.controller) is None:
        return None
    return Membership(kind=GROUP, name=_AUTOMATIC + owner.uid.replace("/", "-"), minimum=least)


@lru_cache(maxsize=256)
def _conduct(conf: Conf, waiting_time: str, has_minimum: bool) -> Conduct:
    starves = conf.sla
    with suppress(ValueError):
        starves = parse_seconds(waiting_time) if waiting_time and conf.on("sla", "enableJobPipelined") else starves
    return Conduct(
        starves_after=starves,
        evicts_after=0.0 if has_minimum or not conf.evicts_for_minimums_only else math.inf,
        release_after=math.inf,
        moves=0,
        by_priority=conf.on("priority", "enableJobOrder"),
        by_minimum=conf.on("gang", "enableJobOrder"),
    )


NOT_ENQUEUED = "NotEnqueued"
# In times the overcommitted cluster, which may have shrunk since the promises were made.
_CREDIBLE = 2


def bookings(source: ConfSource) -> BookingSource:
    vote = partial(_vote, source=source)
    return BookingSource(
        kind=POD_GROUP,
        group=GROUP,
        read=partial(_read, source=source),
        vote=partial(vote, {}),
        preempts=lambda _, lookup: source.read(lookup).preempts_minimums,
        vote_to_preempt=vote,
        order=_order,
        uses=(source.kind,),
    )


def _read(found: Object[PodGroup], lookup: Lookup, source: ConfSource) -> Booking | None:
    if found.body is None or found.body.status.phase == "Completed":
        return None
    spec, conf = found.body.spec, source.read(lookup)
    # The names with a prefix are a ResourceQuota's, and repeat the plain ones.
    resources = {
        name: amount
        for name, amount in amounts(spec.min_resources, "").items()
        if amount and name != "pods" and not name.startswith(("count/", "requests.", "limits."))
    }
    enqueued = "enqueue" not in conf.actions or found.body.status.phase in ("Inqueue", "Running", "Unknown")
    return Booking(queue_of(spec.queue, found.namespace, lookup), resources, priority(spec, lookup), enqueued)


def _order(queue: QueueInfo, view: View) -> tuple[float, ...]:
    return -queue.spec.priority, dominant_share(dict(Counter(queue.allocated) + Counter(queue.in_queue)), queue, view)


def _vote(evictable: Resources, resources: Resources, queue: QueueInfo, view: View, source: ConfSource) -> Cause | None:
    """Say why a group may not be enqueued, even if it evicts so much. The first tier that has a voter decides."""
    if closed := next((each.spec.name for each in queue.path if each.spec.state != "Open"), None):
        return Cause("QueueClosed", f"queue {closed} is closed")
    conf, voters = source.read(view), {"overcommit": _overcommitted, "proportion": _beyond_capability}
    voters["capacity"] = _beyond_capability
    asked = (each for each in conf.plugins.values() if each.name in voters and conf.on(each.name, "enableJobEnqueued"))
    for _, tier in groupby(asked, key=lambda plugin: plugin.tier):
        message = next(filter(None, (voters[each.name](evictable, resources, queue, view, conf) for each in tier)), "")
        return Cause(NOT_ENQUEUED, message) if message else None
    return None


def _beyond_capability(evictable: Resources, resources: Resources, queue: QueueInfo, view: View, conf: Conf) -> str:
    for each in queue.path[:-1]:
        # A pod may be both elastic and evictable, and must not count twice.
        yielding = Counter(each.elastic) | Counter(evictable)
        taken = Counter(each.allocated) + Counter(_promised(each, view, conf)) - yielding
        for name, amount in sorted(resources.items()):
            # A hierarchy begins at the root's capability, and not at the size of the cluster.
            size = LARGEST_AMOUNT if conf.hierarchy else view.capacity((CLUSTER, name))
            most = min(each.spec.limit.get((CLUSTER, name), size), size)
            if taken[name] + amount > most:
                return _refusal(f"queue {each.spec.name}", name, most, taken[name], amount)
    return ""


def _overcommitted(evictable: Resources, resources: Resources, queue: QueueInfo, view: View, conf: Conf) -> str:
    in_queue = _promised(queue.path[-1], view, conf)
    for name, amount in sorted(resources.items()):
        most = view.capacity((CLUSTER, name)) * round(conf.overcommit * 1000) // 1000
        if (taken := view.taken((CLUSTER, name)) + in_queue.get(name, 0) - evictable.get(name, 0)) + amount > most:
            return _refusal(f"the cluster, overcommitted {conf.overcommit:g} times,", name, most, taken, amount)
    return ""


def _promised(queue: QueueInfo, view: View, conf: Conf) -> Resources:
    """Return what the queue's enqueued groups have yet to get, without amounts that no vote could have promised.

    A group's minResources can be raised once it is enqueued, and that must block nobody.
    """
    most = _CREDIBLE * max(conf.overcommit, 1)
    return {name: amount for name, amount in queue.in_queue.items() if amount <= view.capacity((CLUSTER, name)) * most}


def _refusal(whose: str, resource: str, *figures: int) -> str:
    most, taken, wanted = (format_amount(resource, each) for each in figures)
    return f"{whose} has {most} {resource}, of which {taken} are taken or promised, and its minResources are {wanted}"
