"""The fold: `apply` returns the state that follows from a state and one record of the log.

It is pure, so the same log always gives the same state. `_apply_event` has one case for each kind of event.
"""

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
    Reassign,
    Record,
    Released,
    Staged,
    Started,
    Stopped,
    Synced,
    Wait,
)
from moorage.core.fold.device_updates import bears_on_devices, index_devices
from moorage.core.fold.devices.inventory import node_with_devices
from moorage.core.fold.indexes import end_search_backoff, is_partly_bound, put
from moorage.core.fold.jobs.index import (
    admit_job,
    before_bind,
    give_up_admission,
    index_object,
    index_pod,
    place_expected,
    set_assumed,
    set_stage,
    stop_evicted_jobs,
    unplace_expected_if_idle,
    update_jobs,
)
from moorage.core.fold.jobs.reassignment import reassign_job
from moorage.core.fold.past_usage import is_only_a_new_record, meter_tenants
from moorage.core.fold.preemption_backoff import backoff_key, note_eviction, note_lost_hold, note_outside_change
from moorage.core.fold.snapshot import rebuild
from moorage.core.fold.start_terms import record_start_terms
from moorage.core.fold.usage import drop_recorded, end_missed_run, note_restart
from moorage.core.framework.jobs import Phase
from moorage.core.framework.plugin import StateSlice
from moorage.core.model.hold import Hold, Purpose
from moorage.core.model.node import Node
from moorage.core.model.objects import NODE, POD, Object
from moorage.core.model.pod import Binding, Cause, Pod
from moorage.core.model.usage import USAGE_RECORD
from moorage.core.model.workload import MemberPhase
from moorage.core.policy import Policy
from moorage.core.reasons import SCHEDULER_ERROR
from moorage.core.state.cluster import CAUSE, DEFERRAL, EMPTY, EVICTION_BACKOFF, HOLD, SLICE, ClusterState, Deferral

log = logging.getLogger(__name__)

# Long enough for a disruption budget's status to catch up, and for the next plan to look elsewhere.
_EVICTION_BACKOFF_SECONDS = 30.0


def apply(state: ClusterState, record: Record, policy: Policy) -> ClusterState:
    """Return the state after this record, with the plugins' slices updated too."""
    if isinstance(record.event, Started):
        state = note_restart(state, record.event, record.time)
    for plugin, owned in policy.meters:
        state = _update_slice(state, plugin, owned, owned.meter, record.time, state.allocated)
    before, state = state, _apply_event(replace(state, seq=record.seq, time=record.time), record.event, policy)
    if bears_on_devices(record.event, state):
        state = index_devices(before, state, policy)
        record = _with_needs(record, state)
    if policy.tenants or isinstance(record.event, Started):
        state = meter_tenants(before, state, record.event, policy)
    for plugin, owned in policy.slices:
        state = _update_slice(state, plugin, owned, owned.reduce, record)
    return state


def _with_needs(record: Record, state: ClusterState) -> Record:
    """Show the reducers an observed pod with the devices that its claims ask for."""
    if isinstance(record.event, Observed) and isinstance(pod := record.event.object, Pod) and pod.claim_sources:
        return replace(record, event=Observed(pod.needing(state.members[pod.key].pod.devices)))
    return record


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
            return _set_hold(admit_job(state, event, policy), event.workload, None)
        case Reassign():
            return reassign_job(state, event, policy)
        case Bind():
            return _bind(state, event, policy)
        case BindSucceeded(binding):
            return _assume(state, binding, binding.node, policy)
        case BindFailed(binding, message, refused):
            unbound = _assume(state, binding, None, policy)
            if unbound is state:
                return state
            unbound = unplace_expected_if_idle(unbound, binding.pod, policy)
            return _set_cause(unbound, (binding.pod,) if refused else (), Cause(SCHEDULER_ERROR, message))
        case Wait():
            return _set_cause(state, event.pods, event.cause, stuck=event.stuck)
        case Evict(victims=victims, hold=hold):
            state = stop_evicted_jobs(note_eviction(state, event), event, policy)
            state = _set_evicting(state, victims, True, policy)
            return _set_hold(state, hold.key, hold) if hold else state
        case EvictFailed():
            return _back_off_evictions(_set_evicting(state, event.victims, None, policy), event.refused)
        case Held(hold=hold):
            return _set_hold(note_lost_hold(state, hold.key), hold.key, hold)
        case Released():
            return _release_hold(state, event)
        case Staged(workload, step):
            return set_stage(state, workload, step, policy)
        case Overdue():
            return _mark_overdue(state, event, policy)
        case Deferred():
            return give_up_admission(state, event, policy) if event.unwritten else _defer(state, event)
        case Started():
            return _restart(state, event, policy)
        case Synced():
            return _reread_admissions(state, policy)
        case Gap() | Stopped():
            return state


def _restart(state: ClusterState, started: Started, policy: Policy) -> ClusterState:
    """Begin under a new controller: forget what the last one had decided but not seen done, and rebuild the indexes."""
    is_upgrade = state.policy.planner_version < started.policy.planner_version
    cleared = replace(
        state, assumed=EMPTY, evicting=EMPTY, causes=EMPTY, stuck=EMPTY, deferrals=EMPTY, search_backoff=EMPTY
    )
    cleared = replace(cleared, admission_statuses=EMPTY, nominated_nodes=EMPTY, allotments=EMPTY)
    slices = HashTrieMap(policy.typed_slices(started.slices))
    state = rebuild(replace(cleared, policy=started.policy, slices=slices), policy)
    state = _reread_admissions(state, policy)
    # Nobody was there to complete a gang meanwhile, so each gets its whole grace time again.
    short = (key for key, workload_pods in state.workloads.items() if is_partly_bound(workload_pods))
    since = {key: None if state.below_min_since.get(key, 0) is None else state.time for key in short}
    raised = {key: minimum for key, minimum in state.raised_from.items() if key in since}
    if is_upgrade:
        # The former release may have seen no gang in these, and started their pods one by one.
        raised = {key: 1 for key in since if not _was_bound_as_a_gang(state, key)} | raised
    return replace(state, below_min_since=HashTrieMap(since), raised_from=HashTrieMap(raised))


def _was_bound_as_a_gang(state: ClusterState, workload: str) -> bool:
    pods = (state.pods.get(member.pod.key) for member in state.workloads[workload].running())
    return any(pod and pod.gang_minimum for pod in pods)


def _reread_admissions(state: ClusterState, policy: Policy) -> ClusterState:
    """Take each job's admission from the cluster's record, and note what has changed in the job since.

    Until all kinds are listed a job may look smaller than it is, and what it seemed to give up must not stay lost.
    """
    admitted = sorted(key for key, job in state.jobs.items() if job.admission_status)
    return update_jobs(replace(state, admission_statuses=EMPTY), admitted, policy)


def _set_object(state: ClusterState, kind: str, key: str, observed: AnyObject | None, policy: Policy) -> ClusterState:
    """Store any object but a pod, or with None remove it."""
    came_or_went = kind == NODE.id and (observed is None or key not in state.nodes)
    if came_or_went or kind in policy.queue_kinds or (kind in policy.job_kinds and key not in state.objects(kind)):
        state = note_outside_change(state)
    state, former = end_search_backoff(state), state.objects(kind).get(key)
    keeps_last_good_body = kind in policy.kinds and policy.kinds[kind].only
    if keeps_last_good_body and former and isinstance(observed, Object) and observed.problem:
        observed = replace(observed, body=former.body)
    if observed is None and kind in policy.bookings:
        state = replace(state, stages=state.stages.discard(policy.bookings[kind].workload(key)))
    objects = put(state.objects(kind), key, observed)
    change_log = state.change_log.then(kind, key)
    if kind == NODE.id:
        node = node_with_devices(observed, state.devices) if isinstance(observed, Node) else None
        return replace(state, observed_nodes=objects, nodes=put(state.nodes, key, node), change_log=change_log)
    assert observed is None or isinstance(observed, Object)
    if kind == USAGE_RECORD.id and observed:
        state = drop_recorded(state, observed, policy)
    state = replace(state, others=put(state.others, kind, objects or None), change_log=change_log)
    if is_only_a_new_record(former, observed, policy):
        return state
    return index_object(state, kind, former, observed, policy)


def _delete(state: ClusterState, deleted: Deleted, policy: Policy) -> ClusterState:
    key, known = deleted.key, state.objects(deleted.kind).get(deleted.key)
    if known is None or known.uid != deleted.uid:
        return state
    if deleted.kind != POD.id:
        return _set_object(state, deleted.kind, key, None, policy)
    state = end_missed_run(state, key, policy) if deleted.missed else state
    state = replace(
        _note_deletion(state, key),
        pods=state.pods.remove(key),
        assumed=state.assumed.discard(key),
        evicting=state.evicting.discard(key),
        eviction_backoff=state.eviction_backoff.discard(key),
        orphans=state.orphans.discard(key),
        overdue=state.overdue.discard(key),
        start_terms=state.start_terms.discard(key),
    )
    return index_pod(state, key, policy)


def _observe_pod(state: ClusterState, pod: Pod, policy: Policy) -> ClusterState:
    key = pod.key
    if (known := state.pods.get(key)) and known.uid != pod.uid:
        state = _delete(state, Deleted(POD.id, key, known.uid), policy)
    elif known and pod.succeeded and not known.succeeded and state.members[key].pod.terminating:
        # A container that exits cleanly when it is told to stop has not done its work, and makes up no gang's minimum.
        pod = replace(pod, succeeded=False)
    if pod.terminating and key in state.pods:
        state = _note_deletion(state, key)
    # An update from before our bind may arrive after it, so a pod that could still be bound stays assumed.
    assumed = state.assumed if _bindable(pod) else state.assumed.discard(key)
    evicting = state.evicting.discard(key) if pod.terminating or pod.finished else state.evicting
    start_terms = state.start_terms.insert(key, pod.terms) if pod.terms else state.start_terms
    state = replace(
        state, pods=state.pods.insert(key, pod), assumed=assumed, evicting=evicting, start_terms=start_terms
    )
    state = index_pod(state, key, policy, find_job=True)
    if state.preemption_backoff and not pod.terminating and (member := state.members[key]).membership:
        arrived = not (known and known.uid == pod.uid) and backoff_key(member) not in state.preemption_backoff
        return note_outside_change(state) if arrived or pod.finished else state
    return state


def _note_deletion(state: ClusterState, key: str) -> ClusterState:
    """Tell the preemption backoff if one of our pods is being deleted, and not because we evicted it."""
    ours = state.preemption_backoff and state.members[key].membership
    return note_outside_change(state) if ours and not state.members[key].pod.terminating else state


def _bind(state: ClusterState, bind: Bind, policy: Policy) -> ClusterState:
    if job_state := state.jobs.get(bind.workload):
        state = before_bind(state, job_state, policy)
    state = record_start_terms(state, bind, policy)
    for binding in bind.bindings:
        state = _assume(state, binding, binding.node, policy)
    if state.holds:
        state = _set_hold(_set_hold(state, bind.workload, None), bind.bindings[0].pod, None)
    return state


def _assume(state: ClusterState, binding: Binding, node: str | None, policy: Policy) -> ClusterState:
    """Count a real or an expected pod as being on this node, or with None as pending again."""
    if (pod := state.pods.get(binding.pod)) is None:
        return place_expected(state, binding, node, policy)
    if pod.uid != binding.uid or not _bindable(pod) or state.assumed.get(binding.pod) == node:
        return state
    # A victim whose bind was never sent has nothing to lose, and simply waits again.
    if node is None:
        state = replace(state, evicting=state.evicting.discard(pod.key), start_terms=state.start_terms.discard(pod.key))
    return index_pod(set_assumed(state, binding, node), binding.pod, policy)


def _bindable(pod: Pod) -> bool:
    return not (pod.node or pod.terminating)


def _set_cause(state: ClusterState, pods: Iterable[str], cause: Cause | None, *, stuck: bool = False) -> ClusterState:
    """Record why these pending pods wait. A new message for the same reason is not entered in the change log."""
    causes, stuck_pods, change_log = state.causes, state.stuck, state.change_log
    for key in pods:
        if (member := state.members.get(key)) and member.phase is MemberPhase.PENDING:
            former = causes.get(key)
            same_reason = former and cause and former.reason == cause.reason
            if not same_reason or stuck != (key in stuck_pods):
                change_log = change_log.then(CAUSE, key)
            causes, stuck_pods = put(causes, key, cause), put(stuck_pods, key, stuck or None)
    return replace(state, causes=causes, stuck=stuck_pods, change_log=change_log)


def _set_evicting(
    state: ClusterState, victims: Iterable[Binding], is_evicting: bool | None, policy: Policy
) -> ClusterState:
    """With True, count the victims as terminating. With None, cease to."""
    for victim in victims:
        pod, member = state.pods.get(victim.pod), state.members.get(victim.pod)
        if member and member.job and state.jobs[member.job].phase is not Phase.FREE and member.pod.terminating:
            # Its job has been stopped, so it already counts as terminating.
            continue
        if pod is None:
            state = place_expected(state, victim, None, policy) if is_evicting else state
        elif pod.uid == victim.uid and not (pod.terminating or pod.finished):
            state = index_pod(replace(state, evicting=put(state.evicting, pod.key, is_evicting)), pod.key, policy)
    return state


def _mark_overdue(state: ClusterState, overdue: Overdue, policy: Policy) -> ClusterState:
    for each in overdue.pods:
        if (pod := state.pods.get(each.pod)) and pod.uid == each.uid:
            state = index_pod(replace(state, overdue=state.overdue.insert(pod.key, overdue.workload)), pod.key, policy)
    return state


def _back_off_evictions(state: ClusterState, pods: Iterable[str]) -> ClusterState:
    """Keep the planner from choosing these pods as victims for a while."""
    for key in filter(state.pods.__contains__, pods):
        backoff = state.eviction_backoff.insert(key, state.time + _EVICTION_BACKOFF_SECONDS)
        state = replace(state, eviction_backoff=backoff, change_log=state.change_log.then(EVICTION_BACKOFF, key))
    return state


def _set_hold(state: ClusterState, key: str, hold: Hold | None) -> ClusterState:
    former = state.holds.get(key)
    if former is hold:
        return state
    # Clearing the pods' causes has them reported again, with their nominated nodes. Not so if a reservation only moves.
    if not (former and hold and former.purpose is hold.purpose is Purpose.RESERVATION):
        state = _set_cause(state, [place.pod for each in (former, hold) if each for place in each.places], None)
    state = end_search_backoff(state)
    return replace(state, holds=put(state.holds, key, hold), change_log=state.change_log.then(HOLD, key))


def _release_hold(state: ClusterState, released: Released) -> ClusterState:
    hold = state.holds.get(released.key)
    state = _set_hold(note_lost_hold(state, released.key), released.key, None)
    if not released.requeue or released.workload not in state.workloads:
        return state
    backoff = Deferral(state.time + released.requeue, released.requeue, hold.purpose if hold else Purpose.PROVISIONING)
    requeued = state.requeued.insert(released.workload, backoff)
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
    """Run a plugin's reducer or meter on its slice. A change that is not `shown` stays out of the change log."""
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
