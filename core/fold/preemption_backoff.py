"""Ends preemption loops, by counting how often work that was evicted comes back and evicts others.

The rules of entitlement give a victim no right to evict its preemptor, but over several resources, pools and
priorities workloads can still evict each other in a circle. Every such loop has that step, so a limit on it ends them.
"""

import math
from collections.abc import Iterable

from msgspec.structs import replace
from rpds import HashTrieMap

from moorage.core.events import Evict
from moorage.core.model.hold import Hold, Purpose
from moorage.core.model.pod import Binding
from moorage.core.model.workload import Member
from moorage.core.state.cluster import PREEMPTION_BACKOFF, ClusterState, PreemptionBackoff

_MOST_ROUNDS = 2
_EXPIRY_SECONDS = 600.0


def backoff_key(member: Member) -> str:
    """Return a key that a pod shares with its replacements: its queue, priority and owner."""
    pod, queue = member.pod, member.membership.queue if member.membership else ""
    owner = next((owner.uid or owner.name for owner in pod.owners if owner.controller), None)
    return f"{queue}/{pod.priority}/{pod.namespace}/{member.job or owner or member.workload_key}"


def preemption_blocked_until(state: ClusterState, member: Member, hold: Hold | None) -> float:
    """Return until when the pod may evict nobody. That is for ever if nothing but evictions has happened since."""
    backoff = state.preemption_backoff.get(backoff_key(member))
    # A preemptor plans again only if it is losing its hold.
    if backoff and backoff.rounds >= _MOST_ROUNDS and (backoff.lost or (hold and hold.purpose is Purpose.PREEMPTION)):
        return _expiry(state, backoff)
    return -math.inf


def note_eviction(state: ClusterState, evict: Evict) -> ClusterState:
    """Count a round for a preemptor that had itself lost its capacity, and record that the victims have lost theirs."""
    if evict.hold is None:
        return state
    state = note_lost_hold(state, evict.hold.key)
    preemptors, entries = _entries_of(state, evict.hold.places), state.preemption_backoff
    for key, backoff in preemptors.items():
        if backoff.lost:
            entries = entries.insert(key, PreemptionBackoff(backoff.rounds + 1, False, state.time))
    # A preemptor that has never lost its capacity is part of no circle, and can evict only so many times.
    is_newcomer = not any(backoff.lost or backoff.rounds for backoff in preemptors.values())
    return _note_loss(replace(state, preemption_backoff=entries), evict.victims, reset_rounds=is_newcomer)


def note_lost_hold(state: ClusterState, key: str) -> ClusterState:
    """Count a preemptor whose hold ends unused as having been evicted, unless its own eviction was refused."""
    hold = state.holds.get(key)
    if hold is None or hold.purpose is not Purpose.PREEMPTION:
        return state
    refused = any(victim.pod in state.eviction_backoff for victim in hold.awaits)
    return state if refused else _note_loss(state, hold.places)


def note_outside_change(state: ClusterState) -> ClusterState:
    """Record that something happened that no eviction caused, which lets the present entries expire."""
    if not state.preemption_backoff or state.last_outside_change == state.time:
        return state
    return replace(state, last_outside_change=state.time, change_log=state.change_log.then(PREEMPTION_BACKOFF, ""))


def _note_loss(state: ClusterState, pods: Iterable[Binding], *, reset_rounds: bool = False) -> ClusterState:
    """Record that these pods have lost their capacity. Expired entries are pruned here, now and then."""
    entries = state.preemption_backoff
    if state.time >= state.backoff_pruned_at + _EXPIRY_SECONDS:
        entries = HashTrieMap({key: each for key, each in entries.items() if state.time < _expiry(state, each)})
        state = replace(state, backoff_pruned_at=state.time)
    for key, backoff in _entries_of(state, pods).items():
        entries = entries.insert(key, PreemptionBackoff(0 if reset_rounds else backoff.rounds, True, state.time))
    return replace(state, preemption_backoff=entries)


def _entries_of(state: ClusterState, pods: Iterable[Binding]) -> dict[str, PreemptionBackoff]:
    """Return the entries of these pods, with a blank one for any that is missing or has expired."""
    entries, blank = {}, PreemptionBackoff(0, False, state.time)
    for key in {backoff_key(state.members[each.pod]) for each in pods if each.pod in state.members}:
        backoff = state.preemption_backoff.get(key)
        entries[key] = backoff if backoff and state.time < _expiry(state, backoff) else blank
    return entries


def _expiry(state: ClusterState, backoff: PreemptionBackoff) -> float:
    return backoff.time + _EXPIRY_SECONDS if state.last_outside_change > backoff.time else math.inf
