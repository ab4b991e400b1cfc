"""The state's holds, pinned on their nodes unless the candidate in hand may ignore them."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator

from msgspec.structs import replace

from moorage.core.framework.rules import Depends
from moorage.core.model.hold import Hold, Purpose
from moorage.core.model.pod import Mention, Pod, occupies_node
from moorage.core.model.resources import total
from moorage.core.planning.cache.changes import Changes
from moorage.core.planning.cache.node_cache import NominatedPods
from moorage.core.planning.messages import Message
from moorage.core.planning.placement.placer import NodeFinder
from moorage.core.planning.placement.request import PlacementRequest
from moorage.core.planning.quota.cache import QuotaCache

# A pod that is still there so long after its grace period is stuck, as on a dead node, and no plan counts on it.
OVERDUE_SECONDS = 300.0


def overdue_at(pod: Pod) -> float:
    return pod.leaves + OVERDUE_SECONDS if pod.leaves else math.inf


def _about(pod: Pod, what: str) -> Message:
    return Message(f"{pod.key} {what}", (Mention(pod.namespace, pod.key, "pod"),))


class HoldCache:
    def __init__(self, node_finder: NodeFinder, quota_cache: QuotaCache) -> None:
        self._node_cache = node_finder.node_cache
        self._rules = node_finder.rules
        self._quota_cache = quota_cache
        self._known: dict[str, Hold] = {}
        # Of those that name nodes.
        self.pins: dict[str, dict[str, NominatedPods]] = {}
        self._shown: set[str] = set()
        # The holds that each node, or each awaited pod, matters to.
        self._concerned: dict[str, set[str]] = defaultdict(set)
        # For each reservation, the time by which whoever uses its room must have ended.
        self.windows: dict[str, float] = {}
        self.priorities: dict[str, int] = {}

    def catch_up(self, changes: Changes) -> None:
        # The nodes that holds came to, or left.
        pinned = {node for key in changes.holds for node in self.pins.get(key, ())}
        for key in changes.holds:
            self._forget(key, changes)
            if hold := self._node_cache.state.holds.get(key):
                self._learn(hold)
                pinned |= hold.nodes
        changes.shaken |= changes.holds
        if not self._known:
            return
        for name in (*pinned, *changes.loads, *changes.nodes, *changes.pods):
            changes.shaken.update(self._concerned.get(name, ()))
        # The memo asked the pins before the ledger knew the new pods' time limits.
        for node in changes.loads & self._node_cache.pins.keys():
            self._node_cache.repin(node)
        for key in changes.shaken & self.windows.keys():
            hold, former = self._known[key], self.windows[key]
            self.windows[key] = -math.inf if hold.start is None else min(hold.start, self._last_end(hold))
            if self.windows[key] != former:
                changes.queues.update(self._queues_of(key))
                self._node_cache.note_freed(hold.nodes if self.windows[key] > former else (), changes)

    def show(self, hidden: Collection[str]) -> None:
        """Only the difference from the last call costs anything."""
        if not self.pins:
            return
        wanted = self.pins.keys() - hidden
        for key in self._shown - wanted:
            self._node_cache.unpin(key, self.pins[key])
        for key in wanted - self._shown:
            self._node_cache.pin(key, self.pins[key])
        self._shown = wanted

    def awaited(self, hold: Hold) -> list[Pod]:
        members = ((self._node_cache.state.members.get(each.pod), each.uid) for each in hold.awaits)
        return [member.pod for member, uid in members if member and member.pod.uid == uid and occupies_node(member.pod)]

    def end(self, pod: Pod) -> float:
        """Return when the pod will have gone, as far as is known."""
        return pod.leaves if pod.terminating else self._quota_cache.running_pods.deadline(pod.key)

    def expected_start(self, hold: Hold) -> float | None:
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
        for batch in request.batches if nodes else ():
            filters = batch.shape.filters
            willing = self._rules.feasible(
                batch.pods[0], (each for each in filters if each.rule.depends is Depends.NODE)
            )
            bounded = any(each.rule.enforces_requests for each in filters)
            for node in sorted({nodes[pod.key] for pod in batch.pods if pod.key in nodes}):
                if node not in rows or not willing[rows[node]]:
                    return Message(f"node {node} no longer takes it")
                if bounded and self._is_taken(hold, node):
                    return Message(f"its room on node {node} was taken")
        return None

    def _is_taken(self, hold: Hold, node: str) -> bool:
        """A later hold either respected this one or outranked it, so it is this one that must yield."""
        later = (other for key in self._concerned[node] if (other := self._known[key]).seq >= hold.seq)
        # No reservation undoes a preemption, whose victims are already going.
        pins = [self.pins[other.key][node] for other in later if other.purpose in (Purpose.PREEMPTION, hold.purpose)]
        staying = (pod for pod in self._node_cache.load(node).pods if not any(pin.awaits(pod) for pin in pins))
        future = total(pod.requests for pod in (*staying, *(pod for pin in pins for pod in pin.pods)))
        allocatable = self._node_cache.state.nodes[node].allocatable
        wanted = (name for pod in self.pins[hold.key][node].pods for name in pod.requests)
        return any(future[name] > allocatable.get(name, 0) for name in wanted)

    def _last_end(self, hold: Hold) -> float:
        return max(map(self.end, self.awaited(hold)), default=-math.inf)

    def _queues_of(self, key: str) -> Iterator[str]:
        return (
            queue_node.name
            for entry in self._quota_cache.held[key][:1]
            for queue_node in self._quota_cache.queue_node(entry.queue).counted_in
        )

    def _learn(self, hold: Hold) -> None:
        self._known[hold.key] = hold
        workload_pods = self._node_cache.state.workloads.get(hold.workload)
        self.priorities[hold.key] = workload_pods.priority if workload_pods else 0
        for name in _concerns(hold):
            self._concerned[name].add(hold.key)
        if hold.purpose is Purpose.RESERVATION:
            self.windows[hold.key] = math.inf
        uids, start = {each.uid for each in hold.awaits}, -math.inf if hold.start is None else hold.start

        def awaits(pod: Pod) -> bool:
            return pod.uid in uids or pod.terminating or self._quota_cache.running_pods.deadline(pod.key) <= start

        stand_ins: dict[str, list[Pod]] = {node: [] for node in hold.nodes}
        for place in hold.places:
            if place.node and (member := self._node_cache.state.members.get(place.pod)):
                # The name is one that no pod can have, since the real one may be placed while this is still there.
                name = f"{member.pod.name} (held for {hold.key})"
                stand_ins[place.node].append(
                    replace(member.pod, name=name, node=place.node, allotted=place.allotment, held=True)
                )
        if stand_ins:
            self.pins[hold.key] = {node: NominatedPods(tuple(pods), awaits) for node, pods in stand_ins.items()}

    def _forget(self, key: str, changes: Changes) -> None:
        if (hold := self._known.pop(key, None)) is None:
            return
        for name in _concerns(hold):
            self._concerned[name].remove(key)
            if not self._concerned[name]:
                del self._concerned[name]
        del self.priorities[key]
        changes.released = True
        changes.unreserved |= self.windows.pop(key, None) is not None
        pins = self.pins.pop(key, {})
        if key in self._shown:
            self._shown.remove(key)
            self._node_cache.unpin(key, pins)
        self._node_cache.note_freed(pins, changes)


def _concerns(hold: Hold) -> set[str]:
    # A pod's key has a slash, and a node's name has none.
    return hold.nodes | {each.pod for each in hold.awaits}
