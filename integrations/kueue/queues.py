"""ClusterQueues and cohorts as queues of our tree, with Kueue's preemption policies and its fair share.

Nominal quota is a guarantee, and a cohort's is that of all below it too. Nominal quota plus the borrowing limit is a
limit. A root has nobody to borrow from, so its guarantee is its limit.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from moorage.core.api import (
    Account,
    Admission,
    Amounts,
    Contest,
    Flavor,
    Lookup,
    Object,
    Queue,
    QueueInfo,
    ResourceGroup,
)
from moorage.integrations.kueue.autoscalers import has_autoscaler
from moorage.integrations.kueue.checks import checks_of, require_active, with_provisioning
from moorage.integrations.kueue.keys import cohort_name, ours
from moorage.integrations.kueue.objects import (
    CLUSTER_QUEUE,
    COHORT,
    FLAVOR,
    TOPOLOGY,
    ClusterQueueSpec,
    CohortSpec,
    FlavorSpec,
    Group,
    InactiveError,
    InactiveReason,
    Preemption,
    RawObject,
    TopologySpec,
    reason_of,
    spec_of,
)
from moorage.integrations.kueue.settings import Settings, Strategy
from moorage.integrations.shared.schema import Quantity, amount_of

# The order of victims without fair sharing: what a guarantee reclaims, other queues' lower priorities, a queue's own.
_RECLAIMED, _OUTRANKED, _OWN = range(3)


@dataclass(frozen=True)
class DominantShare:
    """Kueue's fair-share value: the greatest part that a queue borrows of what its tree lends, over its weight."""

    lendable: Mapping[str, int]

    def __call__(self, queue: QueueInfo) -> tuple[float]:
        return (self.of(queue, queue.usage),)

    def of(self, queue: QueueInfo, usage: Amounts) -> float:
        borrowed, guarantee, shared = dict[str, int](), queue.guarantee, queue.path[-1].spec.limit
        for account, amount in usage.items():
            if (beyond := amount - guarantee.get(account, 0)) > 0 and account in shared:
                borrowed[account[1]] = borrowed.get(account[1], 0) + beyond
        parts = (1000 * amount / self.lendable[name] for name, amount in borrowed.items() if self.lendable.get(name))
        part = max(parts, default=0)
        return part and (part / queue.spec.weight if queue.spec.weight else math.inf)


@dataclass(frozen=True)
class VictimPolicy:
    """A ClusterQueue's preemption policy, as an `Admission.judge`: it returns a victim's cost, or None if it stays.

    Attributes:
        shares: Set with fair sharing.
    """

    policy: Preemption
    shares: DominantShare | None
    strategies: tuple[Strategy, ...]

    def __call__(self, contest: Contest) -> tuple[float, ...] | None:
        priority, rank = contest.victim.priority, contest.victim_rank
        lower = priority < contest.asker.priority
        if contest.victim.queue == contest.asker.queue:
            if not self._within(contest):
                return None
            return (0, *_by_share(contest, self.shares), 1, *rank) if self.shares else (0, _OWN, *rank)
        if not (self.policy.reclaim_within_cohort == "Any" or (self.policy.reclaim_within_cohort != "Never" and lower)):
            return None
        if self.shares:
            strategy = 0 if contest.entitled else self._strategy(contest, self.shares)
            if strategy is None:
                return None
            return strategy, *_by_share(contest, self.shares), 0, *rank
        borrowing = self.policy.borrow_within_cohort
        cheap = borrowing.max_priority_threshold is None or priority <= borrowing.max_priority_threshold
        if contest.entitled:
            return 0, _RECLAIMED, *rank
        return (0, _OUTRANKED, *rank) if borrowing.policy != "Never" and lower and cheap else None

    def _within(self, contest: Contest) -> bool:
        asker, victim, policy = contest.asker, contest.victim, self.policy.within_cluster_queue
        newer = victim.priority == asker.priority and victim.created > asker.created
        if policy == "Never" or not (victim.priority < asker.priority or (newer and policy != "LowerPriority")):
            return False
        if contest.entitled or self.policy.borrow_within_cohort.policy != "Never":
            return True
        if self.shares and self.policy.reclaim_within_cohort != "Never":
            return True
        # It must not need to borrow what it lacks: that fits its nominal quota, or what a cohort has left of its own.
        return all(
            contest.asked[account] <= contest.ours.guarantee.get(account, 0)
            or any(each.usage.get(account, 0) <= each.guarantee.get(account, 0) for each in contest.branch)
            for account in contest.lacking
        )

    def _strategy(self, contest: Contest, shares: DominantShare) -> int | None:
        """Return the index of the first fair-sharing strategy that allows the preemption."""
        # To evict more of its own than it asks for earns it no right against other queues.
        after, now = _plus(contest.our_usage, contest.asked, 1), contest.ours.usage
        floors = {account: max(after[account], now.get(account, 0)) for account in contest.asked}
        ours = shares.of(contest.ours, {**after, **floors})
        if ours > (initial := shares.of(contest.theirs, contest.their_usage)):
            return None
        final = shares.of(contest.theirs, _plus(contest.their_usage, contest.held, -1))
        allows = {"LessThanOrEqualToFinalShare": ours <= final, "LessThanInitialShare": ours < initial}
        return next((place for place, strategy in enumerate(dict.fromkeys(self.strategies)) if allows[strategy]), None)


def _plus(usage: Amounts, amounts: Amounts, times: int) -> Amounts:
    return {**usage, **{account: usage.get(account, 0) + amount * times for account, amount in amounts.items()}}


def _by_share(contest: Contest, shares: DominantShare) -> Iterator[float]:
    """Yield keys that lead down the tree to the highest share at each level. In a tie, a cohort's jobs go first."""
    for queue in contest.branch:
        yield from (-shares.of(queue, queue.usage), queue is contest.branch[-1])


SCALABLE = "moorage.dev/scalable"
BY_USAGE = "UsageBasedAdmissionFairSharing"

# Beyond this the tree refuses a queue anyway.
_MOST_LEVELS = 64


@dataclass
class _QueueDraft:
    """A queue under construction, with Kueue's own figures, from which its guarantee and limit follow.

    Attributes:
        total: The nominal quota of itself and all below it.
    """

    queue: Queue
    preemption: Preemption = field(default_factory=Preemption)
    nominal: dict[Account, int] = field(default_factory=dict)
    borrowing: dict[Account, int] = field(default_factory=dict)
    lending: dict[Account, int] = field(default_factory=dict)
    total: dict[Account, int] = field(default_factory=dict)


def queues_of(lookup: Lookup, settings: Settings) -> Iterator[Queue]:
    drafts = [_cluster_queue(found, lookup, settings) for found in lookup.all(CLUSTER_QUEUE)]
    drafts += map(_cohort, lookup.all(COHORT))
    by_name = {draft.queue.name: draft for draft in drafts}
    for parent in sorted({draft.queue.parent for draft in drafts} - by_name.keys() - {""}):
        by_name[parent] = _QueueDraft(Queue(name=parent, admission=Admission()))
    paths = {name: _path(name, by_name) for name in by_name}
    for name, draft in by_name.items():
        for each in paths[name]:
            for account, amount in draft.nominal.items():
                each.total[account] = each.total.get(account, 0) + amount
    lendable = _lendable(paths)
    for name, draft in by_name.items():
        shares = DominantShare(lendable[paths[name][-1].queue.name]) if settings.fair_sharing else None
        yield _finished(draft, shares, settings)


def flavor_of(name: str, lookup: Lookup, settings: Settings) -> Flavor:
    """Read a ResourceFlavor. Raise ValueError where it, or its topology, is absent or cannot be read."""
    if (found := lookup.get(FLAVOR, name)) is None:
        raise InactiveError(InactiveReason.FLAVOR_NOT_FOUND, f"there is no ResourceFlavor {name}")
    try:
        spec = spec_of(found, FlavorSpec)
        levels = _levels(spec.topology_name, lookup) if spec.topology_name else ()
        # Kueue too admits a job to a flavor that has a topology only if it fits the nodes.
        default = (not levels and has_autoscaler(lookup)) if settings.scalable == "auto" else settings.scalable
        scalable = found.annotations.get(SCALABLE, str(default)).strip().lower()
        if scalable not in ("true", "false"):
            raise ValueError(f"its annotation {SCALABLE} is neither true nor false")
    except ValueError as error:
        raise InactiveError(reason_of(error), f"ResourceFlavor {name}: {error}") from None
    return Flavor(
        name=ours(name),
        labels=spec.node_labels,
        taints=spec.node_taints,
        tolerations=spec.tolerations,
        scalable=scalable == "true",
        levels=levels,
    )


def _levels(name: str, lookup: Lookup) -> tuple[str, ...]:
    if (topology := lookup.get(TOPOLOGY, name)) is None:
        raise InactiveError(InactiveReason.TOPOLOGY_NOT_FOUND, f"there is no Topology {name}")
    return tuple(level.node_label for level in spec_of(topology, TopologySpec).levels)


def _cluster_queue(found: Object[RawObject], lookup: Lookup, settings: Settings) -> _QueueDraft:
    """Read a ClusterQueue. An inactive one keeps its place and its quota where it can, since its jobs run on."""
    parent = found.body.spec.get("cohortName") if found.body else None
    cohort = cohort_name(parent if isinstance(parent, str) else "")
    draft = _QueueDraft(Queue(name=ours(found.name), parent=cohort, admission=Admission()))
    try:
        spec = spec_of(found, ClusterQueueSpec)
        _read_quotas(draft, spec.resource_groups)
        _check(spec)
        for check in (checks := checks_of(spec, lookup)):
            require_active(check, lookup)
        groups = tuple(
            ResourceGroup(
                group.covered_resources, tuple(flavor_of(each.name, lookup, settings) for each in group.flavors)
            )
            for group in spec.resource_groups
        )
        fungibility = spec.flavor_fungibility
        draft.queue = replace(
            draft.queue,
            weight=_weight(spec.fair_sharing.weight),
            state="Open" if spec.stop_policy == "None" else "Closed",
            namespaces=(),
            namespace_selector=spec.namespace_selector.selector() if spec.namespace_selector else None,
            order="StrictFIFO" if spec.queueing_strategy == "StrictFIFO" else "FIFO",
            by_past_usage=bool(settings.usage_sharing) and spec.admission_scope.admission_mode == BY_USAGE,
            admission=Admission(
                groups=tuple(with_provisioning(group, checks) for group in groups),
                borrow_first=fungibility.when_can_borrow == "MayStopSearch",
                evict_first=fungibility.when_can_preempt == "MayStopSearch",
                rather_evict=fungibility.preference == "PreemptionOverBorrowing",
                ignores_uncovered=settings.resources.quota_check_strategy == "IgnoreUndeclared",
            ),
        )
        draft.preemption = spec.preemption
    except ValueError as error:
        draft.queue = replace(draft.queue, problem=str(error), details=reason_of(error))
    if draft.queue.problem or draft.queue.state == "Closed":
        draft.lending = dict.fromkeys(draft.nominal, 0)
    return draft


def _check(spec: ClusterQueueSpec) -> None:
    if (mode := spec.admission_scope.admission_mode) not in (BY_USAGE, "NoAdmissionFairSharing"):
        raise InactiveError(InactiveReason.NOT_SUPPORTED, f"spec.admissionScope: the mode {mode[:64]!r} is unknown")
    if spec.preemption.borrow_within_cohort.policy != "Never" and spec.preemption.reclaim_within_cohort == "Never":
        raise ValueError("spec.preemption.borrowWithinCohort: it needs a reclaimWithinCohort other than Never")


def _cohort(found: Object[RawObject]) -> _QueueDraft:
    draft = _QueueDraft(Queue(name=cohort_name(found.name), admission=Admission()))
    try:
        spec = spec_of(found, CohortSpec)
        parent = cohort_name(spec.parent_name)
        draft.queue = replace(draft.queue, parent=parent, weight=_weight(spec.fair_sharing.weight))
        _read_quotas(draft, spec.resource_groups)
    except ValueError as error:
        draft.queue = replace(draft.queue, problem=str(error), details=reason_of(error))
    return draft


def _read_quotas(draft: _QueueDraft, groups: Sequence[Group]) -> None:
    resources = [name for group in groups for name in group.covered_resources]
    for names in (resources, [flavor.name for group in groups for flavor in group.flavors]):
        if twice := [name for name, times in Counter(names).items() if times > 1]:
            raise ValueError(f"spec.resourceGroups: {twice[0]} is listed twice")
    for group in groups:
        for flavor in group.flavors:
            if sorted(each.name for each in flavor.resources) != sorted(group.covered_resources):
                raise ValueError(f"spec.resourceGroups: flavor {flavor.name} must list just the coveredResources")
            for quota in flavor.resources:
                account, where = (ours(flavor.name), quota.name), f"spec.resourceGroups: {quota.name} of {flavor.name}"
                given = (
                    (draft.nominal, quota.nominal_quota),
                    (draft.borrowing, quota.borrowing_limit),
                    (draft.lending, quota.lending_limit),
                )
                for amounts, quantity in given:
                    if quantity is not None:
                        amounts[account] = amount_of(quota.name, quantity, where)
                if not draft.queue.parent and (account in draft.borrowing or account in draft.lending):
                    raise ValueError(f"{where}: a borrowing or lending limit needs a cohort above it")


def _weight(quantity: Quantity) -> float:
    return amount_of("cpu", quantity, "spec.fairSharing.weight") / 1000


def _path(name: str, drafts: Mapping[str, _QueueDraft]) -> list[_QueueDraft]:
    """List a queue and those above it. A cycle only ends the list, since the tree reports it."""
    names: dict[str, None] = {}
    while name and name not in names and len(names) < _MOST_LEVELS:
        names[name], name = None, drafts[name].queue.parent
    return [drafts[each] for each in names]


def _lendable(paths: Mapping[str, list[_QueueDraft]]) -> dict[str, Counter[str]]:
    """Return what each root has to lend, by resource."""
    lent: dict[str, Counter[Account]] = defaultdict(Counter)
    lendable: dict[str, Counter[str]] = defaultdict(Counter)
    for name, path in sorted(paths.items(), key=lambda item: -len(item[1])):
        draft = path[0]
        for account, amount in (lent[name] + Counter(draft.nominal)).items():
            if len(path) == 1:
                lendable[name][account[1]] += amount
            else:
                lent[draft.queue.parent][account] += min(amount, draft.lending.get(account, amount))
    return lendable


def _finished(draft: _QueueDraft, shares: DominantShare | None, settings: Settings) -> Queue:
    assert draft.queue.admission is not None
    limit = {account: draft.total[account] + amount for account, amount in draft.borrowing.items()}
    strategies = settings.fair_sharing.preemption_strategies if settings.fair_sharing else ()
    judge = None if draft.preemption == Preemption() else VictimPolicy(draft.preemption, shares, strategies)
    borrows = draft.preemption.borrow_within_cohort.policy != "Never"
    return replace(
        draft.queue,
        guarantee=draft.total,
        limit=limit if draft.queue.parent else draft.total,
        lending=draft.lending,
        admission=replace(
            draft.queue.admission,
            judge=judge,
            order=shares,
            always_reclaims=draft.preemption.reclaim_within_cohort == "Any",
            only_lower_priorities=draft.preemption.within_cluster_queue in ("Never", "LowerPriority"),
            only_if_entitled=draft.preemption.reclaim_within_cohort == "Never" or not (shares or borrows),
            only_by_order=bool(shares) and draft.preemption.reclaim_within_cohort != "Never",
        ),
    )
