"""Places a unit's pods on nodes, or says why they do not fit and which changes could help.

`Placer` is what the cycle calls. It builds requests and caches failures, and leaves the search to `NodeFinder`.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from typing import TypeVar
from weakref import WeakKeyDictionary

from moorage.core.framework.fit_errors import FitErrors
from moorage.core.framework.plugin import names_of
from moorage.core.framework.rules import NodeRule, Refusal, Rule
from moorage.core.model.pod import Allotment, Binding, Cause, Pod
from moorage.core.model.queue import NodeReservation
from moorage.core.model.ranks import index_of
from moorage.core.model.resources import Resources
from moorage.core.model.workload import Member, Topology, enclosing_sets
from moorage.core.nodes.table import IntArray, Mask
from moorage.core.planning.cache.capacity import DeviceSizes
from moorage.core.planning.cache.changes import Changes
from moorage.core.planning.cache.node_cache import NodeCache
from moorage.core.planning.placement.gang_search import GangSearch
from moorage.core.planning.placement.part_search import PartSearch
from moorage.core.planning.placement.quota_filter import QuotaFilter
from moorage.core.planning.placement.rank_order import in_rank_order
from moorage.core.planning.placement.request import (
    Anchor,
    PlacementRequest,
    PodClass,
    can_be_helped,
    enforce_requests,
    find_helpers,
)
from moorage.core.planning.placement.reserved_nodes import BarredShapes
from moorage.core.planning.placement.rules import RuleRunner
from moorage.core.planning.placement.shapes import AppliedFilter, Shape, Shapes
from moorage.core.planning.placement.topology import Domains, filter_for_domain
from moorage.core.planning.unit import PendingWorkload, SchedulingUnit
from moorage.core.policy import Policy


@dataclass(frozen=True, eq=False)
class NoFit:
    """A failure to find nodes, and the changes there that could make another search worth while.

    Attributes:
        gave_up: The search was too large to finish, and so proved nothing.
        undeclared: Some rule did not declare what it reads, so any change may help.
        retry_on_capacity: Freed capacity may help. `needs_free` narrows that to a node that now has so much free.
        retry_on: The ids of the kinds and the names of the slices that its rules read.
        retry_on_placement: Each filter's test of whether placing another pod might help, with the pod that it would
            help.
    """

    gave_up: bool = False
    undeclared: bool = False
    retry_on_capacity: bool = False
    needs_free: Resources | None = None
    retry_on: frozenset[str] = frozenset()
    retry_on_placement: tuple[tuple[Callable[[Pod, Pod], bool], Pod], ...] = ()

    def __or__(self, other: "NoFit") -> "NoFit":
        return NoFit(
            gave_up=self.gave_up or other.gave_up,
            undeclared=self.undeclared or other.undeclared,
            retry_on_capacity=self.retry_on_capacity or other.retry_on_capacity,
            retry_on=self.retry_on | other.retry_on,
            retry_on_placement=self.retry_on_placement + other.retry_on_placement,
        )

    def watching(self, rules: Iterable[Rule]) -> "NoFit":
        """Return it with a retry on whatever these rules read."""
        uses, undeclared = set(self.retry_on), self.undeclared
        for rule in rules:
            uses |= names_of(rule.uses)
            undeclared |= rule.reads is None or (isinstance(rule, NodeRule) and rule.depends is None)
        return replace(self, retry_on=frozenset(uses), undeclared=undeclared)

    def without_capacity_retry(self) -> "NoFit":
        """Return it for pods that would not fit even if all others ended, which freed capacity cannot help."""
        return replace(self, retry_on_capacity=False, needs_free=None)

    @property
    def retry_on_other_changes(self) -> bool:
        """Whether anything but freed capacity could help."""
        return bool(self.gave_up or self.undeclared or self.retry_on or self.retry_on_placement)

    def worth_retrying(self, changes: Changes) -> bool:
        if self.gave_up or self.undeclared or self.retry_on & changes.kinds or self._is_enough_free(changes):
            return True
        try:
            return any(helps(pod, other) for helps, pod in self.retry_on_placement for other in changes.placed_pods)
        except Exception:  # noqa: BLE001 - a needless retry is harmless
            return True

    def _is_enough_free(self, changes: Changes) -> bool:
        if self.needs_free is None:
            return self.retry_on_capacity and changes.capacity_freed
        needs = self.needs_free.items()
        return any(all(free.get(name, 0) >= amount for name, amount in needs) for free in changes.free_on_nodes)


class NodeFinder:
    """Searches one node cache for a request's nodes. `gave_up` and `passed_bound` are those of the last searches."""

    def __init__(self, node_cache: NodeCache, rules: RuleRunner) -> None:
        self.node_cache = node_cache
        self.rules = rules
        self.gave_up = self.passed_bound = False

    def fit(self, request: PlacementRequest, quota_filter: QuotaFilter | None = None) -> tuple[Binding, ...] | None:
        """Return a binding for each pod that is to start, or None. The node cache is left as it was."""
        self.gave_up = self.passed_bound = False
        if not (request.shortfall or request.topology):
            return self._fit_one(request.pod_classes[0], quota_filter)
        with self.node_cache.trial():
            depth, search = len(self.node_cache.tentative), self.part_search(quota_filter)
            if search.place(request):
                bindings = tuple(map(Binding.of, self.node_cache.tentative[depth:]))
                return in_rank_order(request, bindings, self.node_cache.state.nodes) if request.topology else bindings
        self.gave_up, self.passed_bound = search.gave_up, search.passed_bound
        return None

    def part_search(self, quota_filter: QuotaFilter | None) -> PartSearch:
        return PartSearch(
            self.node_cache,
            lambda part, within: self.domains(part, quota_filter, within),
            lambda part, within: self.search(part, quota_filter, filter_for_domain(within)),
        )

    def search(
        self, request: PlacementRequest, quota_filter: QuotaFilter | None, domain_filter: AppliedFilter | None
    ) -> GangSearch:
        pod_classes = request.fresh(self._applied(quota_filter), domain_filter)
        find_helpers(pod_classes, self.node_cache.selected_label_keys)
        return GangSearch(self.node_cache, self.rules, pod_classes, request.missing)

    def domains(
        self, request: PlacementRequest, quota_filter: QuotaFilter | None = None, within: Mask | None = None
    ) -> Domains:
        pod_classes = request.confined.fresh(self._applied(quota_filter))
        return Domains(request.confined, self.node_cache.table, [self.slots(each) for each in pod_classes], within)

    def slots(self, pod_class: PodClass) -> IntArray:
        """Return at most how many pods of the class each node can take, wherever the gang's other members go."""
        return self.rules.slots(pod_class.pods[0], pod_class.filters_never_helped())

    def _applied(self, quota_filter: QuotaFilter | None) -> AppliedFilter | None:
        return quota_filter.on(self.node_cache) if quota_filter else None

    def _fit_one(self, pod_class: PodClass, quota_filter: QuotaFilter | None) -> tuple[Binding, ...] | None:
        pod, shape = pod_class.pods[0], pod_class.shape
        filters = (*shape.filters, quota_filter.on(self.node_cache)) if quota_filter else shape.filters
        if (row := self.rules.best(pod, shape, self.rules.feasible(pod, filters))) is None:
            return None
        return (Binding(pod.key, pod.uid, self.node_cache.table.nodes[row].name, self.rules.allot(pod, shape, row)),)


T = TypeVar("T")

_MOST_NO_FITS = 1024


class Placer:
    """Turns a unit into a `PlacementRequest`, places that, and explains a failure.

    A failure is cached until the next change that affects placement, so that equal requests cost one search.
    """

    def __init__(self, node_finder: NodeFinder, policy: Policy, sizes: DeviceSizes) -> None:
        self._node_finder = node_finder
        self._sizes = sizes
        self._node_cache = node_finder.node_cache
        self._rules = node_finder.rules
        self._shapes = Shapes(policy)
        self._barred = BarredShapes()
        self._no_fits: dict[Hashable, NoFit] = {}
        self._explanations: WeakKeyDictionary[NoFit, tuple[int, int, Counter[tuple[str, str]]]] = WeakKeyDictionary()

    def catch_up(self, changes: Changes) -> None:
        self._rules.cache.catch_up(changes)
        if changes.affect_placement:
            self._no_fits.clear()
        elif any(changes.workloads.values()):
            # A rule that declared nothing may have read its pod's workload.
            self._no_fits = {key: no_fit for key, no_fit in self._no_fits.items() if not no_fit.undeclared}

    def classify(self, members: Iterable[Member], barring: tuple[NodeReservation, ...] = ()) -> list[PodClass]:
        """Sort the members into classes of interchangeable pods, leaving out those that cannot be read.

        They may not use the nodes of the reservations in `barring`.
        """
        pod_classes: dict[tuple[Shape, tuple[str, ...]], PodClass] = {}
        for member in members:
            assert member.membership is not None
            if not member.pod.problem:
                pod = self._sizes.sized(member.pod)
                shape = self._shapes.of(pod, self._node_cache.selected_label_keys)
                key = (self._barred.of(shape, barring) if barring else shape, enclosing_sets(member.membership))
                if key not in pod_classes:
                    pod_classes[key] = PodClass(*key)
                pod_classes[key].pods.append(pod)
        return list(pod_classes.values())

    def request(self, unit: SchedulingUnit, barring: tuple[NodeReservation, ...]) -> PlacementRequest:
        """Return the request for all of the unit's readable members."""
        pending, basis = unit.pending, (self._node_cache.selected_label_keys, self._sizes.revision, barring)
        if unit.cached_classes is None or unit.cached_classes[0] != basis:
            unit.cached_classes = basis, self.classify(unit.candidates, barring)
        anchors = self.anchors(pending.key, pending.topology) if pending.topology and pending.begun else ()
        return PlacementRequest(unit.cached_classes[1], pending.shortfall, pending.topology, anchors)

    def allot(self, pod: Pod, node: str) -> Allotment:
        """Return the devices and volumes that the pod would be given on a node."""
        if (row := self._node_cache.table.rows.get(node)) is None:
            return ()
        return self._rules.allot(pod, self._shapes.of(pod, self._node_cache.selected_label_keys), row)

    def anchors(self, workload: str, topology: Topology) -> tuple[Anchor, ...]:
        """List where the workload runs, since its other pods must join the topology domains there."""
        members = self._node_cache.state.workloads[workload].running()
        running = [member for member in members if member.pod.key not in self._node_cache.removed]
        if not topology.has_parts:
            return tuple(dict.fromkeys(Anchor(member.pod.node) for member in running))
        return tuple(
            Anchor(member.pod.node, enclosing_sets(member.membership), index_of(member.pod))
            for member in running
            if member.membership
        )

    def precheck(self, pending: PendingWorkload, request: PlacementRequest) -> PlacementRequest | Cause:
        """Leave out the members that a precheck holds back or, if the rest are too few, return the cause."""
        causes = {each: self._rules.precheck(each.pods[0], each.shape) for each in request.pod_classes}
        if not any(causes.values()):
            return request
        passed = [each for each in request.pod_classes if causes[each] is None]
        for name, missing in request.missing.items():
            if sum(len(each.pods) for each in passed if name in each.sets) < missing:
                pod, cause = next((each.pods[0], why) for each, why in causes.items() if why and name in each.sets)
                lead = f"{pending.title} waits for {pod.name}: " if pending.shortfall else ""
                return Cause(cause.reason, lead + cause.message)
        return PlacementRequest(passed, request.shortfall, request.topology, request.anchors)

    def place(
        self, request: PlacementRequest, quota_filter: QuotaFilter | None, ignored_holds: frozenset[str]
    ) -> tuple[Binding, ...] | NoFit:
        """Find nodes for the request. The caller has already applied all holds but the ignored to the node cache."""
        setting = (ignored_holds, quota_filter.key if quota_filter else None)
        if self._no_fits and (known := self._no_fits.get((request.signature, setting))):
            return known
        if bindings := self._node_finder.fit(request, quota_filter):
            return bindings
        if len(self._no_fits) >= _MOST_NO_FITS:
            self._no_fits.clear()
        failure = self._no_fits[request.signature, setting] = self._lack_of_nodes(request)
        return failure

    def _lack_of_nodes(self, request: PlacementRequest) -> NoFit:
        """Work out which changes could help a request that has just failed."""
        classes, needs_free = request.pod_classes, None
        if not request.shortfall:
            # If each node refused the pod by itself, only one that changed and now has its requests free can help.
            pod, local = classes[0].pods[0], [each for each in classes[0].shape.filters if each.cache_key]
            if enforce_requests(local) and not self._rules.feasible(pod, local).any():
                needs_free = pod.requests
        filters = ((applied, each.pods[0]) for each in classes for applied in each.shape.filters)
        return NoFit(
            gave_up=self._node_finder.gave_up,
            # A gang's search tries one pick of devices for each member, and any change may lead to others.
            undeclared=self._node_finder.passed_bound and any(each.shape.allotters for each in classes),
            retry_on_capacity=True,
            needs_free=needs_free,
            retry_on_placement=tuple((each.rule.helped_by, pod) for each, pod in filters if can_be_helped(each)),
        ).watching(request.rules())

    def explain(
        self, request: PlacementRequest, no_fit: NoFit, quota_filter: QuotaFilter | None
    ) -> tuple[int, str, Counter[tuple[str, str]]]:
        """Return how many pods fit, the name of one that does not, and how many nodes refuse that for each reason."""
        if no_fit not in self._explanations:
            self._explanations[no_fit] = self._ask_about_unplaced(request, quota_filter, self._rules.refusal_counts)
        fitted, at, refusals = self._explanations[no_fit]
        return fitted, request.pod_classes[at].pods[-1].name, refusals

    def fit_errors(self, request: PlacementRequest, quota_filter: QuotaFilter | None) -> FitErrors:
        return self._ask_about_unplaced(request, quota_filter, self._rules.fit_errors)[2]

    def refusal_counts(self, request: PlacementRequest, quota_filter: QuotaFilter | None) -> Counter[tuple[str, str]]:
        return self._ask_about_unplaced(request, quota_filter, self._rules.refusal_counts)[2]

    def _ask_about_unplaced(
        self, request: PlacementRequest, quota_filter: QuotaFilter | None, question: Callable[[Pod, Shape], T]
    ) -> tuple[int, int, T]:
        """Place members greedily until one does not fit, and ask the question about that one.

        Return how many were placed, the index of that one's class, and the answer.
        """
        part, domain_filter = request, None
        with self._node_cache.trial():
            if request.topology and (request.topology.required or request.has_parts):
                part, domain, required = self._node_finder.part_search(quota_filter).first_misfit(request)
                labels = " and ".join(required)
                which = "that the workload runs in" if part.anchors else "with the most room"
                reason = f"were not in the {labels} {which}" if domain.any() else f"didn't have the label {labels}"
                domain_filter = filter_for_domain(domain, Refusal(f"node(s) {reason}")) if labels else None
            search = self._node_finder.search(part, quota_filter, domain_filter)
            unplaced = search.place_greedily() or search.pod_classes[0]
            sample = unplaced.pods[0]
            at = next(at for at, each in enumerate(request.pod_classes) if any(pod is sample for pod in each.pods))
            return len(self._node_cache.tentative), at, question(unplaced.pods[-1], unplaced.shape)
