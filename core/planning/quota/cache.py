"""The quota cache: the queue tree and each queue's usage, kept in step with the state."""

from collections.abc import Iterable, Iterator
from typing import Protocol

from moorage.core.fold.queues import Declared, dynamic_queue, translate
from moorage.core.framework.queues import Queue, QueueInfo
from moorage.core.framework.view import View
from moorage.core.model.dra import DEVICE_CLASS
from moorage.core.model.gpus import cost_of
from moorage.core.model.hold import Hold, Purpose, is_held_by
from moorage.core.model.node import NO_USAGE
from moorage.core.model.pod import occupies_node
from moorage.core.model.queue import CLUSTER, Account, Amounts
from moorage.core.model.resources import accrue
from moorage.core.model.workload import Charges, Member, MemberPhase
from moorage.core.model.workload_pods import WorkloadPods
from moorage.core.planning.cache.capacity import Capacity, DeviceSizes
from moorage.core.planning.cache.changes import Changes
from moorage.core.planning.quota.tree import QueueNode, QueueTree, with_reserved_limits
from moorage.core.planning.quota.usage import Charge, Column, QueueUsage, RunningPodIndex
from moorage.core.policy import Policy
from moorage.core.reasons import UNSCHEDULABLE
from moorage.core.state.cluster import ClusterState


class QuotaCache:
    """The queue tree, and the charge of each pod and hold. A change takes off the old charge and adds the new.

    Attributes:
        declared: The queues, pools and node reservations as their objects have them.
        pod_charges: The charge of each of our pods, by key.
        hold_charges: The charges of each hold, by key. A reservation's are added to no queue's usage.
        holds_by_queue: The keys of each queue's holds.
        growing_pools: How many holds wait for each pool to grow.
        in_use: The queues that have pods of their own.
        gpu_sharers: Our pods that have a part of a GPU, or ask for one.
        nodes_resized, foreign_pods_changed: The last `catch_up` changed what nodes offer, or what other schedulers use.
        removed_queues: The undeclared queues that the last `catch_up` removed, since no pod names them any more.
        _tree_specs: The queues that the tree was built from.
        _flavor_changes: The net change in the use of flavors. A pod that replaces an expected one makes none.
        _admitted_priorities: The queue and the priority that each admitted job last had.
    """

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._sources = policy.queue_kinds | {DEVICE_CLASS.id}
        self.declared = Declared({}, {}, {})
        self._tree_specs: dict[str, Queue] = {}
        self._state = ClusterState()
        self.pod_charges: dict[str, Charge] = {}
        self.hold_charges: dict[str, list[Charge]] = {}
        self.holds_by_queue: dict[str, set[str]] = {}
        self._holds_of: dict[str, set[str]] = {}
        self._holds: dict[str, Hold] = {}
        self.growing_pools: dict[str, int] = {}
        self.in_use: set[str] = set()
        self.tree = QueueTree({}, {}, policy, self._dynamic_queue)
        self.capacity = Capacity({}, policy.node_selector, policy.devices)
        self.running_pods = RunningPodIndex()
        self.sizes = DeviceSizes(policy.devices.gpu)
        self.gpu_sharers: set[str] = set()
        self.nodes_resized = self.foreign_pods_changed = False
        self.removed_queues: list[QueueNode] = []
        self._flavor_changes: dict[tuple[str, str, tuple[Column, ...], Charges], int] = {}
        self._admitted_priorities: dict[str, tuple[str, int | None]] = {}

    def queue_node(self, queue: str) -> QueueNode:
        """Return a queue's node. One that is not in the tree is added as undeclared."""
        return self.tree.queue_nodes.get(queue) or self.tree.add_undeclared(queue)

    def workload_pods(self, workload: str) -> WorkloadPods:
        return self._state.workloads[workload]

    def holds_of(self, workload: str) -> Iterable[str]:
        return self._holds_of.get(workload, ())

    def queue_of_hold(self, key: str) -> QueueNode | None:
        """Return the queue that a hold counts in, or None if none of its pods is left."""
        charges = self.hold_charges[key]
        return self.queue_node(charges[0].queue) if charges else None

    def taken_of(self, account: Account, *, with_holds: bool = True) -> int:
        """Return what all pods hold of an account, whichever scheduler bound them, and what holds are promised."""
        taken = self.capacity.foreign.get(account, 0)
        for usage in (top.total for top in self.tree.root.children.values()):
            taken += usage.allocated.get(account, 0) + usage.terminating.get(account, 0)
            taken += usage.promised.get(account, 0) if with_holds else 0
        return taken

    def catch_up(self, state: ClusterState, changes: Changes) -> None:
        """Update the capacity, then the tree, then the charges of pods and holds, and add to the changes."""
        self._state = state
        self.nodes_resized = self.foreign_pods_changed = False
        pods = self._update_capacity_and_tree(changes)
        several = len(self.in_use) > 1
        for key in pods:
            self._update_pod(key, changes)
        if self._holds or changes.holds:
            self._update_holds(changes)
        if self._flavor_changes or changes.jobs:
            self._note_queue_trees(changes)
        if self.foreign_pods_changed:
            changes.queues.update(root.name for root in self.tree.root.counted_in)
        self._drop_unused(changes.queues & self.tree.undeclared.keys())
        if several != (len(self.in_use) > 1):
            changes.entitlements.update(self.tree.queue_nodes)

    def _update_capacity_and_tree(self, changes: Changes) -> set[str]:
        """Take in the changed nodes, queues and pools, and name the pods whose charges may have changed."""
        state, pods, nodes = self._state, changes.pods, changes.nodes
        edited, former, counted_users = bool(changes.kinds & self._sources), self.declared, self.tree.counts_users
        self.declared = translate(state, self._policy) if edited else self.declared
        changes.tree_rebuilt |= edited and self.declared.reservations != former.reservations
        if self.declared.pools != former.pools:
            self.capacity = Capacity(self.declared.pools, self._policy.node_selector, self._policy.devices)
            pods, nodes, changes.tree_rebuilt = pods.union(state.members), nodes.union(state.nodes), True
        if self.sizes.catch_up(nodes, state.nodes) and self.gpu_sharers:
            pods, changes.tree_rebuilt = pods | self.gpu_sharers, True
        models = set(self.capacity.models)
        if resized := [name for name in nodes if self.capacity.set_node(name, state.nodes.get(name))]:
            self.nodes_resized = True
            pods = pods.union(pod.key for name in resized for pod in state.loads.get(name, NO_USAGE).pods)
        if self.capacity.pools and models != self.capacity.models.keys():
            # Which pools a pod that names a model is sure to land in may have changed.
            pods, changes.tree_rebuilt = pods.union(state.members), True
        if edited or resized:
            queues = {
                name: with_reserved_limits(each, self.capacity.size) for name, each in self.declared.queues.items()
            }
            dynamic_changed = any(self._dynamic_queue(name) != queue for name, queue in self.tree.undeclared.items())
            if changes.tree_rebuilt or dynamic_changed or queues != self._tree_specs:
                self._rebuild_tree(queues)
                changes.tree_rebuilt = True
        return pods if counted_users == self.tree.counts_users else pods.union(state.members)

    def _drop_unused(self, undeclared: set[str]) -> None:
        """Remove those of these undeclared queues that have neither pods nor children, the deepest first."""
        self.removed_queues = []
        for name in sorted(undeclared, key=lambda name: -len(self.queue_node(name).path)):
            if name not in self.in_use and not self.queue_node(name).children:
                self.removed_queues.append(self.queue_node(name))
                self.tree.remove(self.removed_queues[-1])

    def _note_queue_trees(self, changes: Changes) -> None:
        """Record the trees in which the use of flavors changed, or the priority of a possible victim did."""
        changes.queue_trees.update(tree for tree, *_ in self._flavor_changes)
        self._flavor_changes.clear()
        for key in changes.jobs:
            former, job_state = self._admitted_priorities.pop(key, None), self._state.jobs.get(key)
            if job_state and job_state.overrides.grants:
                queue, priority = job_state.overrides.queue, job_state.overrides.priority
                self._admitted_priorities[key] = queue, priority
                if former and former != (queue, priority) and queue in self.tree.queue_nodes:
                    changes.queue_trees.add(self.tree.queue_nodes[queue].path[-1].name)

    def _dynamic_queue(self, name: str) -> Queue | None:
        queue = dynamic_queue(name, self._state, self._policy)
        return queue and with_reserved_limits(queue, self.capacity.size)

    def _rebuild_tree(self, queues: dict[str, Queue]) -> None:
        """Build the tree anew. Each queue keeps its own usage, and the subtrees' totals are summed again."""
        owns = {name: each.own for name, each in self.tree.queue_nodes.items() if each.own.running or each.own.waiting}
        self._tree_specs, self.tree = queues, QueueTree(queues, self.declared.pools, self._policy, self._dynamic_queue)
        for name, usage in owns.items():
            self.queue_node(name).own = usage
        for queue_node in (*reversed(self.tree.queue_nodes.values()), *self.tree.root.counted_in):
            parts = [queue_node.own, *(child.total for child in queue_node.children.values())]
            queue_node.total = QueueUsage(parts) if queue_node.children else queue_node.own

    def _update_pod(self, key: str, changes: Changes) -> None:
        """Replace a pod's charge, and its entry among the running pods."""
        member, old = self._state.members.get(key), self.pod_charges.pop(key, None)
        placed = member.pod if member and occupies_node(member.pod) else None
        foreign = placed if member and not member.membership else None
        self.foreign_pods_changed |= self.capacity.set_foreign(key, foreign)
        if new := self._charge_of(member) if member else None:
            self.pod_charges[key] = new
        if new and member and member.pod.share:
            self.gpu_sharers.add(key)
        else:
            self.gpu_sharers.discard(key)
        if old != new:
            self._apply(old, -1, changes)
            self._apply(new, 1, changes)
        self.running_pods.discard(key)
        if placed and placed.terminating:
            self.running_pods.terminating[key] = placed
        elif placed and new and member and member.membership:
            is_first = self.running_pods.add(key, placed, new, self._state.starts[key], member.membership)
            changes.entitlements.update([new.queue] if is_first else [])

    def _charge_of(self, member: Member) -> Charge | None:
        """Return the charge of a pod of ours that is pending or occupies a node."""
        pod, membership, workload = self.sizes.sized(member.pod), member.membership, member.workload_key
        if membership is None or workload is None:
            return None
        queue = membership.queue
        if occupies_node(pod):
            columns: tuple[Column, ...] = ("terminating",)
            if not pod.terminating:
                columns = ("allocated",) if membership.preemptible else ("allocated", "non_preemptible")
            region = self.capacity.region(pod.node)
            user, accounts = membership.user if self.tree.counts_users else None, membership.accounts
            return Charge(queue, workload, columns, region, cost_of(pod), None, member.charges, accounts, user=user)
        if member.phase is not MemberPhase.PENDING:
            return None
        cause, stuck = self._state.causes.get(pod.key), pod.key in self._state.stuck
        columns = () if stuck else ("pending",)
        if cause and cause.reason == UNSCHEDULABLE:
            columns += ("unschedulable_stuck" if stuck else "unschedulable",)
        region = self.capacity.sure_region(pod)
        return Charge(queue, workload, columns, region, cost_of(pod), pod.created, priority=pod.priority)

    def _update_holds(self, changes: Changes) -> None:
        """Charge again the holds that changed, and those whose pods or whose nodes' pools may have."""
        keys = changes.holds.union(*(self._holds_of.get(workload, ()) for workload in changes.workloads))
        if self.nodes_resized or changes.tree_rebuilt:
            keys = keys.union(self._holds)
        for key in keys:
            if old := self._holds.pop(key, None):
                accrue(self.growing_pools, {old.pool: bool(old.pool)}, -1)
                _remove_from(self._holds_of, old.workload, key)
                for charge in self.hold_charges[key][:1]:
                    _remove_from(self.holds_by_queue, charge.queue, key)
                self._apply_hold(self.hold_charges.pop(key), -1, changes)
            if hold := self._state.holds.get(key):
                self._holds[key], self.hold_charges[key] = hold, list(self._charges_of_hold(hold))
                accrue(self.growing_pools, {hold.pool: bool(hold.pool)}, 1)
                self._holds_of.setdefault(hold.workload, set()).add(key)
                for charge in self.hold_charges[key][:1]:
                    self.holds_by_queue.setdefault(charge.queue, set()).add(key)
                self._apply_hold(self.hold_charges[key], 1, changes)
            changes.holds.add(key)

    def _charges_of_hold(self, hold: Hold) -> Iterator[Charge]:
        for place in hold.places:
            member = self._state.members.get(place.pod)
            if member and member.membership and is_held_by(hold, place, member):
                pod, columns = member.pod, tuple[Column, ...]()
                if hold.purpose is not Purpose.RESERVATION:
                    columns = ("promised",) if member.membership.preemptible else ("promised", "non_preemptible")
                region = self.capacity.region(place.node) if place.node else self.capacity.sure_region(pod)
                if hold.pool and hold.pool not in region:
                    region = (CLUSTER, *sorted((*region[1:], hold.pool)))
                cost, in_flavors = cost_of(self.sizes.sized(pod)), self._flavor_charges(hold, member)
                queue, user = member.membership.queue, member.membership.user if self.tree.counts_users else None
                yield Charge(queue, hold.workload, columns, region, cost, in_flavors=in_flavors, user=user)

    def _flavor_charges(self, hold: Hold, member: Member) -> Charges:
        assert member.membership is not None
        grant = next((grant for grant in hold.grants if grant.role == member.membership.pod_set), None)
        return self._state.jobs[member.job].resolved.terms.exchange.charges(member.pod, grant) if grant else ()

    def _apply_hold(self, charges: list[Charge], times: int, changes: Changes) -> None:
        for charge in charges:
            changes.entitlements.add(charge.queue)
            if charge.columns:
                self._apply(charge, times, changes)
            else:
                changes.queues.update(queue_node.name for queue_node in self.queue_node(charge.queue).counted_in)

    def _apply(self, charge: Charge | None, times: int, changes: Changes) -> None:
        """Add a charge to its queue and those above (1), or take it away (-1)."""
        if charge is None:
            return
        queue_node = self.queue_node(charge.queue)
        if charge.in_flavors:
            key = (queue_node.path[-1].name, charge.workload, charge.columns, charge.in_flavors)
            accrue(self._flavor_changes, {key: 1}, times)
        if charge.user is not None:
            changes.users.add(charge.user)
        if queue_node.children:
            queue_node.own.add(charge, times)
        for each in queue_node.counted_in:
            each.total.add(charge, times)
            changes.queues.add(each.name)
        (self.in_use.add if queue_node.own.running or queue_node.own.waiting else self.in_use.discard)(charge.queue)
        if times < 0 and charge.created is None:
            changes.entitlements.add(charge.queue)


def _remove_from(index: dict[str, set[str]], name: str, key: str) -> None:
    index[name].remove(key)
    if not index[name]:
        del index[name]


class QueueAccess(Protocol):
    """What `Enqueuer`, `Shares` and `QueueOrder` need of `Queues`, which they cannot import since it imports them."""

    quota_cache: QuotaCache
    view: View
    has_other_accounts: bool

    def info(self, queue_node: QueueNode, usage: Amounts | None = None) -> QueueInfo: ...
    def peek(self, name: str) -> QueueInfo: ...
