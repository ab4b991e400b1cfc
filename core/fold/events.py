"""`apply(state, record, policy)`: the pure fold."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable
from typing import Any

from msgspec.structs import replace
from rpds import HashTrieMap

from moorage.core.counters import plugin_failures
from moorage.core.events import (
    Admit,
    AnyObject,
    Bind,
    BindFailed,
    BindSucceeded,
    Deferred,
    Deleted,
    Event,
    Evict,
    EvictFailed,
    Gap,
    Held,
    Observed,
    Overdue,
    Record,
    Released,
    Staged,
    Started,
    Stopped,
    Wait,
)
from moorage.core.fold.indexes import end_search_backoff, is_partly_bound, put
from moorage.core.fold.jobs.index import (
    admit,
    assume,
    follow_object,
    follow_pod,
    found,
    resume,
    seat,
    stage,
    stop,
    unseat_if_idle,
)
from moorage.core.fold.preemption_backoff import lineage_of, note_eviction, note_lapse, note_outside_change
from moorage.core.fold.snapshot import rebuild
from moorage.core.framework.jobs import Phase
from moorage.core.framework.plugin import StateSlice
from moorage.core.model.hold import Hold, Purpose
from moorage.core.model.objects import NODE, POD, Object
from moorage.core.model.pod import Binding, Cause, Pod
from moorage.core.model.stage import Step
from moorage.core.model.workload import MemberPhase
from moorage.core.policy import Policy
from moorage.core.reasons import SCHEDULER_ERROR
from moorage.core.state.cluster import CAUSE, DEFERRAL, EMPTY, EVICTION_BACKOFF, HOLD, SLICE, ClusterState, Deferral

log = logging.getLogger(__name__)

# Long enough for a disruption budget's status to catch up, and for the next plan to look elsewhere.
SPARED_SECONDS = 30.0


def apply(state: ClusterState, record: Record, policy: Policy) -> ClusterState:
    for plugin, owned in policy.meters:
        state = _update_slice(state, plugin, owned, owned.meter, record.time, state.allocated)
    state = _apply_event(replace(state, seq=record.seq, time=record.time), record.event, policy)
    for plugin, owned in policy.slices:
        state = _update_slice(state, plugin, owned, owned.reduce, record)
    return state


def advance(state: ClusterState, event: Event, now: float, policy: Policy) -> tuple[ClusterState, Record]:
    """Make the event the next record, and fold it in."""
    record = Record(state.seq + 1, now, event)
    return apply(state, record, policy), record


def _apply_event(state: ClusterState, event: Event, policy: Policy) -> ClusterState:  # noqa: C901 - one case an event
    match event:
        case Observed(Pod() as pod):
            return _observe_pod(state, pod, policy)
        case Observed(observed):
            return _set_object(state, observed.kind, observed.key, observed, policy)
        case Deleted():
            return _delete(state, event, policy)
        case Admit():
            return _set_hold(admit(state, event, policy), event.workload, None)
        case Bind():
            return _bind(state, event, policy)
        case BindSucceeded(binding):
            return _assume(state, binding, binding.node, policy)
        case BindFailed(binding, message, refused):
            released = _assume(state, binding, None, policy)
            if released is state:
                return state
            released = unseat_if_idle(released, binding.pod, policy)
            return _blame(released, (binding.pod,) if refused else (), Cause(SCHEDULER_ERROR, message))
        case Wait(pods=pods, reason=reason, message=message, stuck=stuck):
            return _blame(state, pods, Cause(reason, message), stuck=stuck)
        case Evict(victims=victims, hold=hold):
            state = _set_evicting(stop(note_eviction(state, event), event, policy), victims, True, policy)
            return _set_hold(state, hold.key, hold) if hold else state
        case EvictFailed():
            return _spare(_set_evicting(state, event.victims, None, policy), event.refused)
        case Held(hold=hold):
            return _set_hold(note_lapse(state, hold.key), hold.key, hold)
        case Released():
            return _release(state, event)
        case Staged(workload, step):
            return stage(state, workload, step, policy)
        case Overdue():
            return _mark_overdue(state, event, policy)
        case Deferred():
            return _defer(state, event)
        case Started():
            return _restart(state, event, policy)
        case Gap() | Stopped():
            return state


def _restart(state: ClusterState, started: Started, policy: Policy) -> ClusterState:
    voided = replace(
        state, assumed=EMPTY, evicting=EMPTY, causes=EMPTY, stuck=EMPTY, deferrals=EMPTY, search_backoff=EMPTY
    )
    voided = replace(voided, admission_statuses=EMPTY, nominated_nodes=EMPTY, allotments=EMPTY)
    slices = HashTrieMap(policy.typed_slices(started.slices))
    state = resume(rebuild(replace(voided, policy=started.policy, slices=slices), policy), policy)
    # Nobody was there to complete a gang meanwhile, so each gets its whole grace time again.
    short = (key for key, workload_pods in state.workloads.items() if is_partly_bound(workload_pods))
    since = {key: None if state.below_min_since.get(key, 0) is None else state.time for key in short}
    raised = {key: minimum for key, minimum in state.raised_from.items() if key in since}
    return replace(state, below_min_since=HashTrieMap(since), raised_from=HashTrieMap(raised))


def _set_object(state: ClusterState, kind: str, key: str, observed: AnyObject | None, policy: Policy) -> ClusterState:
    came_or_went = kind == NODE.id and (observed is None or key not in state.nodes)
    if came_or_went or kind in policy.queue_kinds or (kind in policy.job_kinds and key not in state.objects(kind)):
        state = note_outside_change(state)
    state, former = end_search_backoff(state), state.objects(kind).get(key)
    if (
        isinstance(observed, Object)
        and observed.problem
        and former
        and kind in policy.kinds
        and policy.kinds[kind].only
    ):
        observed = replace(observed, body=former.body)
    if observed is None and kind in policy.bookings:
        state = replace(state, stages=state.stages.discard(policy.bookings[kind].workload(key)))
    objects = put(state.objects(kind), key, observed)
    change_log = state.change_log.then(kind, key)
    if kind == NODE.id:
        return replace(state, nodes=objects, change_log=change_log)
    assert observed is None or isinstance(observed, Object)
    state = replace(state, others=put(state.others, kind, objects or None), change_log=change_log)
    return follow_object(state, kind, former, observed, policy)


def _delete(state: ClusterState, deleted: Deleted, policy: Policy) -> ClusterState:
    key, known = deleted.key, state.objects(deleted.kind).get(deleted.key)
    if known is None or known.uid != deleted.uid:
        return state
    if deleted.kind != POD.id:
        return _set_object(state, deleted.kind, key, None, policy)
    state = replace(
        _note_going(state, key),
        pods=state.pods.remove(key),
        assumed=state.assumed.discard(key),
        evicting=state.evicting.discard(key),
        eviction_backoff=state.eviction_backoff.discard(key),
        orphans=state.orphans.discard(key),
        overdue=state.overdue.discard(key),
    )
    return follow_pod(state, key, policy)


def _observe_pod(state: ClusterState, pod: Pod, policy: Policy) -> ClusterState:
    key = pod.key
    if (known := state.pods.get(key)) and known.uid != pod.uid:
        state = _delete(state, Deleted(POD.id, key, known.uid), policy)
    elif known and pod.succeeded and not known.succeeded and state.members[key].pod.terminating:
        # A container that exits cleanly when it is told to stop has not done its work, and makes up no gang's minimum.
        pod = replace(pod, succeeded=False)
    if pod.terminating and key in state.pods:
        state = _note_going(state, key)
    # An update from before our bind may arrive after it, so a pod that could still be bound stays assumed.
    assumed = state.assumed if _bindable(pod) else state.assumed.discard(key)
    evicting = state.evicting.discard(key) if pod.terminating or pod.finished else state.evicting
    state = replace(state, pods=state.pods.insert(key, pod), assumed=assumed, evicting=evicting)
    state = follow_pod(state, key, policy, reclaim=True)
    if state.preemption_backoff and not pod.terminating and (member := state.members[key]).membership:
        arrived = not (known and known.uid == pod.uid) and lineage_of(member) not in state.preemption_backoff
        return note_outside_change(state) if arrived or pod.finished else state
    return state


def _note_going(state: ClusterState, key: str) -> ClusterState:
    ours = state.preemption_backoff and state.members[key].membership
    return note_outside_change(state) if ours and not state.members[key].pod.terminating else state


def _bind(state: ClusterState, bind: Bind, policy: Policy) -> ClusterState:
    if job_state := state.jobs.get(bind.workload):
        state = found(state, job_state, policy)
    if (
        job_state
        and job_state.expected
        and job_state.oldest_pod
        and job_state.oldest_pod.reading.conduct.gathers
        and not job_state.oldest_pod.stage
    ):
        # Room may be all that it gets, and that too must lapse.
        state = stage(state, bind.workload, Step.GATHERING, policy)
    for binding in bind.bindings:
        state = _assume(state, binding, binding.node, policy)
    for key in (bind.workload, bind.bindings[0].pod) if state.holds else ():
        state = _set_hold(state, key, None)
    return state


def _assume(state: ClusterState, binding: Binding, node: str | None, policy: Policy) -> ClusterState:
    if (pod := state.pods.get(binding.pod)) is None:
        return seat(state, binding, node, policy)
    if pod.uid != binding.uid or not _bindable(pod) or state.assumed.get(binding.pod) == node:
        return state
    # A victim whose bind was never sent has nothing to lose, and simply waits again.
    evicting = state.evicting if node else state.evicting.discard(binding.pod)
    return follow_pod(replace(assume(state, binding, node), evicting=evicting), binding.pod, policy)


def _bindable(pod: Pod) -> bool:
    return not (pod.node or pod.terminating)


def _blame(state: ClusterState, pods: Iterable[str], cause: Cause | None, *, stuck: bool = False) -> ClusterState:
    causes, stuck_pods, change_log = state.causes, state.stuck, state.change_log
    for key in pods:
        if (member := state.members.get(key)) and member.phase is MemberPhase.PENDING:
            former = causes.get(key)
            if not (former and cause and former.reason == cause.reason and stuck == (key in stuck_pods)):
                change_log = change_log.then(CAUSE, key)
            causes, stuck_pods = put(causes, key, cause), put(stuck_pods, key, stuck or None)
    return replace(state, causes=causes, stuck=stuck_pods, change_log=change_log)


def _set_evicting(state: ClusterState, victims: Iterable[Binding], mark: bool | None, policy: Policy) -> ClusterState:
    for victim in victims:
        pod, member = state.pods.get(victim.pod), state.members.get(victim.pod)
        if member and member.job and state.jobs[member.job].phase is not Phase.FREE and member.pod.terminating:
            # Its job has been stopped, and takes it along.
            continue
        if pod is None:
            state = seat(state, victim, None, policy) if mark else state
        elif pod.uid == victim.uid and not (pod.terminating or pod.finished):
            state = follow_pod(replace(state, evicting=put(state.evicting, pod.key, mark)), pod.key, policy)
    return state


def _mark_overdue(state: ClusterState, overdue: Overdue, policy: Policy) -> ClusterState:
    for each in overdue.pods:
        if (pod := state.pods.get(each.pod)) and pod.uid == each.uid:
            state = follow_pod(replace(state, overdue=state.overdue.insert(pod.key, overdue.workload)), pod.key, policy)
    return state


def _spare(state: ClusterState, pods: Iterable[str]) -> ClusterState:
    for key in filter(state.pods.__contains__, pods):
        spared = state.eviction_backoff.insert(key, state.time + SPARED_SECONDS)
        state = replace(state, eviction_backoff=spared, change_log=state.change_log.then(EVICTION_BACKOFF, key))
    return state


def _set_hold(state: ClusterState, key: str, hold: Hold | None) -> ClusterState:
    former = state.holds.get(key)
    if former is hold:
        return state
    # The pods are then told again, with their nominated nodes. A reservation that only moves is not news.
    if not (former and hold and former.purpose is hold.purpose is Purpose.RESERVATION):
        state = _blame(state, [place.pod for each in (former, hold) if each for place in each.places], None)
    return replace(
        end_search_backoff(state), holds=put(state.holds, key, hold), change_log=state.change_log.then(HOLD, key)
    )


def _release(state: ClusterState, released: Released) -> ClusterState:
    hold = state.holds.get(released.key)
    state = _set_hold(note_lapse(state, released.key), released.key, None)
    if not released.requeue or released.workload not in state.workloads:
        return state
    pause = Deferral(state.time + released.requeue, released.requeue, hold.purpose if hold else Purpose.PROVISIONING)
    requeued = state.requeued.insert(released.workload, pause)
    return replace(state, requeued=requeued, change_log=state.change_log.then(DEFERRAL, released.workload))


def _defer(state: ClusterState, deferred: Deferred) -> ClusterState:
    if deferred.workload not in state.workloads:
        return state
    deferral = Deferral(state.time + deferred.seconds, deferred.seconds)
    state = replace(state, change_log=state.change_log.then(DEFERRAL, deferred.workload))
    if deferred.costly:
        return replace(state, search_backoff=state.search_backoff.insert(deferred.workload, deferral))
    return replace(state, deferrals=state.deferrals.insert(deferred.workload, deferral))


def _update_slice(
    state: ClusterState, plugin: str, owned: StateSlice[Any], update: Callable[..., Any] | None, *arguments: Any
) -> ClusterState:
    before = state.slices.get(owned.name, owned.initial)
    try:
        after = update(before, *arguments) if update else before
        hidden = after is not before and owned.shown is not None and owned.shown(after) is owned.shown(before)
    except Exception:
        plugin_failures[plugin] += 1
        log.exception("a reducer failed, and its slice misses this record", extra={"plugin": plugin, "seq": state.seq})
        return state
    if after is before:
        return state
    change_log = state.change_log if hidden else state.change_log.then(SLICE, owned.name)
    return replace(state, slices=state.slices.insert(owned.name, after), change_log=change_log)
