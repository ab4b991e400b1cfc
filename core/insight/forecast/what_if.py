"""Runs the cluster on in two forks, with a change and without, and tells what differs."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from http import HTTPStatus

from msgspec.structs import replace

from moorage.core.events import Admit, Bind, Evict, Record
from moorage.core.insight.answers import Outcome, Prediction
from moorage.core.insight.context import OutOfTimeError, QueryContext
from moorage.core.insight.forecast.goal import LEAVING_SECONDS, Goal
from moorage.core.insight.forecast.proposal import DRAINED, Proposal
from moorage.core.insight.questions import RefusedError
from moorage.core.insight.status import status_of
from moorage.core.insight.targets import find, key_of, ref_of
from moorage.core.insight.workload_index import Entry, WorkloadIndex
from moorage.core.model.pod import Cause
from moorage.core.model.quantity import timestamp
from moorage.core.model.workload import Member
from moorage.core.reasons import INVALID_QUEUE
from moorage.core.state.cluster import ClusterState

SECONDS = 5.0

_FORECAST_SECONDS = 1.0
_MOST_FORECASTS = 50


@dataclass
class _Effect:
    """What first befell a workload, and all the pods that it befell, with their nodes."""

    time: float = 0.0
    queue: str = ""
    cause: Cause = Cause("", "")  # noqa: RUF009 - it is immutable
    pods: dict[str, str] = field(default_factory=dict)
    # Those that were only expected.
    places: dict[str, str] = field(default_factory=dict)

    def note(self, member: Member, time: float, cause: Cause | None = None) -> None:
        if not (self.pods or self.places):
            self.time, self.cause = time, cause or self.cause
            self.queue = member.membership.queue if member.membership else ""
        (self.places if member.pod.expected else self.pods)[member.pod.key] = (
            "" if member.pod.gates else member.pod.node
        )

    def withdraw(self, member: Member, time: float) -> bool:
        """Say whether the pod was given its room only this instant, and so loses it before it has started."""
        own = self.places if member.pod.expected else self.pods
        return time == self.time and own.pop(member.pod.key, None) is not None


class _Run:
    def __init__(self, context: QueryContext, index: WorkloadIndex, proposal: Proposal | None) -> None:
        self.starts: dict[str, _Effect] = defaultdict(_Effect)
        self.evictions: dict[str, _Effect] = defaultdict(_Effect)
        self._planner = context.planner
        self.fork = fork = context.fork()
        fork.listener = self
        for member in proposal.make(fork) if proposal else ():
            self.evictions[key_of(member)].note(member, fork.now, Cause(DRAINED, f"node {member.pod.node} is drained"))
        for _ in fork.running(until=fork.now + LEAVING_SECONDS):
            pass
        fork.listener = context.planner
        self.waits = {each.target.key: each for each in index.entries(fork.state, context) if each.status.waits}

    def saw(self, record: Record, before: ClusterState, after: ClusterState) -> None:
        self._planner.saw(record, before, after)
        match event := record.event:
            case Bind(bindings=places):
                for member in filter(None, (after.members.get(each.pod) for each in places)):
                    self.starts[key_of(member)].note(member, record.time)
            case Admit(workload):
                for key, _, _ in after.jobs[workload].expected_keys():
                    self.starts[workload].note(after.members[key], record.time)
            case Evict(victims=victims):
                for member in filter(None, (before.members.get(each.pod) for each in victims)):
                    if not self.starts[key_of(member)].withdraw(member, record.time):
                        self.evictions[key_of(member)].note(member, record.time, Cause(event.ground, event.message))


def what_if(context: QueryContext, index: WorkloadIndex, proposal: Proposal) -> Prediction:
    try:
        with context.planner.within(SECONDS):
            anyway, changed = _Run(context, index, None), _Run(context, index, proposal)
    except OutOfTimeError:
        message = f"the planner did not come to rest in the {SECONDS:g} seconds that a what-if has"
        raise RefusedError(HTTPStatus.UNPROCESSABLE_ENTITY, message) from None
    set_back = {key for key, effect in anyway.starts.items() if _size(effect) > _size(changed.starts[key])}
    waits = [entry for key, entry in changed.waits.items() if key not in anyway.waits or key in set_back]
    waits += _left_to_others(proposal, changed.fork.state, context, changed.waits)
    listed = {entry.target.key for entry in waits}
    others = [entry for key, entry in changed.waits.items() if key not in listed and entry.status.pending]
    others = others[:_MOST_FORECASTS]
    starts = _expected_starts(context, changed, [*waits[:_MOST_FORECASTS], *others])
    waits += _delayed(
        others, _expected_starts(context, anyway, [anyway.waits[each.target.key] for each in others]), starts
    )
    return Prediction(
        as_of=context.moment,
        starts=_beyond(changed.starts, anyway.starts, context),
        waits=[_waiting(entry, starts.get(entry.target.key), context) for entry in waits],
        evictions=_beyond(changed.evictions, anyway.evictions, context),
        notes=proposal.notes,
    )


def _size(effect: _Effect) -> int:
    return max(len(effect.pods), len(effect.places))


def _beyond(effects: dict[str, _Effect], anyway: dict[str, _Effect], context: QueryContext) -> list[Outcome]:
    more = (
        (key, effect) for key, effect in sorted(effects.items()) if _size(effect) > _size(anyway.get(key) or _Effect())
    )
    outcomes = (
        Outcome(
            workload=ref_of(key),
            queue=effect.queue,
            pods=_size(effect),
            nodes=sorted({*(effect.pods or effect.places).values()} - {""}),
            time=timestamp(effect.time),
            reason=effect.cause.reason,
            message=effect.cause.message,
        )
        for key, effect in more
    )
    return [_as_seen(each, context) for each in outcomes]


def _left_to_others(
    proposal: Proposal, state: ClusterState, context: QueryContext, listed: Collection[str]
) -> Iterator[Entry]:
    """The roll leaves out what is kube-scheduler's, which whoever submits it here will not expect."""
    for target in filter(None, (find(ref, state, context.policy) for ref in proposal.submitted())):
        status = status_of(target, state, context)
        if status.waits and not status.queue and {target.key, *map(key_of, target.members)}.isdisjoint(listed):
            yield Entry(target, status)


def _expected_starts(context: QueryContext, run: _Run, waits: list[Entry]) -> dict[str, float]:
    """One that is found not to start has `math.inf`. One for which the time ran out is left out."""
    goals, starts = {each.target.key: Goal.of(each.target, run.fork.state) for each in waits}, dict[str, float]()
    with suppress(OutOfTimeError), context.planner.within(_FORECAST_SECONDS):
        for now in run.fork.running() if goals else ():
            starts |= {key: now for key, goal in goals.items() if key not in starts and goal.is_met(run.fork.state)}
            if len(starts) == len(goals):
                break
        return dict.fromkeys(goals, math.inf) | starts
    return starts


def _delayed(entries: list[Entry], anyway: Mapping[str, float], changed: Mapping[str, float]) -> Iterator[Entry]:
    for target, status in entries:
        if (was := anyway.get(target.key, math.inf)) < changed.get(target.key, was):
            cause = Cause("Delayed", f"it waits anyway, but would have started at {timestamp(was, 'seconds')}")
            yield Entry(target, status._replace(cause=cause))


def _waiting(entry: Entry, start: float | None, context: QueryContext) -> Outcome:
    target, status = entry
    outcome = Outcome(
        workload=target.ref,
        queue=status.queue,
        pods=sum(not (each.pod.node or each.pod.finished) for each in target.members) or len(target.members),
        time=None if start is None or start == math.inf else timestamp(start),
        reason=status.cause.reason,
        message=status.cause.message,
    )
    return _as_seen(outcome, context)


def _as_seen(outcome: Outcome, context: QueryContext) -> Outcome:
    if outcome.workload and not context.visibility.sees(outcome.workload.namespace):
        # The name of a queue that does not exist is its submitter's own text.
        return replace(
            outcome, workload=None, message="", queue="" if outcome.reason == INVALID_QUEUE else outcome.queue
        )
    return replace(outcome, message=context.visibility.told(outcome.message))
