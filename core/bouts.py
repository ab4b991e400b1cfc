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
from moorage.core.state import BOUT, Bout, ClusterState

_MOST_ROUNDS = 2
_MEMORY_SECONDS = 600.0


def lineage_of(member: Member) -> str:
    """Name what a pod has in common with its replacements."""
    pod, queue = member.pod, member.membership.queue if member.membership else ""
    owner = next((owner.uid or owner.name for owner in pod.owners if owner.controller), None)
    return f"{queue}/{pod.priority}/{pod.namespace}/{member.job or owner or member.workload_key}"


def barred_until(state: ClusterState, member: Member, hold: Hold | None) -> float:
    """Return until when the pod may evict nobody. That is for ever if nothing else has happened since."""
    bout = state.bouts.get(lineage_of(member))
    # A preemptor plans again only if it is losing its hold.
    if bout and bout.rounds >= _MOST_ROUNDS and (bout.lost or (hold and hold.purpose is Purpose.PREEMPTION)):
        return _forgotten_at(state, bout)
    return -math.inf


def note_eviction(state: ClusterState, evict: Evict) -> ClusterState:
    if evict.hold is None:
        return state
    state = note_lapse(state, evict.hold.key)
    # An evictor that has never lost its room is part of no circle, and can evict only so many times.
    newcomer = not any(bout.lost or bout.rounds for bout in _bouts_of(state, evict.hold.places).values())
    for lineage, bout in _bouts_of(state, evict.hold.places).items():
        if bout.lost:
            state = replace(state, bouts=state.bouts.insert(lineage, Bout(bout.rounds + 1, False, state.time)))
    return _note_loss(state, evict.victims, afresh=newcomer)


def note_lapse(state: ClusterState, key: str) -> ClusterState:
    """A preemptor whose room is taken has lost it as a victim has. One whose eviction was refused has not."""
    hold = state.holds.get(key)
    if hold is None or hold.purpose is not Purpose.PREEMPTION or any(each.pod in state.spared for each in hold.awaits):
        return state
    return _note_loss(state, hold.places)


def note_news(state: ClusterState) -> ClusterState:
    """Something happened that no eviction caused."""
    if not state.bouts or state.news == state.time:
        return state
    return replace(state, news=state.time, trail=state.trail.then(BOUT, ""))


def _note_loss(state: ClusterState, pods: Iterable[Binding], *, afresh: bool = False) -> ClusterState:
    bouts = state.bouts
    if state.time >= state.swept + _MEMORY_SECONDS:
        bouts = HashTrieMap({key: bout for key, bout in bouts.items() if state.time < _forgotten_at(state, bout)})
        state = replace(state, swept=state.time)
    for lineage, bout in _bouts_of(state, pods).items():
        bouts = bouts.insert(lineage, Bout(0 if afresh else bout.rounds, True, state.time))
    return replace(state, bouts=bouts)


def _bouts_of(state: ClusterState, pods: Iterable[Binding]) -> dict[str, Bout]:
    lineages = {lineage_of(state.members[each.pod]) for each in pods if each.pod in state.members}
    found = ((lineage, state.bouts.get(lineage)) for lineage in lineages)
    fresh = Bout(0, False, state.time)
    return {lineage: bout if bout and state.time < _forgotten_at(state, bout) else fresh for lineage, bout in found}


def _forgotten_at(state: ClusterState, bout: Bout) -> float:
    return bout.time + _MEMORY_SECONDS if state.news > bout.time else math.inf
