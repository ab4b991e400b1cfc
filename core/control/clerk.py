"""Makes jobs, and the objects that mirror them, agree with what is durable. It goes by the state and not by the
decisions, so whatever a failure, a restart or another writer leaves undone is done when it is next looked at."""

import asyncio
import logging
import math
from collections.abc import Iterable
from functools import partial
from itertools import chain

from moorage.core.control.errand import ECHO_SECONDS, Errand, File, announce
from moorage.core.control.mirror import Mirror
from moorage.core.control.recorder import Recorder
from moorage.core.errors import FieldError
from moorage.core.fold.jobs.crew import PodPhase
from moorage.core.fold.jobs.dossier import JobState
from moorage.core.fold.jobs.edits import due_edit
from moorage.core.framework.jobs import Phase
from moorage.core.model.stage import Step
from moorage.core.policy import Policy
from moorage.core.ports import Executor, WriteError
from moorage.core.state.cluster import CAUSE, JOB, ClusterState

log = logging.getLogger(__name__)

_WORKERS = 32
# Changes gather for longer while it is busy anyway, so that the echoes of one job's writes cost one look.
_GATHER_SECONDS, _BUSY_GATHER_SECONDS = 0.01, 0.1
_BEHIND_AT = 128
_LONGEST_RETRY_SECONDS = 60.0
_FAILURES_TO_ANNOUNCE = 3


class Clerk:
    def __init__(self, policy: Policy, recorder: Recorder, mirror: Mirror, executor: Executor) -> None:
        self._policy = policy
        self._recorder = recorder
        self._mirror = mirror
        self._executor = executor
        self._durable = ClusterState()
        self._files: dict[str, File] = {}
        # Each in order. What is to start or stop must not wait while a long backlog is mirrored.
        self._urgent: dict[str, None] = {}
        self._routine: dict[str, None] = {}
        # A job is never worked on twice at once.
        self._busy: set[str] = set()
        self._tasks = asyncio.TaskGroup()
        self._workers = 0
        self._running = False

    @property
    def behind(self) -> bool:
        """Whether decisions are made faster than they can be carried out."""
        return len(self._urgent) > _BEHIND_AT

    async def run(self) -> None:
        stirred, seen = self._recorder.listen(), ClusterState()
        async with self._tasks:
            self._running = True
            try:
                while True:
                    await stirred.wait()
                    await asyncio.sleep(_BUSY_GATHER_SECONDS if self._workers == _WORKERS else _GATHER_SECONDS)
                    stirred.clear()
                    if self._mirror.lagging:
                        stirred.set()
                        await asyncio.sleep(_BUSY_GATHER_SECONDS)
                    elif (state := self._recorder.state).jobs or seen.jobs:
                        changed, seen = list(self._changed(seen, state)), state
                        if changed:
                            self._recorder.when_durable(partial(self._take_up, changed, state))
            finally:
                self._running = False

    def _changed(self, seen: ClusterState, state: ClusterState) -> Iterable[str]:
        changes = state.change_log.since(seen.change_log) if seen.jobs else None
        if changes is None:
            keys = {*state.jobs, *self._files}
        else:
            told = (state.members.get(key) for kind, key in changes if kind == CAUSE)
            keys = {key for kind, key in changes if kind == JOB} | {member.job for member in told if member}
        wanted = sorted(filter(_needs_care, filter(None, map(state.jobs.get, keys))), key=_urgency)
        return dict.fromkeys([*(job_state.key for job_state in wanted), *(keys & self._files.keys())])

    def _take_up(self, jobs: Iterable[str], state: ClusterState | None = None) -> None:
        self._durable = state or self._durable
        for key in jobs:
            if (job_state := self._durable.jobs.get(key)) and _is_urgent(job_state):
                self._routine.pop(key, None)
                self._urgent[key] = None
            elif key not in self._urgent:
                self._routine[key] = None
        for _ in range(min(len(self._urgent) + len(self._routine), _WORKERS - self._workers) if self._running else 0):
            self._workers += 1
            self._tasks.create_task(self._work())

    async def _work(self) -> None:
        while key := next((key for key in chain(self._urgent, self._routine) if key not in self._busy), None):
            del (self._urgent if key in self._urgent else self._routine)[key]
            self._busy.add(key)
            await self._attend(key)
            self._busy.remove(key)
        self._workers -= 1

    async def _attend(self, key: str) -> None:
        file, job_state = self._files.setdefault(key, File()), self._durable.jobs.get(key)
        if file.timer:
            file.timer.cancel()
        again: float | None = None
        try:
            if job_state and await Errand(self._executor, self._policy, self._durable, job_state, file).run():
                again = ECHO_SECONDS
            file.failures = 0
        except Exception as error:
            again, file.failures = min(2.0 ** min(file.failures, 8) / 4, _LONGEST_RETRY_SECONDS), file.failures + 1
            expected = isinstance(error, WriteError | FieldError)
            log.warning("cannot update a job", exc_info=not expected, extra={"job": key, "error": str(error)})
            if job_state and file.failures == _FAILURES_TO_ANNOUNCE:
                announce(self._executor, job_state, "Warning", "WriteFailed", f"moorage cannot update it: {error}")
        if again is not None:
            file.timer = asyncio.get_running_loop().call_later(again, self._take_up, [key])
        elif job_state is None or not file.repeats:
            del self._files[key]


def _urgency(job_state: JobState) -> tuple[bool, float, str]:
    """What gives quota back goes before what takes it, and that before what only waits."""
    since = (
        job_state.admission_status.since
        if job_state.admission_status and job_state.phase is Phase.ADMITTED
        else math.inf
    )
    return job_state.phase is not Phase.STOPPING, since, job_state.key


def _is_urgent(job_state: JobState) -> bool:
    gated = job_state.phase is Phase.ADMITTED and job_state.pods.count(PodPhase.GATED)
    return bool(gated or job_state.phase is Phase.STOPPING or job_state.pods.any_untracked or due_edit(job_state))


def _needs_care(job_state: JobState) -> bool:
    terms, failed = job_state.resolved.terms, job_state.lead and job_state.lead.step is Step.FAILED
    return bool(terms.queue or terms.delegate or failed or job_state.pods.any_untracked or due_edit(job_state))
