"""The stage of the cycle that assigns flavors, as Kueue's flavorassigner does.

A job that wants admission gets a flavor for each role and group of resources. Its quota then counts in those flavors,
and its pods are confined to their nodes. Any other unit has one assignment, with no flavors.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from dataclasses import replace as replace_fields
from functools import partial
from itertools import groupby, islice
from typing import NamedTuple

from msgspec.structs import replace

from moorage.core.framework.queues import Flavor
from moorage.core.model.admission import Grant
from moorage.core.model.hold import Hold
from moorage.core.model.node import Node
from moorage.core.model.pod import Binding
from moorage.core.model.queue import Account, Amounts, NodeReservation
from moorage.core.model.resources import Resources, accrue, total
from moorage.core.model.terms import Terms
from moorage.core.model.workload import WHOLE, Member
from moorage.core.planning.cache.capacity import dominant_resource
from moorage.core.planning.cache.lazy import lazy
from moorage.core.planning.flavor_topology import in_flavors, in_groups, located, with_delays
from moorage.core.planning.placement.request import PlacementRequest, PodClass
from moorage.core.planning.quota.available import AvailableQuota
from moorage.core.planning.quota.borrowing import TreeUsage, branch_towards
from moorage.core.planning.quota.tree import QueueNode
from moorage.core.planning.scheduler_cache import SchedulerCache
from moorage.core.planning.unit import SchedulingUnit

# A job may have many roles, and each of those many flavors. These bound the search, and what is tried of its results.
_MOST_CHOICES = 1000
_MOST_ASSIGNMENTS = 64
_NO_TERMS = Terms()

# Given the top of a tree, lists its StrictFIFO queues whose heads keep some quota from borrowers, each with that quota.
HeadClaims = Callable[[SchedulingUnit], Iterable["HeadClaim"]]
# How much a queue likes one way to get quota. The lowest is the best.
Preference = tuple[int, ...]


@dataclass
class Assignment:
    """One way to start a unit: flavors for all of its roles, or none.

    Attributes:
        make_request: Gives its pods, confined to the flavors. That is costly, so it waits until nodes are tried.
        grants: Each role's flavors and count, as Kueue's PodSetAssignments.
        amounts, quota: What it takes of the flavors, and what their limits leave. Both are None without flavors.
        is_held: The job has already preempted for it, and does not do so again.
        terms: The job's settings.
    """

    make_request: Callable[[], PlacementRequest]
    grants: tuple[Grant, ...] = ()
    flavors: Sequence[Flavor] = ()
    amounts: Amounts | None = None
    quota: AvailableQuota | None = None
    is_held: bool = False
    terms: Terms = _NO_TERMS

    @lazy
    def request(self) -> PlacementRequest:
        return self.make_request()

    @property
    def scalable(self) -> bool:
        """Whether quota alone admits it. Slices can be laid out only on nodes that exist, or that a check brings."""
        has_slices = self.terms.topology is not None and self.terms.topology.has_slices
        is_delayed = any(grant.awaits_domain for grant in self.grants)
        return (is_delayed or not has_slices) and any(flavor.scalable for flavor in self.flavors)

    def grants_within_domain(self, places: Sequence[Binding], nodes: Mapping[str, Node]) -> tuple[Grant, ...]:
        """Return the grants with the topology domains of these places, since another scheduler may bind."""
        return located(self.grants, self.request, places, nodes, self.flavors, self.terms)


class NoFlavors:
    """The stage for pods, whose quota counts in the pools that they land in. `FlavorAssigner` has the docstrings."""

    counts: Mapping[str, int] = {}
    fewest: Mapping[str, int] = {}

    def __init__(self, request: PlacementRequest) -> None:
        self._only = Assignment(lambda: request)
        self._only.request = request

    @property
    def signature(self) -> Hashable:
        return self._only.request.signature

    def assignments(self, counts: Mapping[str, int], *, even_impossible: bool = False) -> Iterator[Assignment]:
        return iter([self._only])

    def closest(self, *, stuck: bool = False) -> Assignment | None:
        return self._only

    def held_by(self, hold: Hold) -> Assignment | None:
        return self._only


class _Mode(enum.Enum):
    """What it takes to get some quota."""

    FIT = enum.auto()
    BORROW = enum.auto()
    PREEMPT = enum.auto()
    NEVER = enum.auto()

    @classmethod
    def of(cls, quota: AvailableQuota) -> _Mode:
        if not quota.exceeded(quota.left()):
            return cls.BORROW if quota.borrows() else cls.FIT
        return cls.NEVER if quota.exceeded(quota.left_if_idle()) else cls.PREEMPT


class Victims(enum.IntEnum):
    """Whose jobs are evicted for some quota. The lowest is the best."""

    NOBODY = 0
    BORROWERS = 1
    OWN = 2


class HeadClaim(NamedTuple):
    """The quota that the head of a StrictFIFO queue waits for, and whether it would borrow that itself."""

    queue_node: QueueNode
    amounts: Amounts
    borrows: bool


class _RoleNeed(NamedTuple):
    """What one role needs of one group of resources, and the flavors that suit it."""

    role: str
    quota: Resources
    flavors: Sequence[Flavor]


class FlavorAssigner:
    """Lists the assignments for a job that wants admission.

    Attributes:
        policy: Its queue's resource groups and flavor fungibility.
        counts: How many pods each role still needs.
        fewest: The fewest that each role can be admitted with.
    """

    def __init__(
        self,
        cache: SchedulerCache,
        unit: SchedulingUnit,
        barring: tuple[NodeReservation, ...],
        *,
        preemptible: bool,
        head_claims: HeadClaims | None = None,
    ) -> None:
        self._head_claims = head_claims
        self._barring = barring
        self._cache, self._unit, self._preemptible = cache, unit, preemptible
        self._queue_node = cache.quota_cache.queue_node(unit.pending.workload.queue)
        assert self._queue_node.queue.admission is not None
        self.policy = self._queue_node.queue.admission
        self._job_state = job_state = cache.state.jobs[unit.pending.key]
        self._terms = terms = job_state.resolved.terms
        self._topology = in_groups(terms, job_state.resolved.job)
        self._adds_to = job_state.resolved.adds_to
        self._roles = {role.name: role for role in job_state.resolved.job.roles}
        self._pod_quota = {name: job_state.resolved.quota_of(role) for name, role in self._roles.items()}
        self._members: dict[str, list[Member]] = {}
        for member in unit.members:
            assert member.membership is not None
            self._members.setdefault(member.membership.pod_set, []).append(member)
        self.counts = {name: role.left for name, role in self._roles.items()}
        self.fewest = {name: min(count, terms.least.get(name) or count) for name, count in self.counts.items()}

    @property
    def signature(self) -> Hashable:
        """All that it reads of the job. Jobs of one queue with the same signature get the same assignments."""
        roles = (
            (name, role.left, self.fewest[name], role.template.node_terms, role.template.tolerations)
            for name, role in self._roles.items()
        )
        quota = (tuple(amounts.items()) for amounts in self._pod_quota.values())
        adds_to = ((each.role, each.count, *each.flavors.items()) for each in self._adds_to.values())
        return *roles, *quota, *adds_to, self._topology

    @lazy
    def main_resource(self) -> str:
        """The resource of which the quota for its fewest pods is the greatest part of the cluster."""
        amounts = total(need.quota for need in self._needs(self.fewest))
        return dominant_resource(amounts, self._cache.quota_cache.capacity)[1] if amounts else ""

    def obstacle(self) -> str:
        """Say why no flavors could ever suit the job, if that is so."""
        queue, groups = self._queue_node.name, self.policy.groups
        covered = {"pods"}.union(*(group.resources for group in groups))
        for role in self._members:
            if not self.policy.ignores_uncovered and (uncovered := sorted(self._pod_quota[role].keys() - covered)):
                return f"queue {queue} has no quota for {uncovered[0]}, which {role} requests"
            for group in (group for group in groups if not self._pod_quota[role].keys().isdisjoint(group.resources)):
                if all(self._mismatch(flavor, role) for flavor in group.flavors):
                    mismatches = [f"{flavor.name} {self._mismatch(flavor, role)}" for flavor in group.flavors[:4]]
                    return f"no flavor of queue {queue} suits {role}: {'; '.join(mismatches)}"
        return f"queue {queue} could never hold them together with its other pods" if self._could_never_grow() else ""

    def _could_never_grow(self) -> bool:
        """Say whether it is a job's growth, and the two together would exceed a limit even in an idle queue."""
        if not self._adds_to:
            return False
        whole, amounts = self._cache.state.jobs[self._job_state.resolved.id.of_whole.key].resolved, dict[Account, int]()
        for role in (role for role in whole.job.roles if role.name in self._adds_to):
            flavors, quota = self._adds_to[role.name].flavors, whole.quota_of(role)
            accrue(amounts, {(flavor, name): quota.get(name, 0) for name, flavor in flavors.items()}, role.left)
        return self._mode(amounts) is _Mode.NEVER

    def assignments(self, counts: Mapping[str, int], *, even_impossible: bool = False) -> Iterator[Assignment]:
        """Yield the assignments for so many pods, in the queue's order of preference.

        Those that the limits could never allow are left out, unless `even_impossible` is set.
        """
        needs = list(self._needs(counts))
        chosen = islice(self._combinations(needs, even_impossible), _MOST_ASSIGNMENTS)
        return (self._assignment(counts, needs, flavors) for flavors in chosen)

    def closest(self, *, stuck: bool = False) -> Assignment | None:
        """Return the first assignment for the fewest pods that has quota now or, if `stuck`, that ever could."""
        smallest = self.assignments(self.fewest)
        return next((each for each in smallest if stuck or self._mode(each.amounts) is not _Mode.PREEMPT), None)

    def held_by(self, hold: Hold) -> Assignment | None:
        """Return the assignment that a hold is for, if that is still valid. A reservation is for the closest."""
        if not hold.grants:
            return self.closest()
        counts = {grant.role: min(grant.count, self.counts.get(grant.role, 0)) for grant in hold.grants}
        if counts.keys() != self.counts.keys():
            return None
        named, needs = {grant.role: grant.flavors for grant in hold.grants}, list(self._needs(counts))
        names = [named[need.role].get(next(iter(need.quota))) for need in needs]
        chosen = [each for need, name in zip(needs, names, strict=True) for each in need.flavors if each.name == name]
        found = self._assignment(counts, needs, chosen) if len(chosen) == len(needs) else None
        return replace_fields(found, is_held=True) if found and found.grants == hold.grants else None

    def quota(
        self, amounts: Amounts, no_borrowing: Collection[Account] = (), *, evicts: bool = False
    ) -> AvailableQuota:
        """Return the quota for these amounts. Work that cannot be preempted may borrow in no account.

        One that `evicts` leaves nothing to a head that would borrow, since no job is to die for that.
        """
        hold = self._cache.state.holds.get(self._unit.key)
        no_borrowing = no_borrowing if self._preemptible else amounts
        # Once it has evicted others, a head that comes later does not undo that.
        kept = self._kept_for_heads(amounts, evicts) if self._head_claims and not (hold and hold.grants) else None
        own_hold = [hold.key] if hold else []
        return AvailableQuota(self._cache.quota_cache, self._queue_node, amounts, own_hold, (), no_borrowing, kept)

    def usage_with(self, amounts: Amounts) -> TreeUsage:
        """Return its tree's usage if it had these amounts, in place of any that its hold has."""
        held = (each for each in self._cache.quota_cache.hold_charges.get(self._unit.key, ()) if each.columns)
        return TreeUsage().without(self._queue_node, held).add(self._queue_node, amounts)

    def preference(self, victims: Victims, level: int) -> Preference:
        """Rank a way to get quota by Kueue's flavor fungibility. Those at which its search stops are all the best."""
        policy = self.policy
        if (policy.evict_first or not victims) and (policy.borrow_first or not level):
            return ()
        return (level, victims) if policy.rather_evict else (victims, level)

    def at_best(self, amounts: Amounts) -> Preference:
        """Rank these amounts. If they need victims, take it that the best are found."""
        return self._at_best(amounts, self._mode(amounts))

    def _at_best(self, amounts: Amounts, mode: _Mode) -> Preference:
        if mode is _Mode.BORROW and not self.policy.borrow_first:
            return self.preference(Victims.NOBODY, self.usage_with(amounts).level(self._queue_node, amounts))
        return () if mode in (_Mode.FIT, _Mode.BORROW) else self.preference(Victims.BORROWERS, 0)

    def _kept_for_heads(self, amounts: Amounts, evicts: bool) -> dict[tuple[QueueNode, Account], int]:
        """Return how much each queue above it must leave for other queues' heads, of what it would borrow."""
        assert self._head_claims is not None
        own, usage, kept = self._queue_node, self.usage_with(amounts), dict[tuple[QueueNode, Account], int]()
        if not (borrowed := [account for account in amounts if usage.borrows(own, [account])]):
            return kept
        for other, claimed, borrows in self._head_claims(self._unit):
            if not (borrows and evicts) and (branch := branch_towards(own, other)).parent:
                # Some of it may be kept by a lending limit already, which the quota counts anyway.
                before, after = TreeUsage().of(branch.parent), TreeUsage().add(other, claimed).of(branch.parent)
                for account in (each for each in borrowed if each in claimed and usage.borrows(branch, [each])):
                    more = after.get(account, 0) - before.get(account, 0)
                    accrue(kept, {(above, account): more for above in branch.path[1:]}, 1)
        return kept

    def amounts(self, grants: Sequence[Grant]) -> dict[Account, int]:
        """Return the quota that these grants take, by (flavor, resource)."""
        amounts: dict[Account, int] = {}
        for grant in grants:
            of_one_pod = {(flavor, name): self._pod_quota[grant.role][name] for name, flavor in grant.flavors.items()}
            accrue(amounts, of_one_pod, min(grant.count, self.counts[grant.role]))
        return amounts

    def _mode(self, amounts: Amounts | None) -> _Mode:
        return _Mode.of(self.quota(amounts or {}))

    def _needs(self, counts: Mapping[str, int]) -> Iterator[_RoleNeed]:
        """Yield the roles' needs. A role that is done for now has them too, since its job may restart it."""
        for role, count in counts.items():
            for group in self.policy.groups:
                quota = {name: each * count for name, each in self._pod_quota[role].items() if name in group.resources}
                if quota:
                    suitable = [flavor for flavor in group.flavors if not self._mismatch(flavor, role)]
                    yield _RoleNeed(role, quota, suitable)

    def _combinations(self, needs: Sequence[_RoleNeed], even_impossible: bool) -> Iterator[list[Flavor]]:
        """Yield a flavor for each need, by a depth-first search. The stack has the flavors left to try for each."""
        if not needs:
            yield []
            return
        chosen: list[Flavor] = []
        stack = [iter(self._ranked_flavors(needs, chosen, even_impossible))]
        for _ in range(_MOST_CHOICES - 1):
            del chosen[len(stack) - 1 :]
            if (flavor := next(stack[-1], None)) is None:
                stack.pop()
                if not stack:
                    return
            elif len(stack) == len(needs):
                yield [*chosen, flavor]
            else:
                chosen.append(flavor)
                stack.append(iter(self._ranked_flavors(needs, chosen, even_impossible)))

    def _ranked_flavors(
        self, needs: Sequence[_RoleNeed], chosen: Sequence[Flavor], even_impossible: bool
    ) -> list[Flavor]:
        """Order the next need's flavors by the queue's policy, which is Kueue's flavor fungibility."""
        need, so_far, labels = needs[len(chosen)], dict[Account, int](), dict[str, str]()
        for earlier, flavor in zip(needs, chosen, strict=False):
            accrue(so_far, {(flavor.name, name): amount for name, amount in earlier.quota.items()}, 1)
            if earlier.role == need.role:
                labels |= flavor.labels
        ranked = []
        for flavor in need.flavors:
            accounts = {(flavor.name, name): amount for name, amount in need.quota.items()}
            mode = self._mode(amounts := {key: amount + so_far.get(key, 0) for key, amount in accounts.items()})
            labels_agree = all(labels.get(key, value) == value for key, value in flavor.labels.items())
            if labels_agree and (even_impossible or mode is not _Mode.NEVER):
                ranked.append((flavor, mode is _Mode.NEVER, self._at_best(amounts, mode)))
        return [flavor for flavor, *_ in sorted(ranked, key=lambda each: each[1:])]

    def _assignment(
        self, counts: Mapping[str, int], needs: Sequence[_RoleNeed], chosen: Sequence[Flavor]
    ) -> Assignment:
        grants = []
        for role, count in counts.items():
            own = [(need, flavor) for need, flavor in zip(needs, chosen, strict=True) if need.role == role]
            grant = Grant(
                role=role,
                # Those of its pods that are done may be needed again.
                count=self._roles[role].count if count == self.counts[role] else count,
                flavors={name: flavor.name for need, flavor in own for name in need.quota},
                node_labels={key: value for _, flavor in own for key, value in flavor.labels.items()},
                tolerations=tuple(dict.fromkeys(each for _, flavor in own for each in flavor.tolerations)),
            )
            grants.append(grant)
        amounts = self.amounts(grants)
        request = partial(self._request, grants, chosen)
        delayed = with_delays(grants, chosen, self._terms)
        return Assignment(request, delayed, chosen, amounts, self.quota(amounts), terms=self._terms)

    def _request(self, grants: Sequence[Grant], flavors: Sequence[Flavor]) -> PlacementRequest:
        """Return the granted pods, with their flavors' node labels and tolerations."""
        pod_classes, shortfall = list[PodClass](), dict[str, int]()
        for grant in grants:
            granted = self._members.get(grant.role, [])[: grant.count]
            # A role's pods are alike, except that exclusive groups of them differ in their affinity.
            for members in (list(alike) for _, alike in groupby(granted, key=lambda member: member.pod.affinity)):
                model = grant.confine(members[0].pod)
                (pod_class,) = self._cache.placer.classify([replace(members[0], pod=model)], self._barring)
                pod_class.pods[:] = (replace(model, name=member.pod.name, uid=member.pod.uid) for member in members)
                pod_classes.append(pod_class)
                shortfall[grant.role] = len(granted)
        topology, exempt = self._unit.pending.topology, tuple[str, ...]()
        if self._topology:
            topology, exempt = in_flavors(self._topology, [each for each in grants if each.role in shortfall], flavors)
        return PlacementRequest(pod_classes, {WHOLE: sum(shortfall.values()), **shortfall}, topology, exempt=exempt)

    def _mismatch(self, flavor: Flavor, role: str) -> str:
        """Say why a role's pods could never run on a flavor's nodes, if that is so."""
        pod = self._roles[role].template
        if role in self._adds_to and flavor.name not in self._adds_to[role].flavors.values():
            return "is not one that its other pods run in"
        tolerant = replace(pod, tolerations=pod.tolerations + flavor.tolerations) if flavor.taints else pod
        if taint := flavor.untolerated_taint(tolerant):
            return f"has the taint {taint.key}, which it does not tolerate"
        if pod.node_terms and not any(map(flavor.could_match, pod.node_terms)):
            return "has labels that its node selector or affinity refuses"
        if role in self._adds_to:
            # Its job's topology was settled when that was admitted.
            return ""
        if (asked := self._topology.of_set(role) if self._topology else None) is None:
            is_kept = flavor.levels and not all(each.levels for group in self.policy.groups for each in group.flavors)
            return "has a topology, and is only for pods that ask for one" if is_kept else ""
        if not (asked.labels or flavor.levels):
            return "has no topology"
        lacking = [level for level in asked.labels if level not in flavor.levels]
        return f"has no topology with the level {lacking[0]}" if lacking else ""
