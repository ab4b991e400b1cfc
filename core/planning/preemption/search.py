"""Finds a minimal set of victims: once they have gone the request fits, and none of them could be spared.

Preemption, consolidation and reservation differ only in their `VictimSource`, which says who may go and at what cost.

1. Greedy pass. Members are placed one by one, and where one does not fit, victims are removed from the node where that
   costs least. Choosing by node matters: the cheapest pods in the cluster are scattered, and would free nothing for a
   pod that needs a whole node. With a topology, this is priced in each of several domains, and then so for
   each of its parts in turn.
2. Top up. If a limit is still exceeded, more pods that count against it are taken. If the greedy pass could have missed
   a plan, as with unlike members or affinity, all possible victims are.
3. Reprieve, as in kube-scheduler. Each victim is put back, the costliest first, and stays if the request still fits
   anywhere. Counting slots shows cheaply that nearly all are needed, and the rest are tried by bisection.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from moorage.core.model.pod import Binding, Pod
from moorage.core.nodes.table import IntArray, Mask
from moorage.core.planning.cache.node_cache import pods_once_started
from moorage.core.planning.placement.parts import parts_of
from moorage.core.planning.placement.quota_filter import QuotaFilter
from moorage.core.planning.placement.request import PlacementRequest, PodClass, enforce_requests
from moorage.core.planning.placement.topology import Domains, filter_for_domain
from moorage.core.planning.preemption.node_candidates import NodeCandidates, Price
from moorage.core.planning.preemption.victims import VictimGroup, VictimSource
from moorage.core.planning.quota.available import AvailableQuota, Limit
from moorage.core.planning.scheduler_cache import SchedulerCache

# How many topology domains are priced at each depth. Those with the most free capacity go first.
_MOST_DOMAINS = 16
# After so many greedy passes for the parts of a request, each takes the first domain that can be cleared for it.
_MOST_PART_PASSES = 128
# How many victim groups are taken on the chance that they are in the way.
_MOST_GUESSES = 2048
# How many members the reprieve may place in all.
_REPRIEVE_BUDGET = 20_000


class Plan(NamedTuple):
    """The result of a search.

    Attributes:
        bindings: Where the request's pods go once the victims have gone.
        victims: The pods that must go first. Some may be terminating already.
        lacked_nodes: False if they are needed only for their quota.
        past_budgets: Some of them may be beyond a disruption budget.
    """

    bindings: tuple[Binding, ...]
    victims: list[Pod]
    lacked_nodes: bool
    past_budgets: bool = False


class _Candidates(NamedTuple):
    """The pods that may be evicted, the cheapest first, with their nodes' rows. That is -1 for a node that is gone."""

    pods: list[Pod]
    rows: IntArray

    def inside(self, domain: Mask) -> "_Candidates":
        found = np.flatnonzero(np.append(domain, False)[self.rows])
        return _Candidates([self.pods[at] for at in found], self.rows[found])


def find_victims(
    cache: SchedulerCache, request: PlacementRequest, quota: AvailableQuota, source: VictimSource, *, nodes: bool = True
) -> Plan | None:
    """Run a `VictimSearch`, and leave the node cache as it was."""
    with cache.node_cache.trial_removal():
        return VictimSearch(cache, request, quota, source, nodes=nodes).run()


def could_fit_without(cache: SchedulerCache, request: PlacementRequest, pods: Iterable[Pod]) -> bool:
    """Say whether each pod class would have its requests if these pods and the terminating ones went.

    It is a quick upper bound, which knows of the holds that are applied but of no other pod's affinity or ports.
    """
    table, node_cache = cache.node_cache.table, cache.node_cache
    gone = {pod.key: pod for pod in (*cache.quota_cache.running_pods.terminating.values(), *pods)}
    free = {name: table.allocatable(name) - table.requested(name) for name in request.most}
    for node in {pod.node for pod in gone.values()} & table.rows.keys():
        staying = [pod for pod in node_cache.load(node).pods if pod.key not in gone]
        row, holds = table.rows[node], node_cache.nominated.get(node, {}).values()
        for name, amounts in free.items():
            used = (
                sum([pod.requests.get(name, 0) for pod in each])
                for each in (staying, pods_once_started(staying, holds))
            )
            amounts[row] = table.nodes[row].allocatable.get(name, 0) - max(used)
    for each, if_empty in zip(request.pod_classes, cache.empty_cluster.slots(request), strict=True):
        if enforce_requests(each.shape.filters):
            by_resource = [free[name] // amount for name, amount in each.pods[0].requests.items()]
            if np.minimum.reduce([if_empty, *by_resource]).clip(0).sum() < request.needed_of(each):
                return False
    return True


def bindings_of(pods: Iterable[Pod]) -> tuple[Binding, ...]:
    """Name each of these placed pods with its uid and its node, as a decision does."""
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
        self._cache = cache
        self._needs_nodes = nodes
        self._node_finder = cache.node_finder
        self._node_cache = cache.node_cache
        self._empty_cluster = cache.empty_cluster
        self._pod_charges = cache.quota_cache.pod_charges
        self._request = request
        self._quota = quota
        self._source = source
        self._groups: list[VictimGroup] = []
        self._bindings: tuple[Binding, ...] = ()
        self._budget = _REPRIEVE_BUDGET
        self._part_passes = 0

    def run(self) -> Plan | None:
        """Run the module's three steps. None means that no allowed victims would let the request fit."""
        if not self._needs_nodes:
            self._bindings = tuple(Binding(pod.key, pod.uid, "") for pod in self._request.pods())
            placed = True
        elif self._request.has_parts:
            placed = self._greedy_in_parts()
        elif self._request.topology:
            placed = self._greedy_in_domains()
        else:
            placed = self._greedy(self._source.cheapest_first, None)
        lacked_nodes = bool(self._groups) or not placed
        # In the plain case the greedy pass's placements are valid as they are, and need no second search.
        constrained = self._request.topology or self._quota.limits or self._quota.node_filter({})
        plain = not (constrained or self._greedy_may_miss()) and self._source.justified()
        if not (placed and (plain or self._fits())) and not self._top_up(placed=placed):
            return None
        self._reprieve()
        return Plan(self._bindings, sorted(self._source.taken.values(), key=lambda pod: pod.key), lacked_nodes)

    def _greedy(self, victims: Callable[[], Iterator[Pod]], domain: Mask | None) -> bool:
        """Place the members in a domain, taking victims as needed. After a failure none are taken.

        It first keeps to the pools where the limits leave quota as things are, and then counts on evictions for that.
        """
        quota_filter = self._quota.node_filter(self._quota.left())
        passes = (quota_filter, None) if quota_filter else (None,)
        for limits in passes:
            with self._node_cache.trial():
                if self._place_greedily(self._request, victims, domain, limits):
                    self._bindings = tuple(map(Binding.of, self._node_cache.tentative))
                    return True
            self._undo()
        return False

    def _place_greedily(
        self,
        request: PlacementRequest,
        victims: Callable[[], Iterator[Pod]],
        domain: Mask | None,
        limits: QuotaFilter | None,
    ) -> bool:
        """Make one greedy pass. Its placements and its victims stay, even after a failure."""
        known: dict[PodClass, NodeCandidates] = {}

        def free_node(pod_class: PodClass) -> int | None:
            if pod_class not in known:
                within = None if pod_class.sets[0] in request.exempt else domain
                known[pod_class] = NodeCandidates(self._node_finder, self._source, pod_class, victims(), within)
            return known[pod_class].free_cheapest(self._groups)

        search = self._node_finder.search(request, limits, filter_for_domain(domain))
        search.pod_classes.sort(key=lambda pod_class: -len(pod_class.pods))
        return search.place_greedily(free_node) is None

    def _greedy_in_parts(self) -> bool:
        """Take victims for a request that has parts. As `_greedy` does, it first keeps to the pools that have quota."""
        pods, quota_filter = list(self._source.cheapest_first()), self._quota.node_filter(self._quota.left())
        rows = np.array([self._node_cache.table.rows.get(pod.node, -1) for pod in pods], np.int64)
        for limits in (quota_filter, None) if quota_filter else (None,):
            with self._node_cache.trial():
                if self._clear_for(self._request, None, _Candidates(pods, rows), limits):
                    return True
            self._undo()
        return False

    def _clear_for(
        self, part: PlacementRequest, within: Mask | None, victims: _Candidates, limits: QuotaFilter | None
    ) -> bool:
        """Place a part where it fits already or, failing that, in the domain whose victims cost least."""
        if self._node_finder.part_search(limits).place(part, within):
            return True
        if not (part.topology and (part.topology.required or part.topology.preferred)):
            everywhere = np.ones(len(self._node_cache.table), np.bool_)
            return self._clear_domain(part, everywhere if within is None else within, victims, limits)
        table, priced = self._node_cache.table, list[tuple[tuple[object, ...], Mask]]()
        free = list(map(self._node_finder.slots, part.pod_classes))
        has_victims = np.isin(np.arange(len(table)), victims.rows)
        slots = [np.where(has_victims, *pair) for pair in zip(self._empty_cluster.slots(part), free, strict=True)]
        domains = Domains(part, table, slots, within)
        for depth in domains.depths:
            enough = len(priced) + _MOST_DOMAINS
            for domain in domains.viable(depth, by=-np.sum(free, axis=0)):
                if len(priced) >= enough or (priced and self._part_passes >= _MOST_PART_PASSES):
                    break
                before = len(self._groups)
                with self._node_cache.trial():
                    if self._clear_domain(part, domain, victims, limits):
                        price = Price.of(self._groups[before:])
                        priced.append(((price.cost, price.size, -depth, price.tiebreak), domain))
                self._undo_after(before)
        return bool(priced) and self._clear_domain(part, min(priced, key=lambda each: each[0])[1], victims, limits)

    def _clear_domain(
        self, part: PlacementRequest, domain: Mask, victims: _Candidates, limits: QuotaFilter | None
    ) -> bool:
        inside = victims.inside(domain)
        if part.has_parts:
            return all(
                self._clear_for(each, domain, inside, limits) for each in parts_of(part, self._cache.state.nodes)
            )
        self._part_passes += 1
        left = [pod for pod in inside.pods if pod.key not in self._source.taken]
        return self._place_greedily(part, left.__iter__, domain, limits)

    def _greedy_in_domains(self) -> bool:
        """Price a greedy pass in several domains, and take the cheapest's victims. A narrower one wins a tie."""
        table, pods = self._node_cache.table, list(self._source.cheapest_first())
        rows = np.array([table.rows.get(pod.node, -1) for pod in pods], np.int64)
        domains = Domains(self._request.confined, table, self._empty_cluster.slots(self._request.confined))
        free = sum(map(self._node_finder.slots, self._request.pod_classes), np.zeros(len(table), np.int64))
        best: tuple[tuple[object, ...], list[VictimGroup]] | None = None
        for depth in domains.depths:
            found = 0
            for domain in domains.viable(depth, by=-free):
                inside = pods
                if not self._request.exempt:
                    inside = [pods[at] for at in np.flatnonzero(np.append(domain, False)[rows])]
                if self._greedy(inside.__iter__, domain):
                    price = Price.of(self._groups)
                    key = (price.cost, price.size, -depth, price.tiebreak)
                    if best is None or key < best[0]:
                        best = key, list(self._groups)
                    self._undo()
                    if (found := found + 1) >= _MOST_DOMAINS:
                        break
        self._take(best[1] if best else ())
        return best is not None

    def _top_up(self, *, placed: bool) -> bool:
        """Take more victims until the request fits, and say whether it does. `placed`: the greedy pass succeeded."""
        tight = self._quota.tight(self._quota.left(self._source.taken.values()))
        unjustified = not self._source.justified()
        if placed and (tight or unjustified):
            helping = (
                pod
                for pod in self._source.cheapest_first()
                if self._frees_quota(pod, tight) or (unjustified and self._source.justifies(pod))
            )
            size = 1
            while self._take_from(helping, size):
                if self._fits():
                    return True
                size *= 2
        if not self._greedy_may_miss():
            return False
        if not (placed or could_fit_without(self._cache, self._request, self._source.cheapest_first())):
            return False
        return self._take_from(self._source.cheapest_first(), _MOST_GUESSES) and self._fits()

    def _frees_quota(self, pod: Pod, limits: list[Limit]) -> bool:
        return pod.key in self._pod_charges and self._quota.counts_against([self._pod_charges[pod.key]], limits)

    def _greedy_may_miss(self) -> bool:
        """Say whether a greedy pass could miss a plan: the members differ, or pods on other nodes bear on them."""
        first, *others = self._request.pod_classes
        pod = first.pods[0]
        crosses_nodes = pod.affinity or pod.spread or (pod.devices and pod.devices.crosses_nodes)
        return bool(others or crosses_nodes or any(self._node_cache.index.terms_that_may_select(pod)))

    def _take_from(self, pods: Iterator[Pod], most: int) -> bool:
        """Take up to so many more victim groups, and say whether there were any."""
        groups = filter(None, (self._source.group_of(pod) for pod in pods if pod.key not in self._source.taken))
        return self._take(islice(groups, most))

    def _reprieve(self) -> None:
        """Give back every victim that the request fits without."""
        needed = self._surely_needed() if self._needs_nodes else set()
        costliest_first = sorted(self._groups, key=lambda group: (group.cost, group.size, group.tiebreak), reverse=True)
        self._spare([list(group.pods.values()) for group in costliest_first if needed.isdisjoint(group.pods)])
        # An elastic gang that was taken whole may be able to go on with its members that are in nobody's way.
        for members in list(self._source.whole_gangs()):
            used = {binding.node for binding in self._bindings}
            self._spare([[pod for pod in members if pod.node not in used]])
            self._spare([[pod] for pod in members if pod.key not in needed and pod.key in self._source.taken])

    def _surely_needed(self) -> set[str]:
        """Name the pods that, if they stayed, would leave some pod class too few slots."""
        table, needed, anywhere = self._node_cache.table, set[str](), np.ones(len(self._node_cache.table), np.bool_)
        if self._request.topology and not self._request.exempt:
            anywhere = np.logical_or.reduce([~anywhere, *self._node_finder.domains(self._request).viable(0)])
        for pod_class in self._request.pod_classes:
            if not enforce_requests(pod_class.shape.filters):
                continue
            slots, requests = self._node_finder.slots(pod_class) * anywhere, pod_class.pods[0].requests
            slack = int(slots.sum()) - self._request.needed_of(pod_class)
            for key, pod in self._source.taken.items():
                if (row := table.rows.get(pod.node)) is not None and pod.node not in self._node_cache.nominated:
                    offered, used = table.nodes[row].allocatable, table.loads[row].requested
                    free = (
                        (offered.get(name, 0) - used.get(name, 0) - pod.requests.get(name, 0)) // amount
                        for name, amount in requests.items()
                    )
                    if slots[row] - max(min(free), 0) > slack:
                        needed.add(key)
        return needed

    def _spare(self, groups: list[list[Pod]]) -> None:
        """Give back all these groups of victims or, failing that, try each half of them in the same way."""
        if not self._spare_all([pod for group in groups for pod in group]) and len(groups) > 1:
            self._spare(groups[: len(groups) // 2])
            self._spare(groups[len(groups) // 2 :])

    def _spare_all(self, pods: Collection[Pod]) -> bool:
        """Give these victims back if the request fits without them. False means that smaller parts are worth trying."""
        if not pods or self._budget <= 0:
            return True
        self._source.give_back(pods)
        if self._source.can_spare(pods):
            self._budget -= self._request.size
            self._node_cache.restore_pods(pods)
            if self._fits():
                return True
            self._node_cache.remove_pods(pods)
        self._source.take(pods)
        return False

    def _fits(self) -> bool:
        """Say whether the request has quota and nodes without the victims so far. If so, keep its bindings."""
        left = self._quota.left(self._source.taken.values())
        if self._quota.exceeded(left) or not self._source.justified():
            return False
        if not self._needs_nodes:
            return True
        quota_filter = self._quota.node_filter(left, self._source.taken.values())
        bindings = self._node_finder.fit(self._request, quota_filter)
        self._bindings = bindings or self._bindings
        return bindings is not None

    def _take(self, groups: Iterable[VictimGroup]) -> bool:
        pods: list[Pod] = []
        for group in groups:
            self._source.take(group.pods.values())
            self._groups.append(group)
            pods += group.pods.values()
        self._node_cache.remove_pods(pods)
        return bool(pods)

    def _undo_after(self, kept: int) -> None:
        """Give back all but the first so many groups of victims."""
        pods = [pod for group in self._groups[kept:] for pod in group.pods.values()]
        self._source.give_back(pods)
        self._node_cache.restore_pods(pods)
        del self._groups[kept:]

    def _undo(self) -> None:
        pods = list(self._source.taken.values())
        self._source.give_back(pods)
        self._node_cache.restore_pods(pods)
        self._groups.clear()
