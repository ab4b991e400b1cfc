"""`apply(state, record, policy)`: the pure fold that keeps the facts and their indexes."""

from __future__ import annotations

import logging
from typing import TypeVar

from msgspec.structs import replace
from rpds import HashTrieMap

from moorage.core.events import (
    AnyObject,
    Bind,
    BindFailed,
    Binding,
    BindSucceeded,
    Deferred,
    Deleted,
    Event,
    Observed,
    Record,
    Started,
    Wait,
)
from moorage.core.model.node import NO_LOAD
from moorage.core.model.objects import NODE, POD
from moorage.core.model.pod import Cause, Pod, holds_room, label_keys_selected_by
from moorage.core.model.workload import Member, Roster, Standing
from moorage.core.policy import Policy
from moorage.core.reasons import SCHEDULER_ERROR
from moorage.core.snapshot import rebuild
from moorage.core.state import DEFERRAL, EMPTY, SLICE, ClusterState, Deferral

log = logging.getLogger(__name__)

V = TypeVar("V")


def apply(state: ClusterState, record: Record, policy: Policy) -> ClusterState:
    state = _apply_event(replace(state, seq=record.seq, time=record.time), record.event, policy)
    return _reduce_slices(state, record, policy) if policy.slices else state


def advance(state: ClusterState, event: Event, now: float, policy: Policy) -> tuple[ClusterState, Record]:
    """Make the event the next record, and fold it in."""
    record = Record(state.seq + 1, now, event)
    return apply(state, record, policy), record


def _apply_event(state: ClusterState, event: Event, policy: Policy) -> ClusterState:
    match event:
        case Observed(Pod() as pod):
            return _observe_pod(state, pod, policy)
        case Observed(observed):
            return _set_object(state, observed.kind, observed.key, observed)
        case Deleted():
            return _delete(state, event, policy)
        case Bind(bindings=bindings):
            for binding in bindings:
                state = _assume(state, binding, binding.node, policy)
            return state
        case BindSucceeded(binding):
            return _assume(state, binding, binding.node, policy)
        case BindFailed(binding, message, refused):
            released = _assume(state, binding, None, policy)
            blamed = (binding.pod,) if refused and released is not state else ()
            return _blame(released, blamed, Cause(SCHEDULER_ERROR, message))
        case Wait(pods=pods, reason=reason, message=message):
            return _blame(state, pods, Cause(reason, message))
        case Deferred():
            return _defer(state, event)
        case Started():
            slices = HashTrieMap(policy.typed_slices(event.slices))
            voided = replace(state, assumed=EMPTY, causes=EMPTY, deferrals=EMPTY, rests=EMPTY)
            return rebuild(replace(voided, policy=event.policy, slices=slices), policy)


def _set_object(state: ClusterState, kind: str, key: str, observed: AnyObject | None) -> ClusterState:
    state = _end_rests(state)
    objects = _put(state.objects(kind), key, observed)
    trail = state.trail.then(kind, key)
    if kind == NODE.id:
        return replace(state, nodes=objects, trail=trail)
    return replace(state, others=_put(state.others, kind, objects or None), trail=trail)


def _delete(state: ClusterState, deleted: Deleted, policy: Policy) -> ClusterState:
    known = state.objects(deleted.kind).get(deleted.key)
    if known is None or known.uid != deleted.uid:
        return state
    if deleted.kind != POD.id:
        return _set_object(state, deleted.kind, deleted.key, None)
    state = replace(state, pods=state.pods.remove(deleted.key), assumed=state.assumed.discard(deleted.key))
    return _reindex(state, deleted.key, policy)


def _observe_pod(state: ClusterState, pod: Pod, policy: Policy) -> ClusterState:
    key = pod.key
    if (known := state.pods.get(key)) and known.uid != pod.uid:
        state = _delete(state, Deleted(POD.id, key, known.uid), policy)
    # An update from before our bind may arrive after it, so a pod that could still be bound stays assumed.
    assumed = state.assumed if _bindable(pod) else state.assumed.discard(key)
    return _reindex(replace(state, pods=state.pods.insert(key, pod), assumed=assumed), key, policy)


def _assume(state: ClusterState, binding: Binding, node: str | None, policy: Policy) -> ClusterState:
    pod = state.pods.get(binding.pod)
    if pod is None or pod.uid != binding.uid or not _bindable(pod) or state.assumed.get(binding.pod) == node:
        return state
    return _reindex(replace(state, assumed=_put(state.assumed, binding.pod, node)), binding.pod, policy)


def _bindable(pod: Pod) -> bool:
    return not (pod.node or pod.terminating)


def _blame(state: ClusterState, pods: tuple[str, ...], cause: Cause) -> ClusterState:
    causes = state.causes
    for key in pods:
        if (member := state.members.get(key)) and member.standing is Standing.PENDING:
            causes = causes.insert(key, cause)
    return replace(state, causes=causes)


def _defer(state: ClusterState, deferred: Deferred) -> ClusterState:
    if deferred.workload not in state.workloads:
        return state
    deferral = Deferral(state.time + deferred.seconds, deferred.seconds)
    state = replace(state, trail=state.trail.then(DEFERRAL, deferred.workload))
    if deferred.costly:
        return replace(state, rests=state.rests.insert(deferred.workload, deferral))
    return replace(state, deferrals=state.deferrals.insert(deferred.workload, deferral))


def _end_rests(state: ClusterState, only: str | None = None) -> ClusterState:
    for workload in state.rests or ():
        if only in (None, workload):
            state = replace(state, rests=state.rests.remove(workload), trail=state.trail.then(DEFERRAL, workload))
    return state


def _reindex(state: ClusterState, key: str, policy: Policy) -> ClusterState:
    """Bring every index in line with the facts about one pod."""
    old, pod = state.members.get(key), state.pods.get(key)
    new = policy.member(pod, state.assumed.get(key)) if pod else None
    if new == old:
        return state
    if old and holds_room(old.pod):
        state = _end_rests(state)
    for member, times in ((old, -1), (new, 1)):
        if member:
            state = _index(_end_rests(state, only=member.workload_key or ""), member, times)
    causes, deferrals = state.causes, state.deferrals
    if new is None or new.standing is not Standing.PENDING:
        causes = causes.discard(key)
    if old and old.workload_key and old.workload_key not in state.workloads:
        deferrals = deferrals.discard(old.workload_key)
    members = _put(state.members, key, new)
    return replace(state, members=members, causes=causes, deferrals=deferrals, trail=state.trail.then(POD.id, key))


def _index(state: ClusterState, member: Member, times: int) -> ClusterState:
    pod, loads, workloads, label_keys = member.pod, state.loads, state.workloads, state.selected_label_keys
    if holds_room(pod):
        load = loads.get(pod.node, NO_LOAD)
        load = load.with_pod(pod) if times > 0 else load.without_pod(pod)
        loads = _put(loads, pod.node, load if load.pods else None)
    if workload := member.workload_key:
        roster = workloads.get(workload) or Roster()
        roster = roster.with_member(member) if times > 0 else roster.without_member(member)
        workloads = _put(workloads, workload, roster if roster.groups else None)
    if (pod.affinity or pod.spread) and not pod.finished:
        for label in label_keys_selected_by(pod):
            label_keys = _put(label_keys, label, label_keys.get(label, 0) + times or None)
    return replace(state, loads=loads, workloads=workloads, selected_label_keys=label_keys)


def _reduce_slices(state: ClusterState, record: Record, policy: Policy) -> ClusterState:
    for plugin, owned in policy.slices:
        before = state.slices.get(owned.name, owned.initial)
        try:
            after = owned.reduce(before, record)
        except Exception:
            log.exception(
                "a reducer failed, and its slice misses this record", extra={"plugin": plugin, "seq": record.seq}
            )
            continue
        if after is not before:
            state = replace(
                state, slices=state.slices.insert(owned.name, after), trail=state.trail.then(SLICE, owned.name)
            )
    return state


def _put(entries: HashTrieMap[str, V], key: str, value: V | None) -> HashTrieMap[str, V]:
    return entries.discard(key) if value is None else entries.insert(key, value)
