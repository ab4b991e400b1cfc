"""`Queues`, which keeps the quota cache, the fair shares and the queue order in step, and the views for plugins.

`_QueueInfo` and `LiveView` implement the protocols `QueueInfo` and `View` on top of the caches.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from functools import reduce
from operator import attrgetter
from types import MappingProxyType
from typing import Any, TypeVar

import msgspec

from moorage.core.errors import blame
from moorage.core.fold.jobs.building import job_info
from moorage.core.framework.jobs import JobInfo
from moorage.core.framework.plugin import StateSlice, names_of
from moorage.core.framework.queueing import Claim
from moorage.core.framework.queues import Queue, QueueInfo, Share
from moorage.core.framework.view import GroupInfo, View
from moorage.core.model.device_index import DeviceIndex
from moorage.core.model.gpus import THOUSANDTHS, cost_of
from moorage.core.model.hold import Hold
from moorage.core.model.meta import object_key
from moorage.core.model.objects import NAMESPACE, NODE, POD, Kind, Object
from moorage.core.model.past_usage import PastUsage
from moorage.core.model.pod import AffinityTerm, Pod
from moorage.core.model.queue import Account, Amounts, NodeReservation, Pool, of_cluster
from moorage.core.model.resources import Resources, add, total
from moorage.core.model.selectors import Selector
from moorage.core.model.workload import Allocation, Workload
from moorage.core.nodes.arrays import NodeInfo, Nodes, node_info
from moorage.core.nodes.pod_index import UNPREPARED, PodQuery
from moorage.core.planning.cache.changes import Changes
from moorage.core.planning.cache.node_cache import NodeCache
from moorage.core.planning.quota.budgets import Budgets
from moorage.core.planning.quota.cache import QuotaCache
from moorage.core.planning.quota.enqueue import Enqueuer
from moorage.core.planning.quota.fair_share import QueueOrder, Shares
from moorage.core.planning.quota.tenants import Tenants
from moorage.core.planning.quota.tree import QueueNode
from moorage.core.planning.quota.warnings import warnings_on
from moorage.core.policy import Policy
from moorage.core.visibility import as_seen_in


class _QueueInfo:
    """The planner's `QueueInfo`, which has the docstrings."""

    __slots__ = ("_queue_node", "_queues", "_usage")

    def __init__(self, queue_node: QueueNode, queues: "Queues", usage: Amounts | None = None) -> None:
        self._usage = usage
        self._queue_node = queue_node
        self._queues = queues

    @property
    def spec(self) -> Queue:
        return self._queue_node.queue

    @property
    def declared(self) -> bool:
        return self._queue_node.declared

    @property
    def problem(self) -> str:
        return self._queue_node.problem

    @property
    def warnings(self) -> list[str]:
        return list(warnings_on(self._queue_node, self._queues.quota_cache.capacity))

    @property
    def among_declared(self) -> bool:
        return self._queues.quota_cache.tree.has_native

    @property
    def path(self) -> list[QueueInfo]:
        return [_QueueInfo(queue_node, self._queues) for queue_node in self._queue_node.path]

    @property
    def children(self) -> list[QueueInfo]:
        return [_QueueInfo(queue_node, self._queues) for _, queue_node in sorted(self._queue_node.children.items())]

    @property
    def guarantee(self) -> Amounts:
        return MappingProxyType(self._queue_node.guarantee)

    def guaranteed(self, account: Account) -> int:
        guarantee, (pool, resource) = self._queue_node.guarantee, account
        if pool or not guarantee:
            return guarantee.get(account, 0)
        in_pools = sum(amount for (pool, name), amount in guarantee.items() if pool and name == resource)
        return max(guarantee.get(account, 0), in_pools)

    def brought_by(self, guaranteed: Account, resource: str) -> int:
        ratio = self._queues.quota_cache.capacity.ratio(resource, guaranteed)
        return math.ceil(self._queue_node.guarantee.get(guaranteed, 0) * ratio)

    @property
    def usage(self) -> Amounts:
        return MappingProxyType(self._queue_node.total.usage() if self._usage is None else self._usage)

    @property
    def non_preemptible(self) -> Amounts:
        return MappingProxyType(self._queue_node.total.non_preemptible)

    @property
    def pending(self) -> Amounts:
        return MappingProxyType(self._queue_node.total.pending)

    @property
    def next_requests(self) -> Resources:
        return self._queues.order.next_of(self._queue_node)

    @property
    def running(self) -> int:
        return len(self._queue_node.total.running)

    @property
    def waiting(self) -> int:
        return len(self._queue_node.total.waiting.keys() - self._queue_node.total.running.keys())

    @property
    def stuck(self) -> Resources:
        return MappingProxyType(self._queue_node.total.stuck)

    @property
    def top_priority(self) -> int | None:
        return max(self._queue_node.total.priorities, default=None)

    def running_in(self, account: str) -> int:
        return self._queue_node.total.running_in.get(account, 0)

    @property
    def allocated(self) -> Resources:
        usage = self._queue_node.total
        return total([of_cluster(usage.allocated), of_cluster(usage.terminating)])

    @property
    def in_queue(self) -> Resources:
        return self._subtree_total(self._queues.enqueuer.in_queue)

    @property
    def elastic(self) -> Resources:
        return self._subtree_total(self._queues.enqueuer.elastic)

    def _subtree_total(self, by_queue: Mapping[str, Resources]) -> Resources:
        """Add up the amounts of this queue and those below it. Some may be dynamic queues that are not in the tree."""
        own = self._queue_node
        if own.isolated_root is not own and not own.children:
            return dict(by_queue.get(own.name, {}))
        paths = ((self._queues.peek(name).path, amounts) for name, amounts in by_queue.items())
        return total(amounts for path, amounts in paths if any(each.spec.name == own.name for each in path))

    def budget_used(self, resource: str) -> float:
        return self._queues.budgets.used(self._queue_node, resource)

    def share(self, account: Account) -> Share | None:
        return self._queues.shares.of(self._queue_node, account)

    def fair_share(self) -> Amounts:
        return self._queues.fair_shares().get(self._queue_node, {})


T = TypeVar("T")
D = TypeVar("D")

_by_key = attrgetter("key")


class LiveView:
    """The planner's `View`, which has the docstrings."""

    def __init__(self, node_cache: NodeCache, queues: "Queues") -> None:
        self._node_cache = node_cache
        self._queues = queues
        self._quota_cache = queues.quota_cache
        # Each cached value is kept with the objects that it was made from, which tell whether it is out of date.
        self._by_namespace: dict[str, tuple[object, dict[str, list[Object[Any]]]]] = {}
        self._digests: dict[object, tuple[object, Any]] = {}

    @property
    def nodes(self) -> Nodes:
        return Nodes(self._node_cache.table, self._node_cache.index)

    def node(self, name: str) -> NodeInfo | None:
        row = self._node_cache.table.rows.get(name)
        return None if row is None else node_info(self._node_cache.table, row)

    def pods(
        self,
        selector: Selector | None = None,
        *,
        where: Callable[[Pod], bool] | None = None,
        with_affinity: bool = False,
    ) -> list[Pod]:
        index, query = self._node_cache.index, PodQuery(selector=selector or Selector())
        found = filter(query.matches, index.with_affinity.values()) if with_affinity else index.matching(query)
        return sorted(filter(where, found), key=_by_key)

    def claimants(self, namespace: str, claim: str) -> list[Pod]:
        return self._node_cache.index.with_claim(object_key(namespace, claim))

    def unprepared(self) -> list[Pod]:
        return self._node_cache.index.with_claim(UNPREPARED)

    @property
    def devices(self) -> DeviceIndex:
        return self._node_cache.state.devices

    def device_sharers(self) -> list[Pod]:
        return sorted(self._node_cache.index.with_shared_devices.values(), key=_by_key)

    def grain(self, resource: str) -> int:
        return THOUSANDTHS if self._quota_cache.gpu_sharers and resource == self._quota_cache.sizes.gpu.resource else 1

    def terms_selecting(self, pod: Pod) -> list[AffinityTerm]:
        if not self._node_cache.index.with_affinity:
            return []
        terms, labels = self._node_cache.index.terms_that_may_select(pod), self.namespace_labels(pod.namespace)
        return sorted((term for term in terms if term.selects(pod, labels)), key=msgspec.msgpack.encode)

    def workload(self, pod: Pod) -> Workload | None:
        key = self._workload_key(pod)
        return self._node_cache.state.workloads[key].workload() if key else None

    def allocation(self, pod: Pod) -> Allocation:
        key = self._workload_key(pod)
        if key is None:
            return Allocation(0, {})
        tentative = (cost_of(other) for other in self._node_cache.tentative if self._workload_key(other) == key)
        held = reduce(add, tentative, self._node_cache.state.workloads[key].allocated)
        return Allocation(held.get("pods", 0), held)

    def queues(self) -> list[QueueInfo]:
        return [self._queues.info(queue_node) for _, queue_node in sorted(self._quota_cache.tree.queue_nodes.items())]

    def queue(self, name: str) -> QueueInfo | None:
        queue_node = self._quota_cache.tree.queue_nodes.get(name)
        return self._queues.info(queue_node) if queue_node else None

    def taken(self, account: Account) -> int:
        return self._quota_cache.taken_of(account, with_holds=False)

    def group(self, kind: str, name: str, namespace: str) -> GroupInfo:
        state, key = self._node_cache.state, f"{namespace}/{kind}/{name}"
        workload_pods, not_enqueued = state.workloads.get(key), self._queues.enqueuer.wait_cause(key)
        groups = workload_pods.groups.values() if workload_pods else ()
        members = (member for group in groups for member in group.values())
        pods = sorted((state.pods[each.pod.key] for each in members if not each.pod.expected), key=_by_key)
        cause = not_enqueued or next(filter(None, (state.causes.get(pod.key) for pod in pods)), None)
        return GroupInfo(pods, not_enqueued is None, cause and as_seen_in(namespace, cause))

    def pools(self) -> list[Pool]:
        return list(self._quota_cache.capacity.pools.values())

    def reservations(self) -> list[NodeReservation]:
        return [each for _, each in sorted(self._quota_cache.declared.reservations.items())]

    def capacity(self, account: Account) -> int:
        return self._quota_cache.capacity.size(account)

    def holds(self) -> list[Hold]:
        return sorted(self._node_cache.state.holds.values(), key=_by_key)

    def jobs(self) -> list[JobInfo]:
        state = self._node_cache.state
        return [job_info(state.jobs[key], state) for key in sorted(state.jobs) if state.jobs[key].resolved.terms.queue]

    def past_usage(self, tenant: str) -> PastUsage:
        return self._queues.tenants.usage(tenant)

    @property
    def time(self) -> float:
        return self._node_cache.state.time

    def namespace_labels(self, name: str) -> Mapping[str, str]:
        namespace = self.get(NAMESPACE, name)
        return namespace.labels if namespace else {}

    def get(self, kind: Kind[T], name: str, namespace: str = "") -> Object[T] | None:
        return self._objects(kind).get(object_key(namespace, name))

    def objects(self, kind: Kind[T], namespace: str | None = None) -> list[Object[T]]:
        objects = self._objects(kind)
        if namespace is None:
            return sorted(objects.values(), key=_by_key)
        if not objects:
            return []
        if kind.id not in self._by_namespace or self._by_namespace[kind.id][0] is not objects:
            self._by_namespace[kind.id] = objects, {}
            for each in self.objects(kind):
                self._by_namespace[kind.id][1].setdefault(each.namespace, []).append(each)
        return list(self._by_namespace[kind.id][1].get(namespace, ()))

    def digest(self, kind: Kind[T], work_out: Callable[[list[Object[T]]], D]) -> D:
        objects = self._objects(kind)
        if work_out not in self._digests or self._digests[work_out][0] is not objects:
            self._digests[work_out] = objects, work_out(self.objects(kind))
        digest: D = self._digests[work_out][1]
        return digest

    def slice(self, owned: StateSlice[T]) -> T:
        value: T = self._node_cache.state.slices.get(owned.name, owned.initial)
        return value

    def _objects(self, kind: Kind[Any]) -> Mapping[str, Object[Any]]:
        if kind.id in (POD.id, NODE.id):
            raise ValueError("pods and nodes have methods of their own")
        return self._node_cache.state.objects(kind.id)

    def _workload_key(self, pod: Pod) -> str | None:
        member = self._node_cache.state.members.get(pod.key)
        return member.workload_key if member else None


class Queues:
    """All that the planner knows of the queues.

    Attributes:
        has_flavors: Some plugin admits jobs on the quota of flavors.
        has_other_accounts: Usage may have accounts that are not those of pools: flavors', or workloads' own.
    """

    def __init__(self, node_cache: NodeCache, policy: Policy) -> None:
        self._node_cache = node_cache
        self._used = names_of(tuple(used for _, sharing in policy.sharing for used in sharing.uses))
        self._fair_shares: dict[QueueNode, dict[Account, int]] | None = None
        self._claims: dict[Hashable, Claim] = {}
        self.has_flavors = bool(policy.admitting_labels)
        self.has_other_accounts = bool(policy.admitting_labels or policy.readers)
        self.quota_cache = QuotaCache(policy)
        self.budgets = Budgets(self.quota_cache, policy)
        self.tenants = Tenants(policy)
        self.enqueuer = Enqueuer(self, policy)
        self.view: View = LiveView(node_cache, self)
        self.shares, self.order = Shares(self), QueueOrder(self)

    @property
    def several_in_use(self) -> bool:
        """Whether more than one queue has pods. If not, there is nothing to share or to reclaim."""
        return len(self.quota_cache.in_use) > 1

    def info(self, queue_node: QueueNode, usage: Amounts | None = None) -> QueueInfo:
        """Return the view of a queue, with this usage in place of its own if one is given."""
        return _QueueInfo(queue_node, self, usage)

    def peek(self, name: str) -> QueueInfo:
        """Return the view of a queue that may have no pods, without leaving it in the tree if it is undeclared."""
        tree = self.quota_cache.tree
        known = set(tree.undeclared)
        queue_node = self.quota_cache.queue_node(name)
        for each in queue_node.path:
            if each.name in tree.undeclared and each.name not in known:
                tree.remove(each)
        return self.info(queue_node)

    def catch_up(self, changes: Changes, now: float) -> None:
        quota_cache, self._fair_shares, self._claims = self.quota_cache, None, {}
        shared = bool(quota_cache.gpu_sharers)
        quota_cache.catch_up(self._node_cache.state, changes)
        self.budgets.catch_up(self._node_cache.state, changes, now)
        self.tenants.catch_up(self._node_cache.state, changes, now)
        self.enqueuer.catch_up(self._node_cache.state, changes)
        if changes.tree_rebuilt:
            self.shares, self.order = Shares(self), QueueOrder(self)
        queue_nodes = quota_cache.tree.queue_nodes
        changed = [queue_nodes[name] for name in changes.queues if name in queue_nodes]
        self.shares.mark_changed([*changed, *quota_cache.removed_queues])
        for queue_node in quota_cache.removed_queues:
            self.order.forget(queue_node)
        # Something that the sharing policies read has changed, so any share and any turn may have.
        all_stale = bool(changes.kinds & self._used) or shared != bool(quota_cache.gpu_sharers)
        self.order.mark_changed(queue_nodes.values() if quota_cache.nodes_resized or all_stale else changed)
        if quota_cache.nodes_resized or quota_cache.foreign_pods_changed or all_stale:
            self.shares.mark_totals_changed(everywhere=all_stale)
        # One queue has nobody to share with.
        if self.several_in_use or quota_cache.removed_queues:
            scarce = set(self.shares.scarce)
            moved = self.shares.refresh()
            if self.shares.reordered:
                self.order.mark_changed(each for each in self.shares.reordered if queue_nodes.get(each.name) is each)
                self.shares.reordered.clear()
            changes.victims_changed |= bool(moved)
            everywhere = quota_cache.nodes_resized or scarce != set(self.shares.scarce)
            changes.entitlements.update(queue_nodes if everywhere else moved)

    def claim(self, queue_node: QueueNode, usage: Amounts, *, asking: bool) -> Claim:
        """Return the queue's claim to this usage, by its parent's sharing policy. Without one, nobody borrows."""
        if queue_node.parent is None or queue_node.parent.sharing is None:
            return Claim.FAIR
        if (key := (queue_node, asking, *usage.items())) not in self._claims:
            plugin, sharing = queue_node.parent.sharing
            with blame(plugin):
                self._claims[key] = Claim(sharing.claim(self.info(queue_node), usage, asking))
        return self._claims[key]

    def fair_shares(self) -> dict[QueueNode, dict[Account, int]]:
        """Return every queue's share of every account, for display. No decision depends on it."""
        if self._fair_shares is None:
            self.shares.refresh()
            self._fair_shares = defaultdict(dict)
            capacity = self.quota_cache.capacity
            for account in capacity.accounts():
                self._fill_in_shares(self.quota_cache.tree.root, account, capacity.total(account), self._fair_shares)
        return self._fair_shares

    def _fill_in_shares(
        self, parent: QueueNode, account: Account, total: int, result: dict[QueueNode, dict[Account, int]]
    ) -> None:
        """Add the shares of a parent's descendants in one account to the result."""
        every = list(parent.children.values())
        children = [each for each in every if each.declared or each.total.running or each.total.pending] or every
        if self.shares.of(children[0], account) is not None:
            amounts = {each: share.amount for each in children if (share := self.shares.of(each, account))}
        else:
            amounts = _with_spare({each: self.shares.demand(each, account) for each in children}, account, total)
        for queue_node, amount in amounts.items():
            result[queue_node][account] = amount
            if queue_node.children:
                self._fill_in_shares(queue_node, account, amount, result)


def _with_spare(demands: dict[QueueNode, int], account: Account, total: int) -> dict[QueueNode, int]:
    """Add the spare capacity to the demands: first up to each guarantee, and then by weight, within each limit."""
    amounts, spare = dict(demands), max(total - sum(demands.values()), 0)
    queue_nodes = sorted(demands, key=lambda queue_node: queue_node.name)
    for queue_node in queue_nodes:
        extra = min(max(queue_node.guarantee.get(account, 0) - amounts[queue_node], 0), spare)
        amounts[queue_node], spare = amounts[queue_node] + extra, spare - extra
    weights = {queue_node: round(queue_node.queue.weight * 1000) for queue_node in queue_nodes}
    whole = sum(weights.values()) or 1
    return {
        queue_node: min(amount + spare * weights[queue_node] // whole, queue_node.queue.limit.get(account, total))
        for queue_node, amount in amounts.items()
    }
