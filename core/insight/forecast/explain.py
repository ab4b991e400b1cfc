"""Why a workload waits, when it should start, and what would start it now."""

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import suppress

from msgspec.structs import replace

from moorage.core import reasons
from moorage.core.events import Admit, Bind
from moorage.core.fold.events import advance
from moorage.core.fold.jobs.building import growth_cause
from moorage.core.insight import answers
from moorage.core.insight.answers import Change, Explanation, Objection, Suggestion, number
from moorage.core.insight.context import OutOfTimeError, QueryContext
from moorage.core.insight.forecast.changes import apply_change
from moorage.core.insight.forecast.expected_start import NEEDS_A_CHANGE, Forecast, Goal, forecast
from moorage.core.insight.forecast.queue_rules import REASONS, QueueRules
from moorage.core.insight.forecast.suggestions import Suggester
from moorage.core.insight.history.events import abbreviated
from moorage.core.insight.status import NOT_CREATED, UNTRIED, Status, job_of, status_of
from moorage.core.insight.targets import Target, find, target_of
from moorage.core.model.pod import Cause
from moorage.core.model.quantity import timestamp
from moorage.core.planning.diagnosis import Diagnosis
from moorage.core.planning.messages import Shortage

_SUGGESTING_SECONDS = 2.0
_MOST_OBJECTIONS = 20
# A hold may have to lapse, and another to begin, before a workload has its reason.
_MOST_DECISIONS = 4

_FITS = Cause(UNTRIED, "it fits at present, and its turn has yet to come")
_AHEAD = "the scheduler is still working through those ahead of it"
_OPERATOR = "`kubectl describe` shows what keeps pods from being created, such as a ResourceQuota or a webhook"


def explain(context: QueryContext, target: Target) -> Explanation:
    state, planner = context.state, context.planner
    more = growth_cause(target.job_state, state) if target.job_state else None
    if more and target.job_state and (growth := target_of(target.job_state.resolved.id.of_growth.key, state)):
        # What waits is its growth, so that has the place, the start and the suggestions.
        own = status_of(target, state, context)
        answer = replace(explain(context, growth), workload=target.ref, state=own.state, placed=len(own.placed))
        return replace(answer, reason=more.reason, message=more.message)
    status = _with_group_cause(context, target, status_of(target, state, context))
    diagnosis = _diagnose(context, status)
    cause = diagnosis.outcome
    assert isinstance(cause, Cause)
    answer = Explanation(
        as_of=context.moment,
        workload=target.ref,
        queue=status.queue,
        state=status.state,
        placed=len(status.placed),
        reason=cause.reason,
        message=context.visibility.message_of(cause) or _running(status),
    )
    if not status.waits:
        return answer
    key = status.pending.workload_key if status.pending else None
    place, waiting = planner.queue_position(state, context.now, key or "") or (None, 0)
    answer = replace(
        answer,
        shortages=list(map(_shortage, diagnosis.shortages)),
        objections=_objections(diagnosis),
        nodes=len(state.nodes),
        place=place,
        waiting_in_queue=waiting,
    )
    if cause is _FITS:
        return replace(answer, outlook=_AHEAD)
    goal, status = Goal.of(target, state), status._replace(cause=cause)
    suggestions, complete = _suggest(context, target, status, diagnosis.shortages, goal)
    ahead = _look_ahead(context, target, status, diagnosis, goal)
    start = None if ahead.start is None else timestamp(ahead.start)
    return replace(answer, suggestions=suggestions, expected_start=start, outlook=ahead.outlook, complete=complete)


def _with_group_cause(context: QueryContext, target: Target, status: Status) -> Status:
    """Take the reason from the job's PodGroup: some operators create no pods until that has been enqueued."""
    source, state = target.source, context.state
    if source is None or status.cause.reason != NOT_CREATED:
        return status
    for kind, booking in context.policy.bookings.items():
        for group in (each for each in state.objects(kind).values() if each.namespace == source.namespace):
            if group is source or any(owner.uid == source.uid for owner in group.owners):
                cause = context.planner.view(state).group(booking.group, group.name, group.namespace).cause
                return status._replace(cause=cause or status.cause)
    return status


def _diagnose(context: QueryContext, status: Status) -> Diagnosis:
    """Ask the planner why the workload waits. The verdict is always a `Cause`.

    The log will not do: it may not yet have the planner's decision, or be a standby's.
    """
    state, now = context.state, context.now
    for _ in range(_MOST_DECISIONS):
        found = status.pending and context.planner.diagnose(state, now, status.pending.pod.key)
        if not found:
            break
        if isinstance(found.outcome, Cause):
            return found
        if isinstance(found.outcome, Admit | Bind):
            return Diagnosis(_FITS)
        state, _ = advance(state, found.outcome, now, context.policy)
    return Diagnosis(status.cause)


def _suggest(
    context: QueryContext, target: Target, status: Status, shortages: Sequence[Shortage], goal: Goal
) -> tuple[list[Suggestion], bool]:
    """Search for suggestions, and say whether the search finished in time."""
    found: list[Suggestion] = []
    with suppress(OutOfTimeError), context.planner.within(_SUGGESTING_SECONDS):
        # Whatever is due anyway is decided once, and is no change's doing.
        (unchanged := context.fork()).settle()
        due = goal.is_met(unchanged.state) or goal.is_preempting(unchanged.state)
        if not (due or status.cause.reason in (reasons.PREEMPTING, reasons.STOPPING)):
            at_rest = dataclasses.replace(context, state=unchanged.state)
            whole = target if target.source else target_of(goal.workload, unchanged.state) or target
            suggester = Suggester(at_rest, whole, status, shortages, goal)
            for suggestion in suggester.each():
                found.append(suggestion)  # noqa: PERF402 - those so far are kept when the time runs out
            if not found and (corrections := suggester.corrections()):
                found += _suggest_after(corrections[0], at_rest, target, whole)
        return found, True
    return found, False


def _suggest_after(correction: Change, context: QueryContext, target: Target, whole: Target) -> Iterator[Suggestion]:
    """Search again after a correction: it may then have to wait like any other."""
    apply_change(correction, whole, fork := context.fork())
    fork.settle()
    corrected, state = dataclasses.replace(context, state=fork.state), fork.state
    if again := find(target.ref, state, context.policy):
        status, goal = status_of(again, state, context), Goal.of(again, state)
        whole = again if again.source else target_of(goal.workload, state) or again
        yield from Suggester(corrected, whole, status, _diagnose(corrected, status).shortages, goal).each(correction)


def _look_ahead(context: QueryContext, target: Target, status: Status, found: Diagnosis, goal: Goal) -> Forecast:
    """Forecast the start, unless the reason already shows that there is no telling."""
    reason = status.cause.reason
    if reason == NOT_CREATED or (reason == reasons.WAITING_FOR_GANG and job_of(target)):
        return Forecast(None, _OPERATOR)
    if reason == reasons.WAITING_FOR_GANG:
        return Forecast(None, "it depends on when the rest of its pods are created")
    if not (status.pending or reason == reasons.STOPPING):
        return Forecast(None, "it is not up to Moorage")
    if reason in REASONS and QueueRules(context, target, status).never_allow_it:
        return NEEDS_A_CHANGE
    if reason == reasons.DEPENDENCY:
        start, outlook = forecast(context, goal)
        if start is None:
            return Forecast(None, "the job that it waits for has no expected end, or there is no room after that")
        return Forecast(start, f"{outlook}, and the jobs that it waits for end as it needs")
    return NEEDS_A_CHANGE if found.stuck and reason in reasons.LASTING else forecast(context, goal)


def _running(status: Status) -> str:
    return f"{len(status.placed)} pod(s) run on {abbreviated(member.pod.node for member in status.placed)}"


def _shortage(shortage: Shortage) -> answers.Shortage:
    pool, resource = shortage.account
    amounts = {name: number(resource, getattr(shortage, name)) for name in ("limit", "left", "needed", "short_by")}
    return answers.Shortage(queue=shortage.queue, resource=resource, pool=pool, **amounts)


def _objections(diagnosis: Diagnosis) -> list[Objection]:
    commonest = sorted(diagnosis.refusals.items(), key=lambda item: (-item[1], item[0]))[:_MOST_OBJECTIONS]
    return [Objection(plugin=plugin, reason=reason, nodes=nodes) for (plugin, reason), nodes in commonest]
