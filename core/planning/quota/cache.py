"""Keeps each queue's figures in step with the state."""

from collections.abc import Iterator
from typing import Protocol

from moorage.core.framework.queues import Queue, QueueInfo
from moorage.core.framework.view import View
from moorage.core.model.gpus import cost_of
from moorage.core.model.hold import Hold, Purpose, is_held_by
from moorage.core.model.node import NO_USAGE
from moorage.core.model.pod import occupies_node
from moorage.core.model.queue import CLUSTER, Account, Pool
from moorage.core.model.resources import accrue
from moorage.core.model.workload import Charges, Member, MemberPhase
from moorage.core.planning.cache.capacity import Capacity, DeviceSizes
from moorage.core.planning.cache.changes import Changes
from moorage.core.planning.quota.tree import QueueNode, QueueTree, sprout, translate, within
from moorage.core.planning.quota.usage import Charge, Column, QueueUsage, RunningPodIndex
from moorage.core.policy import Policy
from moorage.core.reasons import UNSCHEDULABLE
from moorage.core.state.cluster import ClusterState


class QuotaCache:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._sources = policy.queue_kinds
        self._declared: tuple[dict[str, Queue], dict[str, Pool]] = ({}, {})
        # The queues as the tree has them, with what is withheld taken off.
        self._planted: dict[str, Queue] = {}
        self._state = ClusterState()
        self.pods: dict[str, Charge] = {}
        # What each hold charges, reservations too, though those are posted to no tally.
        self.held: dict[str, list[Charge]] = {}
        self.held_in: dict[str, set[str]] = {}
        self._holds_of: dict[str, set[str]] = {}
        self._holds: dict[str, Hold] = {}
        # How many holds wait for each pool to grow.
        self.growing: dict[str, int] = {}
        # The queues that have pods of their own.
        self.in_use: set[str] = set()
        self.tree = QueueTree({}, (), policy, self._sprout)
        self.capacity = Capacity({}, policy.node_selector, policy.devices)
        self.running_pods = RunningPodIndex()
        self.sizes = DeviceSizes(policy.devices.gpu)
        # Our pods that have a part of a GPU, or ask for one.
        self.sharers: set[str] = set()
        # Whether the last changes took in the nodes' sizes, and other schedulers' pods.
        self.resized = self.retotalled = False
        # The unknown queues that no pod names any more.
        self.dropped: list[QueueNode] = []
        # The net change in the flavors' use. A pod that takes the place of an expected one makes none.
        self._recharged: dict[tuple[str, str, tuple[Column, ...], Charges], int] = {}
        self._ranks: dict[str, tuple[str, int | None]] = {}

    def queue_node(self, queue: str) -> QueueNode:
        return self.tree.queue_nodes.get(queue) or self.tree.add_unknown(queue)

    def taken_of(self, account: Account) -> int:
        """Return what all queues hold or have been promised, and other schedulers' pods."""
        usages = (queue_node.total for queue_node in self.tree.root.children.values())
        ours = sum(
            column.get(account, 0) for each in usages for column in (each.allocated, each.leaving, each.promised)
        )
        return ours + self.capacity.foreign.get(account, 0)

    def catch_up(self, state: ClusterState, changes: Changes) -> None:
        self._state, pods, nodes = state, changes.pods, changes.nodes
        self.resized = self.retotalled = False
        edited, pools = bool(changes.touched & self._sources), self._declared[1]
        self._declared = translate(state, self._policy) if edited else self._declared
        if self._declared[1] != pools:
            self.capacity = Capacity(self._declared[1], self._policy.node_selector, self._policy.devices)
            pods, nodes, changes.tree = pods.union(state.members), nodes.union(state.nodes), True
        if self.sizes.catch_up(nodes, state.nodes) and self.sharers:
            pods, changes.tree = pods | self.sharers, True
        if resized := [name for name in nodes if self.capacity.set_node(name, state.nodes.get(name))]:
            self.resized = True
            pods = pods.union(pod.key for name in resized for pod in state.loads.get(name, NO_USAGE).pods)
        if edited or resized:
            queues = {name: within(queue, self.capacity.size) for name, queue in self._declared[0].items()}
            regrown = any(self._sprout(name) != queue for name, queue in self.tree.sprouts.items())
            if changes.tree or regrown or queues != self._planted:
                self._replant(queues)
                changes.tree = True
        several = len(self.in_use) > 1
        for key in pods:
            self._enter_pod(key, changes)
        if self._holds or changes.holds:
            self._enter_holds(changes)
        if self._recharged or changes.jobs:
            self._note_flavors(changes)
        if self.retotalled:
            changes.queues.update(root.name for root in self.tree.root.counted_in)
        self._drop_unused(changes.queues & self.tree.sprouts.keys())
        if several != (len(self.in_use) > 1):
            changes.prospects.update(self.tree.queue_nodes)

    def _drop_unused(self, undeclared: set[str]) -> None:
        """Remove those of these undeclared queues that have neither pods nor children, the deepest first."""
        self.dropped = []
        for name in sorted(undeclared, key=lambda name: -len(self.queue_node(name).path)):
            if name not in self.in_use and not self.queue_node(name).children:
                self.dropped.append(self.queue_node(name))
                self.tree.remove(self.dropped[-1])

    def _note_flavors(self, changes: Changes) -> None:
        changes.trees.update(tree for tree, *_ in self._recharged)
        self._recharged.clear()
        # An admitted job's priority bears on who may evict it.
        for key in changes.jobs:
            job_state = self._state.jobs.get(key)
            rank = (
                (job_state.overrides.queue, job_state.overrides.priority)
                if job_state and job_state.overrides.grants
                else None
            )
            if rank and self._ranks.get(key, rank) != rank and rank[0] in self.tree.queue_nodes:
                changes.trees.add(self.tree.queue_nodes[rank[0]].path[-1].name)
            self._ranks.pop(key, None)
            self._ranks |= {key: rank} if rank else {}

    def _sprout(self, name: str) -> Queue | None:
        queue = sprout(name, self._state, self._policy)
        return queue and within(queue, self.capacity.size)

    def _replant(self, queues: dict[str, Queue]) -> None:
        usages = {
            name: queue_node.own
            for name, queue_node in self.tree.queue_nodes.items()
            if queue_node.own.running or queue_node.own.waiting
        }
        self._planted, self.tree = queues, QueueTree(queues, self._declared[1], self._policy, self._sprout)
        for name, usage in usages.items():
            self.queue_node(name).own = usage
        for queue_node in (*reversed(self.tree.queue_nodes.values()), *self.tree.root.counted_in):
            parts = [queue_node.own, *(child.total for child in queue_node.children.values())]
            queue_node.total = QueueUsage(parts) if queue_node.children else queue_node.own

    def _enter_pod(self, key: str, changes: Changes) -> None:
        member, old = self._state.members.get(key), self.pods.pop(key, None)
        placed = member.pod if member and occupies_node(member.pod) else None
        self.retotalled |= self.capacity.set_foreign(key, placed if member and not member.membership else None)
        if new := self._entry(member) if member else None:
            self.pods[key] = new
        if self.sharers or (member and member.pod.share):
            (self.sharers.add if new and member and member.pod.share else self.sharers.discard)(key)
        if old != new:
            self._post(old, -1, changes)
            self._post(new, 1, changes)
        self.running_pods.discard(key)
        if placed and placed.terminating:
            self.running_pods.leaving[key] = placed
        elif placed and new and member and member.membership:
            started, time_limit = self._state.starts[key], member.membership.time_limit
            if self.running_pods.add(key, placed, new, started, time_limit):
                changes.prospects.add(new.queue)

    def _entry(self, member: Member) -> Charge | None:
        pod, membership, workload = self.sizes.sized(member.pod), member.membership, member.workload_key
        if membership is None or workload is None:
            return None
        columns: tuple[Column, ...]
        if occupies_node(pod):
            columns = (
                ("leaving",)
                if pod.terminating
                else ("allocated",)
                if membership.preemptible
                else ("allocated", "non_preemptible")
            )
            region = self.capacity.region(pod.node)
            return Charge(
                membership.queue, workload, columns, region, cost_of(pod), None, member.charges, membership.accounts
            )
        if member.phase is not MemberPhase.PENDING:
            return None
        cause, stuck = self._state.causes.get(pod.key), pod.key in self._state.stuck
        columns = () if stuck else ("pending",)
        if cause and cause.reason == UNSCHEDULABLE:
            columns += ("marked_stuck" if stuck else "marked",)
        return Charge(
            membership.queue,
            workload,
            columns,
            self.capacity.confining(pod),
            cost_of(pod),
            pod.created,
            priority=pod.priority,
        )

    def _enter_holds(self, changes: Changes) -> None:
        """A hold's charges follow its pods and its nodes' pools, so it is entered again when those may have changed."""
        keys = changes.holds.union(*(self._holds_of.get(workload, ()) for workload in changes.workloads))
        for key in keys.union(self._holds) if self.resized or changes.tree else keys:
            if old := self._holds.pop(key, None):
                accrue(self.growing, {old.pool: bool(old.pool)}, -1)
                _unfile(self._holds_of, old.workload, key)
                for entry in self.held[key][:1]:
                    _unfile(self.held_in, entry.queue, key)
                self._post_hold(self.held.pop(key), -1, changes)
            if hold := self._state.holds.get(key):
                self._holds[key], self.held[key] = hold, list(self._hold_entries(hold))
                accrue(self.growing, {hold.pool: bool(hold.pool)}, 1)
                self._holds_of.setdefault(hold.workload, set()).add(key)
                for entry in self.held[key][:1]:
                    self.held_in.setdefault(entry.queue, set()).add(key)
                self._post_hold(self.held[key], 1, changes)
            changes.holds.add(key)

    def _hold_entries(self, hold: Hold) -> Iterator[Charge]:
        for place in hold.places:
            member = self._state.members.get(place.pod)
            if member and member.membership and is_held_by(hold, place, member):
                pod, columns = member.pod, tuple[Column, ...]()
                if hold.purpose is not Purpose.RESERVATION:
                    columns = ("promised",) if member.membership.preemptible else ("promised", "non_preemptible")
                region = self.capacity.region(place.node) if place.node else self.capacity.confining(pod)
                if hold.pool and hold.pool not in region:
                    region = (CLUSTER, *sorted((*region[1:], hold.pool)))
                yield Charge(
                    member.membership.queue,
                    hold.workload,
                    columns,
                    region,
                    cost_of(self.sizes.sized(pod)),
                    None,
                    self._charges(hold, member),
                )

    def _charges(self, hold: Hold, member: Member) -> Charges:
        assert member.membership is not None
        grant = next((grant for grant in hold.grants if grant.role == member.membership.pod_set), None)
        return self._state.jobs[member.job].resolved.terms.exchange.charges(member.pod.requests, grant) if grant else ()

    def _post_hold(self, entries: list[Charge], times: int, changes: Changes) -> None:
        for entry in entries:
            changes.prospects.add(entry.queue)
            if entry.columns:
                self._post(entry, times, changes)
            else:
                changes.queues.update(queue_node.name for queue_node in self.queue_node(entry.queue).counted_in)

    def _post(self, entry: Charge | None, times: int, changes: Changes) -> None:
        if entry is None:
            return
        queue_node = self.queue_node(entry.queue)
        if entry.charges:
            accrue(
                self._recharged, {(queue_node.path[-1].name, entry.workload, entry.columns, entry.charges): 1}, times
            )
        if queue_node.children:
            queue_node.own.post(entry, times)
        for each in queue_node.counted_in:
            each.total.post(entry, times)
            changes.queues.add(each.name)
        (self.in_use.add if queue_node.own.running or queue_node.own.waiting else self.in_use.discard)(entry.queue)
        if times < 0 and entry.created is None:
            changes.prospects.add(entry.queue)


def _unfile(index: dict[str, set[str]], name: str, key: str) -> None:
    index[name].remove(key)
    if not index[name]:
        del index[name]


class QueueAccess(Protocol):
    """The quota cache with the read-only views that plugins are given of it. `Queues` is the one implementation."""

    quota_cache: QuotaCache
    view: View
    has_other_accounts: bool

    def info(self, queue_node: QueueNode) -> QueueInfo: ...
    def peek(self, name: str) -> QueueInfo: ...
