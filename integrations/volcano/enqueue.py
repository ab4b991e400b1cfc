"""The action enqueue: a group is let in, and its operator may then create pods, once its minResources are to be had."""

from collections import Counter
from functools import partial
from itertools import groupby

from moorage.core.api import (
    CLUSTER,
    Booking,
    BookingSource,
    Cause,
    Lookup,
    Object,
    QueueInfo,
    Resources,
    View,
    format_amount,
)
from moorage.integrations.shared.schema import amounts
from moorage.integrations.volcano.conf import Conf, ConfSource
from moorage.integrations.volcano.groups import GROUP, priority, queue_of
from moorage.integrations.volcano.objects import POD_GROUP, PodGroup
from moorage.integrations.volcano.sharing import dominant_share

NOT_ENQUEUED = "NotEnqueued"
# In times the overcommitted cluster, which may have shrunk since the promises were made.
_CREDIBLE = 2


def bookings(source: ConfSource) -> BookingSource:
    read, vote = partial(_read, source=source), partial(_vote, source=source)
    return BookingSource(kind=POD_GROUP, group=GROUP, read=read, vote=vote, order=_order, uses=(source.kind,))


def _read(found: Object[PodGroup], lookup: Lookup, source: ConfSource) -> Booking | None:
    if found.body is None or found.body.status.phase == "Completed":
        return None
    spec, asked = found.body.spec, "enqueue" in source.read(lookup).actions
    # The names with a prefix are a ResourceQuota's, and repeat the plain ones.
    resources = {
        name: amount
        for name, amount in amounts(spec.min_resources, "").items()
        if amount and name != "pods" and not name.startswith(("count/", "requests.", "limits."))
    }
    enqueued = not asked or found.body.status.phase in ("Inqueue", "Running", "Unknown")
    return Booking(queue_of(spec.queue, found.namespace, lookup), resources, priority(spec, lookup), enqueued)


def _order(queue: QueueInfo, view: View) -> tuple[float, ...]:
    return -queue.spec.priority, dominant_share(dict(Counter(queue.allocated) + Counter(queue.in_queue)), queue, view)


def _vote(resources: Resources, queue: QueueInfo, view: View, source: ConfSource) -> Cause | None:
    """Say why a group may not be enqueued. The first tier that has a voter decides."""
    if closed := next((each.spec.name for each in queue.path if each.spec.state != "Open"), None):
        return Cause("QueueClosed", f"queue {closed} is closed")
    conf, voters = source.read(view), {"overcommit": _overcommitted, "proportion": _beyond_capability}
    voters["capacity"] = _beyond_capability
    asked = (each for each in conf.plugins.values() if each.name in voters and conf.on(each.name, "enableJobEnqueued"))
    for _, tier in groupby(asked, key=lambda plugin: plugin.tier):
        message = next(filter(None, (voters[each.name](resources, queue, view, conf) for each in tier)), "")
        return Cause(NOT_ENQUEUED, message) if message else None
    return None


def _beyond_capability(resources: Resources, queue: QueueInfo, view: View, conf: Conf) -> str:
    for each in queue.path[:-1]:
        taken = Counter(each.allocated) + Counter(_promised(each, view, conf)) - Counter(each.elastic)
        for name, amount in sorted(resources.items()):
            size = view.capacity((CLUSTER, name))
            most = min(each.spec.limit.get((CLUSTER, name), size), size)
            if taken[name] + amount > most:
                return _refusal(f"queue {each.spec.name}", name, most, taken[name], amount)
    return ""


def _overcommitted(resources: Resources, queue: QueueInfo, view: View, conf: Conf) -> str:
    in_queue = _promised(queue.path[-1], view, conf)
    for name, amount in sorted(resources.items()):
        most = view.capacity((CLUSTER, name)) * round(conf.overcommit * 1000) // 1000
        if (taken := view.taken((CLUSTER, name)) + in_queue.get(name, 0)) + amount > most:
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
