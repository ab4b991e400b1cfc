"""A job's real pods, counted by role and by how far they have come."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from rpds import HashTrieMap

from moorage.core.extensions.jobs import PodJobKind
from moorage.core.jobs.charter import Charter
from moorage.core.model.job import UNTRACKED
from moorage.core.model.pod import Pod
from moorage.core.model.resources import add
from moorage.core.policy import Policy
from moorage.core.state import EMPTY, ClusterState


class Presence(enum.StrEnum):
    GATED = enum.auto()
    PENDING = enum.auto()
    PLACED = enum.auto()
    # Terminating on a node.
    LEAVING = enum.auto()
    SUCCEEDED = enum.auto()
    # Failed, deleted before it had a node, or overdue.
    GONE = enum.auto()


# It runs, or still may.
LIVE = (Presence.GATED, Presence.PENDING, Presence.PLACED)
# It has its place in its role, so no other is expected for that.
ARRIVED = (*LIVE, Presence.SUCCEEDED)


class Hand(NamedTuple):
    role: str
    presence: Presence
    # We bind it, as a member of its job's workload.
    ours: bool
    # We bind it, as a member of a gang that its labels or a dialect's group name.
    grouped: bool
    # Its role, or its exclusive group within that.
    slot: str
    # It runs without the finalizer that we took off for an eviction that did not happen.
    untracked: bool
    # It is being deleted, and its job cannot start again until it has gone.
    in_the_way: bool
    # It has been terminating for so long that it counts only on its node.
    overdue: bool


class Crew(NamedTuple):
    hands: HashTrieMap[str, Hand] = EMPTY
    counts: Mapping[Hand, int] = {}

    @classmethod
    def of(cls, keys: Iterable[str], charter: Charter, state: ClusterState, policy: Policy) -> Crew:
        crew = cls()
        for key in keys:
            crew = crew.having(key, hand_of(state.pods[key], charter, state, policy))
        return crew

    def having(self, key: str, hand: Hand | None) -> Crew:
        if (former := self.hands.get(key)) == hand:
            return self
        counts = self.counts
        for each, times in ((former, -1), (hand, 1)):
            counts = add(counts, {each: times}) if each else counts  # type: ignore[arg-type,assignment,dict-item]
        return Crew(self.hands.insert(key, hand) if hand else self.hands.remove(key), counts)

    def count(
        self,
        *presences: Presence,
        role: str | None = None,
        ours: bool | None = None,
        grouped: bool | None = None,
        slot: str | None = None,
    ) -> int:
        return sum(
            count
            for hand, count in self.counts.items()
            if hand.presence in presences
            and role in (None, hand.role)
            and slot in (None, hand.slot)
            and ours in (None, hand.ours)
            and grouped in (None, hand.grouped)
        )

    @property
    def any_untracked(self) -> bool:
        return any(hand.untracked for hand in self.counts)

    @property
    def any_in_the_way(self) -> bool:
        return any(hand.in_the_way for hand in self.counts)

    def stuck_in_the_way(self) -> list[str]:
        """Name the overdue pods that must have gone before the job starts again."""
        stuck = {hand for hand in self.counts if hand.in_the_way and hand.overdue}
        return sorted(key.partition("/")[2] for key, hand in self.hands.items() if hand in stuck) if stuck else []


def hand_of(pod: Pod, charter: Charter, state: ClusterState, policy: Policy) -> Hand:
    placed, going = pod.node or pod.key in state.assumed, pod.terminating or pod.key in state.evicting
    overdue = going and pod.key in state.overdue
    if pod.finished or overdue or (going and not placed):
        presence = Presence.SUCCEEDED if pod.succeeded and pod.created >= charter.since else Presence.GONE
    elif placed:
        presence = Presence.LEAVING if going else Presence.PLACED
    else:
        presence = Presence.GATED if pod.gates else Presence.PENDING
    reading, bound_by_us = state.claims[pod.key].reading, pod.scheduler in policy.record.scheduler_names
    grouped = bound_by_us and not charter.terms.queue and bool((reading and reading.group) or policy.grouped(pod))
    role = slot = _role_of(pod, charter)
    for each in charter.job.roles:
        if each.exclusive and each.name == role:
            slot = each.slot(pod.labels.get(each.exclusive.label, ""))
    untracked = presence is Presence.PLACED and UNTRACKED in pod.annotations
    in_the_way = pod.terminating and _blocks_restart(charter, role)
    return Hand(role, presence, bound_by_us and not grouped, grouped, slot, untracked, in_the_way, overdue)


def _blocks_restart(charter: Charter, role: str) -> bool:
    """A pod of no role, as one whose role an edit has removed, does if those of every role do."""
    return {each.blocks_restart for each in charter.job.roles if role in ("", each.name)} == {True}


def _role_of(pod: Pod, charter: Charter) -> str:
    if isinstance(charter.kind, PodJobKind) and charter.kind.role_of:
        try:
            return str(charter.kind.role_of(pod))
        except Exception:  # noqa: BLE001 - a pod with no role is admitted with none
            return ""
    return charter.job.role_of(pod)
