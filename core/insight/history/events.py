"""The event feed: what each record means to a user. It works from the record alone, without any state."""

import re
from collections.abc import Iterable, Iterator
from http import HTTPStatus
from itertools import islice

from msgspec.structs import replace

from moorage.core import events
from moorage.core.events import Admit, Bind, BindFailed, Deleted, Evict, Held, Observed, Record, Released, Wait
from moorage.core.insight.answers import Happening, Happenings, Ref
from moorage.core.insight.context import cursor_of
from moorage.core.insight.history.state_history import StateHistory
from moorage.core.insight.questions import AskEvents, RefusedError
from moorage.core.insight.targets import LONE_POD, ref_of
from moorage.core.model.hold import Hold, Purpose
from moorage.core.model.node import Node
from moorage.core.model.objects import NODE, POD
from moorage.core.model.pod import Mention, Pod
from moorage.core.model.quantity import timestamp
from moorage.core.visibility import Visibility

_MOST_NAMED = 4


def happening(record: Record, kind: str, about: Ref | None, message: str = "", reason: str = "") -> Happening:
    time = timestamp(record.time)
    return Happening(seq=record.seq, time=time, type=kind, about=about, reason=reason, message=message)


def happenings(record: Record, visibility: Visibility) -> Iterator[Happening]:
    """Yield a record's events that the asker may see."""
    for each in _all_of(record):
        if each.about is None or visibility.sees(each.about.namespace):
            yield replace(each, message=visibility.redact(each.message, mentions_of(record)))


def mentions_of(record: Record) -> tuple[Mention, ...]:
    """Return the other workloads and pods that the messages of a record's events may name."""
    return record.event.cause.mentions if isinstance(record.event, Wait | Evict | Released) else ()


def of_decision(record: Record) -> Happening | None:
    """Describe a decision, as an event of the workload that it was made for."""
    match event := record.event:
        case Wait(review=False):
            return happening(record, "Waiting", ref_of(event.workload), event.message, event.reason)
        case Bind(bindings=bindings):
            message = f"{len(bindings)} pod(s) on {abbreviated(binding.node for binding in bindings)}"
            return happening(record, "Placed", ref_of(event.workload), message)
        case Admit(grants=grants):
            flavors = abbreviated(flavor for grant in grants for flavor in grant.flavors.values())
            message = f"{sum(grant.count for grant in grants)} pod(s)" + (f" in {flavors}" if flavors else "")
            return happening(record, "Admitted", ref_of(event.workload), message)
        case Evict(hold=Hold()):
            return happening(record, "Preempting", ref_of(event.workload), f"it evicts {len(event.victims)} pod(s)")
        case Held(hold=hold) if hold.began is None:
            return happening(record, "Reserved", ref_of(event.workload), _held(hold), hold.purpose.value)
        case events.Overdue(pods=pods):
            message = f"{len(pods)} pod(s) cannot finish terminating on {abbreviated(pod.node for pod in pods)}"
            return happening(record, "Overdue", ref_of(event.workload), message)
        case events.Reassign(grants=grants, places=places, unhealthy=unhealthy) if grants or unhealthy:
            nodes = abbreviated(place.node for place in places if place.node)
            message = f"it has room on {nodes}" if grants else f"it waits to replace {abbreviated(unhealthy)}"
            return happening(record, "Reassigned", ref_of(event.workload), message)
        case Released():
            return happening(record, "Released", ref_of(event.workload), event.message)
    return None


def of_cluster(record: Record) -> Happening | None:
    """Describe a record that concerns the whole cluster."""
    match event := record.event:
        case events.Gap():
            return happening(record, "Gap", None, f"the log lacks all from {timestamp(event.since)}: {event.message}")
        case events.Started():
            return happening(record, "Restarted", None, "a controller began")
    return None


def pod_ref(key: str) -> Ref:
    namespace, _, name = key.partition("/")
    return Ref(kind=LONE_POD, namespace=namespace, name=name)


def abbreviated(names: Iterable[str]) -> str:
    """Join the first few distinct names, and count the rest."""
    distinct = sorted(set(names))
    return ", ".join(distinct[:_MOST_NAMED]) + (f" and {more} more" if (more := len(distinct[_MOST_NAMED:])) else "")


def _all_of(record: Record) -> Iterator[Happening]:
    yield from filter(None, (of_decision(record), of_cluster(record)))
    match event := record.event:
        case Evict(victims=victims):
            for victim in victims:
                yield happening(record, "Evicted", pod_ref(victim.pod), event.message, event.ground)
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
    what = f"room is held on {abbreviated(hold.nodes)}" if hold.nodes else "quota is held"
    return what + ("" if hold.start is None else f", for a start by {timestamp(hold.start, 'seconds')}")


_MOST_RECORDS = 5000


def events_after(states: StateHistory, asked: AskEvents, visibility: Visibility) -> Happenings:
    """List the events after a cursor."""
    state = states.present.state
    if not asked.after:
        return Happenings(items=[], cursor=cursor_of(state.seq, state.time), more=False)
    if (found := re.fullmatch("([0-9]{1,18})-([0-9]{1,18})", asked.after)) is None:
        raise RefusedError(HTTPStatus.BAD_REQUEST, "after: it must be a cursor that an answer gave")
    seq, cursor, items = int(found[1]), asked.after, list[Happening]()
    if seq and not states.has(seq, int(found[2]) / 1e6):
        oldest = timestamp(states.oldest)
        message = f"that cursor is of another log, or older than this one, which goes back to {oldest}"
        raise RefusedError(HTTPStatus.GONE, message)
    for record in islice(states.records(after=seq), _MOST_RECORDS):
        items += (each for each in happenings(record, visibility) if _concerns(each, asked.namespace))
        seq, cursor = record.seq, cursor_of(record.seq, record.time)
        if len(items) >= asked.limit:
            break
    return Happenings(items=items, cursor=cursor, more=seq < state.seq)


def _concerns(happening: Happening, namespace: str) -> bool:
    return not (namespace and happening.about) or happening.about.namespace in ("", namespace)
