"""Tries a job that waits for admission: flavors, quota and nodes together; then evictions; then fewer pods."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import partial
from itertools import islice

from msgspec.structs import replace

from moorage.core.events import Admit, Decision, Evict, Held, Released
from moorage.core.model.admission import Grant, Ground
from moorage.core.model.hold import Hold, Purpose
from moorage.core.model.pod import Binding, Cause
from moorage.core.model.quantity import format_amount, timestamp
from moorage.core.model.queue import spoken
from moorage.core.planning import messages as wording
from moorage.core.planning.actions.preempt import decision_of
from moorage.core.planning.actions.reserve import starve
from moorage.core.planning.context import CycleContext
from moorage.core.planning.diagnosis import Diagnosis, Shortage
from moorage.core.planning.flavors import Assignment, Fit, FlavorAssigner
from moorage.core.planning.placement.placer import NoFit
from moorage.core.planning.placement.request import can_be_helped
from moorage.core.planning.preemption.cohort import CohortVictims
from moorage.core.planning.preemption.search import Plan, VictimSearch
from moorage.core.planning.quota.holds import overdue_at, repeats
from moorage.core.planning.result import Setback
from moorage.core.planning.unit import SchedulingUnit
from moorage.core.reasons import NO_FLAVOR, OVER_LIMIT, PREEMPTING, REQUEUED, UNSCHEDULABLE, WAITING_IN_LINE

# How many offers are tried on the nodes, and for how many of those victims are sought.
_MOST_OFFERS = 64
_MOST_CONTESTED = 8


class Hearing:
    """Use once."""

    def __init__(self, ctx: CycleContext) -> None:
        assert ctx.queue_node.queue.admission is not None
        self._ctx = ctx
        self._cache = ctx.cache
        self._admission = ctx.queue_node.queue.admission
        self._job_state = ctx.cache.state.jobs[ctx.pending.key]
        self._offers = FlavorAssigner(ctx, self._admission, self._job_state)
        self._contests = 0

    def run(self, head: SchedulingUnit | None) -> Decision | Setback:
        """`head` is the one that it may not overtake."""
        ctx, admission_status = self._ctx, self._job_state.admission_status
        if admission_status and ctx.now < admission_status.not_before:
            ctx.wakes.by(admission_status.not_before, repeats=True)
            message = (
                f"{admission_status.stop.message if admission_status.stop else 'it was requeued'}, and waits until "
            )
            return self._setback(
                REQUEUED, lambda: message + timestamp(admission_status.not_before, "seconds"), stuck=True
            )
        if obstacle := self._offers.obstacle():
            return self.refused(Cause(NO_FLAVOR, obstacle))
        if head and not self._is_stuck():
            ctx.wakes.queues.add(ctx.queue_node.name)
            message = (
                f"queue {ctx.queue_node.name} admits its jobs strictly in order, and {head.pending.title} is ahead"
            )
            return self._setback(WAITING_IN_LINE, lambda: message)
        ctx.wakes.tree = ctx.queue_node.path[-1].name
        lapse = ""
        if ctx.hold and ctx.hold.purpose is Purpose.PREEMPTION:
            if not isinstance(outcome := self._with_hold(ctx.hold), str):
                return outcome
            lapse = outcome
        decision = self._decide(self._offers.counts) or self._decide_in_part()
        if decision and not (ctx.hold and repeats(decision, ctx.hold)):
            return decision
        setback = self._why_not()
        setback.lapse, setback.holding = lapse, bool(decision)
        ctx.wakes.on_anything |= bool(decision)
        return setback if decision or setback.stuck else self._reserve(setback)

    def _reserve(self, setback: Setback) -> Decision | Setback:
        """One that has its quota and lacks only nodes starves as any workload does."""
        ctx, offers = self._ctx, islice(self._offers.each(self._fewest()), _MOST_OFFERS)
        offer = next((each for each in offers if self._offers.fit(each.wanted) is not Fit.EVICTING), None)
        if offer is None:
            return setback
        ctx.request, hold = offer.request, ctx.hold if ctx.hold and ctx.hold.purpose is Purpose.RESERVATION else None
        setback.lapse = self._cache.holds.fault(hold, offer.request, ctx.now) if hold else setback.lapse
        decision = starve(ctx, sound=bool(hold and not setback.lapse))
        if isinstance(decision, Held | Released) and not (hold and setback.lapse and repeats(decision, hold)):
            return decision
        if hold and (decision or not setback.lapse):
            message = setback.message
            ctx.wakes.on_anything, setback.holding = True, True
            setback.message = lambda: wording.with_hold(ctx, hold, message())
            for time in (time for time in map(overdue_at, self._cache.holds.awaited(hold)) if time > ctx.now):
                ctx.wakes.by(time)
        return setback

    def refused(self, cause: Cause) -> Setback:
        return self._setback(cause.reason, lambda: cause.message, stuck=True)

    def figures(self, found: Diagnosis) -> Diagnosis:
        """Add those of the offer that its wait is worded by."""
        counts = self._fewest()
        if offer := self._short_of_nodes(counts, stuck=found.stuck):
            self._cache.holds.show(self._ctx.ignored)
            return found._replace(objections=self._cache.placer.objections(offer.request, None))
        offer = next(self._offers.each(counts, hopeless=True))
        allowance = self._offers.allowance(offer.wanted)
        left = allowance.left()
        shortages = (
            Shortage(
                limit.queue_node.name, limit.account, allowance.most(limit), left[limit], offer.wanted[limit.account]
            )
            for limit in allowance.tight(left)
        )
        return found._replace(shortages=tuple(shortages))

    def could_do_without_borrowing(self) -> bool:
        if self._offers.obstacle():
            return False
        offers = islice(self._offers.each(self._offers.counts), _MOST_OFFERS)
        return any(not self._offers.allowance(offer.wanted).borrows() for offer in offers)

    def borrows(self, admit: Admit) -> bool:
        return self._offers.allowance(self._offers.cost(admit.grants)).borrows()

    def _with_hold(self, hold: Hold) -> Decision | Setback | str:
        """Return a text where the hold no longer serves."""
        ctx, holds = self._ctx, self._cache.holds
        if (offer := self._offers.again(hold.grants)) is None:
            return "the job or its queue has changed"
        if self._offers.fit(offer.wanted) in (Fit.WITHIN, Fit.BORROWING) and (admit := self._admit(offer)):
            return admit
        if fault := holds.fault(hold, offer.request, ctx.now):
            return fault
        ctx.wakes.hold, ctx.wakes.on_room = hold.key, True
        for time in map(overdue_at, holds.awaited(hold)):
            ctx.wakes.by(time)
        setback = self._setback(PREEMPTING, partial(wording.preempting, ctx, hold))
        setback.holding = True
        return setback

    def _decide(self, counts: Mapping[str, int]) -> Decision | None:
        crowded = []
        for offer in islice(self._offers.each(counts), _MOST_OFFERS):
            if self._offers.fit(offer.wanted) is Fit.EVICTING:
                decision = self._evict(offer)
            elif (decision := self._admit(offer)) is None:
                crowded.append(offer)
            if decision:
                return decision
        return next(filter(None, map(self._evict, crowded)), None)

    def _decide_in_part(self) -> Decision | None:
        """Bisect for the most pods that can be had, shrinking all the roles that may shrink in step."""
        counts, least = self._offers.counts, self._job_state.resolved.terms.least
        spare = {role: counts[role] - fewest for role, fewest in least.items() if 0 < fewest < counts.get(role, 0)}
        steps = max(spare.values(), default=0)
        best, low, high = None, 1, steps
        while low <= high:
            # The fewest are tried first, since a job that waits mostly cannot have even those.
            cut = (low + high) // 2 if best else high
            self._contests = 0
            if decision := self._decide(counts | {role: counts[role] - spare[role] * cut // steps for role in spare}):
                best, high = decision, cut - 1
            else:
                low = cut + 1
        return best

    def _place(self, offer: Assignment, ignored: frozenset[str]) -> tuple[Binding, ...] | NoFit:
        self._cache.holds.show(ignored)
        return self._cache.placer.place(offer.request, None, ignored)

    def _admit(self, offer: Assignment) -> Admit | None:
        placed = self._place(offer, self._ctx.ignored)
        if isinstance(placed, tuple):
            return Admit(self._ctx.pending.key, self._pinned(offer, placed), placed)
        if offer.scalable:
            return Admit(self._ctx.pending.key, offer.grants)
        self._watch(offer).gave_up |= placed.gave_up
        return None

    def _pinned(self, offer: Assignment, places: tuple[Binding, ...]) -> tuple[Grant, ...]:
        """Keep the pods in their topology domain by its labels, since another scheduler may bind them."""
        if (topology := offer.request.topology) is None:
            return offer.grants
        confined, shared = {pod.key for pod in offer.request.confined.pods()}, {}
        nodes = [self._cache.state.nodes[node] for node in {place.node for place in places if place.pod in confined}]
        for level in (*topology.required, *topology.preferred):
            values = {node.labels.get(level) for node in nodes}
            if len(values) > 1 or (value := values.pop()) is None:
                break
            shared[level] = value
        return tuple(
            grant if grant.role in offer.request.exempt else replace(grant, node_labels={**grant.node_labels, **shared})
            for grant in offer.grants
        )

    def _evict(self, offer: Assignment) -> Decision | None:
        ctx = self._ctx
        if self._admission.judge is None or self._contests >= _MOST_CONTESTED:
            return None
        if ctx.barred:
            ctx.wakes.on_victims = True
            return None
        self._contests += 1
        for plan, borrowing in self._plans(offer):
            if not plan.going:
                return Admit(ctx.pending.key, offer.grants)
            message = f"evicted to make room for {ctx.pending.title} of queue {ctx.queue_node.name}"
            decision = decision_of(ctx, plan, Ground.PREEMPTED, message, offer.grants)
            return replace(decision, borrowing=borrowing) if isinstance(decision, Evict) else decision
        return None

    def _plans(self, offer: Assignment) -> Iterator[tuple[Plan, bool]]:
        """It first reclaims what its queue has lent, then what each one above has; and only then may it borrow."""
        ctx, cache = self._ctx, self._cache
        cache.holds.show(ctx.ignored)
        for unborrowed in (*ctx.queue_node.path[:-1], None):
            allowance = self._offers.allowance(offer.wanted, unborrowed)
            if allowance.exceeded(allowance.unused()):
                continue
            contested = {limit.account for limit in allowance.tight(allowance.left())} or set(offer.wanted)
            rivals = CohortVictims(ctx, self._admission, offer.wanted, contested, unborrowed)
            if not rivals.any:
                continue
            ctx.wakes.on_victims = True
            with cache.node_cache.trial_removal():
                plan = VictimSearch(
                    cache.node_finder, cache.empty_cluster, offer.request, allowance, rivals, nodes=not offer.scalable
                ).run()
            ctx.wakes.by(rivals.retry_at)
            # To keep within a guarantee by its own queue's victims alone could cost more of them than borrowing.
            if plan and (unborrowed is None or rivals.any_foreign):
                yield plan, unborrowed is None

    def _why_not(self) -> Setback:
        counts, stuck = self._fewest(), self._is_stuck()
        if offer := self._short_of_nodes(counts, stuck=stuck):
            return self._setback(UNSCHEDULABLE, partial(self._lack_of_nodes, offer), stuck=stuck)
        if (first := next(self._offers.each(counts, hopeless=True), None)) is None:
            return self.refused(Cause(NO_FLAVOR, "the flavors that its resources could have differ in a node label"))
        return self._setback(OVER_LIMIT, partial(self._lack_of_quota, first), stuck=stuck)

    def _short_of_nodes(self, counts: Mapping[str, int], *, stuck: bool) -> Assignment | None:
        offers = islice(self._offers.each(counts), _MOST_OFFERS)
        return next((each for each in offers if stuck or self._offers.fit(each.wanted) is not Fit.EVICTING), None)

    def _fewest(self) -> dict[str, int]:
        least = self._job_state.resolved.terms.least
        return {role: min(count, least.get(role) or count) for role, count in self._offers.counts.items()}

    def _is_stuck(self) -> bool:
        """Say whether it would not be admitted even if nothing else ran."""
        offers = islice(self._offers.each(self._fewest(), hopeless=True), _MOST_OFFERS)
        possible = (offer for offer in offers if self._offers.fit(offer.wanted) is not Fit.NEVER)
        return not any(offer.scalable or self._cache.empty_cluster.could_fit(offer.request) for offer in possible)

    def _lack_of_nodes(self, offer: Assignment) -> str:
        cache, pending = self._cache, self._ctx.pending
        if held := wording.held_for_others(self._ctx, partial(self._place, offer)):
            return held
        cache.holds.show(self._ctx.ignored)
        summary = cache.placer.message(
            pending._replace(shortfall=offer.request.shortfall), offer.request, NoFit(), None
        )
        names = ", ".join(dict.fromkeys(flavor.name for flavor in offer.flavors))
        return f"{summary.rstrip('.')}. \nIt lacks nodes" + (f" of {names}." if names else ".")

    def _lack_of_quota(self, offer: Assignment) -> str:
        allowance = self._offers.allowance(offer.wanted)
        left = allowance.left()
        limit = allowance.exceeded(allowance.unused()) or allowance.exceeded(left)
        assert limit is not None
        (flavor, resource), wanted = limit.account, offer.wanted[limit.account]
        needed, free = spoken(("", resource), wanted), format_amount(resource, max(left[limit], 0))
        whole = format_amount(resource, allowance.most(limit))
        return f"it needs {needed} of {flavor}, and queue {limit.queue_node.name} has {free} left of its {whole}"

    def _watch(self, offer: Assignment) -> NoFit:
        failure = self._ctx.wakes.failure = self._ctx.wakes.failure or NoFit(retry_on_room=True)
        failure.watch(offer.request.rules())
        for batch in offer.request.batches:
            helpable = filter(can_be_helped, batch.shape.filters)
            failure.retry_on_arrival += [(applied.rule.helped_by, batch.pods[0]) for applied in helpable]
        return failure

    def _setback(self, reason: str, message: Callable[[], str], *, stuck: bool = False) -> Setback:
        ctx, votes = self._ctx, self._cache.votes
        if votes.concern(self._cache.queues.info(ctx.queue_node)):
            ctx.wakes.queues.update(votes.watched(ctx.applicant))
            ctx.wakes.on_anything |= votes.undeclared
        return Setback(self._signature(), reason, message, ctx.wakes, stuck=stuck)

    def _signature(self) -> Hashable:
        ctx, job_state, workload = self._ctx, self._job_state, self._ctx.pending.workload
        if ctx.singular or ctx.barred or job_state.admission_status or self._cache.votes.undeclared:
            return ctx.unit
        roles = (
            (
                role.name,
                role.left,
                role.template.node_terms,
                role.template.tolerations,
                *job_state.requests(role).items(),
            )
            for role in job_state.resolved.job.roles
        )
        terms = job_state.resolved.terms
        return (
            ctx.request.signature,
            *roles,
            *terms.least.items(),
            terms.topology,
            terms.topology_roles,
            repr(terms.exchange),
            workload.queue,
            workload.namespace,
            workload.priority,
            ctx.preemptible,
            ctx.starved,
            ctx.time_limit,
        )
