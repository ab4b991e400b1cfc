"""Finds pods whose going makes room for an ask, none of which could stay. Preemption, consolidation and reservation
differ only in who may go and at what cost.

1. Dive. Members are placed one by one, and where none fits, the cheapest node is opened. Choosing by node matters: the
   cheapest pods in the cluster are scattered, and would open nothing for a pod that needs a whole node. With a
   topology, this is priced in each of several domains.
2. Top up. If a limit still says no, more of those that count against it are taken. If the dive could have missed a
   plan, as with unlike members or affinity, everybody is.
3. Reprieve. Each is put back, the dearest first, and stays if the ask still fits anywhere. Counting slots shows at no
   cost that nearly all are needed; the rest are tried in halves.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from moorage.core.model.pod import Binding, Pod
from moorage.core.nodes.table import Mask
from moorage.core.planning.placement.request import PlacementRequest, PodClass
from moorage.core.planning.placement.topology import Domains, within
from moorage.core.planning.preemption.node_candidates import NodeCandidates, Price
from moorage.core.planning.preemption.victims import VictimGroup, VictimSource
from moorage.core.planning.quota.available import AvailableQuota, Limit
from moorage.core.planning.scheduler_cache import SchedulerCache

# Of each level, those with the most room.
_MOST_DOMAINS = 16
# How many pods are taken on the chance that they are in the way.
_MOST_GUESSES = 2048
# How many members the reprieve may place in all.
_REPRIEVE_BUDGET = 20_000


class Plan(NamedTuple):
    """Where the request goes once these pods have. `lacked_nodes` is False if they are needed only for their quota."""

    bindings: tuple[Binding, ...]
    going: list[Pod]
    lacked_nodes: bool


def find_victims(
    cache: SchedulerCache, request: PlacementRequest, quota: AvailableQuota, source: VictimSource, *, nodes: bool = True
) -> Plan | None:
    """Run a `VictimSearch`, and leave the node cache as it was."""
    with cache.node_cache.trial_removal():
        return VictimSearch(cache, request, quota, source, nodes=nodes).run()


def places_of(pods: Iterable[Pod]) -> tuple[Binding, ...]:
    return tuple(Binding(pod.key, pod.uid, pod.node) for pod in pods)


class VictimSearch:
    """One search, to be run within `NodeCache.trial_removal`. After a success the victims are still removed there.

    Without `nodes` it frees only quota.
    """

    def __init__(
        self,
        cache: SchedulerCache,
        request: PlacementRequest,
        quota: AvailableQuota,
        source: VictimSource,
        *,
        nodes: bool = True,
    ) -> None:
        self._nodes = nodes
        self._node_finder = cache.node_finder
        self._node_cache = cache.node_cache
        self._empty_cluster = cache.empty_cluster
        self._charges = cache.quota_cache.pods
        self._request = request
        self._quota = quota
        self._source = source
        self._units: list[VictimGroup] = []
        self._bindings: tuple[Binding, ...] = ()
        self._budget = _REPRIEVE_BUDGET

    def run(self) -> Plan | None:
        if not self._nodes:
            self._bindings = tuple(Binding(pod.key, pod.uid, "") for pod in self._request.pods())
        dived = not self._nodes or (
            self._dive_in_domains() if self._request.topology else self._dive(self._source.stream, None)
        )
        lacked_nodes = bool(self._units) or not dived
        # A plain dive's own placements still stand, so there is no need to search again.
        plain = (
            not (self._request.topology or self._quota.limits or self._quota.node_filter({}) or self._is_intricate())
            and self._source.justified()
        )
        if not (dived and (plain or self._fits())) and not self._top_up(dived=dived):
            return None
        self._reprieve()
        return Plan(self._bindings, sorted(self._source.taken.values(), key=lambda pod: pod.key), lacked_nodes)

    def _dive(self, stream: Callable[[], Iterator[Pod]], domain: Mask | None) -> bool:
        """First keep to the pools where the limits leave room as things are, and then count on evictions for that."""
        quota_filter = self._quota.node_filter(self._quota.left())
        for limits in (quota_filter, None) if quota_filter else (None,):
            offers: dict[PodClass, NodeCandidates] = {}

            def make_room(batch: PodClass, offers: dict[PodClass, NodeCandidates] = offers) -> int | None:
                if batch not in offers:
                    offers[batch] = NodeCandidates(
                        self._node_finder,
                        self._source,
                        batch,
                        stream(),
                        None if batch.sets[0] in self._request.exempt else domain,
                    )
                return offers[batch].open(self._units)

            with self._node_cache.trial():
                search = self._node_finder.search(self._request, limits, within(domain))
                search.batches.sort(key=lambda batch: -len(batch.pods))
                if search.place_greedily(make_room) is None:
                    self._bindings = tuple(map(Binding.of, self._node_cache.tentative))
                    return True
            self._undo()
        return False

    def _dive_in_domains(self) -> bool:
        """A narrower domain wins only if it costs no more."""
        table, pods = self._node_cache.table, list(self._source.stream())
        rows = np.array([table.rows.get(pod.node, -1) for pod in pods], np.int64)
        domains = Domains(self._request.confined, table, self._empty_cluster.slots(self._request.confined))
        room = sum((self._node_finder.slots(batch) for batch in self._request.batches), np.zeros(len(table), np.int64))
        best: tuple[tuple[object, ...], list[VictimGroup]] | None = None
        for depth in domains.depths:
            found = 0
            for domain in domains.viable(depth, by=-room):
                inside = (
                    pods
                    if self._request.exempt
                    else [pods[at] for at in np.flatnonzero(np.append(domain, False)[rows])]
                )
                if self._dive(inside.__iter__, domain):
                    price = Price.of(self._units)
                    if best is None or (price.cost, price.pods, -depth, price.tiebreak) < best[0]:
                        best = (price.cost, price.pods, -depth, price.tiebreak), list(self._units)
                    self._undo()
                    if (found := found + 1) >= _MOST_DOMAINS:
                        break
        self._take(best[1] if best else ())
        return best is not None

    def _top_up(self, *, dived: bool) -> bool:
        tight = self._quota.tight(self._quota.left(self._source.taken.values()))
        unjustified = not self._source.justified()
        if dived and (tight or unjustified):
            helping = (
                pod
                for pod in self._source.stream()
                if self._frees_quota(pod, tight) or (unjustified and self._source.justifies(pod))
            )
            size = 1
            while self._take_from(helping, size):
                if self._fits():
                    return True
                size *= 2
        if not (self._is_intricate() and (dived or self._could_all_suffice())):
            return False
        return self._take_from(self._source.stream(), _MOST_GUESSES) and self._fits()

    def _frees_quota(self, pod: Pod, limits: list[Limit]) -> bool:
        return pod.key in self._charges and self._quota.counts_against([self._charges[pod.key]], limits)

    def _could_all_suffice(self) -> bool:
        """Say whether each batch would have its requests if every pod in the stream went, whatever that cost."""
        table, freed = self._node_cache.table, {name: [0] * len(self._node_cache.table) for name in self._request.most}
        for pod in self._source.stream():
            if (row := table.rows.get(pod.node)) is not None:
                for name, amounts in freed.items():
                    amounts[row] += pod.requests.get(name, 0)
        free = {name: table.allocatable(name) - table.requested(name) + amounts for name, amounts in freed.items()}
        for batch, empty_cluster in zip(self._request.batches, self._empty_cluster.slots(self._request), strict=True):
            if any(applied.rule.enforces_requests for applied in batch.shape.filters):
                slots = np.minimum.reduce(
                    [empty_cluster, *(free[name] // amount for name, amount in batch.pods[0].requests.items())]
                )
                if slots.clip(0).sum() < self._request.needed_of(batch):
                    return False
        return True

    def _is_intricate(self) -> bool:
        """Say whether a dive could miss a plan: the members differ, or they mind who their neighbours are."""
        pod = self._request.batches[0].pods[0]
        return len(self._request.batches) > 1 or bool(
            pod.affinity or pod.spread or any(self._node_cache.index.terms_that_may_select(pod))
        )

    def _take_from(self, pods: Iterator[Pod], most: int) -> bool:
        """Take up to so many more units, and say whether there were any."""
        units = filter(None, (self._source.unit(pod) for pod in pods if pod.key not in self._source.taken))
        return self._take(islice(units, most))

    def _reprieve(self) -> None:
        needed = self._surely_needed() if self._nodes else set()
        dearest_first = sorted(self._units, key=lambda unit: (unit.cost, unit.size, unit.tiebreak), reverse=True)
        groups = [list(unit.pods.values()) for unit in dearest_first]
        self._spare([group for group in groups if needed.isdisjoint(pod.key for pod in group)])
        # The members of an elastic gang that are in nobody's way may be enough for it to go on.
        for members in list(self._source.gangs()):
            used = {binding.node for binding in self._bindings}
            self._spare([[pod for pod in members if pod.node not in used]])
            self._spare([[pod] for pod in members if pod.key not in needed and pod.key in self._source.taken])

    def _surely_needed(self) -> set[str]:
        """Name the pods that, if they stayed, would leave some batch too few slots."""
        table, needed, anywhere = self._node_cache.table, set[str](), np.ones(len(self._node_cache.table), np.bool_)
        if self._request.topology and not self._request.exempt:
            anywhere = np.logical_or.reduce([~anywhere, *self._node_finder.domains(self._request).viable(0)])
        for batch in self._request.batches:
            if not any(applied.rule.enforces_requests for applied in batch.shape.filters):
                continue
            slots, requests = self._node_finder.slots(batch) * anywhere, batch.pods[0].requests
            slack = int(slots.sum()) - self._request.needed_of(batch)
            for key, pod in self._source.taken.items():
                if (row := table.rows.get(pod.node)) is not None and pod.node not in self._node_cache.pins:
                    offered, used = table.nodes[row].allocatable, table.loads[row].requested
                    free = (
                        (offered.get(name, 0) - used.get(name, 0) - pod.requests.get(name, 0)) // amount
                        for name, amount in requests.items()
                    )
                    if slots[row] - max(min(free), 0) > slack:
                        needed.add(key)
        return needed

    def _spare(self, groups: list[list[Pod]]) -> None:
        if not self._spare_all([pod for group in groups for pod in group]) and len(groups) > 1:
            self._spare(groups[: len(groups) // 2])
            self._spare(groups[len(groups) // 2 :])

    def _spare_all(self, pods: Collection[Pod]) -> bool:
        if not pods or self._budget <= 0:
            return True
        self._source.give_back(pods)
        if self._source.coherent(pods):
            self._budget -= self._request.size
            self._node_cache.restore_pods(pods)
            if self._fits():
                return True
            self._node_cache.remove_pods(pods)
        self._source.take(pods)
        return False

    def _fits(self) -> bool:
        left = self._quota.left(self._source.taken.values())
        if self._quota.exceeded(left) or not self._source.justified():
            return False
        if not self._nodes:
            return True
        quota_filter = self._quota.node_filter(left, self._source.taken.values())
        bindings = self._node_finder.fit(self._request, quota_filter)
        self._bindings = bindings or self._bindings
        return bindings is not None

    def _take(self, units: Iterable[VictimGroup]) -> bool:
        pods: list[Pod] = []
        for unit in units:
            self._source.take(unit.pods.values())
            self._units.append(unit)
            pods += unit.pods.values()
        self._node_cache.remove_pods(pods)
        return bool(pods)

    def _undo(self) -> None:
        pods = list(self._source.taken.values())
        self._source.give_back(pods)
        self._node_cache.restore_pods(pods)
        self._units.clear()
