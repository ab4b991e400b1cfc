"""Runs what a log saw arrive once more, under another policy, and measures both."""

import math
import statistics
from collections.abc import Callable

from moorage.core.errors import MoorageError
from moorage.core.events import Decision, PolicyRecord, Started
from moorage.core.insight.answers import Answer, Usage
from moorage.core.insight.history.meter import Meter
from moorage.core.insight.rerun.reader import Reader
from moorage.core.insight.rerun.script import Applicant
from moorage.core.insight.rerun.stage import Stage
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
    witnesses: tuple[Meter, Reader] | None = None
    policies: list[PolicyRecord] = []
    from_nothing = None
    for record, before, after in history.steps(-math.inf):
        from_nothing = before.seq == 0 if from_nothing is None else from_nothing
        # Until its first decision, a new log only lists what was there before it.
        if witnesses is None and (isinstance(record.event, Decision) or not from_nothing):
            since = record.time if from_nothing else before.time
            witnesses, policies = (Meter(before, since), Reader(before, since)), [before.policy]
        for witness in witnesses or ():
            witness.saw(record, before, after)
        if isinstance(record.event, Started) and record.event.policy not in policies:
            policies.append(record.event.policy)
    if witnesses is None:
        raise MoorageError("there is nothing to run again: the log has no decision by then")
    meter, script = witnesses[0], witnesses[1].script
    alternative = alternative_to(history.policy)
    grace = round(statistics.median(script.graces or [_USUAL_GRACE]), 3)
    jobs = [work.unknown for work in script.work if isinstance(work, Applicant)]
    pods = [work.unknown for work in script.work if not isinstance(work, Applicant)]
    return Comparison(
        recorded=meter.usage(history.state, script.until),
        rerun=Stage(script, history.policy, grace).play(),
        alternative=Stage(script, alternative, grace).play(),
        pods=Runtimes(len(pods), sum(pods)),
        jobs=Runtimes(len(jobs), sum(jobs)),
        grace_seconds=grace,
        policies=len(policies),
    )
