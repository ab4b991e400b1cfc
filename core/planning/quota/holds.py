"""Applies the state's holds to the node cache, so that the capacity that they hold counts as used.

A unit may ignore some holds, such as its own, so each cycle says which are to be applied.
"""

import math
from collections import defaultdict
from collections.abc import Collection

from msgspec.structs import replace

from moorage.core.framework.rules import Depends
from moorage.core.model.hold import Hold, Purpose
from moorage.core.model.pod import Mention, Pod, occupies_node
from moorage.core.model.resources import total
from moorage.core.planning.cache.changes import Changes
from moorage.core.planning.cache.node_cache import NominatedPods, pods_once_started
from moorage.core.planning.messages import Message
from moorage.core.planning.placement.placer import NodeFinder
from moorage.core.planning.placement.request import PlacementRequest, enforce_requests
from moorage.core.planning.quota.cache import QuotaCache

# A pod that is still there so long after its grace period is stuck, as on a dead node, and no plan counts on it.
OVERDUE_SECONDS = 300.0


def overdue_at(pod: Pod) -> float:
    """Return the time from which a terminating pod is taken to be stuck. For other pods that is never."""
    return pod.leaves + OVERDUE_SECONDS if pod.leaves else math.inf


def _about(pod: Pod, what: str) -> Message:
    return Message(f"{pod.key} {what}", (Mention(pod.namespace, pod.key, "pod"),))


class HoldCache:
    """The holds, with what follows from them. Each mapping is by the key of a hold unless it says otherwise.

    Attributes:
        nominated: The stand-ins for a hold's pods, by node. A hold of quota alone has no entry.
        reservations: For each reservation, the time by which a pod must end to be allowed to backfill it.
        priorities: The priority of each hold's workload.
        _applied: The holds that the node cache now shows.
        _holds_by_name: By a node's name or an awaited pod's key, the holds that it matters to.
    """

    def __init__(self, node_finder: NodeFinder, quota_cache: QuotaCache) -> None:
        self._node_cache = node_finder.node_cache
        self._rules = node_finder.rules
        self._quota_cache = quota_cache
        self._holds: dict[str, Hold] = {}
        self.nominated: dict[str, dict[str, NominatedPods]] = {}
        self._applied: set[str] = set()
        self._holds_by_name: dict[str, set[str]] = defaultdict(set)
        self.reservations: dict[str, float] = {}
        self.priorities: dict[str, int] = {}

    def catch_up(self, changes: Changes) -> None:
        """Take in the changed holds, find those that other changes affect, and update the backfill deadlines."""
        # The nodes that holds came to, or left.
        nodes = {node for key in changes.holds for node in self.nominated.get(key, ())}
        for key in changes.holds:
            self._remove(key, changes)
            if hold := self._node_cache.state.holds.get(key):
                self._add(hold)
                nodes |= hold.nodes
        changes.affected_holds |= changes.holds
        if not self._holds:
            return
        for name in (*nodes, *changes.loads, *changes.nodes, *changes.pods):
            changes.affected_holds.update(self._holds_by_name.get(name, ()))
        # The node cache worked out which pods the holds await before the quota cache knew the new pods' time limits.
        for node in changes.loads & self._node_cache.nominated.keys():
            self._node_cache.refresh_nominated(node)
        for key in changes.affected_holds & self.reservations.keys():
            hold, former = self._holds[key], self.reservations[key]
            self.reservations[key] = -math.inf if hold.start is None else min(hold.start, self._last_end(hold))
            if self.reservations[key] != former:
                if holder := self._quota_cache.queue_of_hold(key):
                    changes.queues.update(each.name for each in holder.counted_in)
                if self.reservations[key] > former:
                    self._node_cache.note_freed(hold.nodes, changes)

    def apply_except(self, ignored: Collection[str]) -> None:
        """Apply all holds but these to the node cache. Only the difference from the last call costs anything."""
        if not self.nominated:
            return
        wanted = self.nominated.keys() - ignored
        for key in self._applied - wanted:
            self._node_cache.remove_nominated(key, self.nominated[key])
        for key in wanted - self._applied:
            self._node_cache.add_nominated(key, self.nominated[key])
        self._applied = wanted

    def on_node(self, node: str) -> list[NominatedPods]:
        """List the stand-ins of all the holds on a node."""
        return [self.nominated[key][node] for key in sorted(self._holds_by_name.get(node, ()))]

    def awaited(self, hold: Hold) -> list[Pod]:
        """List the pods that the hold waits for, and that are still on their nodes."""
        members = ((self._node_cache.state.members.get(each.pod), each.uid) for each in hold.awaits)
        return [member.pod for member, uid in members if member and member.pod.uid == uid and occupies_node(member.pod)]

    def end(self, pod: Pod) -> float:
        """Return when the pod will have gone, as far as is known."""
        return pod.leaves if pod.terminating else self._quota_cache.running_pods.deadline(pod.key)

    def expected_start(self, hold: Hold) -> float | None:
        """Return when the hold's pods should start: when the last awaited pod ends, if that is known."""
        start = self._last_end(hold)
        return start if hold.start is not None and hold.since < start < math.inf else hold.start

    def fault(self, hold: Hold, request: PlacementRequest, now: float) -> Message | None:
        """Say why a hold whose pods do not fit yet will no longer serve them, if that is so."""
        awaited = self.awaited(hold)
        if not awaited:
            return Message("the pods that it waited for have gone, and it still does not fit")
        for pod in awaited:
            if hold.purpose is Purpose.PREEMPTION and not pod.terminating:
                return _about(pod, "was not evicted")
            if overdue_at(pod) <= now:
                return _about(pod, "is stuck in terminating")
        nodes, rows = {place.pod: place.node for place in hold.places if place.node}, self._node_cache.table.rows
        if not nodes:
            return None
        for pod_class in request.pod_classes:
            of_node = (each for each in pod_class.shape.filters if each.rule.depends is Depends.NODE)
            feasible = self._rules.feasible(pod_class.pods[0], of_node)
            for node in sorted({nodes[pod.key] for pod in pod_class.pods if pod.key in nodes}):
                if node in rows and hold.purpose is Purpose.PREEMPTION and self._awaits_driver(pod_class.pods[0], node):
                    continue
                if node not in rows or not feasible[rows[node]]:
                    return Message(f"node {node} no longer takes it")
                if enforce_requests(pod_class.shape.filters) and self._is_taken(hold, node):
                    return Message(f"its room on node {node} was taken")
        return None

    def _awaits_driver(self, pod: Pod, name: str) -> bool:
        """Say whether a driver may only be restarting. Nobody else should be evicted for that before the victims go."""
        node = self._node_cache.state.nodes[name]
        if pod.devices and (node.devices is None or any(pool.problem for pool in node.devices.pools)):
            return bool(pod.devices.claims) or not node.allocatable.keys() >= pod.requests.keys()
        return any("/" in resource and resource not in node.allocatable for resource in pod.requests)

    def _is_taken(self, hold: Hold, node: str) -> bool:
        """Say whether the node will lack the hold's requests, given the pods that stay and the later holds.

        A later hold either respected this one or outranked it, so it is this one that must yield.
        """
        later = (other for key in self._holds_by_name[node] if (other := self._holds[key]).seq >= hold.seq)
        # No reservation undoes a preemption, whose victims are already going.
        holds = [self.nominated[each.key][node] for each in later if each.purpose in (Purpose.PREEMPTION, hold.purpose)]
        future = total(pod.requests for pod in pods_once_started(self._node_cache.load(node).pods, holds))
        allocatable = self._node_cache.state.nodes[node].allocatable
        wanted = (name for pod in self.nominated[hold.key][node].pods for name in pod.requests)
        return any(future[name] > allocatable.get(name, 0) for name in wanted)

    def _last_end(self, hold: Hold) -> float:
        return max(map(self.end, self.awaited(hold)), default=-math.inf)

    def _add(self, hold: Hold) -> None:
        """Index a hold, and make stand-ins for its pods. They reach the node cache in `apply_except`."""
        self._holds[hold.key] = hold
        workload_pods = self._node_cache.state.workloads.get(hold.workload)
        self.priorities[hold.key] = workload_pods.priority if workload_pods else 0
        for name in _names_of(hold):
            self._holds_by_name[name].add(hold.key)
        if hold.purpose is Purpose.RESERVATION:
            self.reservations[hold.key] = math.inf
        uids, start = {each.uid for each in hold.awaits}, -math.inf if hold.start is None else hold.start

        def awaits(pod: Pod) -> bool:
            return pod.uid in uids or pod.terminating or self._quota_cache.running_pods.deadline(pod.key) <= start

        stand_ins: dict[str, list[Pod]] = {node: [] for node in hold.nodes}
        for place in hold.places:
            if place.node and (member := self._node_cache.state.members.get(place.pod)):
                # The name is one that no pod can have, since the real one may be placed while this is still there.
                name = f"{member.pod.name} (held for {hold.key})"
                stand_in = replace(member.pod, name=name, node=place.node, allotted=place.allotment, held=True)
                stand_ins[place.node].append(stand_in)
        if stand_ins:
            self.nominated[hold.key] = {node: NominatedPods(tuple(pods), awaits) for node, pods in stand_ins.items()}

    def _remove(self, key: str, changes: Changes) -> None:
        """Forget a hold, and record that its capacity is free."""
        if (hold := self._holds.pop(key, None)) is None:
            return
        for name in _names_of(hold):
            self._holds_by_name[name].remove(key)
            if not self._holds_by_name[name]:
                del self._holds_by_name[name]
        del self.priorities[key]
        changes.hold_ended = True
        changes.reservation_ended |= self.reservations.pop(key, None) is not None
        nominated = self.nominated.pop(key, {})
        if key in self._applied:
            self._applied.remove(key)
            self._node_cache.remove_nominated(key, nominated)
        self._node_cache.note_freed(nominated, changes)


def _names_of(hold: Hold) -> set[str]:
    # The two cannot collide, since a pod's key has a slash and a node's name has none.
    return hold.nodes | {each.pod for each in hold.awaits}
