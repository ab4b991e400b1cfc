"""What a record says to a reader, by itself: there is no state to look anything up in."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from moorage.core.events import (
    Admit,
    Bind,
    BindFailed,
    Deleted,
    Evict,
    Gap,
    Held,
    Observed,
    Overdue,
    Record,
    Released,
    Started,
    Wait,
)
from moorage.core.insight.answers import Happening, Ref
from moorage.core.insight.targets import LONE_POD, ref_of
from moorage.core.model.hold import Hold, Purpose
from moorage.core.model.node import Node
from moorage.core.model.objects import NODE, POD
from moorage.core.model.pod import Pod
from moorage.core.model.quantity import timestamp
from moorage.core.visibility import Visibility

_MOST_NAMED = 4


def happening(record: Record, kind: str, about: Ref | None, message: str = "", reason: str = "") -> Happening:
    return Happening(
        seq=record.seq, time=timestamp(record.time), type=kind, about=about, reason=reason, message=message
    )


def happenings(record: Record, visibility: Visibility) -> Iterator[Happening]:
    for each in _all_of(record):
        if each.about is None or visibility.sees(each.about.namespace):
            yield replace(each, message=visibility.told(each.message))


def of_decision(record: Record) -> Happening | None:
    """Tell it of the workload that it was made for."""
    match event := record.event:
        case Wait(review=False):
            return happening(record, "Waiting", ref_of(event.workload), event.message, event.reason)
        case Bind(bindings=bindings):
            message = f"{len(bindings)} pod(s) on {some(binding.node for binding in bindings)}"
            return happening(record, "Placed", ref_of(event.workload), message)
        case Admit(grants=grants):
            flavors = some(flavor for grant in grants for flavor in grant.flavors.values())
            message = f"{sum(grant.count for grant in grants)} pod(s)" + (f" in {flavors}" if flavors else "")
            return happening(record, "Admitted", ref_of(event.workload), message)
        case Evict(hold=Hold()):
            return happening(record, "Preempting", ref_of(event.workload), f"it evicts {len(event.victims)} pod(s)")
        case Held(hold=hold) if hold.began is None:
            return happening(record, "Reserved", ref_of(event.workload), _held(hold), hold.purpose.value)
        case Overdue(pods=pods):
            message = f"{len(pods)} pod(s) cannot finish terminating on {some(pod.node for pod in pods)}"
            return happening(record, "Overdue", ref_of(event.workload), message)
        case Released():
            return happening(record, "Released", ref_of(event.workload), event.message)
    return None


def of_cluster(record: Record) -> Happening | None:
    match event := record.event:
        case Gap():
            return happening(record, "Gap", None, f"the log lacks all from {timestamp(event.since)}: {event.message}")
        case Started():
            return happening(record, "Restarted", None, "a controller began")
    return None


def pod_ref(key: str) -> Ref:
    namespace, _, name = key.partition("/")
    return Ref(kind=LONE_POD, namespace=namespace, name=name)


def some(names: Iterable[str]) -> str:
    distinct = sorted(set(names))
    return ", ".join(distinct[:_MOST_NAMED]) + (f" and {more} more" if (more := len(distinct[_MOST_NAMED:])) else "")


def _all_of(record: Record) -> Iterator[Happening]:
    yield from filter(None, (of_decision(record), of_cluster(record)))
    match event := record.event:
        case Evict(victims=victims):
            yield from (
                happening(record, "Evicted", pod_ref(each.pod), event.message, event.ground) for each in victims
            )
        case BindFailed(binding):
            yield happening(record, "BindFailed", pod_ref(binding.pod), event.message)
        case Observed(Pod(finished=True) as pod):
            yield happening(record, "Succeeded" if pod.succeeded else "Failed", pod_ref(pod.key))
        case Observed(Node() as node):
            yield happening(record, "NodeChanged", Ref(kind=NODE.name, namespace="", name=node.name))
        case Deleted(NODE.id, key):
            yield happening(record, "Deleted", Ref(kind=NODE.name, namespace="", name=key))
        case Deleted(POD.id, key):
            yield happening(record, "Deleted", pod_ref(key))


def _held(hold: Hold) -> str:
    if hold.purpose is Purpose.PROVISIONING:
        return f"it waits for pool {hold.pool} to grow"
    what = f"room is held on {some(hold.nodes)}" if hold.nodes else "quota is held"
    return what + ("" if hold.start is None else f", for a start by {timestamp(hold.start, 'seconds')}")
