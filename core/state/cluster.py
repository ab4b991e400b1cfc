"""The immutable state of the cluster. States share structure, so holding an old one is free."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import msgspec
from rpds import HashTrieMap

from moorage.core.events import AnyObject, PolicyRecord, Wait
from moorage.core.model.admission import AdmissionStatus
from moorage.core.model.base import Value
from moorage.core.model.device_index import NO_DEVICES, DeviceIndex
from moorage.core.model.devices import PodClaim
from moorage.core.model.hold import Hold, Purpose
from moorage.core.model.node import Node, NodeUsage
from moorage.core.model.objects import NODE, POD, Object
from moorage.core.model.pod import Allotment, Cause, Pod
from moorage.core.model.resources import Resources
from moorage.core.model.stage import PinnedQueue, Stage
from moorage.core.model.start_terms import StartTerms
from moorage.core.model.usage import Period, Run
from moorage.core.model.workload import Member, Orphan
from moorage.core.model.workload_pods import WorkloadPods
from moorage.core.state.jobs import BudgetQueue, JobState, PodOwnership

EMPTY: HashTrieMap[str, Any] = HashTrieMap()

# The kinds of entry in the change log that are no object's kind.
DEFERRAL = "<deferral>"
SLICE = "<slice>"
CAUSE = "<cause>"
HOLD = "<hold>"
EVICTION_BACKOFF = "<eviction backoff>"
PREEMPTION_BACKOFF = "<preemption backoff>"
JOB = "<job>"
ENDED_RUN = "<ended run>"

_MOST_CHANGES = 20_000
_CHANGES_KEPT = 5_000


class ChangeLog(msgspec.Struct, frozen=True, eq=False):
    """A linked list of what changed lately, newest first, by which a cache catches up without comparing states.

    Each `change` is (kind, key). The tuple's identity marks that point in that history, and outlives trimming.
    """

    change: tuple[str, str] | None = None
    earlier: ChangeLog | None = None
    length: int = 0

    def then(self, kind: str, key: str) -> ChangeLog:
        """Return the log with one more change."""
        change_log = self if self.length < _MOST_CHANGES else self._trimmed()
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
        """Like `since`, for a log that may have forked from this one: return the changes on both since the fork."""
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
        for change in reversed(list(islice(self._changes(), _CHANGES_KEPT))):
            change_log = ChangeLog(change, change_log, change_log.length + 1)
        return change_log

    def __repr__(self) -> str:
        return f"ChangeLog(length={self.length})"


class Deferral(Value, frozen=True):
    """A backoff: when it ends, and how long it is. In `requeued`, `purpose` is that of the hold that expired."""

    until: float
    seconds: float
    purpose: Purpose = Purpose.PROVISIONING


class PreemptionBackoff(Value, frozen=True):
    """How many `rounds` an owner's pods have made of losing their capacity and then evicting others.

    `lost` says that the last of the two was a loss, and `time` is when it happened.
    """

    rounds: int
    lost: bool
    time: float


class ClusterState(msgspec.Struct, frozen=True, kw_only=True):
    """All that the scheduler knows, after some record of the log. Only the fold makes new ones.

    Facts come from events, and a `Snapshot` saves them. Indexes follow from facts, and `rebuild` recomputes them.
    An object's key is `namespace/name`, and a workload's is `namespace/kind/name`.
    """

    seq: int = 0
    """The sequence number of the last record that was applied."""
    time: float = 0.0
    """The time of that record, in seconds since the epoch."""
    policy: PolicyRecord = PolicyRecord()
    """The plugins and settings that the controller last started with."""

    # Facts.
    pods: HashTrieMap[str, Pod] = EMPTY
    """Every pod, as last observed."""
    observed_nodes: HashTrieMap[str, Node] = EMPTY
    """Every node, as last observed."""
    others: HashTrieMap[str, HashTrieMap[str, Object[Any]]] = EMPTY
    """All other watched objects, by `Kind.id` and then by key."""
    assumed: HashTrieMap[str, str] = EMPTY
    """By pod, the node of a decided bind that the watch has not shown yet, or of an expected pod."""
    allotments: HashTrieMap[str, Allotment] = EMPTY
    """By pod, the devices and volumes that were chosen for an assumed pod."""
    causes: HashTrieMap[str, Cause] = EMPTY
    """By pod, why a pending pod waits."""
    stuck: HashTrieMap[str, bool] = EMPTY
    """The pending pods that would not start however long they waited for others."""
    deferrals: HashTrieMap[str, Deferral] = EMPTY
    """By workload, a backoff: its binds were refused, planning it failed, or its job has not been seen yet."""
    search_backoff: HashTrieMap[str, Deferral] = EMPTY
    """By workload, the backoff after a costly search. A change to it or freed capacity ends that."""
    slices: HashTrieMap[str, Any] = EMPTY
    """By name, the state that plugins keep for themselves."""
    holds: HashTrieMap[str, Hold] = EMPTY
    """By `Hold.key`, capacity and quota that are kept for pods that cannot take them yet."""
    requeued: HashTrieMap[str, Deferral] = EMPTY
    """By workload, the backoff after a hold expired unused. It may not reserve or provision until that ends."""
    evicting: HashTrieMap[str, bool] = EMPTY
    """The pods whose eviction is decided, until the watch shows it."""
    eviction_backoff: HashTrieMap[str, float] = EMPTY
    """By pod, until when it is not chosen as a victim, after its eviction was refused."""
    starts: HashTrieMap[str, float] = EMPTY
    """By pod, when each of our pods that occupies a node got it."""
    below_min_since: HashTrieMap[str, float | None] = EMPTY
    """By workload, since when a partly bound gang is below its minimum. None if it is finishing."""
    last_freed_at: float = 0.0
    """When a pod last ceased to occupy a node."""
    preemption_backoff: HashTrieMap[str, PreemptionBackoff] = EMPTY
    """By `backoff_key`, the rounds of being evicted and then evicting that an owner's pods have made."""
    backoff_pruned_at: float = 0.0
    """When expired entries were last pruned from `preemption_backoff`."""
    last_outside_change: float = 0.0
    """When the last change that no eviction caused happened. It is kept only while `preemption_backoff` is in use."""
    admission_statuses: HashTrieMap[str, AdmissionStatus] = EMPTY
    """By job, its latest admission, where this controller has decided or observed anything of it."""
    nominated_nodes: HashTrieMap[str, str] = EMPTY
    """By pod, the node that an expected pod held for a real one that is now pending."""
    stages: HashTrieMap[str, Stage] = EMPTY
    """By workload, whether it is enqueued, or how far its gang timeout has come."""
    notes: HashTrieMap[str, Mapping[str, str]] = EMPTY
    """By a job's uid, the `Terms.notes` that its object does not have yet."""
    pinned_queues: HashTrieMap[str, PinnedQueue] = EMPTY
    """By job, the queue that a dialect's job of pods had at its first bind."""
    orphans: HashTrieMap[str, Orphan] = EMPTY
    """By pod, the terms that it had when it lost an owner."""
    overdue: HashTrieMap[str, str] = EMPTY
    """By pod, the workload of a pod that cannot finish terminating, and now counts only on its node."""
    raised_from: HashTrieMap[str, int] = EMPTY
    """By workload, the minimum that a gang had before an edit or an upgrade raised it above what runs."""
    start_terms: HashTrieMap[str, StartTerms] = EMPTY
    """By pod, what was agreed when it started."""
    lost_claims: HashTrieMap[str, tuple[PodClaim, ...]] = EMPTY
    """By pod, the claims that it had when one was deleted or deallocated under it. It still has those devices."""
    user_turns: HashTrieMap[str, int] = EMPTY
    """By user, the sequence number of their latest bind."""
    ended_runs: HashTrieMap[str, Run] = EMPTY
    """The runs that have ended, and that no UsageRecord has in full yet."""
    metered_since: float = 0.0
    """When the first controller of this log began to keep those."""
    usage_gaps: HashTrieMap[str, Period] = EMPTY
    """The times since then in which no controller watched, and that no UsageRecord has yet."""

    # Indexes.
    nodes: HashTrieMap[str, Node] = EMPTY
    """Every node as the planner sees it: with the devices that DRA drivers publish on it."""
    devices: DeviceIndex = NO_DEVICES
    """The pools, classes and claims of DRA."""
    members: HashTrieMap[str, Member] = EMPTY
    """By pod, each real or expected pod as the planner sees it."""
    workloads: HashTrieMap[str, WorkloadPods] = EMPTY
    """By workload, its members."""
    loads: HashTrieMap[str, NodeUsage] = EMPTY
    """By node, the pods that occupy it and their summed requests."""
    jobs: HashTrieMap[str, JobState] = EMPTY
    """By `JobId.key`, all that is known of each job."""
    ownerships: HashTrieMap[str, PodOwnership] = EMPTY
    """By pod, its job and what it inherits, for each pod that may have a job."""
    dependents: HashTrieMap[tuple[str, str], HashTrieMap[str, bool]] = HashTrieMap()
    """By (kind, key) of an object, the jobs and pods to work out again when it changes."""
    controlled: HashTrieMap[str, HashTrieMap[str, Object[Any]]] = EMPTY
    """By `controlled_index`, the objects of placeholder kinds that have one controller."""
    budget_queues: HashTrieMap[str, BudgetQueue] = EMPTY
    """By namespace, the large jobs that have or await a share of its budget of expected pods."""
    selected_label_keys: HashTrieMap[str, int] = EMPTY
    """By label key, how many unfinished pods select other pods by it."""
    allocated: HashTrieMap[str, Resources] = EMPTY
    """By queue, what its own pods occupy. It is kept only if some slice has a meter."""

    change_log: ChangeLog = msgspec.field(default_factory=ChangeLog)
    """What changed lately, so that caches can catch up."""

    def objects(self, kind: str) -> HashTrieMap[str, Any]:
        """Return the objects of the kind with this `Kind.id`, by key."""
        if kind == POD.id:
            return self.pods
        return self.observed_nodes if kind == NODE.id else self.others.get(kind) or self.controlled.get(kind, EMPTY)

    def deferred_until(self, workload: str) -> float:
        """Return until when the workload is in a backoff, and is not to be tried."""
        if not (self.deferrals or self.search_backoff):
            return -math.inf
        found = (self.deferrals.get(workload), self.search_backoff.get(workload))
        return max((deferral.until for deferral in found if deferral), default=-math.inf)

    def nominations(self, wait: Wait) -> dict[str, str]:
        """Return the `nominatedNodeName` of each of these waiting pods that has one.

        Only a preemptor's pods do. Karpenter would add no nodes for a starved pod that was nominated.
        """
        holds = filter(None, (self.holds.get(key) for key in (wait.workload, *wait.pods[:1])))
        return {place.pod: place.node for hold in holds if hold.purpose is Purpose.PREEMPTION for place in hold.places}

    def all_objects(self) -> list[AnyObject]:
        others = [other for objects in self.others.values() for other in objects.values()]
        return [*self.observed_nodes.values(), *others, *self.pods.values()]
