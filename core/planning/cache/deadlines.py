"""The next deadline of each job.

An admitted job must stop at once if it is halted, and otherwise at its time limit or when it has not become ready in
time. A gang's timeout ends by failing its pods, or by letting them be scheduled one by one.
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
    """When something is due to a job.

    Attributes:
        ground: The reason to evict it, or the step that ends its gang timeout.
        what: The rest of a message that begins with the job's name.
    """

    time: float
    job: str
    ground: Ground | Step
    what: str


_NONE = Deadline(math.inf, "", Ground.HALTED, "")


class Deadlines:
    """The jobs' deadlines in time order, and the gangs whose timeout runs while they have no pod placed.

    Attributes:
        _timeout_queues: The queue of each such gang.
        _timeouts_running: How many of them each queue has.
    """

    def __init__(self) -> None:
        self._by_job: dict[str, Deadline] = {}
        self._in_order: SortedList[Deadline] = SortedList([_NONE])
        self._timeout_queues: dict[str, str] = {}
        self._timeouts_running: dict[str, int] = {}

    def is_gang_timeout_running(self, queue: str) -> bool:
        return queue in self._timeouts_running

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
            old = self._timeout_queues.pop(key, "")
            if new := _queue_if_timeout_runs(job_state) if job_state else "":
                self._timeout_queues[key] = new
            for queue, times in ((old, -1), (new, 1)):
                if queue and old != new:
                    accrue(self._timeouts_running, {queue: 1}, times)
                    changes.queues.add(queue)


def _queue_if_timeout_runs(job_state: JobState) -> str:
    oldest_pod = job_state.oldest_pod
    if oldest_pod and oldest_pod.step is Step.GATHERING and not job_state.pods.count(PodPhase.PLACED):
        return oldest_pod.reading.queue
    return ""


def _deadlines(job_state: JobState) -> Iterator[Deadline]:
    status, terms = job_state.admission_status, job_state.resolved.terms
    if (oldest_pod := job_state.oldest_pod) and oldest_pod.stage and oldest_pod.step is Step.GATHERING:
        fails = oldest_pod.reading.conduct.fails and not job_state.pods.count(PodPhase.PLACED, PodPhase.SUCCEEDED)
        ends = oldest_pod.stage.since + (oldest_pod.reading.conduct.gathers or 0)
        yield Deadline(ends, job_state.key, Step.FAILED if fails else Step.DISSOLVED, "")
    if job_state.phase is not Phase.ADMITTED or status is None:
        return
    if halt := halt_cause(job_state):
        yield Deadline(-math.inf, job_state.key, Ground.HALTED, f"was stopped: {halt.message}")
    if status.awaits_checks:
        return
    if limit := terms.time_limit:
        what = f"reached its time limit of {format_seconds(limit)}"
        yield Deadline(status.admitted_at + limit - status.spent, job_state.key, Ground.TIME_LIMIT, what)
    if terms.readiness and not status.ready and job_state.overrides.preemptible:
        fresh = status.ready_changed is None
        seconds = terms.readiness.timeout if fresh else terms.readiness.recovery
        if seconds < math.inf:
            what = f"was not ready{'' if fresh else ' again'} within {format_seconds(seconds)}"
            yield Deadline(status.readiness_clock_start + seconds, job_state.key, Ground.NOT_READY, what)
