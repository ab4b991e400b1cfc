"""Snapshots: saves the facts of a state, and restores the state by rebuilding its indexes from them."""

import logging
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any, get_origin

import msgspec
from msgspec import field
from msgspec.structs import astuple, fields, replace
from rpds import HashTrieMap

from moorage.core.events import AnyObject, PolicyRecord
from moorage.core.fold.device_updates import rebuild_devices
from moorage.core.fold.indexes import start_of
from moorage.core.fold.jobs.index import rebuild_jobs
from moorage.core.migration import mentions_in_old
from moorage.core.model.admission import AdmissionStatus
from moorage.core.model.base import Value
from moorage.core.model.device_index import DeviceIndex, Inventory
from moorage.core.model.devices import PodClaim
from moorage.core.model.gpus import cost_of
from moorage.core.model.hold import Hold
from moorage.core.model.node import NodeUsage
from moorage.core.model.objects import NODE, POD
from moorage.core.model.pod import Allotment, Cause, Pod, label_keys_selected_by, occupies_node
from moorage.core.model.resources import total
from moorage.core.model.stage import PinnedQueue, Stage
from moorage.core.model.start_terms import StartTerms
from moorage.core.model.usage import Period, Run
from moorage.core.model.workload import Member, Orphan
from moorage.core.model.workload_pods import MemberKey, WorkloadPods, oldest_creation
from moorage.core.policy import Policy
from moorage.core.state.cluster import ChangeLog, ClusterState, Deferral, PreemptionBackoff

log = logging.getLogger(__name__)


class Snapshot(Value, frozen=True, kw_only=True):
    """The facts of a `ClusterState`, as they are stored. A field's `name` is the one that it has in stored logs."""

    seq: int
    time: float
    policy: PolicyRecord
    objects: tuple[AnyObject, ...] = ()
    assumed: Mapping[str, str] = {}
    allotments: Mapping[str, Allotment] = {}
    causes: Mapping[str, Cause] = {}
    deferrals: Mapping[str, Deferral] = {}
    search_backoff: Mapping[str, Deferral] = field(default={}, name="rests")
    slices: Mapping[str, Any] = {}
    stuck: Mapping[str, bool] = {}
    holds: Mapping[str, Hold] = {}
    requeued: Mapping[str, Deferral] = {}
    evicting: Mapping[str, bool] = {}
    eviction_backoff: Mapping[str, float] = field(default={}, name="spared")
    starts: Mapping[str, float] = {}
    below_min_since: Mapping[str, float | None] = field(default={}, name="shortSince")
    preemption_backoff: Mapping[str, PreemptionBackoff] = field(default={}, name="bouts")
    admission_statuses: Mapping[str, AdmissionStatus] = field(default={}, name="tenures")
    nominated_nodes: Mapping[str, str] = field(default={}, name="seats")
    stages: Mapping[str, Stage] = {}
    notes: Mapping[str, Mapping[str, str]] = {}
    pinned_queues: Mapping[str, PinnedQueue] = field(default={}, name="foundings")
    orphans: Mapping[str, Orphan] = {}
    overdue: Mapping[str, str] = {}
    raised_from: Mapping[str, int] = {}
    start_terms: Mapping[str, StartTerms] = {}
    lost_claims: Mapping[str, tuple[PodClaim, ...]] = {}
    user_turns: Mapping[str, int] = {}
    ended_runs: Mapping[str, Run] = {}
    usage_gaps: Mapping[str, Period] = {}
    metered_since: float = 0.0
    last_freed_at: float = field(default=0.0, name="vacated")
    backoff_pruned_at: float = field(default=0.0, name="swept")
    last_outside_change: float = field(default=0.0, name="news")

    @classmethod
    def of(cls, state: ClusterState) -> "Snapshot":
        plain = {name: dict(getattr(state, name).items()) for name in _MAPS}
        plain |= {name: getattr(state, name) for name in _TIMES}
        objects, slices = tuple(state.all_objects()), plain_slices(state)
        snapshot = cls(seq=state.seq, time=state.time, policy=state.policy, objects=objects, slices=slices)
        return replace(snapshot, **plain)

    def restore(self, policy: Policy) -> ClusterState:
        by_kind: dict[str, dict[str, Any]] = defaultdict(dict)
        for stored in self.objects:
            by_kind[stored.kind][stored.key] = policy.typed(stored)
        facts = ClusterState(
            seq=self.seq,
            time=self.time,
            policy=self.policy,
            pods=HashTrieMap(by_kind.pop(POD.id, {})),
            observed_nodes=HashTrieMap(by_kind.pop(NODE.id, {})),
            others=HashTrieMap({kind: HashTrieMap(objects) for kind, objects in by_kind.items()}),
            slices=HashTrieMap(policy.typed_slices(self.slices)),
            **{name: getattr(self, name) for name in _TIMES},
        )
        maps = {name: getattr(self, name) for name in _MAPS}
        if not self.policy.planner_version:
            maps["causes"] = {
                key: replace(old, mentions=mentions_in_old(old.message)) for key, old in self.causes.items()
            }
        return rebuild(replace(facts, **{name: HashTrieMap(each) for name, each in maps.items()}), policy)


# The facts that a snapshot saves as they are. To save another, give both classes a field of that name.
_MAPS = [each.name for each in fields(Snapshot) if get_origin(each.type) is Mapping and each.name != "slices"]
_TIMES = [each.name for each in fields(Snapshot) if each.type is float and each.name != "time"]
# The fields that `rebuild` works out.
_INDEXES = ["members", "workloads", "loads", "selected_label_keys", "allocated"]
_INDEXES += ["jobs", "ownerships", "dependents", "controlled", "budget_queues", "nodes"]


def plain_slices(state: ClusterState) -> dict[str, Any]:
    """Give the slices as plain data. One that cannot be encoded is left out, so that it cannot stop the log."""
    plain = {}
    for name, value in state.slices.items():
        try:
            plain[name] = msgspec.json.decode(msgspec.json.encode(value))
        except (TypeError, ValueError, RecursionError, msgspec.MsgspecError) as error:
            log.warning("a slice cannot be saved", extra={"slice": name, "error": str(error)})
    return plain


def rebuild(state: ClusterState, policy: Policy) -> ClusterState:
    """Compute every index from the facts alone, without the fold's increments."""
    state = rebuild_jobs(rebuild_devices(state, policy), policy)
    if any(claim.is_shared for claim in state.devices.claims.values()):
        # Who pays for a shared claim follows from the members' queues, and bears on the members.
        state = rebuild_jobs(rebuild_devices(state, policy), policy)
    members = dict(sorted(state.members.items(), key=lambda item: item[0]))
    on_node: dict[str, list[Pod]] = defaultdict(list)
    in_queue: dict[str, list[Pod]] = defaultdict(list)
    in_workload: dict[str, list[Member]] = defaultdict(list)
    for member in members.values():
        if occupies_node(member.pod):
            on_node[member.pod.node].append(member.pod)
            if member.membership:
                in_queue[member.membership.queue].append(member.pod)
        if member.workload_key:
            in_workload[member.workload_key].append(member)
    usage = {node: NodeUsage(tuple(pods), total(pod.requests for pod in pods)) for node, pods in on_node.items()}
    unfinished = (member.pod for member in members.values() if not member.pod.finished)
    # Another policy may take other pods for ours, and a snapshot of format 1 has no start times.
    ours = [pod.key for pods in in_queue.values() for pod in pods]
    return replace(
        state,
        starts=HashTrieMap({key: state.starts.get(key, start_of(key, state)) for key in ours}),
        workloads=HashTrieMap({key: _workload_pods(found) for key, found in in_workload.items()}),
        loads=HashTrieMap(usage),
        selected_label_keys=HashTrieMap(Counter(key for pod in unfinished for key in label_keys_selected_by(pod))),
        allocated=HashTrieMap({queue: total(map(cost_of, pods)) for queue, pods in in_queue.items() if policy.meters}),
        change_log=ChangeLog(),
    )


def audit(state: ClusterState, policy: Policy) -> list[str]:
    """Name the indexes in which the fold's increments have come to differ from a rebuild. Tests require none."""
    rebuilt = rebuild(state, policy)
    # HashTrieMap's own != is not the negation of its ==.
    differing = [name for name in _INDEXES if _plain(getattr(state, name)) != _plain(getattr(rebuilt, name))]
    return differing + (["devices"] if _plain(state.devices) != _plain(rebuilt.devices) else [])


def _plain(index: object) -> object:
    if isinstance(index, HashTrieMap):
        return {key: _plain(value) for key, value in index.items()}
    return [_plain(each) for each in astuple(index)] if isinstance(index, DeviceIndex | Inventory) else index


def _workload_pods(members: list[Member]) -> WorkloadPods:
    groups: dict[MemberKey, dict[str, Member]] = defaultdict(dict)
    for member in members:
        groups[MemberKey.of(member)][member.pod.key] = member
    allocated = total(cost_of(member.pod) for member in members if occupies_node(member.pod))
    return WorkloadPods({key: HashTrieMap(group) for key, group in groups.items()}, allocated, oldest_creation(members))
