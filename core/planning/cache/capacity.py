"""What there is to share: the nodes of each pool, less what other schedulers' pods hold on them.

What a share that is given in MiB costs before it has a device.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from moorage.core.model.gpus import DeviceType, DeviceTypes, cost_of, stated_memory
from moorage.core.model.node import Node, Taint
from moorage.core.model.pod import Pod
from moorage.core.model.queue import CLUSTER, Account, Pool, charges
from moorage.core.model.resources import Resources, accrue
from moorage.core.model.selectors import Selector

# CLUSTER, and then the pools that some node is in.
Region = tuple[str, ...]

NO_POOL: Region = (CLUSTER,)

_OUT_OF_SERVICE = ("node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable")


class _Site(NamedTuple):
    region: Region
    # Nothing, for a node that takes none of our pods.
    offers: Resources


_NOWHERE = _Site(NO_POOL, {})


class Capacity:
    def __init__(self, pools: Mapping[str, Pool], selector: Selector, devices: DeviceTypes) -> None:
        self.pools = dict(sorted(pools.items()))
        self.scalable = [pool for pool in self.pools.values() if pool.maximum is not None and not pool.problem]
        # How many nodes each has.
        self.regions: dict[Region, int] = {}
        self.offered: dict[Account, int] = {}
        self.foreign: dict[Account, int] = {}
        self._selector, self._devices = selector, devices
        self._sites: dict[str, _Site] = {}
        self._foreign_pods: dict[str, tuple[Region, Resources]] = {}

    def region(self, node: str) -> Region:
        return self._sites.get(node, _NOWHERE).region

    def confining(self, pod: Pod) -> Region:
        """Return the pools that the pod is sure to land in, by its node selector and affinity."""
        if not self.pools or not pod.node_terms:
            return NO_POOL
        demands = [
            {
                (each.key, each.values[0])
                for each in term.match_expressions
                if each.operator == "In" and len(each.values) == 1
            }
            for term in pod.node_terms
        ]
        sure = set.intersection(*demands)
        return (CLUSTER, *(name for name, pool in self.pools.items() if pool.labels.items() <= sure))

    def confining_all(self, pods: Iterable[Pod]) -> Region:
        if not self.pools:
            return NO_POOL
        first, *others = map(self.confining, pods)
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
        return max(self.size(account) - self.foreign.get(account, 0), 0)

    def accounts(self) -> set[Account]:
        declared = (charges(pool.maximum or {}, (CLUSTER, pool.name)) for pool in self.scalable)
        return set(self.offered).union(*declared)

    def set_node(self, name: str, node: Node | None) -> bool:
        """Say whether that changed anything."""
        old, new = self._sites.pop(name, None), self._site(node) if node else None
        if new:
            self._sites[name] = new
        if old != new:
            for site, times in ((old, -1), (new, 1)):
                if site:
                    accrue(self.offered, charges(site.offers, site.region), times)
                    accrue(self.regions, {site.region: 1}, times)
        return old != new

    def set_foreign(self, key: str, pod: Pod | None) -> bool:
        if (old := self._foreign_pods.pop(key, None)) is None and pod is None:
            return False
        site = self._sites.get(pod.node, _NOWHERE) if pod else _NOWHERE
        new = (site.region, cost_of(pod)) if pod and site.offers else None
        if new:
            self._foreign_pods[key] = new
        for entry, times in ((old, -1), (new, 1)):
            if entry:
                accrue(self.foreign, charges(entry[1], entry[0]), times)
        return old != new

    def _site(self, node: Node) -> _Site:
        pools: Iterable[str] = (name for name, pool in self.pools.items() if pool.labels.items() <= node.labels.items())
        down = node.unschedulable or any(taint.key in _OUT_OF_SERVICE for taint in node.taints)
        return _Site(
            (CLUSTER, *pools),
            self._devices.with_partitions(node.allocatable) if self._selector.matches(node.labels) and not down else {},
        )


_MOST_ANSWERS = 1024
_CORDON = Taint("node.kubernetes.io/unschedulable", "NoSchedule")


class DeviceSizes:
    """It counts on the smallest device that it could get, so no limit is broken wherever it lands."""

    def __init__(self, gpu: DeviceType) -> None:
        self.gpu = gpu
        self._nodes: dict[str, tuple[int, Mapping[str, str], tuple[Taint, ...]]] = {}
        self._smallest: dict[object, int] = {}
        # Rises whenever an answer may have changed.
        self.revision = 0

    def catch_up(self, changed: Iterable[str], nodes: Mapping[str, Node]) -> bool:
        """Say whether any answer may have changed."""
        before = self.revision
        for name in changed:
            former, node = self._nodes.pop(name, None), nodes.get(name)
            if (
                node
                and self.gpu.resource in node.allocatable
                and (memory := stated_memory(node, self.gpu.memory_label))
            ):
                cordon = [_CORDON] if node.unschedulable else []
                barriers = (taint for taint in (*node.taints, *cordon) if taint.effect != "PreferNoSchedule")
                self._nodes[name] = memory, node.labels, tuple(barriers)
            if self._nodes.get(name) != former:
                self._smallest.clear()
                self.revision += 1
        return self.revision != before

    def sized(self, pod: Pod) -> Pod:
        if not (pod.share and pod.share.memory):
            return pod
        if (key := (pod.share.memory, pod.node_terms, pod.tolerations)) not in self._smallest:
            if len(self._smallest) >= _MOST_ANSWERS:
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
