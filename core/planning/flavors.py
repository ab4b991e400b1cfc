"""The ways in which a job could be given flavors, the queue's favourite first."""

import enum
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

from msgspec.structs import replace

from moorage.core.framework.queues import Admission, Flavor
from moorage.core.model.admission import Grant
from moorage.core.model.pod import Pod
from moorage.core.model.queue import Account, Amounts
from moorage.core.model.resources import Resources, accrue
from moorage.core.model.workload import WHOLE, Member, Topology, within_levels
from moorage.core.planning.admission.allowance import Allowance
from moorage.core.planning.context import CycleContext
from moorage.core.planning.placement.request import PlacementRequest, PodClass
from moorage.core.planning.quota.tree import QueueNode
from moorage.core.state.jobs import JobState

# A job may have many roles, and each of those many flavors.
_MOST_CHOICES = 1000


class Fit(enum.Enum):
    """What it takes to get the quota."""

    WITHIN = enum.auto()
    BORROWING = enum.auto()
    EVICTING = enum.auto()
    NEVER = enum.auto()


class _Want(NamedTuple):
    """One role's need of one group of resources."""

    role: str
    quota: Resources
    flavors: Sequence[Flavor]


class Assignment:
    """Flavors for all of a job's roles."""

    def __init__(self, offers: "FlavorAssigner", grants: tuple[Grant, ...], flavors: Sequence[Flavor]) -> None:
        self._offers = offers
        self.grants = grants
        self.flavors = flavors
        self.scalable = any(flavor.scalable for flavor in flavors)
        self.wanted = offers.cost(grants)

    @cached_property
    def request(self) -> PlacementRequest:
        return self._offers.request(self.grants, self.flavors)


class FlavorAssigner:
    def __init__(self, ctx: CycleContext, admission: Admission, job_state: JobState) -> None:
        self._ctx = ctx
        self._admission = admission
        self._job_state = job_state
        self._members: dict[str, list[Member]] = {}
        for member in ctx.unit.members:
            assert member.membership is not None
            self._members.setdefault(member.membership.pod_set, []).append(member)
        exchange, roles = job_state.resolved.terms.exchange, job_state.resolved.job.roles
        self._roles = {role.name: role for role in roles}
        self._quota = {role.name: exchange.quota(job_state.requests(role)) for role in roles}
        self.counts = {role.name: role.left for role in roles}

    def allowance(self, wanted: Amounts, unborrowed: QueueNode | None = None) -> Allowance:
        """What cannot be taken back must not be borrowed."""
        ctx = self._ctx
        unborrowed = unborrowed if ctx.preemptible else ctx.queue_node
        return Allowance(ctx.cache.quota_cache, ctx.queue_node, wanted, ctx.hold.key if ctx.hold else None, unborrowed)

    def obstacle(self) -> str:
        """Say why no flavors could ever suit it, if that is so."""
        covered = {"pods"}.union(*(group.resources for group in self._admission.groups))
        for role in self._members:
            if uncovered := sorted(self._quota[role].keys() - covered):
                return f"queue {self._ctx.queue_node.name} has no quota for {uncovered[0]}, which {role} requests"
            for group in self._admission.groups:
                if not self._quota[role].keys().isdisjoint(group.resources):
                    misfits = [f"{flavor.name} {self._misfit(flavor, role)}" for flavor in group.flavors]
                    if all(self._misfit(flavor, role) for flavor in group.flavors):
                        return f"no flavor of queue {self._ctx.queue_node.name} suits {role}: {'; '.join(misfits[:4])}"
        return ""

    def each(self, counts: Mapping[str, int], *, hopeless: bool = False) -> Iterator[Assignment]:
        """Yield those that the limits could ever allow or, with `hopeless`, all."""
        wants = list(self._wants(counts))
        # A stack of generators, each choosing for one want.
        chosen: list[Flavor] = []
        stack = [iter(self._choices(wants, chosen, hopeless))] if wants else []
        if not wants:
            yield self._offer(counts, wants, chosen)
        budget = _MOST_CHOICES
        while stack and (budget := budget - 1):
            del chosen[len(stack) - 1 :]
            if (flavor := next(stack[-1], None)) is None:
                stack.pop()
                continue
            chosen.append(flavor)
            if len(chosen) == len(wants):
                yield self._offer(counts, wants, chosen)
            else:
                stack.append(iter(self._choices(wants, chosen, hopeless)))

    def again(self, grants: tuple[Grant, ...]) -> Assignment | None:
        """Return the offer that a hold was made for, if the queue and the job still have what it names."""
        counts = {grant.role: min(grant.count, self.counts.get(grant.role, 0)) for grant in grants}
        named = {grant.role: grant.flavors for grant in grants}
        if counts.keys() != self.counts.keys():
            return None
        wants, chosen = list(self._wants(counts)), []
        for want in wants:
            name = named[want.role].get(next(iter(want.quota)))
            chosen += [flavor for flavor in want.flavors if flavor.name == name]
        offer = self._offer(counts, wants, chosen) if len(chosen) == len(wants) else None
        return offer if offer and offer.grants == grants else None

    def fit(self, wanted: Amounts) -> Fit:
        allowance = self.allowance(wanted)
        if not allowance.exceeded(allowance.left()):
            return Fit.BORROWING if allowance.borrows() else Fit.WITHIN
        return Fit.NEVER if allowance.exceeded(allowance.unused()) else Fit.EVICTING

    def cost(self, grants: Sequence[Grant]) -> dict[Account, int]:
        wanted: dict[Account, int] = {}
        for grant in grants:
            quota = self._quota[grant.role]
            amounts = {(flavor, name): quota[name] for name, flavor in grant.flavors.items()}
            accrue(wanted, amounts, min(grant.count, self.counts[grant.role]))
        return wanted

    def request(self, grants: Sequence[Grant], flavors: Sequence[Flavor]) -> PlacementRequest:
        placer, batches, shortfall = self._ctx.cache.placer, list[PodClass](), dict[str, int]()
        for grant in grants:
            granted = self._members.get(grant.role, [])[: grant.count]
            # A role's pods are alike, but for the affinity of its exclusive groups.
            for members in (list(alike) for _, alike in groupby(granted, key=lambda member: member.pod.affinity)):
                model = grant.confine(members[0].pod)
                (batch,) = placer.batches([replace(members[0], pod=model)])
                batch.pods[:] = (replace(model, name=member.pod.name, uid=member.pod.uid) for member in members)
                batches.append(batch)
                shortfall[grant.role] = len(granted)
        named = self._job_state.resolved.terms.topology_roles
        exempt = tuple(role for role in shortfall if named and role not in named)
        topology = self._topology(flavors) if len(exempt) < len(shortfall) else None
        return PlacementRequest(batches, {WHOLE: sum(shortfall.values()), **shortfall}, topology, exempt=exempt)

    def _wants(self, counts: Mapping[str, int]) -> Iterator[_Want]:
        """A role that is done for now is given flavors too, since its job may restart it."""
        for role, count in counts.items():
            for group in self._admission.groups:
                if quota := {name: each * count for name, each in self._quota[role].items() if name in group.resources}:
                    yield _Want(role, quota, [flavor for flavor in group.flavors if not self._misfit(flavor, role)])

    def _choices(self, wants: Sequence[_Want], chosen: Sequence[Flavor], hopeless: bool) -> list[Flavor]:
        want, admission, so_far = wants[len(chosen)], self._admission, dict[Account, int]()
        labels: dict[str, str] = {}
        for earlier, flavor in zip(wants, chosen, strict=False):
            accrue(so_far, {(flavor.name, name): amount for name, amount in earlier.quota.items()}, 1)
            labels |= flavor.labels if earlier.role == want.role else {}
        at_once = {Fit.WITHIN: True, Fit.BORROWING: admission.borrow_first, Fit.EVICTING: admission.evict_first}
        ranked: list[tuple[tuple[bool, ...], int, Flavor]] = []
        for flavor in want.flavors:
            accounts = {(flavor.name, name): amount for name, amount in want.quota.items()}
            fit = self.fit({account: amount + so_far.get(account, 0) for account, amount in accounts.items()})
            if (hopeless or fit is not Fit.NEVER) and all(labels.get(key, v) == v for key, v in flavor.labels.items()):
                later = (fit is Fit.NEVER, (fit is Fit.EVICTING) != admission.rather_evict)
                ranked.append(((False, False, False) if at_once.get(fit) else (True, *later), len(ranked), flavor))
        return [flavor for *_, flavor in sorted(ranked)]

    def _offer(self, counts: Mapping[str, int], wants: Sequence[_Want], chosen: Sequence[Flavor]) -> Assignment:
        grants = []
        for role, count in counts.items():
            own = [(want, flavor) for want, flavor in zip(wants, chosen, strict=True) if want.role == role]
            grant = Grant(
                role=role,
                # Those of its pods that are done may be needed again.
                count=self._roles[role].count if count == self.counts[role] else count,
                flavors={name: flavor.name for want, flavor in own for name in want.quota},
                node_labels={key: value for _, flavor in own for key, value in flavor.labels.items()},
                tolerations=tuple(dict.fromkeys(each for _, flavor in own for each in flavor.tolerations)),
            )
            grants.append(grant)
        return Assignment(self, tuple(grants), list(chosen))

    def _misfit(self, flavor: Flavor, role: str) -> str:
        pod: Pod = self._roles[role].template
        tolerant = replace(pod, tolerations=pod.tolerations + flavor.tolerations) if flavor.taints else pod
        for taint in flavor.taints:
            if taint.effect != "PreferNoSchedule" and not taint.tolerated_by(tolerant):
                return f"has the taint {taint.key}, which it does not tolerate"
        if pod.node_terms and not any(
            all(each.accepts(flavor.labels[each.key]) for each in term.match_expressions if each.key in flavor.labels)
            for term in pod.node_terms
        ):
            return "has labels that its node selector or affinity refuses"
        terms = self._job_state.resolved.terms
        asked = (terms.topology if role in terms.topology_roles else None) or Topology()
        lacking = [level for level in (*asked.required, *asked.preferred) if level not in flavor.levels]
        return f"has no topology with the level {lacking[0]}" if lacking else ""

    def _topology(self, flavors: Sequence[Flavor]) -> Topology | None:
        asked = self._job_state.resolved.terms.topology
        if asked is None:
            return self._ctx.pending.topology
        levels = next((each.levels for each in flavors if {*asked.required, *asked.preferred} <= {*each.levels}), None)
        return asked if levels is None else within_levels(asked, levels)
