"""Counts how often work that lost its room comes back and evicts, which is how every eviction loop goes round.

Claims are judged so that a victim has no right to strike back, but over several resources, pools and priorities they
can still form a circle. The count is what guarantees an end.
"""

from __future__ import annotations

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
_MEMORY_SECONDS = 600.0


def lineage_of(member: Member) -> str:
    """Name what a pod has in common with its replacements."""
    pod, queue = member.pod, member.membership.queue if member.membership else ""
    owner = next((owner.uid or owner.name for owner in pod.owners if owner.controller), None)
    return f"{queue}/{pod.priority}/{pod.namespace}/{member.job or owner or member.workload_key}"


def preemption_blocked_until(state: ClusterState, member: Member, hold: Hold | None) -> float:
    """Return until when the pod may evict nobody. That is for ever if nothing else has happened since."""
    backoff = state.preemption_backoff.get(lineage_of(member))
    # A preemptor plans again only if it is losing its hold.
    if backoff and backoff.rounds >= _MOST_ROUNDS and (backoff.lost or (hold and hold.purpose is Purpose.PREEMPTION)):
        return _forgotten_at(state, backoff)
    return -math.inf


def note_eviction(state: ClusterState, evict: Evict) -> ClusterState:
    if evict.hold is None:
        return state
    state = note_lapse(state, evict.hold.key)
    # An evictor that has never lost its room is part of no circle, and can evict only so many times.
    newcomer = not any(backoff.lost or backoff.rounds for backoff in _bouts_of(state, evict.hold.places).values())
    for lineage, backoff in _bouts_of(state, evict.hold.places).items():
        if backoff.lost:
            state = replace(
                state,
                preemption_backoff=state.preemption_backoff.insert(
                    lineage, PreemptionBackoff(backoff.rounds + 1, False, state.time)
                ),
            )
    return _note_loss(state, evict.victims, afresh=newcomer)


def note_lapse(state: ClusterState, key: str) -> ClusterState:
    """A preemptor whose room is taken has lost it as a victim has. One whose eviction was refused has not."""
    hold = state.holds.get(key)
    if (
        hold is None
        or hold.purpose is not Purpose.PREEMPTION
        or any(each.pod in state.eviction_backoff for each in hold.awaits)
    ):
        return state
    return _note_loss(state, hold.places)


def note_outside_change(state: ClusterState) -> ClusterState:
    """Something happened that no eviction caused."""
    if not state.preemption_backoff or state.last_outside_change == state.time:
        return state
    return replace(state, last_outside_change=state.time, change_log=state.change_log.then(PREEMPTION_BACKOFF, ""))


def _note_loss(state: ClusterState, pods: Iterable[Binding], *, afresh: bool = False) -> ClusterState:
    preemption_backoff = state.preemption_backoff
    if state.time >= state.backoff_pruned_at + _MEMORY_SECONDS:
        preemption_backoff = HashTrieMap(
            {key: backoff for key, backoff in preemption_backoff.items() if state.time < _forgotten_at(state, backoff)}
        )
        state = replace(state, backoff_pruned_at=state.time)
    for lineage, backoff in _bouts_of(state, pods).items():
        preemption_backoff = preemption_backoff.insert(
            lineage, PreemptionBackoff(0 if afresh else backoff.rounds, True, state.time)
        )
    return replace(state, preemption_backoff=preemption_backoff)


def _bouts_of(state: ClusterState, pods: Iterable[Binding]) -> dict[str, PreemptionBackoff]:
    lineages = {lineage_of(state.members[each.pod]) for each in pods if each.pod in state.members}
    found = ((lineage, state.preemption_backoff.get(lineage)) for lineage in lineages)
    fresh = PreemptionBackoff(0, False, state.time)
    return {
        lineage: backoff if backoff and state.time < _forgotten_at(state, backoff) else fresh
        for lineage, backoff in found
    }


def _forgotten_at(state: ClusterState, backoff: PreemptionBackoff) -> float:
    return backoff.time + _MEMORY_SECONDS if state.last_outside_change > backoff.time else math.inf
