"""One scheduling cycle: what becomes of one unit, which is a pod, a gang's minimum, or a job that wants admission.

Read `schedule_one` first. The stages follow it in the order in which they run. A cycle changes nothing: it returns a
decision, which the fold applies, or an `Unschedulable`, which says why the unit waits and when to try it again.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

from moorage.core.errors import PluginError, did_you_mean
from moorage.core.events import Admit, Bind, Decision, Released, Staged
from moorage.core.framework.eviction import BuiltInAction
from moorage.core.model.hold import Purpose
from moorage.core.model.pod import Binding, Cause
from moorage.core.model.quantity import timestamp
from moorage.core.model.stage import Step
from moorage.core.planning import diagnosis
from moorage.core.planning.actions.consolidate import consolidate
from moorage.core.planning.actions.plugin import run_plugin_action
from moorage.core.planning.actions.preempt import (
    MOST_SEARCHES,
    preempt,
    preempt_in_cohort,
    preempt_within_share,
    preference_for,
)
from moorage.core.planning.actions.provision import await_nodes, could_ever_take, provision
from moorage.core.planning.actions.reserve import reserve
from moorage.core.planning.cache.changes import ANY_CHANGE, CAPACITY_FREED, QUEUE, QUEUE_TREE, WORKLOAD
from moorage.core.planning.context import CycleContext
from moorage.core.planning.flavors import Assignment, FlavorAssigner, Preference
from moorage.core.planning.gang_release import works_below_minimum
from moorage.core.planning.messages import BehindHead, Message
from moorage.core.planning.overdue import stuck_pods
from moorage.core.planning.placement.placer import NoFit
from moorage.core.planning.placement.request import PlacementRequest, PodClass
from moorage.core.planning.queue_rules import check_queue_rules
from moorage.core.planning.quota.available import AvailableQuota
from moorage.core.planning.result import NEVER, NO_OUTCOME, Attempt, RetryOn, Unschedulable, on
from moorage.core.planning.unit import URGENT, incomplete_set, unreadable
from moorage.core.reasons import (
    BEGIN_TIME,
    INVALID_QUEUE,
    NO_FLAVOR,
    OVER_LIMIT,
    OVER_SHARE,
    REQUEUED,
    STOPPING,
    WAITING_FOR_GANG,
    WAITING_FOR_PODS_READY,
    WAITING_IN_LINE,
)
from moorage.core.state.jobs import PodPhase

# Something that can be done for a unit that does not fit. It is given the attempt so far, and returns its own part.
ActionFunction = Callable[[CycleContext, Attempt], Attempt]


def schedule_one(ctx: CycleContext) -> Decision | Unschedulable:
    # 1. May it be tried at all?
    if why := why_not_tried(ctx):
        return why

    # 2. Assign flavors, check quota and find nodes. Most units end here, with a Bind or an Admit. A job that
    # lacks a flavor's quota preempts for it here, and not in step 4, since its queue may prefer that to a later flavor.
    attempt = assign_and_place(ctx, ctx.flavors.counts)
    if isinstance(attempt.decision, Bind | Admit):
        return attempt.decision

    # 3. It does not fit. Is there anything to do for it but wait?
    if not attempt.is_over:
        attempt = attempt.then(start_gang_timeout(ctx))
    if not attempt.is_over and (outcome := if_stuck(ctx, attempt) or wait_on_hold(ctx, attempt)):
        return outcome

    # 4. Try each action in turn: provision, consolidate, preempt, shrink, reserve.
    try:
        for action in actions(ctx):
            if attempt.is_over:
                break
            attempt = attempt.then(action(ctx, attempt))
    except PluginError as error:
        return ctx.refused(error.cause, attempt.retry | on(ANY_CHANGE))

    # 5. Decide, or say why it waits.
    if (decision := attempt.decision) and not (ctx.repeats_faulty_hold(decision) or ctx.is_barred_by_then(decision)):
        return decision
    return diagnosis.why_it_waits(ctx, attempt)


def run_cycle(ctx: CycleContext) -> Decision | Unschedulable:
    """Run `schedule_one` so that a plugin's failure costs only this unit, and release a hold that it has lost."""
    try:
        outcome = schedule_one(ctx)
    except PluginError as error:
        outcome = invalid(ctx, error.cause, on(ANY_CHANGE))
    if isinstance(outcome, Admit) and ctx.cache.unready_jobs.block(ctx.state.jobs[outcome.workload]):
        # Only a job that would be admitted is told so. The others keep their reasons, and may preempt meanwhile.
        cause = Cause(WAITING_FOR_PODS_READY, "it waits until the pods of every admitted job are ready")
        outcome = ctx.refused(cause, on(ANY_CHANGE))._replace(keeps_hold=True)
    if isinstance(outcome, Unschedulable) and ctx.hold and not outcome.keeps_hold:
        text, mentions = outcome.hold_fault or diagnosis.message(outcome)
        return Released(ctx.pending.key, ctx.unit.key, text, mentions=mentions)
    return with_queue_terms(ctx, outcome) if isinstance(outcome, Bind) else outcome


def with_queue_terms(ctx: CycleContext, bind: Bind) -> Bind:
    queue = ctx.queue_node.queue
    assert queue.max_grace is not None
    return Bind(bind.workload, bind.bindings, ctx.default_time_limit, queue.max_grace)


# 1. May it be tried at all?


def why_not_tried(ctx: CycleContext) -> Unschedulable | None:
    for stage in (validate, pre_filter, vote, check_queue_rules, check_flavors, blocked_by_queue_head):
        if why := stage(ctx):
            return why
    return None


def validate(ctx: CycleContext) -> Unschedulable | None:
    """Turn away a unit that is incomplete, unreadable or not enqueued, or whose queue cannot take it."""
    pending = ctx.pending
    if cause := pending.obstacle or incomplete_set(ctx.unit) or unreadable(ctx.unit):
        if cause.reason in (STOPPING, WAITING_FOR_GANG):
            cause = Cause(cause.reason, cause.message + stuck_pods(ctx.state, pending.key))
        return invalid(ctx, cause)
    if (
        cause := _awaits_its_operator(ctx)
        or _beyond_its_grant(ctx)
        or ctx.cache.queues.enqueuer.wait_cause(pending.key)
    ):
        return invalid(ctx, cause, on((WORKLOAD, pending.key)))
    if pending.admission != "Granted" and (problem := _problem_of_queue(ctx)):
        return invalid(ctx, Cause(INVALID_QUEUE, problem))
    begins = max((each.membership.not_before or 0.0 for each in ctx.unit.members if each.membership), default=0.0)
    if ctx.now < begins and pending.admission != "Granted":
        cause = Cause(BEGIN_TIME, f"it is not to start before {timestamp(begins, 'seconds')}")
        return invalid(ctx, cause, RetryOn(at=begins))
    return None


def invalid(ctx: CycleContext, cause: Cause, retry: RetryOn = NEVER) -> Unschedulable:
    """Return the result for a unit whose traits cannot be worked out, and which therefore waits by itself."""
    stuck = bool(ctx.cache.policy.queues)
    return Unschedulable(cause.reason, lambda: [Message(cause.message, cause.mentions)], retry, ctx.unit, stuck=stuck)


def _awaits_its_operator(ctx: CycleContext) -> Cause | None:
    """No capacity is held for the missing pods of a gang that goes on without them, since they might never come."""
    memberships = (member.membership for member in ctx.unit.members if member.membership)
    lost_members = ctx.pending.partly_bound and any(each.replacement for each in memberships)
    if lost_members and works_below_minimum(ctx.pending.key, ctx.state):
        return Cause(WAITING_FOR_GANG, f"{ctx.pending.title} waits for its operator to create more of its pods")
    return None


def _beyond_its_grant(ctx: CycleContext) -> Cause | None:
    """An admitted job's quota is for so many pods. Its operator may create more before the watch shows it scaled up."""
    member = ctx.unit.members[0]
    if ctx.pending.admission != "Granted" or ctx.pending.together or member.pod.expected:
        return None
    job = ctx.state.jobs[member.job]
    role, grants = job.pods.by_key[member.pod.key].role, job.overrides.grants
    most = grants[role].count if role in grants else sum(grant.count for grant in grants.values())
    if job.pods.count(PodPhase.PLACED, role=role if role in grants else None) < most:
        return None
    return Cause(OVER_LIMIT, f"{ctx.pending.title} was admitted with {most} such pod(s), and has as many on nodes")


def _problem_of_queue(ctx: CycleContext) -> str:
    queue_node, name = ctx.queue_node, ctx.queue_node.name
    if queue_node.problem:
        declared = (each.name for each in ctx.cache.quota_cache.tree.queue_nodes.values() if each.declared)
        return queue_node.problem + ("" if queue_node.declared else did_you_mean(name, declared))
    if queue_node.children:
        return f"queue {name} has children, and work goes to those, such as {min(queue_node.children)}"
    if bool(queue_node.queue.admission) != ctx.wants_admission:
        return f"queue {name} {'admits no jobs' if ctx.wants_admission else 'takes only jobs that it admits'}"
    return ""


def pre_filter(ctx: CycleContext) -> Unschedulable | None:
    """Ask the plugins' prechecks, which hold pods back whatever the node, as for a volume claim that is missing."""
    return ctx.refused(ctx.prechecked, stuck=True) if isinstance(ctx.prechecked, Cause) else None


def vote(ctx: CycleContext) -> Unschedulable | None:
    """Ask the plugins' voters, which apply a queue's rules, such as its namespaces. An admitted job has passed them."""
    votes = ctx.cache.votes
    if ctx.pending.admission == "Granted" or not votes.apply_to(ctx.cache.queues.info(ctx.queue_node)):
        return None
    cause = votes.rejection(ctx.applicant)
    return ctx.refused(cause, stuck=True) if cause else None


def check_flavors(ctx: CycleContext) -> Unschedulable | None:
    """Turn away a job that is in its backoff after a requeue, or that no flavor of its queue could ever suit."""
    if not isinstance(ctx.flavors, FlavorAssigner):
        return None
    status = ctx.state.jobs[ctx.pending.key].admission_status
    if status and ctx.now < status.not_before:
        why, until = status.stop.message if status.stop else "it was requeued", timestamp(status.not_before, "seconds")
        retry = RetryOn(at=status.not_before, repeats=True)
        return ctx.refused(Cause(REQUEUED, f"{why}, and waits until {until}"), retry, stuck=True)
    obstacle = ctx.flavors.obstacle()
    return ctx.refused(Cause(NO_FLAVOR, obstacle), stuck=True) if obstacle else None


def blocked_by_queue_head(ctx: CycleContext) -> Unschedulable | None:
    """Keep a StrictFIFO queue in order. A unit that could never start goes on, so that its owner is told that."""
    head = ctx.head
    if head is None or ctx.hold or ctx.unit.subqueue == URGENT or is_stuck(ctx):
        return None
    detail = BehindHead(ctx.queue_node.name, head.pending.mention, ctx.wants_admission)
    # Whether it is stuck goes by the root's limit, if there is one, which moves with other schedulers' pods.
    root = [(QUEUE, each.name) for each in ctx.queue_node.limited if not each.parent]
    return ctx.unschedulable(WAITING_IN_LINE, lambda: [detail], on(*root))


# 2. Assign flavors, check quota and find nodes.


def assign_and_place(ctx: CycleContext, counts: Mapping[str, int]) -> Attempt:
    """Try each assignment of flavors to so many pods of each role. A queue without flavors has exactly one."""
    retry, short_of_nodes, searches = NEVER, list[Assignment](), 0
    # The best preemption so far. A later assignment is taken only if the queue likes that better.
    best: tuple[Preference, Decision] | None = None
    for assignment in _assignments(ctx, counts):
        if (
            best
            and isinstance(ctx.flavors, FlavorAssigner)
            and ctx.flavors.at_best(assignment.amounts or {}) >= best[0]
        ):
            continue
        placed = ctx.place(assignment, ctx.ignored_holds)
        if isinstance(placed, tuple):
            return _commit(ctx, assignment, placed)
        if isinstance(placed, NoFit) and assignment.scalable:
            # An autoscaler adds this flavor's nodes once the job has pods, so its quota is enough.
            return Attempt(Admit(ctx.pending.key, assignment.grants))
        if isinstance(placed, NoFit):
            retry |= RetryOn(no_fit=placed)
            short_of_nodes += [] if assignment.is_held else [assignment]
        elif ctx.wants_admission and not assignment.is_held and searches < MOST_SEARCHES:
            preempted, searches = preempt_in_cohort(ctx, assignment), searches + 1
            retry |= preempted.retry
            if preempted.decision:
                preference = preference_for(ctx, assignment, preempted.decision)
                best = best if best and best[0] <= preference else (preference, preempted.decision)
    if best:
        return Attempt(best[1], retry=retry | _on_usage(ctx))
    return Attempt(retry=retry | _on_usage(ctx), short_of_nodes=tuple(short_of_nodes[: MOST_SEARCHES - searches]))


def _assignments(ctx: CycleContext, counts: Mapping[str, int]) -> Iterator[Assignment]:
    """A job that has preempted for some flavors keeps to those, for as long as its hold serves it."""
    if ctx.hold and ctx.hold.grants:
        if counts is ctx.flavors.counts and (held := ctx.flavors.held_by(ctx.hold)):
            yield held
        if not ctx.hold_fault:
            return
    yield from ctx.flavors.assignments(counts)


def _on_usage(ctx: CycleContext) -> RetryOn:
    """Retry when the usage changes that its limits count."""
    if ctx.wants_admission:
        return on((QUEUE_TREE, ctx.queue_node.path[-1].name))
    return on(*((QUEUE, each.name) for each in ctx.queue_node.limited)) if ctx.queue_node.limited else NEVER


def _commit(ctx: CycleContext, assignment: Assignment, places: tuple[Binding, ...]) -> Attempt:
    """Bind the pods or, for a job that has none yet, admit it and hold these places for them."""
    if ctx.wants_admission:
        return Attempt(Admit(ctx.pending.key, assignment.grants_within_domain(places, ctx.state.nodes), places))
    if queue := _queue_at_its_share(ctx, places[0].node):
        quota_cache = ctx.cache.quota_cache
        preempted = preempt_within_share(
            ctx, quota_cache.queue_node(queue), quota_cache.capacity.region(places[0].node)
        )
        if preempted.decision:
            return preempted
        message = f"queue {queue} has its share, and the room that is free is due to other queues"
        return Attempt(cause=Cause(OVER_SHARE, message), retry=on(ANY_CHANGE) | preempted.retry)
    return Attempt(Bind(ctx.pending.key, places))


def _queue_at_its_share(ctx: CycleContext, node: str) -> str:
    """Name a queue that may not borrow while a sibling waits below its share, where the sharing policy says so.

    A queue that holds nothing may start one workload, or gangs larger than their shares would wait for ever.
    """
    if not (ctx.queue_node.share_bound and ctx.cache.queues.several_in_use) or ctx.hold or ctx.pending.partly_bound:
        return ""
    region = ctx.cache.quota_cache.capacity.region(node)
    busy = (each for each in ctx.queue_node.share_bound if each.total.running)
    return next((each.name for each in busy if ctx.plain_entitlement.takes_from_a_sibling(each, region)), "")


# 3. It does not fit. Is there anything to do for it but wait?


def start_gang_timeout(ctx: CycleContext) -> Attempt:
    """Start a gang's timeout once any one of its pods would fit, and for one gang of a queue at a time."""
    if not ctx.awaits_gang_timeout:
        return NO_OUTCOME
    cache, whole = ctx.cache, ctx.quota(ctx.request, ())
    if not (cache.deadlines.is_gang_timeout_running(ctx.queue_node.name) or whole.exceeded(whole.left_if_idle())):
        cache.holds.apply_except(ctx.ignored_holds)
        for pod_class in ctx.request.pod_classes:
            one_pod = PlacementRequest([PodClass(pod_class.shape, pod_class.sets, pod_class.pods[:1])], {})
            quota = AvailableQuota(cache.quota_cache, ctx.queue_node, one_pod, ctx.ignored_holds)
            if not quota.exceeded(quota.left()) and cache.node_finder.fit(one_pod):
                return Attempt(Staged(ctx.pending.key, Step.GATHERING))
    return Attempt(retry=on(CAPACITY_FREED, (QUEUE, ctx.queue_node.name)))


def if_stuck(ctx: CycleContext, attempt: Attempt) -> Unschedulable | None:
    """No action can help a unit that is stuck.

    Pods that were stuck and no longer are must be told so first, since only then does their queue's share count them.
    """
    stuck = is_stuck(ctx)
    was_stuck = ctx.unit.members[0].pod.key in ctx.state.stuck and not ctx.wants_admission
    return diagnosis.why_nothing_helps(ctx, attempt, stuck=stuck) if stuck or was_stuck else None


def is_stuck(ctx: CycleContext) -> bool:
    """Say whether it would lack quota or nodes even if all other work ended."""

    def could_start(assignment: Assignment) -> bool:
        quota = assignment.quota or ctx.quota(assignment.request, ())
        if quota.exceeded(left := quota.left_if_idle()):
            return False
        if assignment.scalable or any(could_ever_take(ctx, pool) for pool in ctx.scalable_pools):
            return True
        return ctx.cache.empty_cluster.could_fit(assignment.request, quota.node_filter(left, growing_pools=False))

    # Without queues there is no demand to leave it out of.
    smallest = ctx.flavors.assignments(ctx.flavors.fewest, even_impossible=True)
    return bool(ctx.cache.policy.queues) and not any(map(could_start, smallest))


def wait_on_hold(ctx: CycleContext, attempt: Attempt) -> Decision | Unschedulable | None:
    """Wait for the nodes that a pool was asked for, or for the victims that were evicted, while that may still work."""
    if ctx.hold and ctx.hold.purpose is Purpose.PROVISIONING:
        waited = attempt.then(await_nodes(ctx, ctx.hold, attempt))
        return waited.decision or diagnosis.waits_for_nodes(ctx, ctx.hold, waited)
    if ctx.hold and ctx.hold.purpose is Purpose.PREEMPTION and not ctx.hold_fault:
        return diagnosis.waits_for_victims(ctx, ctx.hold, attempt)
    return None


# 4. The actions. All but `shrink` are in actions/.


def shrink(ctx: CycleContext, attempt: Attempt) -> Attempt:
    """Admit a job with fewer pods, if it allows that. It bisects for the most, shrinking all its roles in step."""
    if not (counts := ctx.flavors.counts):
        return NO_OUTCOME
    spare = {role: counts[role] - fewest for role, fewest in ctx.flavors.fewest.items() if fewest < counts[role]}
    steps = max(spare.values(), default=0)
    best, retry, low, high = None, NEVER, 1, steps
    while low <= high:
        # The fewest are tried first, since a job that waits mostly cannot have even those.
        cut = (low + high) // 2 if best else high
        fewer = {role: counts[role] - spare[role] * cut // steps for role in spare}
        smaller = assign_and_place(ctx, {**counts, **fewer})
        if not smaller.decision:
            smaller = smaller.then(preempt(ctx, smaller))
        retry |= smaller.retry
        best, low, high = (smaller.decision, low, cut - 1) if smaller.decision else (best, cut + 1, high)
    return Attempt(best, retry=retry)


BUILT_IN_ACTIONS: Mapping[BuiltInAction, ActionFunction] = {
    "provision": provision,
    "consolidate": consolidate,
    "preempt": preempt,
    "shrink": shrink,
    "reserve": reserve,
}


def actions(ctx: CycleContext) -> Iterator[ActionFunction]:
    """Yield the built-in actions, each after the plugins' own that ask to go before it."""
    for name, built_in in BUILT_IN_ACTIONS.items():
        for plugin, action in ctx.cache.plugin_actions:
            if action.before == name:
                yield partial(run_plugin_action, plugin, action)
        yield built_in
