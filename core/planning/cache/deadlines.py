"""When each admitted job must stop: at once if it is halted, and else at its time limit or if it is not ready.

And when each gang that is gathering has had its time.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from sortedcontainers import SortedList

from moorage.core.fold.jobs.admission import halt_cause
from moorage.core.framework.jobs import Phase
from moorage.core.model.admission import Ground
from moorage.core.model.quantity import format_seconds
from moorage.core.model.resources import accrue
from moorage.core.model.stage import Step
from moorage.core.planning.cache.changes import Changes
from moorage.core.state.cluster import ClusterState
from moorage.core.state.jobs import JobState, PodPhase


class Deadline(NamedTuple):
    time: float
    job: str
    ground: Ground | Step
    # What the job did, to follow its name.
    what: str


_NONE = Deadline(math.inf, "", Ground.HALTED, "")


class Deadlines:
    def __init__(self) -> None:
        self._by_job: dict[str, Deadline] = {}
        self._in_order: SortedList[Deadline] = SortedList([_NONE])
        # The queue of each gang that gathers and has no room yet, and how many such each queue has.
        self._gathering: dict[str, str] = {}
        self._gatherers: dict[str, int] = {}

    def is_anybody_gathering(self, queue: str) -> bool:
        return queue in self._gatherers

    @property
    def first(self) -> Deadline:
        return self._in_order[0]

    def catch_up(self, state: ClusterState, changes: Changes) -> None:
        for key in changes.jobs:
            if former := self._by_job.pop(key, None):
                self._in_order.remove(former)
            job_state = state.jobs.get(key)
            if job_state and (deadline := min(_deadlines(job_state), default=None)):
                self._by_job[key] = deadline
                self._in_order.add(deadline)
            old, new = self._gathering.pop(key, ""), _gathers_in(job_state) if job_state else ""
            self._gathering |= {key: new} if new else {}
            for queue, times in ((old, -1), (new, 1)) if old != new else ():
                accrue(self._gatherers, {queue: bool(queue)}, times)
                changes.queues.update(filter(None, [queue]))


def _gathers_in(job_state: JobState) -> str:
    oldest_pod = job_state.oldest_pod
    return (
        oldest_pod.reading.queue
        if oldest_pod and oldest_pod.step is Step.GATHERING and not job_state.pods.count(PodPhase.PLACED)
        else ""
    )


def _deadlines(job_state: JobState) -> Iterator[Deadline]:
    admission_status, terms = job_state.admission_status, job_state.resolved.terms
    if (oldest_pod := job_state.oldest_pod) and oldest_pod.stage and oldest_pod.step is Step.GATHERING:
        fails = oldest_pod.reading.conduct.fails and not job_state.pods.count(PodPhase.PLACED, PodPhase.SUCCEEDED)
        ends = oldest_pod.stage.since + (oldest_pod.reading.conduct.gathers or 0)
        yield Deadline(ends, job_state.key, Step.FAILED if fails else Step.DISSOLVED, "")
    if job_state.phase is not Phase.ADMITTED or admission_status is None:
        return
    if halt := halt_cause(job_state):
        yield Deadline(-math.inf, job_state.key, Ground.HALTED, f"was stopped: {halt.message}")
    if limit := terms.time_limit:
        what = f"reached its time limit of {format_seconds(limit)}"
        yield Deadline(admission_status.since + limit - admission_status.spent, job_state.key, Ground.TIME_LIMIT, what)
    if terms.readiness and not admission_status.ready and job_state.overrides.preemptible:
        fresh = admission_status.ready_changed is None
        seconds = terms.readiness.timeout if fresh else terms.readiness.recovery
        if seconds < math.inf:
            what = f"was not ready{'' if fresh else ' again'} within {format_seconds(seconds)}"
            yield Deadline(
                admission_status.readiness_clock_start + seconds,
                job_state.key,
                Ground.NOT_READY,
                what,
            )
