"""The context of one scheduling cycle: one unit, in one state, at one time."""

import math
from collections.abc import Callable, Collection, Hashable, Sequence
from functools import partial
from typing import Any, ClassVar, TypeVar

from msgspec.structs import replace

from moorage.core.events import Decision, Evict, Held
from moorage.core.fold.preemption_backoff import preemption_blocked_until
from moorage.core.framework.eviction import Consolidation, Reservation
from moorage.core.framework.queueing import Applicant
from moorage.core.model.gpus import cost_of
from moorage.core.model.hold import Hold, Purpose
from moorage.core.model.pod import Binding, Cause, Pod
from moorage.core.model.queue import Account, Amounts, Pool, charges
from moorage.core.model.resources import Resources, accrue
from moorage.core.model.start_terms import StartTerms
from moorage.core.model.workload import Workload
from moorage.core.planning.cache.capacity import Region
from moorage.core.planning.cache.changes import (
    ANY_CHANGE,
    BUDGET,
    CAPACITY_FREED,
    QUEUE,
    USER,
    VICTIMS_CHANGED,
    WORKLOAD,
)
from moorage.core.planning.cache.lazy import lazy
from moorage.core.planning.flavors import Assignment, FlavorAssigner, HeadClaims, NoFlavors
from moorage.core.planning.messages import Detail, Message, OverBudget
from moorage.core.planning.placement.placer import NoFit
from moorage.core.planning.placement.quota_filter import QuotaFilter
from moorage.core.planning.placement.request import PlacementRequest
from moorage.core.planning.placement.reserved_nodes import NO_CALENDAR, Calendar, calendar_for
from moorage.core.planning.quota.available import AvailableQuota, Limit
from moorage.core.planning.quota.entitlement import Entitlement, change_of
from moorage.core.planning.quota.usage import Charge
from moorage.core.planning.replacements import terms_to_inherit
from moorage.core.planning.result import NEVER, RetryOn, Unschedulable
from moorage.core.planning.scheduler_cache import SchedulerCache
from moorage.core.planning.unit import SchedulingUnit
from moorage.core.state.cluster import Deferral

T = TypeVar("T", covariant=True)


class trait(lazy[T]):  # noqa: N801 - a decorator, like cached_property
    """A fact about the unit on which a cycle's outcome may depend. Each is part of the equivalence key.

    Units with equal traits are taken to fail alike, and only the first of them is tried again. So a stage that goes by
    something new about the unit must read that through a trait. If it changes where the unit fits or whether it
    reserves, it also belongs in the `failure_key` that `unschedulable` makes.
    """

    names: ClassVar[list[str]] = []

    def __set_name__(self, owner: type[Any], name: str) -> None:
        super().__set_name__(owner, name)
        self.names.append(name)


class CycleContext:
    """What the stages of a cycle ask about its unit, each worked out once. It is kube-scheduler's CycleState.

    `head` is the unit that nobody in its queue may overtake, if the queue is StrictFIFO. `head_claims` gives the quota
    that the heads of such queues keep from borrowers.
    """

    def __init__(
        self,
        cache: SchedulerCache,
        unit: SchedulingUnit,
        now: float,
        head: SchedulingUnit | None = None,
        head_claims: HeadClaims | None = None,
    ) -> None:
        self.cache = cache
        self.state = cache.state
        self.unit = unit
        self.pending = unit.pending
        self.now = now
        self.head = head
        self._head_claims = head_claims
        self.queue_node = cache.quota_cache.queue_node(self.pending.workload.queue)
        self.hold = self.state.holds.get(unit.key)
        # It is a job that has no pods yet, and asks to be admitted on the quota of flavors.
        self.wants_admission = self.pending.admission == "Wanted"

    # The unit's traits.

    @trait
    def workload_traits(self) -> Workload:
        """Its workload, without what tells one from another."""
        workload = self.pending.workload
        user = workload.user if self.queue_node.tells_users_apart or self.cache.votes.any_custom else ""
        return replace(workload, kind="", name="", created=0.0, user=user)

    @trait
    def pod_traits(self) -> Hashable:
        return self.flavors.signature, self.all_pods.signature, self.unit.subqueue, self.pending.conduct

    @trait
    def priority(self) -> int:
        if self.pending.conduct.own_priorities:
            return max(member.pod.priority for member in self.unit.members)
        return self.pending.workload.priority

    @trait
    def time_limit(self) -> float:
        limits = (member.membership.time_limit if member.membership else None for member in self.unit.members)
        return max(limit or self.default_time_limit or math.inf for limit in limits)

    @property
    def default_time_limit(self) -> float | None:
        return self.agreed_terms.time_limit if self.agreed_terms else self.queue_node.queue.default_time_limit

    @lazy
    def agreed_terms(self) -> StartTerms | None:
        """The terms of its running gang, if it only replaces lost members and its queue has rules to be spared."""
        queue_node = self.queue_node
        has_rules = queue_node.by_user or queue_node.budgeted or queue_node.queue.default_time_limit
        return self._terms_of_gang() if has_rules or self.cache.quota_cache.declared.reservations else None

    def _terms_of_gang(self) -> StartTerms | None:
        if not self.pending.partly_bound:
            return None
        return terms_to_inherit(self.unit, self.cache.placer.request(self.unit, ()).largest, self.state, self.now)

    @trait
    def calendar(self) -> Calendar:
        if not (reservations := self.cache.quota_cache.declared.reservations):
            return NO_CALENDAR
        # A gang that replaces a member is kept only off the nodes that are reserved now.
        runs_for = 0 if self.agreed_terms else self.time_limit
        return calendar_for(reservations.values(), [each.name for each in self.queue_node.path], runs_for, self.now)

    def is_barred_by_then(self, decision: Decision) -> bool:
        """Say whether a Reservation would keep it off the nodes of a preemption, once the victims had gone."""
        if not (isinstance(decision, Evict) and decision.hold and self.calendar.changes_at < math.inf):
            return False
        members = self.state.members
        wait = max(decision.graces.get(each.pod, members[each.pod].pod.grace) for each in decision.victims)
        reservations, queues = (
            self.cache.quota_cache.declared.reservations,
            [each.name for each in self.queue_node.path],
        )
        runs_for = wait + (0 if self.agreed_terms else self.time_limit)
        barring = calendar_for(reservations.values(), queues, runs_for, self.now).barring
        return any(each.covers(self.state.nodes[node]) for each in barring for node in decision.hold.nodes)

    @trait
    def replica_set(self) -> str:
        """The name of its ReplicaSet, if it is one non-preemptible pod of a Deployment."""
        return "" if self.preemptible or len(self.unit.members) > 1 else _replica_set(self.unit.members[0].pod)

    @trait
    def preemptible(self) -> bool:
        return all(member.membership and member.membership.preemptible for member in self.unit.members)

    @trait
    def may_evict(self) -> bool:
        never = any(member.pod.never_preempts for member in self.unit.members)
        return not (never or self.is_extra_that_waits or self.in_preemption_backoff or self.now < self.may_evict_at)

    @property
    def is_extra_that_waits(self) -> bool:
        """Whether it may not evict since its workload has its minimum, or will once another pod's victims have gone."""
        if not self.queue_node.preemption or self.queue_node.preemption[1].for_extras:
            return False
        if self.pending.workload.running or self.pending.conduct.evicts_after == math.inf:
            return True
        if self.pending.together:
            return False
        holds = (self.state.holds[key] for key in self.cache.quota_cache.holds_of(self.pending.key))
        return not self.hold and any(hold.purpose is Purpose.PREEMPTION for hold in holds)

    @trait
    def starved(self) -> bool:
        return self.starves_at <= self.now

    @trait
    def seniority(self) -> Hashable:
        """If it might preempt: its sort keys, and since when it has waited, which decides what it may destroy.

        With equal keys the first of its class is the oldest, which can override the most reservations.
        """
        might_move = self.weighs_evictions and self.cache.policy.tactic(Consolidation) is not None
        return (self.might_preempt or might_move) and (
            self.pending.order_keys,
            self._goes_by_wait and self.waiting_since,
        )

    @trait
    def reason_under_limit(self) -> str | None:
        """The reason that it waits for now, if its queue has a limit.

        Autoscalers add nodes for Unschedulable pods, so only as many as the limit allows get that reason. Those that
        have it keep it, and so differ from the rest.
        """
        cause = self.state.causes.get(self.unit.members[0].pod.key) if self.queue_node.limited else None
        return cause.reason if cause else None

    @trait
    def identity(self) -> Hashable:
        """What sets it apart from every other unit, if its outcome depends on more than its other traits."""
        if self.cache.votes.undeclared or self.cache.plugin_actions:
            return self.unit
        is_special = self.has_history or self.in_preemption_backoff or self.is_extra_that_waits
        return is_special and (self.pending.key, self.hold and self.hold.key)

    @lazy
    def equivalence_key(self) -> Hashable:
        return tuple([getattr(self, name) for name in trait.names])

    @property
    def has_history(self) -> bool:
        """Say whether its outcome depends on what has happened to its workload so far."""
        key = self.pending.key
        was_admitted = self.wants_admission and self.state.jobs[key].admission_status
        return bool(self.pending.begun or self.hold or self.awaits_gang_timeout or was_admitted or self.last_requeue)

    @property
    def awaits_gang_timeout(self) -> bool:
        """Say whether it is a gang with a timeout that has not begun."""
        pending = self.pending
        return bool(pending.conduct.gathers and pending.shortfall and pending.key not in self.state.stages)

    @property
    def last_requeue(self) -> Deferral | None:
        """The backoff that it was given when a hold of its own last came to nothing."""
        return self.state.requeued.get(self.pending.key)

    @lazy
    def starves_at(self) -> float:
        reservation = self.cache.policy.tactic(Reservation)
        if reservation is None or self.pending.begun:
            return math.inf
        own = self.pending.conduct.starves_after
        return self._created + (reservation.after if own is None else own)

    @property
    def may_evict_at(self) -> float:
        delay = self.pending.conduct.evicts_after
        return self._created + delay if delay else -math.inf

    @property
    def _created(self) -> float:
        return min(member.pod.created for member in self.unit.members)

    @lazy
    def waiting_since(self) -> float:
        """When its pods were created, in whole seconds. Unlike its job's age, that starts afresh after an eviction."""
        return math.floor(self._created)

    @property
    def prices_at(self) -> float:
        """The time as of which victims are compared by their work. On a busy cluster it is nearly the present.

        It does not follow the clock, so that a search that has failed need not be repeated until something changes.
        """
        return max(self.state.last_freed_at, self.waiting_since)

    @property
    def weighs_evictions(self) -> bool:
        """Whether it waits until an eviction is worth the work that is lost."""
        return self.queue_node.queue.preemption_timing != "Immediate" and not self.wants_admission

    @property
    def _goes_by_wait(self) -> bool:
        return self.weighs_evictions or self.queue_node.isolated_root is None

    @property
    def might_preempt(self) -> bool:
        return self.has_lower_priorities or self.could_reclaim

    @property
    def has_lower_priorities(self) -> bool:
        """Whether its queue runs pods that it may evict for its priority."""
        lowest = self.cache.quota_cache.running_pods.lowest_priority(self.queue_node.name)
        return self.queue_node.preempts_within and lowest < self.pending.workload.priority

    @lazy
    def preemption_backoff_ends(self) -> float:
        if not self.state.preemption_backoff:
            return -math.inf
        return max(preemption_blocked_until(self.state, member, self.hold) for member in self.unit.members)

    @property
    def in_preemption_backoff(self) -> bool:
        """Say whether it has too often been evicted and then evicted others, and so may evict nobody for now."""
        return self.now < self.preemption_backoff_ends

    # What it asks for.

    @lazy
    def all_pods(self) -> PlacementRequest:
        return self.cache.placer.request(self.unit, self.calendar.barring)

    @lazy
    def prechecked(self) -> PlacementRequest | Cause:
        """The pods that pass the plugins' prechecks or, if those are too few, why the others do not."""
        return self.all_pods if self.wants_admission else self.cache.placer.precheck(self.pending, self.all_pods)

    @property
    def request(self) -> PlacementRequest:
        """The pods to place. For a job that wants admission they have no flavors yet: each assignment has its own."""
        prechecked = self.prechecked
        return self.all_pods if isinstance(prechecked, Cause) else prechecked

    @lazy
    def flavors(self) -> NoFlavors | FlavorAssigner:
        if self.wants_admission:
            return FlavorAssigner(
                self.cache,
                self.unit,
                self.calendar.barring,
                preemptible=self.preemptible,
                head_claims=self._head_claims,
            )
        return NoFlavors(self.request)

    @lazy
    def sure_region(self) -> Region:
        """The pools that its pods are sure to land in."""
        return self.cache.quota_cache.capacity.sure_region_of_all(self.request.samples())

    @lazy
    def scalable_pools(self) -> list[Pool]:
        """The pools that an autoscaler can grow, and whose nodes would suit most of its pods."""
        scalable = self.cache.quota_cache.capacity.scalable
        if not scalable or self.wants_admission:
            return []
        pod = max(self.request.pod_classes, key=lambda pod_class: len(pod_class.pods)).pods[0]
        return [pool for pool in scalable if _suits_a_new_node(pool, pod)]

    @lazy
    def applicant(self) -> Applicant:
        """The unit as voters see it."""
        workload, requests = self.pending.workload, self.request.requests
        return Applicant(
            workload=workload,
            queue=self.cache.queues.info(self.queue_node),
            requests={} if self.own_charges else requests,
            pools=self.sure_region,
            allocated=self.state.workloads[self.pending.key].allocated,
            in_queue={} if workload.running else requests,
            admitted=self.pending.key in self.queue_node.own.running,
            preemptible=self.preemptible,
            replaces=self._replaced_in_rollout() if self.replica_set else {},
            mends_gang=not self.preemptible and self._terms_of_gang() is not None,
        )

    def _replaced_in_rollout(self) -> Amounts:
        """Add up the queue's non-preemptible pods of the Deployment's other ReplicaSets, whose names end in a hash."""
        replaced: dict[Account, int] = {}
        namespace, deployment = self.pending.workload.namespace, self.replica_set.rpartition("-")[0]
        for key in self.cache.quota_cache.running_pods.keys_below(self.queue_node.name, math.inf):
            pod, charge = self.state.members[key].pod, self.cache.quota_cache.pod_charges[key]
            is_other = (theirs := _replica_set(pod)) not in (
                "",
                self.replica_set,
            ) and "non_preemptible" in charge.columns
            if is_other and (pod.namespace, theirs.rpartition("-")[0]) == (namespace, deployment):
                accrue(replaced, charges(charge.requests, charge.pools), 1)
        return replaced

    def budget_shortage(self) -> OverBudget | None:
        return self._budget_check()

    @lazy
    def _budget_check(self) -> Callable[[], OverBudget | None]:
        """A check that stays valid as the budgets change, and does not keep this context alive."""
        budgets, own_hold = self.cache.queues.budgets, self.hold.key if self.hold else ""
        return partial(budgets.shortage, self.queue_node, self.request.largest, self.time_limit, own_hold)

    # Quota and nodes.

    def quota(self, request: PlacementRequest, ignored: Collection[str]) -> AvailableQuota:
        """Return the quota for these pods in pools, without the ignored holds."""
        reserved = (key for key in self.cache.holds.reservations if key not in ignored)
        return AvailableQuota(self.cache.quota_cache, self.queue_node, request, ignored, reserved)

    @property
    def _has_limits(self) -> bool:
        return bool(self.queue_node.limited or self.cache.quota_cache.growing_pools)

    def quota_filter(self) -> QuotaFilter | None:
        if self.wants_admission or not self._has_limits:
            return None
        quota = self.quota(self.request, self.ignored_holds)
        return quota.node_filter(quota.left())

    def place(self, assignment: Assignment, ignored: frozenset[str]) -> tuple[Binding, ...] | NoFit | None:
        """Decide quota and nodes together, without the ignored holds. None means that a limit forbids it."""
        quota, quota_filter = assignment.quota, None
        if quota is None and self._has_limits:
            quota = self.quota(assignment.request, ignored)
        if quota:
            if quota.exceeded(left := quota.left()):
                return None
            quota_filter = quota.node_filter(left)
        self.cache.holds.apply_except(ignored)
        return self.cache.placer.place(assignment.request, quota_filter, ignored)

    @lazy
    def limit_reached(self) -> Limit | None:
        """The limit that is to blame for pods' wait. That of a pool is, if it would keep them off even empty nodes.

        It is None for a job that wants admission, whose limits depend on the flavors: see `Assignment.quota`.
        """
        if not self.queue_node.limited or self.wants_admission:
            return None
        quota, could_fit = self.quota(self.request, self.ignored_holds), self.cache.empty_cluster.could_fit
        if limit := quota.exceeded(left := quota.left()):
            return limit
        quota_filter = quota.node_filter(left, growing_pools=False)
        is_to_blame = quota_filter and not could_fit(self.request, quota_filter) and could_fit(self.request)
        return quota.tight(left)[0] if is_to_blame else None

    def entitlement(
        self, less: Amounts | None = None, requests: Resources | None = None, *, by_guarantee: bool = False
    ) -> Entitlement:
        """Return its claim against other queues without its own hold, and with this much less in its queue's usage."""
        change = change_of(self.cache.queues, self.own_charges, -1)
        if less:
            for queue_node in self.queue_node.path:
                accrue(change[queue_node], less, -1)
        priority = self.pending.workload.priority
        return Entitlement(
            self.cache.queues,
            self.queue_node,
            priority,
            requests or self.request.requests,
            change,
            by_guarantee=by_guarantee,
        )

    @lazy
    def plain_entitlement(self) -> Entitlement:
        return self.entitlement()

    @lazy
    def best_entitlement(self) -> Entitlement:
        """The plain one or, where that is stronger, the one that goes by its queue's own guarantee."""
        weakened = self.could_reclaim and self.plain_entitlement.is_weakened_from_above()
        return self.entitlement(by_guarantee=True) if weakened else self.plain_entitlement

    @lazy
    def could_reclaim(self) -> bool:
        """Whether its queue has a claim to capacity that others may have borrowed."""
        can_reach_others = self.cache.queues.several_in_use and self.queue_node.preemption is not None
        return (
            can_reach_others and not self.is_extra_that_waits and self.plain_entitlement.could_reclaim(self.sure_region)
        )

    # Holds.

    @property
    def own_charges(self) -> list[Charge]:
        """What its hold already adds to its queue's usage."""
        charges = self.cache.quota_cache.hold_charges[self.hold.key] if self.hold else []
        return [each for each in charges if each.columns]

    @lazy
    def _backfillable(self) -> dict[str, float]:
        """The reservations whose capacity it may use, since it ends in time; each with the last time that it could."""
        starts = ((key, window - self.time_limit) for key, window in self.cache.holds.reservations.items())
        return {key: last_start for key, last_start in starts if self.now <= last_start}

    @lazy
    def ignored_holds(self) -> frozenset[str]:
        """The holds that do not bind it: its own, later reservations, and those that it can backfill."""
        if self.hold is None:
            return frozenset(self._backfillable if self.cache.holds.reservations else ())
        later = (key for key in self.cache.holds.reservations if self.state.holds[key].seq > self.hold.seq)
        return frozenset([self.hold.key, *later, *self._backfillable])

    @lazy
    def older_reservations(self) -> frozenset[str]:
        """The reservations of workloads that have waited longer than this one."""
        held, workloads = self.cache.quota_cache.hold_charges, self.state.workloads
        ages = ((key, workloads[held[key][0].workload].oldest[0]) for key in self.cache.holds.reservations if held[key])
        return frozenset(key for key, created in ages if created < self.pending.workload.created)

    @lazy
    def hold_fault(self) -> Message | None:
        """Why its preemption or reservation no longer serves it, if it has one. Ask only once it has failed to fit."""
        if (hold := self.hold) is None:
            return None
        if (assignment := self.flavors.held_by(hold)) is None:
            return Message("the job or its queue has changed" if hold.grants else "it no longer has its quota")
        if hold.purpose is Purpose.RESERVATION and not self.starved:
            return Message("it is no longer starved")
        if not (hold.nodes or hold.grants or self.limit_reached):
            return Message("it has its quota, and lacks nodes")
        return self.cache.holds.fault(hold, assignment.request, self.now)

    def new_hold(self, purpose: Purpose, places: tuple[Binding, ...], **fields: Any) -> Hold:
        began = self.hold.first_held if self.hold and self.hold.purpose is purpose else None
        decided = {"key": self.unit.key, "workload": self.pending.key, "seq": self.state.seq, "since": self.now}
        return Hold(purpose=purpose, places=places, began=began, **decided, **fields)  # type: ignore[arg-type]

    def repeats_faulty_hold(self, decision: Decision) -> bool:
        """Say whether planning again gave the hold that it has. That is no decision, or it would be made for ever."""
        if not (self.hold and isinstance(decision, Held) and self.hold_fault):
            return False
        old, new = self.hold, decision.hold
        return (old.purpose, old.places, old.awaits, old.grants) == (new.purpose, new.places, new.awaits, new.grants)

    # The result of a failure.

    @property
    def timer(self) -> float:
        """When the passing of time alone next changes what this context answers."""
        ends = [self.preemption_backoff_ends] if self.in_preemption_backoff else []
        if self.queue_node.limited and self._backfillable:
            # From then on that reservation's quota counts against it, which may change its reason.
            ends.append(math.nextafter(min(self._backfillable.values()), math.inf))
        if (terms := self.agreed_terms) and terms.gang and terms.time_limit:
            ends.append(terms.gang.began + terms.time_limit)
        return min([*ends, self.calendar.changes_at])

    def unschedulable(
        self,
        reason: str,
        details: Callable[[], Sequence[Detail]],
        retry: RetryOn = NEVER,
        *,
        stuck: bool = False,
        lacks_only_nodes: bool = False,
    ) -> Unschedulable:
        """Return the result of a stage that has turned the unit away, with the retries that this context adds."""
        cache, events = self.cache, list[Hashable]()
        if cache.votes.apply_to(cache.queues.info(self.queue_node)):
            events += [(QUEUE, queue) for queue in cache.votes.watched(self.applicant)]
            events += [ANY_CHANGE] if cache.votes.undeclared else []
        if self.queue_node.by_user:
            events.append((USER, self.pending.workload.user))
        if self.queue_node.budgeted:
            retry |= self._on_budget()
        if self.has_history:
            events.append((WORKLOAD, self.pending.key))
        if self.pending.begun and self.queue_node.queue.order == "StrictFIFO":
            # It has no place in the strict order, so nothing else tells it that a head has come or gone.
            events.append((QUEUE, self.queue_node.name))
        if self.in_preemption_backoff:
            events.append(VICTIMS_CHANGED)
        quota_filter = self.quota_filter()
        # What a growing pool has left changes with every queue's holds.
        in_growing_pool = bool(quota_filter and cache.quota_cache.growing_pools)
        if in_growing_pool:
            events.append(CAPACITY_FREED)
        own_timer = self.may_evict_at if self.now < self.may_evict_at else math.inf
        retry |= RetryOn(frozenset(events), at=self.timer, own_timer=own_timer)
        is_like_others = self.request is self.all_pods and not (self.has_history or in_growing_pool)
        failure_key = None
        if lacks_only_nodes and retry.no_fit and is_like_others and not self.wants_admission:
            nodes = self.request.signature, quota_filter and quota_filter.key
            failure_key = nodes, self.time_limit, self.starved, stuck
        else:
            # What its rules read bears on whether it is stuck, and on which pods pass the prechecks.
            retry = retry._replace(no_fit=(retry.no_fit or NoFit()).watching(self.all_pods.rules()))
        # Without queues there is no demand to leave a stuck unit out of.
        stuck &= bool(cache.policy.queues)
        return Unschedulable(reason, details, retry, self.equivalence_key, failure_key, stuck)

    def _on_budget(self) -> RetryOn:
        """Retry when a budget begins or ceases to cover it, or would cover it at another time."""
        shortage = self._budget_check

        def until() -> float | None:
            return found.until if (found := shortage()) else None

        events, former = frozenset((BUDGET, each.name) for each in self.queue_node.budgeted), until()
        return RetryOn(events, budget_matters=lambda: until() != former)

    def refused(self, cause: Cause, retry: RetryOn = NEVER, *, stuck: bool = False) -> Unschedulable:
        """The same for a cause that has no structured details, as a plugin's."""
        return self.unschedulable(cause.reason, lambda: [Message(cause.message, cause.mentions)], retry, stuck=stuck)


def _replica_set(pod: Pod) -> str:
    return owner.name if (owner := pod.controller) and owner.kind_id == "ReplicaSet.apps" else ""


def _suits_a_new_node(pool: Pool, pod: Pod) -> bool:
    """Of a node that the pool would add, only the pool's resources, labels and taints are known."""
    offered, wanted = pool.maximum or {}, cost_of(pod) if pod.share else pod.requests
    if offered.keys().isdisjoint(wanted) or any("/" in name and name not in offered for name in wanted):
        return False
    by_labels = (term for term in pod.node_terms or () if term.match_expressions and not term.match_fields)
    return not pool.untolerated_taint(pod) and (pod.node_terms is None or any(map(pool.could_match, by_labels)))
