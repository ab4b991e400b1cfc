"""The immutable state of the cluster. States share structure, so holding an old one is free."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import islice
from typing import Any

import msgspec
from rpds import HashTrieMap

from moorage.core.events import AnyObject, PolicyRecord, Wait
from moorage.core.model.admission import AdmissionStatus
from moorage.core.model.base import Value
from moorage.core.model.hold import Hold, Purpose
from moorage.core.model.node import Node, NodeUsage
from moorage.core.model.objects import NODE, POD, Object
from moorage.core.model.pod import Allotment, Cause, Pod
from moorage.core.model.resources import Resources
from moorage.core.model.stage import PinnedQueue, Stage
from moorage.core.model.workload import Member, Orphan
from moorage.core.model.workload_pods import WorkloadPods
from moorage.core.state.jobs import BudgetQueue, JobState, PodOwnership

EMPTY: HashTrieMap[str, Any] = HashTrieMap()

# The kinds of change that are not an object's own kind.
DEFERRAL = "<deferral>"
SLICE = "<slice>"
CAUSE = "<cause>"
HOLD = "<hold>"
EVICTION_BACKOFF = "<spared>"
PREEMPTION_BACKOFF = "<bout>"
JOB = "<job>"

_LONGEST_TRAIL = 20_000
_TRAIL_KEPT = 5_000


class ChangeLog(msgspec.Struct, frozen=True, eq=False):
    """What changed lately, newest first, so that a memo can catch up without comparing whole states."""

    # (kind, key). The tuple's identity marks this point in this history, and outlives the trimming of the change log.
    change: tuple[str, str] | None = None
    earlier: ChangeLog | None = None
    length: int = 0

    def then(self, kind: str, key: str) -> ChangeLog:
        change_log = self if self.length < _LONGEST_TRAIL else self._trimmed()
        return ChangeLog((kind, key), change_log, change_log.length + 1)

    def since(self, other: ChangeLog) -> set[tuple[str, str]] | None:
        """Return the changes since the other change log, or None if this one does not lead back there."""
        changes: set[tuple[str, str]] = set()
        if self is other:
            return changes
        for change in self._changes():
            if change is other.change:
                return changes
            changes.add(change)
        return None

    def between(self, other: ChangeLog) -> set[tuple[str, str]] | None:
        """The same for one that may have forked from this: the changes on both since then."""
        changes: set[tuple[str, str]] = set()
        ours, theirs = self, other
        while ours is not theirs:
            if ours.length < theirs.length:
                ours, theirs = theirs, ours
            if ours.change is None or ours.earlier is None:
                # Trimming makes new links.
                return self.since(other)
            changes.add(ours.change)
            ours = ours.earlier
        return changes

    def _changes(self) -> Iterator[tuple[str, str]]:
        link = self
        while link.change is not None and link.earlier is not None:
            yield link.change
            link = link.earlier

    def _trimmed(self) -> ChangeLog:
        change_log = ChangeLog()
        for change in reversed(list(islice(self._changes(), _TRAIL_KEPT))):
            change_log = ChangeLog(change, change_log, change_log.length + 1)
        return change_log

    def __repr__(self) -> str:
        return f"Trail(length={self.length})"


class Deferral(Value, frozen=True):
    until: float
    seconds: float
    # For a requeued workload, that of the hold that came to nothing.
    purpose: Purpose = Purpose.PROVISIONING


class PreemptionBackoff(Value, frozen=True):
    """How often some pods have lost their room and then evicted others; which of the two was last, and when."""

    rounds: int
    lost: bool
    time: float


class ClusterState(msgspec.Struct, frozen=True, kw_only=True):
    seq: int = 0
    time: float = 0.0
    policy: PolicyRecord = PolicyRecord()

    # Facts, which a snapshot saves. Objects are as last observed, and go by namespace/name.
    pods: HashTrieMap[str, Pod] = EMPTY
    nodes: HashTrieMap[str, Node] = EMPTY
    others: HashTrieMap[str, HashTrieMap[str, Object[Any]]] = EMPTY
    # The node of each pod whose bind is decided, until the watch shows it; and of each expected pod that has room.
    assumed: HashTrieMap[str, str] = EMPTY
    # What those of them were given there that need anything.
    allotments: HashTrieMap[str, Allotment] = EMPTY
    causes: HashTrieMap[str, Cause] = EMPTY
    # The pending pods whose last wait was marked so.
    stuck: HashTrieMap[str, bool] = EMPTY
    deferrals: HashTrieMap[str, Deferral] = EMPTY
    # The costly ones, which end early.
    search_backoff: HashTrieMap[str, Deferral] = EMPTY
    slices: HashTrieMap[str, Any] = EMPTY
    holds: HashTrieMap[str, Hold] = EMPTY
    # The workloads whose holds came to nothing, and that may not hold again yet.
    requeued: HashTrieMap[str, Deferral] = EMPTY
    # The pods whose eviction is decided, until the watch shows it; and until when those that were refused are spared.
    evicting: HashTrieMap[str, bool] = EMPTY
    eviction_backoff: HashTrieMap[str, float] = EMPTY
    # When each of our pods that holds room got it.
    starts: HashTrieMap[str, float] = EMPTY
    # Since when each partly bound gang has been below its minimum. None if it only lost members that had succeeded.
    below_min_since: HashTrieMap[str, float | None] = EMPTY
    # When a pod last gave up room.
    last_freed_at: float = 0.0
    # By lineage; when old ones were last dropped; and when, since there were any, something else last happened.
    preemption_backoff: HashTrieMap[str, PreemptionBackoff] = EMPTY
    backoff_pruned_at: float = 0.0
    last_outside_change: float = 0.0
    # By job, what this process has decided of its admission.
    admission_statuses: HashTrieMap[str, AdmissionStatus] = EMPTY
    # The node on which room was held for each pending pod while it was expected.
    nominated_nodes: HashTrieMap[str, str] = EMPTY
    # By workload.
    stages: HashTrieMap[str, Stage] = EMPTY
    pinned_queues: HashTrieMap[str, PinnedQueue] = EMPTY
    # By pod key, the terms that a pod had when it lost an owner.
    orphans: HashTrieMap[str, Orphan] = EMPTY
    # The workload that each overdue pod was of.
    overdue: HashTrieMap[str, str] = EMPTY
    # By workload, the minimum that a gang had before an edit raised it above what runs.
    raised_from: HashTrieMap[str, int] = EMPTY

    # Indexes, which follow from the facts.
    members: HashTrieMap[str, Member] = EMPTY
    workloads: HashTrieMap[str, WorkloadPods] = EMPTY
    loads: HashTrieMap[str, NodeUsage] = EMPTY
    # Each job; the job of each pod that may have one; and by (kind, key), the jobs and pods that looked an object up.
    jobs: HashTrieMap[str, JobState] = EMPTY
    ownerships: HashTrieMap[str, PodOwnership] = EMPTY
    dependents: HashTrieMap[tuple[str, str], HashTrieMap[str, bool]] = HashTrieMap()
    # By namespace, the large jobs whose pods are expected, or will be once it is their turn.
    budget_queues: HashTrieMap[str, BudgetQueue] = EMPTY
    # For each label key, how many unfinished pods select other pods by it.
    selected_label_keys: HashTrieMap[str, int] = EMPTY
    # What each queue's own pods hold. It is kept only if some slice has a meter.
    allocated: HashTrieMap[str, Resources] = EMPTY

    change_log: ChangeLog = msgspec.field(default_factory=ChangeLog)

    def objects(self, kind: str) -> HashTrieMap[str, Any]:
        if kind == POD.id:
            return self.pods
        return self.nodes if kind == NODE.id else self.others.get(kind, EMPTY)

    def deferred_until(self, workload: str) -> float:
        found = (
            (self.deferrals.get(workload), self.search_backoff.get(workload))
            if self.deferrals or self.search_backoff
            else ()
        )
        return max((deferral.until for deferral in found if deferral), default=-math.inf)

    def nominations(self, wait: Wait) -> dict[str, str]:
        """Only a preemptor's pods are nominated: Karpenter would add no nodes for a starved one that was."""
        holds = filter(None, (self.holds.get(key) for key in (wait.workload, *wait.pods[:1])))
        return {place.pod: place.node for hold in holds if hold.purpose is Purpose.PREEMPTION for place in hold.places}

    def all_objects(self) -> list[AnyObject]:
        others = [other for objects in self.others.values() for other in objects.values()]
        return [*self.nodes.values(), *others, *self.pods.values()]
