"""One look at one job: the writes that are due for it, less those that are on their way or that somebody undoes.

Makes jobs, and the objects that mirror them, agree with what is durable. It goes by the state and not by the
decisions, so whatever a failure, a restart or another writer leaves undone is done when it is next looked at.
"""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any

from moorage.core.control.informer import Informer
from moorage.core.control.state_store import StateStore
from moorage.core.control.writes import ObjectCopy
from moorage.core.counters import plugin_failures
from moorage.core.decode.job import read_job
from moorage.core.errors import FieldError
from moorage.core.fold.jobs.building import job_info
from moorage.core.fold.jobs.desired import (
    desired_edit,
    pod_finalizer,
    pods_to_delete,
    pods_to_fail,
    pods_to_track,
    pods_to_ungate,
)
from moorage.core.fold.jobs.mutations import mark_disrupted, track, ungate
from moorage.core.framework.jobs import Companion, JobKind, JobProjector, Lookup, Phase
from moorage.core.model.job import REQUEUED
from moorage.core.model.meta import Manifest
from moorage.core.model.objects import POD
from moorage.core.model.pod import Binding
from moorage.core.model.quantity import timestamp
from moorage.core.model.stage import Step
from moorage.core.policy import Policy
from moorage.core.ports import Executor, WriteError
from moorage.core.state.cluster import CAUSE, JOB, ClusterState
from moorage.core.state.jobs import JobState, PodPhase

log = logging.getLogger(__name__)

# A write that the watch has not shown by then is looked into.
ECHO_SECONDS = 10.0
# So many of the same write in so long, with no new decision, mean that somebody undoes it.
_MOST_REPEATS = 3
_TRUCE_SECONDS = 600.0


@dataclass
class WriteExpectations:
    """What has lately been written for one job."""

    # By what was written to: what, and when. It is not sent again while the watch catches up.
    sent: dict[object, tuple[object, float]] = field(default_factory=dict)
    # By the same: what, and each time that it had to be.
    repeats: dict[object, tuple[object, deque[float]]] = field(default_factory=dict)
    failures: int = 0
    timer: asyncio.TimerHandle | None = None

    def awaits(self, target: object, what: object) -> bool:
        sent, when = self.sent.get(target, (None, 0.0))
        return sent == what and time.monotonic() < when + ECHO_SECONDS

    def is_contested(self, target: object, what: object) -> bool:
        sent, times = self.repeats.get(target, (None, deque()))
        return sent == what and len(times) == _MOST_REPEATS and time.monotonic() < times[0] + _TRUCE_SECONDS

    def count(self, target: object, what: object) -> None:
        if target not in self.repeats or self.repeats[target][0] != what:
            self.repeats[target] = (what, deque(maxlen=_MOST_REPEATS))
        self.repeats[target][1].append(time.monotonic())


class ReconcilePass:
    """One look at one job."""

    def __init__(
        self, executor: Executor, policy: Policy, state: ClusterState, job_state: JobState, file: WriteExpectations
    ) -> None:
        self._executor = executor
        self._policy = policy
        self._state = state
        self._job_state = job_state
        self._file = file
        kind, job = job_state.resolved.kind, job_state.resolved.id
        self._live = (
            ObjectCopy(executor, kind.kind, job.namespace, job.name, job_state.resolved.source.uid)
            if isinstance(kind, JobKind)
            else None
        )
        self._unconfirmed: set[object] = set()

    async def run(self) -> bool:
        """Say whether the state has yet to show some of it."""
        if self._job_state.phase is Phase.ADMITTED:
            # Its admission must be on record before it runs, or a restart would take it for a trespasser.
            if await self._sync_companions():
                await self._edit_job()
        else:
            await self._edit_job()
            await self._track_pods()
            await self._fail_pods()
            await self._sync_companions()
        self._file.sent = {target: each for target, each in self._file.sent.items() if target in self._unconfirmed}
        return bool(self._unconfirmed)

    def _is_due(self, target: object, what: object, since: object = None) -> bool:
        """A write is due again at once if `since` has changed, as the watch then has not merely fallen behind."""
        self._unconfirmed.add(target)
        return not (self._file.awaits(target, (what, since)) or self._file.is_contested(target, what))

    def _done(self, target: object, what: object, since: object = None, *, rival: str = "") -> None:
        self._file.sent[target] = ((what, since), time.monotonic())
        self._file.count(target, what)
        if self._file.is_contested(target, what):
            message = f"{rival or 'somebody'} keeps undoing moorage's writes to {target}, which now pause"
            log.warning("a write keeps being reverted", extra={"job": self._job_state.key, "detail": message})
            announce(self._executor, self._job_state, "Warning", "Reverted", message)

    async def _edit_job(self) -> None:
        job_state, state, terms = self._job_state, self._state, self._job_state.resolved.terms
        if self._live and (edit := desired_edit(job_state)):
            target, seen = f"{job_state.resolved.id.kind} {job_state.resolved.id.name}", job_state.resolved.source
            what = (
                edit.reason,
                job_state.admission_status.since if job_state.admission_status else seen.annotations.get(REQUEUED),
            )
            is_due = self._is_due(target, what, seen)
            if is_due and job_state.phase is Phase.STOPPING:
                await mark_pods(self._executor, job_state, state, edit.message)
            if is_due and await self._live.edit(edit.change):
                announce(self._executor, job_state, "Normal", edit.reason, edit.message)
                self._done(target, what, seen, rival=self._live.last_writer)
        for pod, grant in pods_to_ungate(job_state, state):
            if self._is_due(pod.uid, "released"):
                live = ObjectCopy(self._executor, POD, pod.namespace, pod.name, pod.uid)
                await live.edit(partial(ungate, gate=terms.gate, grant=grant, marks=terms.marks))
                self._file.sent[pod.uid] = (("released", None), time.monotonic())
        for pod in pods_to_delete(job_state, state):
            if self._is_due(pod.uid, "deleted"):
                await self._executor.write("delete", POD, pod.namespace, pod.name, {"preconditions": {"uid": pod.uid}})
                self._file.sent[pod.uid] = (("deleted", None), time.monotonic())
                if job_state.admission_status and (stop := job_state.admission_status.stop):
                    self._executor.evicted(Binding(pod.key, pod.uid, pod.node), stop.ground, stop.message)

    async def _track_pods(self) -> None:
        for pod in pods_to_track(self._job_state, self._state):
            # The live pod says whether it is still due, so this is safe to repeat.
            live = ObjectCopy(self._executor, POD, pod.namespace, pod.name, pod.uid)
            await live.edit(partial(track, finalizer=pod_finalizer(pod, self._policy)))

    async def _fail_pods(self) -> None:
        for pod, cause in pods_to_fail(self._job_state, self._state):
            if self._is_due(pod.uid, "failed"):
                status = {"phase": "Failed", "reason": cause.reason, "message": cause.message}
                body = {"metadata": {"uid": pod.uid}, "status": status}
                await self._executor.write("merge", POD, pod.namespace, pod.name, body, status=True)
                self._file.sent[pod.uid] = (("failed", None), time.monotonic())

    async def _sync_companions(self) -> bool:
        """Say whether all is written."""
        if not (self._job_state.resolved.terms.queue or self._job_state.resolved.terms.delegate):
            return True
        if (obstacle := self._job_state.resolved.terms.obstacle) and not self._job_state.resolved.job.roles:
            # There is nothing to mirror, and so nowhere else to say why.
            if self._file.repeats.get("the job", [None])[0] != obstacle:
                announce(self._executor, self._job_state, "Warning", obstacle.reason, obstacle.message)
                self._file.count("the job", obstacle)
            return True
        info, lookup = job_info(self._job_state, self._state), Lookup(self._state.objects)
        companions = []
        for plugin, projector in self._policy.projectors:
            try:
                if isinstance(projector, JobProjector) and (companion := projector.project(info, lookup)):
                    companions.append(companion)
            except Exception:
                plugin_failures[plugin] += 1
                raise
        return all([await self._write(companion) for companion in companions])

    async def _write(self, companion: Companion) -> bool:
        address, title = (
            (companion.kind, self._job_state.resolved.id.namespace, companion.name),
            f"{companion.kind.name} {companion.name}",
        )
        if companion.body is not None and self._is_due(title, what := (companion.exists, companion.stamp)):
            body = companion.body
            if callable(body):
                if (templates := await self._templates()) is None:
                    return False
                body = body(templates)
            await self._executor.write("merge" if companion.exists else "create", *address, body)
            self._done(title, what)
            self._file.sent.pop(f"the status of {title}", None)
        if companion.status is not None and self._is_due(target := f"the status of {title}", companion.status):
            await self._executor.write("status", *address, companion.status)
            self._done(target, companion.status)
        return companion.final

    async def _templates(self) -> Mapping[str, Manifest] | None:
        """Return None if the job has gone."""
        kind, job = self._job_state.resolved.kind, self._job_state.resolved.id
        if self._live and isinstance(kind, JobKind):
            reader, live = kind, self._live
            if kind.child_kind:
                reader, live = (
                    self._policy.job_kinds[kind.child_kind.id],
                    ObjectCopy(self._executor, kind.child_kind, job.namespace, job.name),
                )
            manifest = await live.read()
            return {role.name: role.template for role in read_job(reader, manifest).roles} if manifest else None
        templates: dict[str, Any] = {}
        for key, job_pod in sorted(self._job_state.pods.by_key.items()):
            if job_pod.role not in templates and (
                pod := await self._executor.read(POD, job.namespace, self._state.pods[key].name)
            ):
                templates[job_pod.role] = pod
        return templates if all(role.name in templates for role in self._job_state.resolved.job.roles) else None


async def mark_pods(executor: Executor, job_state: JobState, state: ClusterState, message: str) -> None:
    """Give a job's running pods the condition DisruptionTarget, if its suspend would fail it otherwise."""
    if not job_state.resolved.job.needs_disruption_target or job_state.resolved.job.suspended:
        return
    change = partial(mark_disrupted, message=f"moorage: {message}", time=timestamp(state.time, "seconds"))
    for pod in map(state.pods.__getitem__, sorted(job_state.pods.by_key)):
        if pod.node and not pod.finished:
            await ObjectCopy(executor, POD, pod.namespace, pod.name, pod.uid).edit(change)


def announce(executor: Executor, job_state: JobState, severity: str, reason: str, message: str) -> None:
    source = job_state.resolved.source
    executor.announce(source.owners[0], source.namespace, severity, reason, message)


_WORKERS = 32
# Changes gather for longer while it is busy anyway, so that the echoes of one job's writes cost one look.
_GATHER_SECONDS, _BUSY_GATHER_SECONDS = 0.01, 0.1
_BEHIND_AT = 128
_LONGEST_RETRY_SECONDS = 60.0
_FAILURES_TO_ANNOUNCE = 3


class JobReconciler:
    def __init__(self, policy: Policy, state_store: StateStore, informer: Informer, executor: Executor) -> None:
        self._policy = policy
        self._state_store = state_store
        self._informer = informer
        self._executor = executor
        self._durable = ClusterState()
        self._files: dict[str, WriteExpectations] = {}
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
        stirred, seen = self._state_store.listen(), ClusterState()
        async with self._tasks:
            self._running = True
            try:
                while True:
                    await stirred.wait()
                    await asyncio.sleep(_BUSY_GATHER_SECONDS if self._workers == _WORKERS else _GATHER_SECONDS)
                    stirred.clear()
                    if self._informer.unsynced:
                        stirred.set()
                        await asyncio.sleep(_BUSY_GATHER_SECONDS)
                    elif (state := self._state_store.state).jobs or seen.jobs:
                        changed, seen = list(self._changed(seen, state)), state
                        if changed:
                            self._state_store.when_durable(partial(self._take_up, changed, state))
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
        file, job_state = self._files.setdefault(key, WriteExpectations()), self._durable.jobs.get(key)
        if file.timer:
            file.timer.cancel()
        again: float | None = None
        try:
            if job_state and await ReconcilePass(self._executor, self._policy, self._durable, job_state, file).run():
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
    return bool(gated or job_state.phase is Phase.STOPPING or job_state.pods.any_untracked or desired_edit(job_state))


def _needs_care(job_state: JobState) -> bool:
    terms, failed = job_state.resolved.terms, job_state.oldest_pod and job_state.oldest_pod.step is Step.FAILED
    return bool(terms.queue or terms.delegate or failed or job_state.pods.any_untracked or desired_edit(job_state))
