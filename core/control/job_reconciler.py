"""The job reconciler: it suspends and resumes jobs, lifts scheduling gates, and writes companions such as Workloads.

It is level-triggered. It compares the durable state with the cluster and does not act on decisions, so whatever a
failure, a restart or another writer leaves undone is done in the next pass.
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

from moorage.core.control.informer import Informer
from moorage.core.control.reporting import post_job_event
from moorage.core.control.state_store import StateStore
from moorage.core.control.writes import ObjectCopy, send, update
from moorage.core.counters import plugin_failures
from moorage.core.decode.job import read_job
from moorage.core.errors import FieldError
from moorage.core.events import Deferred
from moorage.core.fold.jobs.admission import WRITE_FAILED, has_yet_to_start, requeue_backoff
from moorage.core.fold.jobs.building import job_info
from moorage.core.fold.jobs.desired import (
    MISDIRECTED,
    EditAction,
    placeholder_to_adopt,
    pod_finalizer,
    pods_to_delete,
    pods_to_fail,
    pods_to_replace,
    pods_to_track,
    pods_to_ungate,
)
from moorage.core.fold.jobs.evictions import evictions_to_note, note_evictions
from moorage.core.fold.jobs.mutations import mark_disrupted, revise_spec, revise_status, track, ungate, untrack
from moorage.core.fold.jobs.restarts import STRANDED, may_restart, note_restarts, restarts_to_note, stranded_pods
from moorage.core.fold.jobs.timed_out import due_edit, is_about_to_fail, pods_stop_by
from moorage.core.framework.jobs import Companion, JobKind, JobProjector, Lookup, Phase
from moorage.core.model.admission import Grant
from moorage.core.model.job import REQUEUED
from moorage.core.model.meta import Manifest
from moorage.core.model.objects import POD
from moorage.core.model.pod import Binding, Cause, Pod
from moorage.core.model.quantity import timestamp
from moorage.core.model.stage import Step
from moorage.core.policy import Policy
from moorage.core.ports import Executor, ObjectRef, ObjectWrite, WriteError
from moorage.core.state.cluster import CAUSE, JOB, ClusterState
from moorage.core.state.jobs import JobState, PodPhase

log = logging.getLogger(__name__)

_WORKERS = 32
# Changes gather for longer while all workers are busy anyway, so that the echoes of one job's writes cost one pass.
_GATHER_SECONDS, _BUSY_GATHER_SECONDS = 0.01, 0.1
_BEHIND_AT = 128
_LONGEST_RETRY_SECONDS = 60.0
_FAILURES_BEFORE_EVENT = 3
# An admission is given up after so many failures: within two seconds if it is refused, or else after three minutes.
_MOST_REFUSALS, _MOST_FAILURES = 4, 11
_LONGEST_MESSAGE = 1024
# A write that the watch has not shown by then is sent again.
_ECHO_SECONDS = 10.0
# How long an operator has to fail a job whose deadline has passed.
_FAILING_SECONDS = 15.0
# So many of the same write in so long, with no new decision, mean that somebody reverts it.
_MOST_REPEATS, _REPEAT_WINDOW_SECONDS = 3, 600.0


@dataclass
class WriteExpectations:
    """One job's recent writes, and its retry backoff.

    Writes are by target, such as the job, a pod or a companion's status, and `what` tells one from another. `sent` has
    those that the watch has yet to show, with their times, so that they are not sent twice. `repeats` has the times at
    which the same write was needed, so that we stop fighting a writer that reverts it. `granted` has what each pod
    is being ungated with, so that its place is not given to another before the watch shows that.
    """

    sent: dict[object, tuple[object, float]] = field(default_factory=dict)
    repeats: dict[object, tuple[object, deque[float]]] = field(default_factory=dict)
    granted: dict[str, Grant] = field(default_factory=dict)
    failures: int = 0
    # When a job that has been given its deadline is suspended after all.
    fails_by: float = 0.0
    timer: asyncio.TimerHandle | None = None

    def expect(self, target: object, what: object, seen: object = None) -> None:
        self.sent[target] = ((what, seen), time.monotonic())

    def is_expected(self, target: object, what: object, seen: object) -> bool:
        sent, when = self.sent.get(target, (None, 0.0))
        return sent == (what, seen) and time.monotonic() < when + _ECHO_SECONDS

    def is_contested(self, target: object, what: object) -> bool:
        sent, times = self.repeats.get(target, (None, deque()))
        return sent == what and len(times) == _MOST_REPEATS and time.monotonic() < times[0] + _REPEAT_WINDOW_SECONDS

    def count(self, target: object, what: object) -> None:
        if target not in self.repeats or self.repeats[target][0] != what:
            self.repeats[target] = (what, deque(maxlen=_MOST_REPEATS))
        self.repeats[target][1].append(time.monotonic())


class JobReconciler:
    """A work queue of changed jobs, and the workers that run a `ReconcilePass` on each.

    Workers see only durable state, and no job is worked on twice at once. Jobs that must start or stop are `_urgent`,
    so that they do not wait while the companions of a long backlog are written. The dicts are ordered sets.
    """

    def __init__(self, policy: Policy, store: StateStore, informer: Informer, executor: Executor) -> None:
        self._policy = policy
        self._store = store
        self._informer = informer
        self._executor = executor
        self._durable = ClusterState()
        self._expectations: dict[str, WriteExpectations] = {}
        self._urgent: dict[str, None] = {}
        self._routine: dict[str, None] = {}
        self._busy: set[str] = set()
        self._tasks = asyncio.TaskGroup()
        self._workers = 0
        self._running = False

    @property
    def behind(self) -> bool:
        """Whether decisions are made faster than they can be carried out."""
        return len(self._urgent) > _BEHIND_AT

    async def run(self) -> None:
        """Enqueue the jobs that change, once the change is durable, until cancelled."""
        wakeup, seen = self._store.jobs_changed, ClusterState()
        wakeup.set()
        async with self._tasks:
            self._running = True
            try:
                while True:
                    await wakeup.wait()
                    await asyncio.sleep(_BUSY_GATHER_SECONDS if self._workers == _WORKERS else _GATHER_SECONDS)
                    wakeup.clear()
                    if self._informer.unsynced:
                        wakeup.set()
                        await asyncio.sleep(_BUSY_GATHER_SECONDS)
                    elif (state := self._store.state).jobs or seen.jobs:
                        changed, seen = self._changed_jobs(seen, state), state
                        if changed:
                            self._store.when_durable(partial(self._enqueue, changed, state))
            finally:
                self._running = False

    def _changed_jobs(self, seen: ClusterState, state: ClusterState) -> list[str]:
        """List the jobs that changed between two states and may need a write, the most urgent first."""
        changes = state.change_log.since(seen.change_log) if seen.jobs else None
        if changes is None:
            keys = {*state.jobs, *self._expectations}
        else:
            waiting = (state.members.get(key) for kind, key in changes if kind == CAUSE)
            keys = {key for kind, key in changes if kind == JOB} | {member.job for member in waiting if member}
        # What is to be said of a job's growth is written with that job.
        keys = {state.jobs[key].resolved.id.of_whole.key if key in state.jobs else key for key in keys}
        jobs = sorted((job for key in keys if (job := state.jobs.get(key)) and _may_need_writes(job)), key=_urgency)
        return list(dict.fromkeys([*(job.key for job in jobs), *(keys & self._expectations.keys())]))

    def _enqueue(self, keys: Iterable[str], state: ClusterState | None = None) -> None:
        self._durable = state or self._durable
        for key in keys:
            if (job := self._durable.jobs.get(key)) and _is_urgent(job):
                self._routine.pop(key, None)
                self._urgent[key] = None
            else:
                # Once the watch shows that a job has started, checking its writes can wait for the others' starts.
                self._urgent.pop(key, None)
                self._routine[key] = None
        if self._running:
            for _ in range(min(len(self._urgent) + len(self._routine), _WORKERS - self._workers)):
                self._workers += 1
                self._tasks.create_task(self._work())

    async def _work(self) -> None:
        while key := next((key for key in chain(self._urgent, self._routine) if key not in self._busy), None):
            del (self._urgent if key in self._urgent else self._routine)[key]
            self._busy.add(key)
            await self._reconcile(key)
            self._busy.remove(key)
        self._workers -= 1

    async def _reconcile(self, key: str) -> None:
        """Run one pass. Requeue the job with backoff if that fails, or to check that the watch shows its writes."""
        expectations, job = self._expectations.setdefault(key, WriteExpectations()), self._durable.jobs.get(key)
        if expectations.timer:
            expectations.timer.cancel()
        requeue_after: float | None = None
        try:
            if job:
                one_pass = ReconcilePass(self._executor, self._policy, self._durable, job, expectations)
                requeue_after = await one_pass.run(self._store.now())
            expectations.failures = 0
        except Exception as error:
            requeue_after = min(2.0 ** min(expectations.failures, 8) / 4, _LONGEST_RETRY_SECONDS)
            expectations.failures += 1
            is_bug = not isinstance(error, WriteError | FieldError)
            log.warning("cannot update a job", exc_info=is_bug, extra={"job": key, "error": str(error)})
            if job and expectations.failures == _FAILURES_BEFORE_EVENT:
                post_job_event(self._executor, job, "Warning", WRITE_FAILED, f"moorage cannot update it: {error}")
            refused = isinstance(error, FieldError) or (isinstance(error, WriteError) and error.refused)
            if job and expectations.failures >= (_MOST_REFUSALS if refused else _MOST_FAILURES):
                self._give_up_admission(job, error)
        if requeue_after is not None:
            expectations.timer = asyncio.get_running_loop().call_later(requeue_after, self._enqueue, [key])
        elif job is None or not expectations.repeats:
            del self._expectations[key]

    def _give_up_admission(self, job: JobState, error: Exception) -> None:
        """Free the quota of a job that cannot be started, since the jobs behind it would wait for ever."""
        status, current = job.admission_status, self._store.state.jobs.get(job.key)
        if status and current and current.admission_status == status and has_yet_to_start(current):
            message = f"its admission could not be written: {error}"[:_LONGEST_MESSAGE]
            self._store.record(Deferred(job.key, requeue_backoff(status), unwritten=message))


def _urgency(job: JobState) -> tuple[bool, float, str]:
    """A sort key: jobs that give quota back, then those that take it, oldest admission first, then the rest."""
    since = job.admission_status.since if job.admission_status and job.phase is Phase.ADMITTED else math.inf
    return job.phase is not Phase.STOPPING, since, job.key


def _is_urgent(job: JobState) -> bool:
    gated = job.phase is Phase.ADMITTED and job.pods.count(PodPhase.GATED)
    moves_quota = job.phase is Phase.STOPPING or job.resolved.terms.adopts
    return bool(gated or moves_quota or job.pods.any_untracked or job.pods.any_lost or due_edit(job))


def _may_need_writes(job: JobState) -> bool:
    terms, failed = job.resolved.terms, job.oldest_pod and job.oldest_pod.step is Step.FAILED
    of_pods = failed or job.pods.any_untracked or job.pods.any_lost or may_restart(job)
    return bool(terms.queue or terms.delegate or of_pods or due_edit(job))


class ReconcilePass:
    """One pass over one job: it makes the writes that are due, but for those already on their way or being reverted.

    `fold.jobs.desired` says what is due. A job that consists only of pods has no object, and so no `_copy`.
    """

    def __init__(
        self, executor: Executor, policy: Policy, state: ClusterState, job: JobState, expectations: WriteExpectations
    ) -> None:
        self._executor = executor
        self._policy = policy
        self._state = state
        self._job = job
        self._expectations = expectations
        self._copy = ObjectCopy(executor, job_ref(job)) if isinstance(job.resolved.kind, JobKind) else None
        self._unconfirmed: set[object] = set()
        self._now, self._next_due = 0.0, math.inf

    async def run(self, now: float) -> float | None:
        """Return the seconds until another pass, if the state has yet to show a write or one is due only later."""
        self._now = now
        await self._note_evictions()
        if may_restart(self._job):
            await self._follow_restarts()
        if self._job.phase is not Phase.ADMITTED:
            if (until := self._left_alone_until()) > now:
                self._next_due = until
            else:
                await self._edit_job()
                await self._release_or_delete_pods()
            await self._track_or_fail_pods()
            await self._adopt_placeholder()
            await self._write_companions()
        # The admission must be in the cluster before the job runs, or a restart would find it running unadmitted.
        elif await self._write_companions():
            await self._edit_job()
            await self._replace_pods()
            await self._release_or_delete_pods()
        sent = self._expectations.sent
        self._expectations.sent = {target: sent[target] for target in sent if target in self._unconfirmed}
        pause = min(self._next_due - now, _ECHO_SECONDS if self._unconfirmed else math.inf)
        return pause if pause < math.inf else None

    def _left_alone_until(self) -> float:
        """Return until when a job that has timed out is not suspended, so that its pods stay and it can fail."""
        if not is_about_to_fail(self._job):
            return pods_stop_by(self._job, self._state, self._policy)
        self._expectations.fails_by = self._expectations.fails_by or self._now + _FAILING_SECONDS
        return self._expectations.fails_by

    def _should_send(self, target: object, what: object, seen: object = None) -> bool:
        """Note that the state lacks this write, and say whether to send it now.

        `seen` is the object as the watch shows it. If that has changed since the write, the watch is not merely behind.
        """
        self._unconfirmed.add(target)
        return not (self._expectations.is_expected(target, what, seen) or self._expectations.is_contested(target, what))

    def _note_sent(self, target: object, what: object, seen: object = None, *, rival: str = "") -> None:
        """Expect a write that others could revert, and warn if they keep doing so."""
        self._expectations.expect(target, what, seen)
        self._expectations.count(target, what)
        if self._expectations.is_contested(target, what):
            message = f"{rival or 'somebody'} keeps undoing moorage's writes to {target}, which now pause"
            log.warning("a write keeps being reverted", extra={"job": self._job.key, "detail": message})
            post_job_event(self._executor, self._job, "Warning", "Reverted", message)

    async def _edit_job(self) -> None:
        """Suspend, resume or otherwise edit the job's own object."""
        job, copy = self._job, self._copy
        if not (copy and (edit := due_edit(job))):
            return
        target, seen = f"{job.resolved.id.kind} {job.resolved.id.name}", job.resolved.source
        what = (edit.reason, job.admission_status.since if job.admission_status else seen.annotations.get(REQUEUED))
        if edit.action is EditAction.ANNOTATE:
            what = (edit.reason, edit.message)
        if self._should_send(target, what, seen):
            if job.phase is Phase.STOPPING:
                await mark_pods_disrupted(self._executor, job, self._state, edit.message)
            if await send(self._executor, ObjectWrite("update", copy.target, change=edit.change), copy):
                post_job_event(self._executor, job, "Normal", edit.reason, edit.message)
                self._note_sent(target, what, seen, rival=copy.last_writer)

    async def _release_or_delete_pods(self) -> None:
        """For a job whose pods wait behind a scheduling gate: lift that to start them, and delete them to stop them."""
        job, terms = self._job, self._job.resolved.terms
        due = list(pods_to_ungate(job, self._state, self._expectations.granted))
        self._expectations.granted = {pod.uid: grant for pod, grant in due}
        for pod, grant in due:
            if self._should_send(pod.uid, "released"):
                change = partial(ungate, gates=terms.gates, grant=grant, marks=terms.marks)
                await update(self._executor, POD, pod, change)
                self._expectations.expect(pod.uid, "released")
        if job.pods.count(PodPhase.GATED) > len(due) and any(each.topology for each in job.overrides.grants.values()):
            # A pod's node may be closed for only a moment, which changes nothing in the job. So look again.
            self._unconfirmed.add("gates")
        for pod in pods_to_delete(job, self._state):
            if self._should_send(pod.uid, "deleted"):
                await send(self._executor, ObjectWrite("delete", ObjectRef.of(POD, pod)))
                self._expectations.expect(pod.uid, "deleted")
                if job.admission_status and (stop := job.admission_status.stop):
                    self._executor.report_evicted(Binding(pod.key, pod.uid, pod.node), stop.ground, stop.message)

    async def _replace_pods(self) -> None:
        """Delete the pods that can never be bound, so that their operator creates others and counts no failure."""
        for pod in pods_to_replace(self._job, self._state):
            if self._should_send(pod.uid, "deleted"):
                await update(self._executor, POD, pod, partial(untrack, finalizer=pod_finalizer(pod, self._policy)))
                await send(self._executor, ObjectWrite("delete", ObjectRef.of(POD, pod)))
                self._expectations.expect(pod.uid, "deleted")
                message = f"pod {pod.name} was deleted: {MISDIRECTED.message}"
                post_job_event(self._executor, self._job, "Warning", MISDIRECTED.reason, message)

    async def _track_or_fail_pods(self) -> None:
        """Give pods back the finalizer that a failed eviction took, and fail those of a gang that has timed out."""
        for pod in pods_to_track(self._job, self._state):
            # The pod as it is read says whether this is still due, so it is safe to repeat.
            await update(self._executor, POD, pod, partial(track, finalizer=pod_finalizer(pod, self._policy)))
        for pod, cause in pods_to_fail(self._job, self._state):
            await self._fail_pod(pod, cause)

    async def _fail_pod(self, pod: Pod, cause: Cause) -> None:
        if self._should_send(pod.uid, "failed"):
            status = {"phase": "Failed", "reason": cause.reason, "message": cause.message}
            await send(self._executor, ObjectWrite("merge", ObjectRef.of(POD, pod), status, status=True))
            self._expectations.expect(pod.uid, "failed")

    async def _follow_restarts(self) -> None:
        """Count the runs that were interrupted, and fail the pods that have come again in vain."""
        counts, asked = restarts_to_note(self._job, self._state)
        if counts and (copy := self._copy) and self._should_send("restarts", counts):
            job, asked_at = self._job.resolved.job, self._now if asked else None
            change = partial(note_restarts, job=job, counts=counts, asked_at=asked_at)
            await send(self._executor, ObjectWrite("update", copy.target, change=change), copy)
            self._expectations.expect("restarts", counts)
        for pod in stranded_pods(self._job, self._state):
            await self._fail_pod(pod, STRANDED)

    async def _note_evictions(self) -> None:
        due = evictions_to_note(self._job, self._state)
        if due and (copy := self._copy) and self._should_send("evictions", set(due)):
            change = partial(note_evictions, due=due)
            await send(self._executor, ObjectWrite("update", copy.target, change=change), copy)
            self._expectations.expect("evictions", set(due))

    async def _adopt_placeholder(self) -> None:
        if due := placeholder_to_adopt(self._job, self._state):
            found, change = due
            if self._should_send(found.uid, "adopted"):
                await update(self._executor, self._policy.kinds[found.kind], found, change)
                self._expectations.expect(found.uid, "adopted")

    async def _write_companions(self) -> bool:
        """Write the objects that stand for the job, such as Kueue's Workload. Say whether they are complete."""
        terms = self._job.resolved.terms
        if not (terms.queue or terms.delegate):
            return True
        if (obstacle := terms.obstacle) and not self._job.resolved.job.roles:
            # With no pod sets it gets no companion, so only an Event can say what is wrong.
            if self._expectations.repeats.get("the job", [None])[0] != obstacle:
                post_job_event(self._executor, self._job, "Warning", obstacle.reason, obstacle.message)
                self._expectations.count("the job", obstacle)
            return True
        info, lookup = job_info(self._job, self._state), Lookup(self._state.objects)
        companions = []
        for plugin, projector in self._policy.projectors:
            try:
                if isinstance(projector, JobProjector) and (companion := projector.project(info, lookup)):
                    companions += [companion, *companion.related]
            except Exception:
                plugin_failures[plugin] += 1
                raise
        return all([await self._write_companion(companion) for companion in companions])

    async def _write_companion(self, companion: Companion) -> bool:
        if companion.not_before > self._now:
            self._next_due = min(self._next_due, companion.not_before)
            return companion.final
        ref = self._ref_of(companion)
        title, body, status = f"{companion.kind.name} {companion.name}", companion.body, companion.status
        if companion.delete and self._should_send(title, deletion := ("deleted", companion.stamp)):
            for each in (*companion.attachments, companion):
                await send(self._executor, ObjectWrite("delete", self._ref_of(each)))
            self._expectations.expect(title, deletion)
        if body is not None and self._should_send(title, what := (companion.exists, companion.stamp)):
            templates = await self._pod_templates() if callable(body) or companion.attachments else {}
            if templates is None:
                return False
            for each in () if companion.exists else companion.attachments:
                await self._create_anew(each, templates)
            body = body(templates) if callable(body) else body
            await send(self._executor, ObjectWrite("merge" if companion.exists else "create", ref, body))
            self._note_sent(title, what)
            self._expectations.sent.pop(f"the status of {title}", None)
        if companion.revise_spec and self._should_send(target := f"the spec of {title}", companion.stamp):
            change = partial(revise_spec, revise=companion.revise_spec)
            await send(self._executor, ObjectWrite("update", ref, change=change))
            self._note_sent(target, companion.stamp)
        if status is not None and self._should_send(target := f"the status of {title}", status):
            write = ObjectWrite("merge", ref, status, status=True, overwrite="all")
            if companion.revise:
                write = ObjectWrite("update", ref, change=partial(revise_status, revise=companion.revise))
            await send(self._executor, write)
            self._note_sent(target, status)
        return companion.final

    def _ref_of(self, companion: Companion) -> ObjectRef:
        return ObjectRef(companion.kind, self._job.resolved.id.namespace, companion.name)

    async def _create_anew(self, attachment: Companion, templates: Mapping[str, Manifest]) -> None:
        """An object that has its name already may be left from an earlier admission, or be a tenant's own."""
        if body := attachment.body(templates) if callable(attachment.body) else attachment.body:
            await send(self._executor, ObjectWrite("delete", self._ref_of(attachment)))
            await send(self._executor, ObjectWrite("create", self._ref_of(attachment), body))

    async def _pod_templates(self) -> Mapping[str, Manifest] | None:
        """Read each role's pod template, or one of its pods, as the state has neither. Return None if one is gone."""
        kind, job_id = self._job.resolved.kind, self._job.resolved.id
        if (copy := self._copy) and isinstance(kind, JobKind):
            if child := kind.child_kind:
                kind = self._policy.job_kinds[child.id]
                copy = ObjectCopy(self._executor, ObjectRef(child, job_id.namespace, job_id.name))
            manifest = await copy.read()
            return {role.name: role.template for role in read_job(kind, manifest).roles} if manifest else None
        templates: dict[str, Manifest] = {}
        for key, job_pod in sorted(self._job.pods.by_key.items()):
            ref = ObjectRef.of(POD, self._state.pods[key])
            if job_pod.role not in templates and (pod := await self._executor.read(ref)):
                templates[job_pod.role] = pod
        return templates if all(role.name in templates for role in self._job.resolved.job.roles) else None


def job_ref(job: JobState) -> ObjectRef:
    """Return the address of a job's own object. It must have one."""
    kind, job_id = job.resolved.kind, job.resolved.id
    assert isinstance(kind, JobKind)
    return ObjectRef(kind.kind, job_id.namespace, job_id.name, job.resolved.source.uid)


async def mark_pods_disrupted(executor: Executor, job: JobState, state: ClusterState, message: str) -> None:
    """Give a job's running pods the condition DisruptionTarget, if suspending it would otherwise fail it."""
    if not job.resolved.job.needs_disruption_target or job.resolved.job.suspended:
        return
    change = partial(mark_disrupted, message=f"moorage: {message}", time=timestamp(state.time, "seconds"))
    for pod in (state.pods[key] for key in sorted(job.pods.by_key)):
        if pod.node and not pod.finished:
            await update(executor, POD, pod, change)
