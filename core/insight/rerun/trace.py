"""A workload trace, and its extraction from a log.

A trace is what would have happened under any policy: the log without the effects of its decisions.
"""

from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from msgspec.structs import replace

from moorage.core import events
from moorage.core.events import Admit, AnyObject, Bind, BindFailed, Deleted, Evict, EvictFailed, Observed, Record
from moorage.core.framework.jobs import JobKind, Phase
from moorage.core.model.admission import Ground
from moorage.core.model.gpus import RESERVATIONS
from moorage.core.model.job import ENDED, REQUEUED, UNDO, Role
from moorage.core.model.objects import POD, Object
from moorage.core.model.pod import Pod
from moorage.core.state.cluster import ClusterState
from moorage.core.state.jobs import JobState, PodPhase


@dataclass(eq=False, kw_only=True)
class Work:
    """What the log shows of how long a pod or a job runs.

    - `started`: when its latest run began.
    - `runtime`: of the run that reached its end. Without one, it runs until its time limit, if it has any.
    - `interrupted`: how long each run lasted that an eviction cut short, by when it began.
    - `withdrawn`: when its owner deleted it while it waited.
    """

    started: float | None = None
    runtime: float | None = None
    interrupted: dict[float, float] = field(default_factory=dict)
    hit_time_limit: bool = False
    withdrawn: float | None = None

    @property
    def unknown(self) -> bool:
        return self.runtime is None and not self.hit_time_limit

    def left(self, done: float) -> float | None:
        """Return how long it has yet to run, once earlier runs have lasted `done` seconds."""
        if self.runtime is None or self.runtime >= max(self.interrupted.values(), default=0.0):
            return self.runtime
        # Its last run was not its longest, so it must have kept its progress.
        return max(self.runtime + sum(self.interrupted.values()) - done, 0.0)


class DependentPod(NamedTuple):
    """A pod that an operator made so many seconds after another had started or ended."""

    delay: float
    traced: "TracedPod"


@dataclass(eq=False)
class TracedPod(Work):
    """A pod as it first arrived, standing also for its replacements after evictions. `deleted` is its clean-up time."""

    pod: Pod
    succeeded: bool = False
    deleted: float | None = None
    after_start: list[DependentPod] = field(default_factory=list)
    after_end: list[DependentPod] = field(default_factory=list)


@dataclass(eq=False)
class TracedJob(Work):
    """A job that gets pods only once it is admitted."""

    key: str
    object: Object[Any]


class Cleanup(NamedTuple):
    """The deletion of a job or a group, which must wait until its work has ended."""

    deletion: Deleted


TraceEvent = Observed | Deleted | Cleanup | TracedPod | TracedJob


@dataclass
class Trace:
    """The first state, and all that came from outside between `since` and `until`.

    - `inherited`: the work that the first state has. `events` is all that came later, in order.
    - `work`: all pods and jobs, with the dependent pods.
    - `gaps`: the periods that the log lacks.
    - `graces`: how long each victim took to terminate.
    """

    state: ClusterState
    since: float
    until: float
    inherited: list[TracedPod | TracedJob] = field(default_factory=list)
    events: list[tuple[float, TraceEvent]] = field(default_factory=list)
    work: list[TracedPod | TracedJob] = field(default_factory=list)
    gaps: list[tuple[float, float]] = field(default_factory=list)
    graces: list[float] = field(default_factory=list)


# These kinds hold the scheduler's own decisions, so their updates are no part of a trace.
_POD_GROUP = "PodGroup."
# A pod that comes later than this after another of its owner's has ended has some other cause.
_PROMPT_SECONDS = 60.0

# A namespace, the kind and name of a controller, and a role.
_OwnerRole = tuple[str, str, str, str]


@dataclass
class _PodInstance:
    """One actual pod of a `TracedPod`. It is `replaceable` once its owner may create another in its place."""

    traced: TracedPod
    owner_role: _OwnerRole | None
    job: str
    evicted: bool = False
    replaceable: bool = False
    ended: bool = False


class TraceReader:
    """A `RecordListener` that builds a trace. Its work is to tell new pods from those that decisions caused.

    `mirror_kinds` has the ids of the kinds that we write to mirror jobs. Of those, only what users made is traced.

    - `_instances`, `_foreign` and `_made`: by uid, the traced pods, other schedulers' pods, and admitted jobs' pods.
    - `_victims`: by uid, when each victim that is still there was evicted.
    - `_traced_jobs` and `_by_job_state`: the jobs that need admission, by kind and key, and by job key.
    - `_starting`: the admitted jobs whose pods have yet to start.
    - `_unreplaced` and `_ended`: by owner and role, the evicted pods that await a replacement, and those that just
      ended.
    - `_last_start` and `_last_end`: by job, the pod that last started or ended, and when.
    """

    def __init__(self, state: ClusterState, since: float, mirror_kinds: Container[str]) -> None:
        self.trace = Trace(state, since, since)
        self._mirror_kinds = mirror_kinds
        self._state, self._now = state, since
        self._instances: dict[str, _PodInstance] = {}
        self._foreign: set[str] = set()
        self._made: set[str] = set()
        self._victims: dict[str, float] = {}
        self._traced_jobs: dict[tuple[str, str], TracedJob] = {}
        self._by_job_state: dict[str, TracedJob] = {}
        self._starting: set[str] = set()
        self._unreplaced: dict[_OwnerRole, list[TracedPod]] = defaultdict(list)
        self._ended: dict[_OwnerRole, list[tuple[float, TracedPod]]] = defaultdict(list)
        self._last_start: dict[str, tuple[float, TracedPod]] = {}
        self._last_end: dict[str, tuple[float, TracedPod]] = {}
        for _, job_state in sorted(state.jobs.items(), key=lambda item: item[0]):
            if _needs_admission(job_state):
                self.trace.inherited.append(self._add_job(job_state))
        for _, pod in sorted(state.pods.items(), key=lambda item: item[0]):
            self._see_pod(pod, inherited=True)

    def saw(self, record: Record, before: ClusterState, after: ClusterState) -> None:
        last, self._now = self._now, max(self._now, record.time)
        self.trace.until = self._now
        if before.seq != self._state.seq:
            self._cross_gap(before)
        self._state = after
        match event := record.event:
            case Observed(seen):
                self._see(before.objects(seen.kind).get(seen.key), after.objects(seen.kind)[seen.key])
            case Deleted(kind, key) if key in before.objects(kind) and key not in after.objects(kind):
                self._see_deletion(before.objects(kind)[key], before)
            case Admit(workload):
                self._starting.add(workload)
            case Bind(bindings=bindings):
                for pod in filter(None, (after.pods.get(binding.pod) for binding in bindings)):
                    self._note_start(pod)
            case Evict():
                self._note_eviction(event)
            case BindFailed() | EvictFailed():
                self._undo_decision(event)
            case events.Started() | events.Gap() if self._now > (since := max(last, getattr(event, "since", last))):
                self.trace.gaps.append((since, self._now))

    def _cross_gap(self, new: ClusterState) -> None:
        """Take in all that changed during a gap in the log, as if it happened at the gap's end."""
        old, self._state = self._state, new
        for each in sorted(old.all_objects(), key=_in_order):
            if each.key not in new.objects(each.kind):
                self._see_deletion(each, old)
        for each in sorted(new.all_objects(), key=_in_order):
            if (former := old.objects(each.kind).get(each.key)) != each:
                self._see(former, each)

    def _emit(self, event: TraceEvent) -> None:
        self.trace.events.append((self._now, event))

    def _see(self, former: AnyObject | None, seen: AnyObject) -> None:
        if former and former.uid != seen.uid:
            self._see_deletion(former, self._state)
            former = None
        if isinstance(seen, Pod):
            self._see_pod(seen)
        elif isinstance(seen, Object) and seen.job:
            self._see_job(seen, first=former is None)
        elif seen.kind in self._mirror_kinds:
            # One that a user built has no owner until we adopt it.
            if not (former or seen.owners):
                self._emit(Observed(seen))
        elif not (former and seen.kind.startswith(_POD_GROUP)):
            self._emit(Observed(seen))

    def _see_deletion(self, gone: AnyObject, before: ClusterState) -> None:
        deletion = Deleted(gone.kind, gone.key, gone.uid)
        if isinstance(gone, Pod):
            self._made.discard(gone.uid)
            self._note_departure(gone)
            if gone.uid in self._foreign:
                self._foreign.remove(gone.uid)
                self._emit(deletion)
            elif instance := self._instances.pop(gone.uid, None):
                self._note_end(instance, gone)
                instance.traced.deleted = self._now if instance.ended and not instance.replaceable else None
        elif isinstance(gone, Object) and (gone.job or gone.kind.startswith(_POD_GROUP)):
            self._close(gone, before)
            self._emit(Cleanup(deletion))
        elif gone.kind not in self._mirror_kinds:
            self._emit(deletion)

    def _see_job(self, seen: Object[Any], *, first: bool) -> None:
        assert seen.job is not None
        if seen.job.outcome:
            self._close(seen, self._state)
        elif first:
            job_states = map(self._state.jobs.get, self._state.dependents.get((seen.kind, seen.key), ()))
            own = next((each for each in job_states if each and each.resolved.source.uid == seen.uid), None)
            needs_admission = own is not None and _needs_admission(own)
            # Whether it runs is for the re-run to decide. Where its owner held it back, its pods come that much later.
            fresh = replace(
                seen,
                annotations={key: value for key, value in seen.annotations.items() if key not in (UNDO, REQUEUED)},
                job=replace(seen.job, suspended=needs_admission, edited="", ready=False),
            )
            self._emit(self._add_job(own, fresh) if own and needs_admission else Observed(fresh))

    def _add_job(self, job_state: JobState, fresh: Object[Any] | None = None) -> TracedJob:
        source, starts = job_state.resolved.source, self._state.starts
        traced_job = TracedJob(job_state.key, fresh or source)
        traced_job.started = min((starts[key] for key in job_state.pods.by_key if key in starts), default=None)
        if traced_job.started is None:
            self._starting.add(job_state.key)
        self._traced_jobs[source.kind, source.key] = self._by_job_state[job_state.key] = traced_job
        self.trace.work.append(traced_job)
        return traced_job

    def _close(self, job: Object[Any], state: ClusterState) -> None:
        """Note that a job has ended or gone, and with it any of its pods that waited."""
        if traced_job := self._traced_jobs.pop((job.kind, job.key), None):
            job_state = state.jobs.get(traced_job.key)
            del self._by_job_state[traced_job.key]
            admission = job_state.admission_status if job_state else None
            running = admission and not admission.stop and traced_job.key not in self._starting
            if traced_job.started is not None and (running or (job.job and job.job.outcome == "Succeeded")):
                traced_job.runtime = self._now - traced_job.started
            elif not traced_job.hit_time_limit:
                traced_job.withdrawn = self._now
        owner = (job.namespace, job.kind, job.name)
        for owner_role in [owner_role for owner_role in self._unreplaced if owner_role[:3] == owner]:
            for traced in self._unreplaced.pop(owner_role):
                traced.withdrawn = self._now if traced.unknown and ENDED not in job.annotations else None

    def _see_pod(self, pod: Pod, *, inherited: bool = False) -> None:
        state, job = self._state, self._state.members[pod.key].job
        job_state = state.jobs.get(job)
        if job in self._by_job_state or (job_state and job_state.phase is Phase.FINISHED):
            self._made.add(pod.uid)
        elif not (pod.uid in self._instances or pod.uid in self._foreign or pod.uid in self._made):
            terms = job_state.resolved.terms if job_state else None
            if pod.scheduler not in state.policy.scheduler_names and not (terms and terms.queue):
                self._foreign.update([pod.uid] if pod.namespace != RESERVATIONS else ())
            # A gate of its owner's puts off its arrival.
            elif not (pod.finished or pod.terminating or set(pod.gates) - set(terms.gates if terms else ())):
                self._begin(pod, job_state, inherited=inherited)
        if pod.uid in self._foreign and not inherited:
            self._emit(Observed(pod))
        if pod.finished:
            self._note_departure(pod)
        elif pod.node and not (pod.terminating or inherited):
            self._note_start(pod)
        if instance := self._instances.get(pod.uid):
            if pod.finished:
                self._note_end(instance, pod)
            elif pod.terminating and instance.evicted:
                self._await_replacement(instance)

    def _begin(self, pod: Pod, job_state: JobState | None, *, inherited: bool) -> None:
        """Take a new pod as the replacement of an evicted one, as dependent on another, or else as an arrival."""
        name = job_state.pods.by_key[pod.key].role if job_state else ""
        role = next((each for each in job_state.resolved.job.roles if each.name == name), None) if job_state else None
        owner, job = pod.controller, job_state.key if job_state else ""
        owner_role = (pod.namespace, owner.kind_id, owner.name, name) if owner else None
        if owner_role and (unreplaced := self._unreplaced.get(owner_role)):
            traced = next((each for each in unreplaced if each.pod.name == pod.name), unreplaced[0])
            unreplaced.remove(traced)
            if not unreplaced:
                del self._unreplaced[owner_role]
            traced.started = traced.runtime = None
        else:
            # Its bind may have been decided in a gap.
            placed = self._state.members[pod.key].pod
            pod = replace(pod, node=placed.node, allotted=placed.allotted, reported=None, nominated="")
            traced = TracedPod(pod, started=self._state.starts.get(pod.key))
            self.trace.work.append(traced)
            if inherited:
                self.trace.inherited.append(traced)
            elif pod.node or not self._follows(traced, owner_role, job, role):
                self._emit(traced)
        self._instances[pod.uid] = _PodInstance(traced, owner_role, job, evicted=pod.key in self._state.evicting)

    def _follows(self, traced: TracedPod, owner_role: _OwnerRole | None, job: str, role: Role | None) -> bool:
        """Tie a pod to the one whose start or end its operator waited for. Say whether there is one."""
        candidates = self._ended.pop(owner_role, []) if owner_role else []
        ended = [(time, other) for time, other in candidates if time >= self._now - _PROMPT_SECONDS]
        if owner_role and ended:
            (time, other), *self._ended[owner_role] = ended
            other.after_end.append(DependentPod(self._now - time, traced))
        elif role and role.after and job in self._last_end:
            time, other = self._last_end[job]
            other.after_end.append(DependentPod(self._now - time, traced))
        elif role and role.later and job in self._last_start:
            time, other = self._last_start[job]
            other.after_start.append(DependentPod(self._now - time, traced))
        else:
            return False
        return True

    def _note_start(self, pod: Pod) -> None:
        job, instance = self._state.members[pod.key].job, self._instances.get(pod.uid)
        if job in self._starting and (traced_job := self._by_job_state.get(job)):
            self._starting.remove(job)
            traced_job.started = self._now
        elif instance and instance.traced.started is None and not instance.replaceable:
            instance.traced.started, instance.evicted = self._now, False
            self._last_start[job] = self._now, instance.traced

    def _note_eviction(self, evict: Evict) -> None:
        state, limit = self._state, evict.ground is Ground.TIME_LIMIT
        pods = {victim.pod for victim in evict.victims}
        self._victims |= {pod.uid: self._now for pod in map(state.pods.get, pods) if pod and pod.node}
        for work in filter(None, map(self._work_of, pods)):
            if work.started is not None and not limit:
                work.interrupted.setdefault(work.started, self._now - work.started)
        jobs = {evict.workload, *(state.members[key].job for key in pods if key in state.members)}
        if evict.spares_job:
            jobs.clear()
        for job_state in filter(None, map(state.jobs.get, jobs)):
            if limit and (traced_job := self._by_job_state.get(job_state.key)):
                traced_job.hit_time_limit = True
            # A job that loses all that it runs is suspended, and so loses the pods that wait too.
            is_victim = limit or job_state.key != evict.workload or not evict.hold
            if is_victim and not job_state.pods.count(PodPhase.PLACED):
                pods.update(job_state.pods.by_key)
        for instance in filter(None, (self._instances.get(state.pods[key].uid) for key in pods if key in state.pods)):
            if not (instance.evicted or instance.ended):
                instance.evicted, instance.traced.hit_time_limit = True, limit

    def _undo_decision(self, failure: BindFailed | EvictFailed) -> None:
        """Take back a start or an eviction that the API server refused."""
        bindings = [failure.binding] if isinstance(failure, BindFailed) else failure.victims
        for binding in bindings:
            member = self._state.members.get(binding.pod)
            if member is None or member.pod.terminating:
                continue
            self._victims.pop(binding.uid, None)
            if (work := self._work_of(binding.pod)) and work.started is not None:
                work.interrupted.pop(work.started, None)
            if instance := self._instances.get(binding.uid):
                # One whose bind was never sent may still go with its job's suspension.
                instance.evicted = instance.evicted and bool(instance.job) and not member.pod.node
                instance.traced.hit_time_limit = False
                instance.traced.started = instance.traced.started if member.pod.node else None

    def _work_of(self, key: str) -> TracedPod | TracedJob | None:
        if (pod := self._state.pods.get(key)) is None:
            return None
        if instance := self._instances.get(pod.uid):
            return instance.traced
        job = self._state.members[key].job
        return None if job in self._starting else self._by_job_state.get(job)

    def _note_departure(self, pod: Pod) -> None:
        """Note how long a victim took to terminate."""
        if (evicted := self._victims.pop(pod.uid, None)) is not None:
            self.trace.graces.append(self._now - evicted)

    def _await_replacement(self, instance: _PodInstance) -> None:
        if not (instance.replaceable or instance.traced.hit_time_limit):
            instance.replaceable = True
            if instance.owner_role:
                self._unreplaced[instance.owner_role].append(instance.traced)

    def _note_end(self, instance: _PodInstance, pod: Pod) -> None:
        """Work out what a pod's end shows: its runtime, its withdrawal, or only an eviction."""
        if instance.ended:
            return
        traced, instance.ended = instance.traced, True
        job_state = self._state.jobs.get(instance.job)
        abandoned = traced.started is None and not (job_state and not job_state.resolved.job.outcome)
        if instance.evicted and not abandoned:
            self._await_replacement(instance)
        if instance.replaceable:
            # It may have finished within its grace period. A replacement shows that it did not.
            unreplaced = not instance.owner_role or traced in self._unreplaced.get(instance.owner_role, ())
            if pod.succeeded and traced.started is not None and unreplaced:
                traced.runtime, traced.succeeded = self._now - traced.started, True
        elif traced.started is None and not traced.hit_time_limit:
            traced.withdrawn = self._now
        else:
            if traced.started is not None and (pod.succeeded or not traced.hit_time_limit):
                traced.runtime, traced.succeeded = self._now - traced.started, pod.succeeded
            self._last_end[instance.job] = self._now, traced
            if instance.owner_role:
                self._ended[instance.owner_role].append((self._now, traced))


def _needs_admission(job_state: JobState) -> bool:
    resolved = job_state.resolved
    waits = job_state.phase not in (Phase.FREE, Phase.FINISHED)
    return waits and isinstance(resolved.kind, JobKind) and resolved.job.suspendable


def _in_order(each: AnyObject) -> tuple[bool, str, str]:
    """Sort pods after their jobs."""
    return each.kind == POD.id, each.kind, each.key
