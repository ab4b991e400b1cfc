"""The capacity that queues share: what each pool's nodes offer, and how large their GPUs are."""

import math
from collections.abc import Iterable, Mapping
from fractions import Fraction
from typing import NamedTuple

from msgspec.structs import replace

from moorage.core.model.gpus import DeviceType, DeviceTypes, cost_of, stated_memory
from moorage.core.model.node import Node, Taint
from moorage.core.model.pod import Pod
from moorage.core.model.queue import CLUSTER, Account, Pool, charges
from moorage.core.model.resources import Resources, accrue
from moorage.core.model.selectors import NodeTerm, Requirement, Selector

# The pools that a node is in, or that a pod counts in. CLUSTER is always the first.
Region = tuple[str, ...]

NO_POOL: Region = (CLUSTER,)

_OUT_OF_SERVICE = ("node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable")


class _NodeCapacity(NamedTuple):
    """A node's pools and resources. It offers nothing if it takes none of our pods."""

    region: Region
    offers: Resources
    model: str = ""


_NO_CAPACITY = _NodeCapacity(NO_POOL, {})


class Capacity:
    """What the nodes offer in each account, which is a (pool, resource), and what other schedulers use.

    Attributes:
        scalable: The pools that an autoscaler can grow.
        regions: How many nodes each region has.
        models: How many nodes have each model of GPU.
        offered: What the nodes that are in service offer.
        foreign: What other schedulers' pods hold on those nodes.
    """

    def __init__(self, pools: Mapping[str, Pool], selector: Selector, devices: DeviceTypes) -> None:
        self.pools = dict(sorted(pools.items()))
        self.scalable = [pool for pool in self.pools.values() if pool.maximum is not None and not pool.problem]
        self.regions: dict[Region, int] = {}
        self.models: dict[str, int] = {}
        self.offered: dict[Account, int] = {}
        self.foreign: dict[Account, int] = {}
        self._selector, self._devices = selector, devices
        self._nodes: dict[str, _NodeCapacity] = {}
        self._ratios: dict[tuple[Account, str], Fraction] = {}
        self._foreign_pods: dict[str, tuple[Resources, Region]] = {}

    def region(self, node: str) -> Region:
        return self._nodes.get(node, _NO_CAPACITY).region

    def sure_region(self, pod: Pod) -> Region:
        """Return the pools that the pod is sure to land in, by its node selector and affinity."""
        if not self.pools or not pod.node_terms:
            return NO_POOL
        sure = set.intersection(*map(self._required_labels, pod.node_terms))
        matching = (pool for pool in self.pools.values() if pool.labels.items() <= sure)
        return (CLUSTER, *(pool.name for pool in matching if not pool.without or _rules_out(pod, pool.without)))

    def sure_region_of_all(self, pods: Iterable[Pod]) -> Region:
        """Return the pools that every one of these pods is sure to land in."""
        if not self.pools:
            return NO_POOL
        first, *others = map(self.sure_region, pods)
        return tuple(pool for pool in first if all(pool in other for other in others))

    def size(self, account: Account) -> int:
        """Return what the nodes offer, with each scalable pool at its maximum."""
        name, resource = account
        growth = (
            (pool.maximum or {}).get(resource, 0) - self.offered.get((pool.name, resource), 0)
            for pool in self.scalable
            if name in (CLUSTER, pool.name)
        )
        return self.offered.get(account, 0) + sum(max(amount, 0) for amount in growth)

    def total(self, account: Account) -> int:
        """Return what there is for our queues: the size, less what other schedulers' pods hold."""
        return max(self.size(account) - self.foreign.get(account, 0), 0)

    def ratio(self, resource: str, per: Account) -> Fraction:
        """Return the most of a resource that a node of the account's pool has for each unit of the account's own."""
        if (per, resource) not in self._ratios:
            pool, unit = per
            offers = (each.offers for each in self._nodes.values() if pool in each.region)
            sizes = {(each.get(resource, 0), each[unit]) for each in offers if each.get(unit, 0) > 0}
            self._ratios[per, resource] = max((Fraction(*each) for each in sizes), default=Fraction(0))
        return self._ratios[per, resource]

    def accounts(self) -> set[Account]:
        declared = (charges(pool.maximum or {}, (CLUSTER, pool.name)) for pool in self.scalable)
        return set(self.offered).union(*declared)

    def set_node(self, name: str, node: Node | None) -> bool:
        """Add, replace or remove a node, and say whether that changed any capacity."""
        old, new = self._nodes.pop(name, None), self._capacity_of(node) if node else None
        if new:
            self._nodes[name] = new
        if old != new:
            self._ratios.clear()
            for node_capacity, times in ((old, -1), (new, 1)):
                if node_capacity:
                    accrue(self.offered, charges(node_capacity.offers, node_capacity.region), times)
                    accrue(self.regions, {node_capacity.region: 1}, times)
                    accrue(self.models, {node_capacity.model: 1}, times)
        return old != new

    def set_foreign(self, key: str, pod: Pod | None) -> bool:
        """Add, replace or remove another scheduler's pod, and say whether that changed anything."""
        if (old := self._foreign_pods.pop(key, None)) is None and pod is None:
            return False
        region, offers, _ = self._nodes.get(pod.node, _NO_CAPACITY) if pod else _NO_CAPACITY
        new = (cost_of(pod), region) if pod and offers else None
        if old:
            accrue(self.foreign, charges(*old), -1)
        if new:
            self._foreign_pods[key] = new
            accrue(self.foreign, charges(*new), 1)
        return old != new

    def _capacity_of(self, node: Node) -> _NodeCapacity:
        pools = [name for name, pool in self.pools.items() if pool.covers(node.labels)]
        down = node.unschedulable or any(taint.key in _OUT_OF_SERVICE for taint in node.taints)
        usable = self._selector.matches(node.labels) and not down
        offers = self._devices.with_partitions(node.allocatable) if usable else {}
        return _NodeCapacity((CLUSTER, *pools), offers, node.labels.get(self._devices.gpu.model_label, ""))

    def _required_labels(self, term: NodeTerm) -> set[tuple[str, str]]:
        """Return the labels that every node of the term has. A GPU model's name counts if it fits just one."""
        labels = set()
        for each in term.match_expressions:
            values = [name for name in self.models if each.accepts(name)] if each.operator == "Spells" else each.values
            if each.operator in ("In", "Spells") and len(values) == 1:
                labels.add((each.key, values[0]))
        return labels


def _rules_out(pod: Pod, keys: Iterable[str]) -> bool:
    """Say whether the pod takes no node that has a label with one of these keys."""
    terms = pod.node_terms or ()
    return all(Requirement(key, "DoesNotExist") in term.match_expressions for key in keys for term in terms)


_MOST_CACHED = 1024
_CORDON = Taint("node.kubernetes.io/unschedulable", "NoSchedule")


class DeviceSizes:
    """The memory of each node's GPUs, which says what part of a GPU a request in MiB is.

    A pod is counted against the smallest device that it could get, so that no limit is broken wherever it lands.
    `revision` rises whenever that may have changed.
    """

    def __init__(self, gpu: DeviceType) -> None:
        self.gpu = gpu
        self._nodes: dict[str, tuple[int, Mapping[str, str], tuple[Taint, ...]]] = {}
        self._smallest: dict[object, int] = {}
        self.revision = 0

    def catch_up(self, changed: Iterable[str], nodes: Mapping[str, Node]) -> bool:
        """Take in these changed nodes, and say whether any pod may now count differently."""
        before = self.revision
        for name in changed:
            former, node = self._nodes.pop(name, None), nodes.get(name)
            has_gpus = node and self.gpu.resource in node.allocatable
            if node and has_gpus and (memory := stated_memory(node, self.gpu.memory_label)):
                cordon = [_CORDON] if node.unschedulable else []
                barring = (taint for taint in (*node.taints, *cordon) if taint.effect != "PreferNoSchedule")
                self._nodes[name] = memory, node.labels, tuple(barring)
            if self._nodes.get(name) != former:
                self._smallest.clear()
                self.revision += 1
        return self.revision != before

    def sized(self, pod: Pod) -> Pod:
        """Return the pod, with the size of device to count on if it asks for GPU memory."""
        if not (pod.share and pod.share.memory):
            return pod
        if (key := (pod.share.memory, pod.node_terms, pod.tolerations)) not in self._smallest:
            if len(self._smallest) >= _MOST_CACHED:
                self._smallest.clear()
            possible = (
                memory
                for name, (memory, labels, taints) in self._nodes.items()
                if memory >= pod.share.memory
                and all(taint.tolerated_by(pod) for taint in taints)
                and (pod.node_terms is None or any(term.matches(name, labels) for term in pod.node_terms))
            )
            self._smallest[key] = min(possible, default=0)
        return replace(pod, share=replace(pod.share, counted_on=self._smallest[key]))


def dominant_resource(requests: Resources, capacity: Capacity) -> tuple[float, str]:
    """Return the largest share of the cluster that these requests take of any resource, and that resource."""
    return max((amount / (capacity.size((CLUSTER, name)) or math.inf), name) for name, amount in requests.items())
