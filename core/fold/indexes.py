"""`put_member`: the one way to change a member, which keeps the indexes and facts that depend on members in step."""

from __future__ import annotations

from typing import TypeVar

from msgspec.structs import replace
from rpds import HashTrieMap

from moorage.core.fold.usage import end_run, end_unseen_run
from moorage.core.model.gpus import cost_of
from moorage.core.model.node import NO_USAGE
from moorage.core.model.objects import POD
from moorage.core.model.pod import label_keys_selected_by, occupies_node
from moorage.core.model.resources import add
from moorage.core.model.workload import Member, MemberPhase
from moorage.core.model.workload_pods import NO_PODS, WorkloadPods
from moorage.core.policy import Policy
from moorage.core.state.cluster import DEFERRAL, ClusterState

V = TypeVar("V")


def put_member(state: ClusterState, key: str, new: Member | None, policy: Policy) -> ClusterState:
    """Add or replace the member with this pod key, or with None remove it."""
    if state.allotments and key in state.allotments and key not in state.assumed:
        state = replace(state, allotments=state.allotments.remove(key))
    old = state.members.get(key)
    if new is old or (new and new.job and new == old):
        return state
    placed = new and occupies_node(new.pod)
    if old and occupies_node(old.pod):
        state = end_search_backoff(state)
        if not placed:
            state = replace(state, last_freed_at=state.time)
    is_running = bool(placed and new and new.membership)
    if new and new.pod.finished and old is None:
        state = end_unseen_run(state, new, policy)
    elif old and key in state.starts and not is_running:
        state = end_run(state, old, new, policy)
    if is_running != (key in state.starts):
        state = replace(state, starts=put(state.starts, key, start_of(key, state) if is_running else None))
    for member, times in ((old, -1), (new, 1)):
        if member:
            state = end_search_backoff(state, only=member.workload_key or "") if state.search_backoff else state
            state = _count_member(state, member, times, policy)
    if key in state.causes and (new is None or new.phase is not MemberPhase.PENDING):
        state = replace(state, causes=state.causes.remove(key), stuck=state.stuck.discard(key))
    state = _update_workload_timers(state, old, new)
    return replace(state, members=put(state.members, key, new), change_log=state.change_log.then(POD.id, key))


def start_of(key: str, state: ClusterState) -> float:
    """Return when the pod got its node: as the API server says, or else now."""
    pod = state.pods.get(key)
    return pod.started if pod and pod.started else state.time


def end_search_backoff(state: ClusterState, only: str | None = None) -> ClusterState:
    """Let every workload whose search was costly be tried again, or `only` the one with this key."""
    for workload in state.search_backoff or ():
        if only in (None, workload):
            change_log = state.change_log.then(DEFERRAL, workload)
            state = replace(state, search_backoff=state.search_backoff.remove(workload), change_log=change_log)
    return state


def is_partly_bound(workload_pods: WorkloadPods | None) -> bool:
    """Say whether a gang occupies nodes and is below its minimum, or has an extra pod set that is below its own.

    Expected replacements do not count towards that.
    """
    if workload_pods is None or not workload_pods.allocated:
        return False
    return workload_pods.below_minimum(without=workload_pods.replacements()) or bool(workload_pods.broken_sets())


def put(entries: HashTrieMap[str, V], key: str, value: V | None) -> HashTrieMap[str, V]:
    """Insert the value, or with None remove the key."""
    return entries.discard(key) if value is None else entries.insert(key, value)


def _count_member(state: ClusterState, member: Member, times: int, policy: Policy) -> ClusterState:
    """Add the member to the indexes by node, queue, workload and label, or with `times=-1` take it out."""
    pod, loads, workloads, label_keys = member.pod, state.loads, state.workloads, state.selected_label_keys
    if occupies_node(pod):
        usage = loads.get(pod.node, NO_USAGE)
        usage = usage.with_pod(pod) if times > 0 else usage.without_pod(pod)
        loads = put(loads, pod.node, usage if usage.pods else None)
        if policy.meters and member.membership:
            held = add(state.allocated.get(member.membership.queue, {}), cost_of(pod), times)
            state = replace(state, allocated=put(state.allocated, member.membership.queue, held or None))
    if workload := member.workload_key:
        workload_pods = workloads.get(workload, NO_PODS)
        workload_pods = workload_pods.with_member(member) if times > 0 else workload_pods.without_member(member)
        workloads = put(workloads, workload, workload_pods if workload_pods.groups else None)
    if (pod.affinity or pod.spread) and not pod.finished:
        for label in label_keys_selected_by(pod):
            label_keys = put(label_keys, label, label_keys.get(label, 0) + times or None)
    return replace(state, loads=loads, workloads=workloads, selected_label_keys=label_keys)


def _update_workload_timers(state: ClusterState, old: Member | None, new: Member | None) -> ClusterState:
    """Start or stop a gang's time below its minimum, and drop the backoffs of a workload that has gone."""
    # A gang whose succeeded members are cleaned up is finishing, not broken.
    finishing = bool(old and old.pod.succeeded and not new)
    for member in (old, new):
        if member is None or (membership := member.membership) is None:
            continue
        is_gang = membership.minimum > 1 or membership.pod_sets
        if not (is_gang or state.below_min_since or state.deferrals or state.requeued):
            continue
        key = member.workload_key or ""
        if member is old and key not in state.workloads and (state.deferrals or state.requeued):
            state = replace(state, deferrals=state.deferrals.discard(key), requeued=state.requeued.discard(key))
        if key in state.below_min_since:
            if not is_partly_bound(state.workloads.get(key)):
                state = replace(state, below_min_since=state.below_min_since.remove(key))
                state = replace(state, raised_from=state.raised_from.discard(key))
        elif is_gang and is_partly_bound(state.workloads.get(key)):
            state = replace(state, below_min_since=state.below_min_since.insert(key, None if finishing else state.time))
            if former := _former_minimum(old, new):
                state = replace(state, raised_from=state.raised_from.insert(key, former))
    return state


def _former_minimum(old: Member | None, new: Member | None) -> int:
    """Return the gang's former minimum if it has fallen short because an edit raised that, or else 0.

    That is so if the changed member still runs in the same gang, since the gang has then lost nobody.
    """
    if old and new and old.membership and old.workload_key == new.workload_key:
        return old.membership.minimum if old.phase is new.phase is MemberPhase.STARTED else 0
    return 0
