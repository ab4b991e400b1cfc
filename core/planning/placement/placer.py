"""Why pods found no nodes, and which changes could make it worth looking again.

Finds nodes for an ask, as the memo stands.

The nodes' side of an attempt: what a candidate asks, whether that fits, and in what words it does not.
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
from moorage.core.model.resources import Resources
from moorage.core.model.workload import Member, enclosing_sets
from moorage.core.nodes.table import IntArray
from moorage.core.planning.cache.capacity import DeviceSizes
from moorage.core.planning.cache.changes import Changes
from moorage.core.planning.cache.node_cache import NodeCache
from moorage.core.planning.placement.gang_search import GangSearch
from moorage.core.planning.placement.quota_filter import QuotaFilter
from moorage.core.planning.placement.request import PlacementRequest, PodClass, can_be_helped, find_helpers
from moorage.core.planning.placement.rules import RuleRunner
from moorage.core.planning.placement.shapes import AppliedFilter, Shape, Shapes
from moorage.core.planning.placement.topology import Domains, within
from moorage.core.planning.unit import PendingWorkload, SchedulingUnit
from moorage.core.policy import Policy


@dataclass(frozen=True, eq=False)
class NoFit:
    """A failure to find nodes, and the changes there that could make another search worth while.

    gave_up: the search was too large to finish, and so proved nothing.
    undeclared: some rule did not declare what it reads, so any change may help.
    retry_on_room: capacity that frees may help. `needs_free` narrows that to a node that now has so much free.
    retry_on: the ids of the kinds and the names of the slices that its rules read.
    retry_on_arrival: each filter's test of whether placing another pod might help this one.
    """

    gave_up: bool = False
    undeclared: bool = False
    retry_on_room: bool = False
    needs_free: Resources | None = None
    retry_on: frozenset[str] = frozenset()
    retry_on_arrival: tuple[tuple[Callable[[Pod, Pod], bool], Pod], ...] = ()

    def __or__(self, other: "NoFit") -> "NoFit":
        return NoFit(
            gave_up=self.gave_up or other.gave_up,
            undeclared=self.undeclared or other.undeclared,
            retry_on_room=self.retry_on_room or other.retry_on_room,
            retry_on=self.retry_on | other.retry_on,
            retry_on_arrival=self.retry_on_arrival + other.retry_on_arrival,
        )

    def watching(self, rules: Iterable[Rule]) -> "NoFit":
        """Return it with a retry on whatever these rules read."""
        uses, undeclared = set(self.retry_on), self.undeclared
        for rule in rules:
            uses |= names_of(rule.uses)
            undeclared |= rule.reads is None or (isinstance(rule, NodeRule) and rule.depends is None)
        return replace(self, retry_on=frozenset(uses), undeclared=undeclared)

    def whatever_ends(self) -> "NoFit":
        """Return it for pods that would not fit even if every other had ended."""
        return replace(self, retry_on_room=False, needs_free=None)

    @property
    def restless(self) -> bool:
        """Whether anything but freed room could change it."""
        return bool(self.gave_up or self.undeclared or self.retry_on or self.retry_on_arrival)

    def worth_retrying(self, changes: Changes) -> bool:
        if self.gave_up or self.undeclared or self.retry_on & changes.touched or self._has_room_now(changes):
            return True
        try:
            return any(helped_by(pod, other) for helped_by, pod in self.retry_on_arrival for other in changes.arrivals)
        except Exception:  # noqa: BLE001 - a needless retry is harmless
            return True

    def _has_room_now(self, changes: Changes) -> bool:
        if self.needs_free is None:
            return self.retry_on_room and changes.loosened
        needs = self.needs_free.items()
        return any(all(free.get(name, 0) >= amount for name, amount in needs) for free in changes.freed)


# Each has had a whole budget.
_MOST_SEARCHES_GIVEN_UP = 3


class NodeFinder:
    def __init__(self, node_cache: NodeCache, rules: RuleRunner) -> None:
        self.node_cache = node_cache
        self.rules = rules
        # Whether the last failure proved nothing.
        self.gave_up = False

    def fit(self, request: PlacementRequest, quota_filter: QuotaFilter | None = None) -> tuple[Binding, ...] | None:
        self.gave_up = False
        if not (request.shortfall or request.topology):
            return self._fit_one(request.batches[0], quota_filter)
        given_up = 0
        for mask in self.domains(request, quota_filter) if request.topology else [None]:
            with self.node_cache.trial():
                depth, search = len(self.node_cache.tentative), self.search(request, quota_filter, within(mask))
                if search.run():
                    return tuple(map(Binding.of, self.node_cache.tentative[depth:]))
            self.gave_up |= search.gave_up
            if (given_up := given_up + search.gave_up) >= _MOST_SEARCHES_GIVEN_UP:
                break
        return None

    def search(
        self, request: PlacementRequest, quota_filter: QuotaFilter | None, confining: AppliedFilter | None
    ) -> GangSearch:
        batches = request.fresh(self._applied(quota_filter), confining)
        find_helpers(batches, self.node_cache.selected_label_keys)
        return GangSearch(self.node_cache, self.rules, batches, request.missing)

    def domains(self, request: PlacementRequest, quota_filter: QuotaFilter | None = None) -> Domains:
        request = request.confined
        return Domains(
            request, self.node_cache.table, [self.slots(batch) for batch in request.fresh(self._applied(quota_filter))]
        )

    def slots(self, batch: PodClass) -> IntArray:
        """Return at most how many of the batch each node can take, whatever its fellow members do."""
        return self.rules.slots(batch.pods[0], [each for each in batch.shape.filters if not can_be_helped(each)])

    def _applied(self, quota_filter: QuotaFilter | None) -> AppliedFilter | None:
        return quota_filter.on(self.node_cache) if quota_filter else None

    def _fit_one(self, batch: PodClass, quota_filter: QuotaFilter | None) -> tuple[Binding, ...] | None:
        pod, shape = batch.pods[0], batch.shape
        feasible = self.rules.feasible(
            pod, (*shape.filters, quota_filter.on(self.node_cache)) if quota_filter else shape.filters
        )
        if (row := self.rules.best(pod, shape, feasible)) is None:
            return None
        return (Binding(pod.key, pod.uid, self.node_cache.table.nodes[row].name, self.rules.allot(pod, shape, row)),)


T = TypeVar("T")

_MOST_FAILURES = 1024


class Placer:
    def __init__(self, node_finder: NodeFinder, policy: Policy, sizes: DeviceSizes) -> None:
        self._node_finder = node_finder
        self._sizes = sizes
        self._node_cache = node_finder.node_cache
        self._rules = node_finder.rules
        self._shapes = Shapes(policy)
        # Good until the next change that affects placement.
        self._failures: dict[Hashable, NoFit] = {}
        self._dead_ends: WeakKeyDictionary[NoFit, tuple[int, int, Counter[tuple[str, str]]]] = WeakKeyDictionary()

    def catch_up(self, changes: Changes) -> None:
        self._rules.answers.catch_up(changes)
        if changes.affect_placement:
            self._failures.clear()
        elif any(changes.workloads.values()):
            # A rule that declared nothing may have read its pod's workload.
            self._failures = {key: failure for key, failure in self._failures.items() if not failure.undeclared}

    def batches(self, members: Iterable[Member]) -> list[PodClass]:
        batches: dict[tuple[Shape, tuple[str, ...]], PodClass] = {}
        for member in members:
            assert member.membership is not None
            if not member.pod.problem:
                pod = self._sizes.sized(member.pod)
                key = (self._shapes.of(pod, self._node_cache.selected_label_keys), enclosing_sets(member.membership))
                if key not in batches:
                    batches[key] = PodClass(*key)
                batches[key].pods.append(pod)
        return list(batches.values())

    def request(self, unit: SchedulingUnit) -> PlacementRequest:
        """Ask for all its readable members."""
        pending, basis = unit.pending, (self._node_cache.selected_label_keys, self._sizes.revision)
        if unit.batches is None or unit.batches[0] != basis:
            unit.batches = basis, self.batches(unit.members)
        anchors = self.anchors(pending.key) if pending.topology and pending.begun else ()
        return PlacementRequest(unit.batches[1], pending.shortfall, pending.topology, anchors)

    def allot(self, pod: Pod, node: str) -> Allotment:
        row = self._node_cache.table.rows.get(node)
        return (
            ()
            if row is None
            else self._rules.allot(pod, self._shapes.of(pod, self._node_cache.selected_label_keys), row)
        )

    def anchors(self, workload: str) -> tuple[str, ...]:
        running = (member.pod for member in self._node_cache.state.workloads[workload].running())
        return tuple(dict.fromkeys(pod.node for pod in running if pod.key not in self._node_cache.removed))

    def precheck(self, pending: PendingWorkload, request: PlacementRequest) -> PlacementRequest | Cause:
        """Leave out the members that a precheck holds back or, if the rest are too few, return the cause."""
        obstacles = {batch: self._rules.obstacle(batch.pods[0], batch.shape) for batch in request.batches}
        if not any(obstacles.values()):
            return request
        able = [batch for batch in request.batches if obstacles[batch] is None]
        for name, missing in request.missing.items():
            if sum(len(batch.pods) for batch in able if name in batch.sets) < missing:
                batch, cause = next(
                    (batch, cause) for batch, cause in obstacles.items() if cause and name in batch.sets
                )
                lead = f"{pending.title} waits for {batch.pods[0].name}: " if pending.shortfall else ""
                return Cause(cause.reason, lead + cause.message)
        return PlacementRequest(able, request.shortfall, request.topology, request.anchors)

    def place(
        self, request: PlacementRequest, quota_filter: QuotaFilter | None, hidden: frozenset[str]
    ) -> tuple[Binding, ...] | NoFit:
        """`hidden` names the holds that the memo is not showing."""
        setting = (hidden, quota_filter.key if quota_filter else None)
        if self._failures and (known := self._failures.get((request.signature, setting))):
            return known
        if bindings := self._node_finder.fit(request, quota_filter):
            return bindings
        if len(self._failures) >= _MOST_FAILURES:
            self._failures.clear()
        failure = self._failures[request.signature, setting] = self._lack_of_nodes(request)
        return failure

    def _lack_of_nodes(self, request: PlacementRequest) -> NoFit:
        first, needs_free = request.batches[0], None
        if not request.shortfall:
            # If each node refused the pod by itself, only one that changed and now has its requests can help.
            local = [each for each in first.shape.filters if each.cache_key]
            if (
                any(each.rule.enforces_requests for each in local)
                and not self._rules.feasible(first.pods[0], local).any()
            ):
                needs_free = first.pods[0].requests
        helpable = ((each, batch) for batch in request.batches for each in batch.shape.filters if can_be_helped(each))
        return NoFit(
            gave_up=self._node_finder.gave_up,
            # A gang's search tries one pick of devices for each member, and any change may lead to others.
            undeclared=bool(request.shortfall) and any(batch.shape.allotters for batch in request.batches),
            retry_on_room=True,
            needs_free=needs_free,
            retry_on_arrival=tuple((each.rule.helped_by, batch.pods[0]) for each, batch in helpable),
        ).watching(request.rules())

    def dead_end(
        self, request: PlacementRequest, no_fit: NoFit, quota_filter: QuotaFilter | None
    ) -> tuple[int, str, Counter[tuple[str, str]]]:
        """Return how many pods fit, the name of one that does not, and how many nodes refuse that for each reason."""
        if no_fit not in self._dead_ends:
            self._dead_ends[no_fit] = self._at_dead_end(request, quota_filter, self._rules.objections)
        fitted, at, refusals = self._dead_ends[no_fit]
        return fitted, request.batches[at].pods[-1].name, refusals

    def fit_errors(self, request: PlacementRequest, quota_filter: QuotaFilter | None) -> FitErrors:
        return self._at_dead_end(request, quota_filter, self._rules.fit_errors)[2]

    def objections(self, request: PlacementRequest, quota_filter: QuotaFilter | None) -> Counter[tuple[str, str]]:
        return self._at_dead_end(request, quota_filter, self._rules.objections)[2]

    def _at_dead_end(
        self, request: PlacementRequest, quota_filter: QuotaFilter | None, question: Callable[[Pod, Shape], T]
    ) -> tuple[int, int, T]:
        """Place as many members as go greedily, and ask about one that does not."""
        confining = None
        if request.topology and (labels := " and ".join(request.topology.required)):
            which = "that the workload runs in" if request.anchors else "with the most room"
            domain = self._node_finder.domains(request, quota_filter).roomiest()
            reason = f"were not in the {labels} {which}" if domain.any() else f"didn't have the label {labels}"
            confining = within(domain, Refusal(f"node(s) {reason}"))
        with self._node_cache.trial():
            search = self._node_finder.search(request, quota_filter, confining)
            stuck = search.place_greedily() or search.batches[0]
            at = next(at for at, batch in enumerate(request.batches) if batch.pods is stuck.pods)
            return len(self._node_cache.tentative), at, question(stuck.pods[-1], stuck.shape)
