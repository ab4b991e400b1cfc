"""Runs what a log saw arrive once more, under another policy, and measures both."""

import math
import statistics
from collections.abc import Callable

from moorage.core.errors import MoorageError
from moorage.core.events import Decision, PolicyRecord, Started
from moorage.core.insight.answers import Answer, Usage
from moorage.core.insight.history.usage import UsageMeter
from moorage.core.insight.rerun.runner import TraceRunner
from moorage.core.insight.rerun.trace import TracedJob
from moorage.core.insight.rerun.trace_reader import TraceReader
from moorage.core.policy import Policy
from moorage.core.replay import Replay

_USUAL_GRACE = 30.0


class Runtimes(Answer, frozen=True):
    total: int
    unknown: int


class Comparison(Answer, frozen=True, kw_only=True):
    recorded: Usage
    # Under the recorded policy, which shows how faithful a re-run is; and under the other.
    rerun: Usage
    alternative: Usage
    # Of the pods that arrived; and of the jobs that need admission, whose pods are made up.
    pods: Runtimes
    jobs: Runtimes
    grace_seconds: float
    # How many the log was written under. The last is taken for the recorded one.
    policies: int


def compare(history: Replay, alternative_to: Callable[[Policy], Policy]) -> Comparison:
    listeners: tuple[UsageMeter, TraceReader] | None = None
    policies: list[PolicyRecord] = []
    from_nothing = None
    for record, before, after in history.steps(-math.inf):
        from_nothing = before.seq == 0 if from_nothing is None else from_nothing
        # Until its first decision, a new log only lists what was there before it.
        if listeners is None and (isinstance(record.event, Decision) or not from_nothing):
            since = record.time if from_nothing else before.time
            listeners, policies = (
                (UsageMeter(before, since, history.policy.devices), TraceReader(before, since)),
                [before.policy],
            )
        for listener in listeners or ():
            listener.saw(record, before, after)
        if isinstance(record.event, Started) and record.event.policy not in policies:
            policies.append(record.event.policy)
    if listeners is None:
        raise MoorageError("there is nothing to run again: the log has no decision by then")
    meter, trace = listeners[0], listeners[1].trace
    alternative = alternative_to(history.policy)
    grace = round(statistics.median(trace.graces or [_USUAL_GRACE]), 3)
    jobs = [work.unknown for work in trace.work if isinstance(work, TracedJob)]
    pods = [work.unknown for work in trace.work if not isinstance(work, TracedJob)]
    return Comparison(
        recorded=meter.usage(history.state, trace.until),
        rerun=TraceRunner(trace, history.policy, grace).measure(),
        alternative=TraceRunner(trace, alternative, grace).measure(),
        pods=Runtimes(len(pods), sum(pods)),
        jobs=Runtimes(len(jobs), sum(jobs)),
        grace_seconds=grace,
        policies=len(policies),
    )
