"""Reads a script from a log's records."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from moorage.core.events import (
    Admit,
    AnyObject,
    Bind,
    BindFailed,
    Deleted,
    Evict,
    EvictFailed,
    Gap,
    Observed,
    Record,
    Started,
)
from moorage.core.fold.jobs.crew import PodPhase
from moorage.core.fold.jobs.dossier import JobState
from moorage.core.framework.jobs import JobKind, Phase
from moorage.core.insight.rerun.script import Applicant, Cleanup, Cue, Follower, Life, Script
from moorage.core.model.admission import Ground
from moorage.core.model.gpus import RESERVATIONS
from moorage.core.model.job import ENDED, REQUEUED, UNDO, Role
from moorage.core.model.objects import POD, Object
from moorage.core.model.pod import Pod
from moorage.core.state.cluster import ClusterState

# It records a job's admission. And each system that has these writes its decisions into their status.
_WORKLOAD, _POD_GROUP = "Workload.kueue.x-k8s.io", "PodGroup."
# A pod that comes later than this after another of its owner's has ended has some other cause.
_PROMPT_SECONDS = 60.0

# A namespace, the kind and name of a controller, and a role.
_Post = tuple[str, str, str, str]


@dataclass
class _Run:
    """One pod of a life."""

    life: Life
    post: _Post | None
    job: str
    ousted: bool = False
    vacated: bool = False
    ended: bool = False


class Reader:
    def __init__(self, state: ClusterState, since: float) -> None:
        self.script = Script(state, since, since)
        self._state, self._now = state, since
        # By uid.
        self._runs: dict[str, _Run] = {}
        # Other schedulers' pods; and those that were made for admitted jobs.
        self._foreign: set[str] = set()
        self._made: set[str] = set()
        # When each victim that is still there was evicted.
        self._victims: dict[str, float] = {}
        # By kind and key; and by the key of their job states.
        self._applicants: dict[tuple[str, str], Applicant] = {}
        self._by_job_state: dict[str, Applicant] = {}
        # Those that have been admitted, and whose pods have yet to start.
        self._starting: set[str] = set()
        # The lives whose pods were evicted and are not replaced yet; and those that have just ended, with when.
        self._vacant: dict[_Post, list[Life]] = defaultdict(list)
        self._ended: dict[_Post, list[tuple[float, Life]]] = defaultdict(list)
        # By job.
        self._last_start: dict[str, tuple[float, Life]] = {}
        self._last_end: dict[str, tuple[float, Life]] = {}
        for _, job_state in sorted(state.jobs.items(), key=lambda item: item[0]):
            if _applies(job_state):
                self.script.inherited.append(self._applicant(job_state))
        for _, pod in sorted(state.pods.items(), key=lambda item: item[0]):
            self._see_pod(pod, inherited=True)

    def saw(self, record: Record, before: ClusterState, after: ClusterState) -> None:
        last, self._now = self._now, max(self._now, record.time)
        self.script.until = self._now
        if before.seq != self._state.seq:
            self._cross_gap(before)
        self._state = after
        match event := record.event:
            case Observed(seen):
                self._see(before.objects(seen.kind).get(seen.key), after.objects(seen.kind)[seen.key])
            case Deleted(kind, key) if key in before.objects(kind) and key not in after.objects(kind):
                self._see_go(before.objects(kind)[key], before)
            case Admit(workload):
                self._starting.add(workload)
            case Bind(bindings=bindings):
                for pod in filter(None, (after.pods.get(binding.pod) for binding in bindings)):
                    self._note_start(pod)
            case Evict():
                self._note_eviction(event)
            case BindFailed() | EvictFailed():
                self._note_reprieve(event)
            case Started() | Gap() if self._now > (since := max(last, getattr(event, "since", last))):
                self.script.gaps.append((since, self._now))

    def _cross_gap(self, new: ClusterState) -> None:
        """All that changed meanwhile is taken to have happened at its end."""
        old, self._state = self._state, new
        for each in sorted(old.all_objects(), key=_in_order):
            if each.key not in new.objects(each.kind):
                self._see_go(each, old)
        for each in sorted(new.all_objects(), key=_in_order):
            if (former := old.objects(each.kind).get(each.key)) != each:
                self._see(former, each)

    def _cue(self, cue: Cue) -> None:
        self.script.cues.append((self._now, cue))

    def _see(self, former: AnyObject | None, seen: AnyObject) -> None:
        if former and former.uid != seen.uid:
            self._see_go(former, self._state)
            former = None
        if isinstance(seen, Pod):
            self._see_pod(seen)
        elif isinstance(seen, Object) and seen.job:
            self._see_job(seen, first=former is None)
        elif seen.kind == _WORKLOAD:
            # One that a user built has no owner until we adopt it.
            if not (former or seen.owners):
                self._cue(Observed(seen))
        elif not (former and seen.kind.startswith(_POD_GROUP)):
            self._cue(Observed(seen))

    def _see_go(self, gone: AnyObject, before: ClusterState) -> None:
        deletion = Deleted(gone.kind, gone.key, gone.uid)
        if isinstance(gone, Pod):
            self._made.discard(gone.uid)
            self._note_departure(gone)
            if gone.uid in self._foreign:
                self._foreign.remove(gone.uid)
                self._cue(deletion)
            elif run := self._runs.pop(gone.uid, None):
                self._note_end(run, gone)
                run.life.deleted = self._now if run.ended and not run.vacated else None
        elif isinstance(gone, Object) and (gone.job or gone.kind.startswith(_POD_GROUP)):
            self._close(gone, before)
            self._cue(Cleanup(deletion))
        elif gone.kind != _WORKLOAD:
            self._cue(deletion)

    def _see_job(self, seen: Object[Any], *, first: bool) -> None:
        assert seen.job is not None
        if seen.job.outcome:
            self._close(seen, self._state)
        elif first:
            job_states = map(self._state.jobs.get, self._state.readers.get((seen.kind, seen.key), ()))
            own = next((each for each in job_states if each and each.resolved.source.uid == seen.uid), None)
            applies = own is not None and _applies(own)
            # Whether it runs is for the re-run to decide. Where its owner held it back, its pods come that much later.
            fresh = replace(
                seen,
                annotations={key: value for key, value in seen.annotations.items() if key not in (UNDO, REQUEUED)},
                job=replace(seen.job, suspended=applies, edited="", ready=False),
            )
            self._cue(self._applicant(own, fresh) if own and applies else Observed(fresh))

    def _applicant(self, job_state: JobState, fresh: Object[Any] | None = None) -> Applicant:
        source, starts = job_state.resolved.source, self._state.starts
        applicant = Applicant(job_state.key, fresh or source)
        applicant.started = min((starts[key] for key in job_state.pods.by_key if key in starts), default=None)
        self._starting.update([job_state.key] if applicant.started is None else ())
        self._applicants[source.kind, source.key] = self._by_job_state[job_state.key] = applicant
        self.script.work.append(applicant)
        return applicant

    def _close(self, job: Object[Any], state: ClusterState) -> None:
        """It has ended or gone, and with it whatever of it was waiting."""
        if applicant := self._applicants.pop((job.kind, job.key), None):
            job_state = state.jobs.get(applicant.key)
            del self._by_job_state[applicant.key]
            running = (
                job_state
                and job_state.admission_status
                and not job_state.admission_status.stop
                and applicant.key not in self._starting
            )
            if applicant.started is not None and (running or (job.job and job.job.outcome == "Succeeded")):
                applicant.runtime = self._now - applicant.started
            elif not applicant.limited:
                applicant.withdrawn = self._now
        owner = (job.namespace, job.kind, job.name)
        for post in [post for post in self._vacant if post[:3] == owner]:
            for life in self._vacant.pop(post):
                life.withdrawn = self._now if life.unknown and ENDED not in job.annotations else None

    def _see_pod(self, pod: Pod, *, inherited: bool = False) -> None:
        state, job = self._state, self._state.members[pod.key].job
        job_state = state.jobs.get(job)
        if job in self._by_job_state or (job_state and job_state.phase is Phase.FINISHED):
            self._made.add(pod.uid)
        elif not (pod.uid in self._runs or pod.uid in self._foreign or pod.uid in self._made):
            terms = job_state.resolved.terms if job_state else None
            if pod.scheduler not in state.policy.scheduler_names and not (terms and terms.queue):
                self._foreign.update([pod.uid] if pod.namespace != RESERVATIONS else ())
            # A gate of its owner's puts off its arrival.
            elif not (pod.finished or pod.terminating or set(pod.gates) - {terms.gate if terms else ""}):
                self._begin(pod, job_state, inherited=inherited)
        if pod.uid in self._foreign and not inherited:
            self._cue(Observed(pod))
        if pod.finished:
            self._note_departure(pod)
        elif pod.node and not (pod.terminating or inherited):
            self._note_start(pod)
        if run := self._runs.get(pod.uid):
            if pod.finished:
                self._note_end(run, pod)
            elif pod.terminating and run.ousted:
                self._vacate(run)

    def _begin(self, pod: Pod, job_state: JobState | None, *, inherited: bool) -> None:
        name = job_state.pods.by_key[pod.key].role if job_state else ""
        role = next((each for each in job_state.resolved.job.roles if each.name == name), None) if job_state else None
        owner, job = pod.controller, job_state.key if job_state else ""
        post = (pod.namespace, owner.kind_id, owner.name, name) if owner else None
        if post and (vacant := self._vacant.get(post)):
            life = next((each for each in vacant if each.pod.name == pod.name), vacant[0])
            vacant.remove(life)
            if not vacant:
                del self._vacant[post]
            life.started = life.runtime = None
        else:
            # Its bind may have been decided in a gap.
            placed = self._state.members[pod.key].pod
            pod = replace(pod, node=placed.node, allotted=placed.allotted, reported=None, nominated="")
            life = Life(pod, started=self._state.starts.get(pod.key))
            self.script.work.append(life)
            if inherited:
                self.script.inherited.append(life)
            elif pod.node or not self._follows(life, post, job, role):
                self._cue(life)
        self._runs[pod.uid] = _Run(life, post, job, ousted=pod.key in self._state.evicting)

    def _follows(self, life: Life, post: _Post | None, job: str, role: Role | None) -> bool:
        """Tie it to the pod whose start or end its operator waited for, if there is one."""
        ended = [each for each in self._ended.pop(post, ()) if each[0] >= self._now - _PROMPT_SECONDS] if post else []
        if post and ended:
            (time, other), *self._ended[post] = ended
            other.after_end.append(Follower(self._now - time, life))
        elif role and role.after and job in self._last_end:
            time, other = self._last_end[job]
            other.after_end.append(Follower(self._now - time, life))
        elif role and role.later and job in self._last_start:
            time, other = self._last_start[job]
            other.after_start.append(Follower(self._now - time, life))
        else:
            return False
        return True

    def _note_start(self, pod: Pod) -> None:
        job = self._state.members[pod.key].job
        if job in self._starting and (applicant := self._by_job_state.get(job)):
            self._starting.remove(job)
            applicant.started = self._now
        elif (run := self._runs.get(pod.uid)) and run.life.started is None and not run.vacated:
            run.life.started, run.ousted = self._now, False
            self._last_start[job] = self._now, run.life

    def _note_eviction(self, evict: Evict) -> None:
        state, limit = self._state, evict.ground is Ground.TIME_LIMIT
        pods = {victim.pod for victim in evict.victims}
        self._victims |= {pod.uid: self._now for pod in map(state.pods.get, pods) if pod and pod.node}
        for work in filter(None, map(self._work_of, pods)):
            if work.started is not None and not limit:
                work.interrupted.setdefault(work.started, self._now - work.started)
        jobs = {evict.workload, *(state.members[key].job for key in pods if key in state.members)}
        for job_state in filter(None, map(state.jobs.get, () if evict.spares_job else jobs)):
            if limit and (applicant := self._by_job_state.get(job_state.key)):
                applicant.limited = True
            # A job that loses all that it runs is suspended, and so loses the pods that wait too.
            if (limit or job_state.key != evict.workload or not evict.hold) and not job_state.pods.count(
                PodPhase.PLACED
            ):
                pods.update(job_state.pods.by_key)
        for run in filter(None, (self._runs.get(state.pods[key].uid) for key in pods if key in state.pods)):
            if not (run.ousted or run.ended):
                run.ousted, run.life.limited = True, limit

    def _note_reprieve(self, failure: BindFailed | EvictFailed) -> None:
        for binding in [failure.binding] if isinstance(failure, BindFailed) else failure.victims:
            member = self._state.members.get(binding.pod)
            if member is None or member.pod.terminating:
                continue
            self._victims.pop(binding.uid, None)
            if (work := self._work_of(binding.pod)) and work.started is not None:
                work.interrupted.pop(work.started, None)
            if run := self._runs.get(binding.uid):
                # One whose bind was never sent may still go with its job's suspension.
                run.ousted, run.life.limited = run.ousted and bool(run.job) and not member.pod.node, False
                run.life.started = run.life.started if member.pod.node else None

    def _work_of(self, key: str) -> Life | Applicant | None:
        if (pod := self._state.pods.get(key)) is None:
            return None
        if run := self._runs.get(pod.uid):
            return run.life
        job = self._state.members[key].job
        return None if job in self._starting else self._by_job_state.get(job)

    def _note_departure(self, pod: Pod) -> None:
        if (evicted := self._victims.pop(pod.uid, None)) is not None:
            self.script.graces.append(self._now - evicted)

    def _vacate(self, run: _Run) -> None:
        if not (run.vacated or run.life.limited):
            run.vacated = True
            if run.post:
                self._vacant[run.post].append(run.life)

    def _note_end(self, run: _Run, pod: Pod) -> None:
        if run.ended:
            return
        life, run.ended = run.life, True
        job_state = self._state.jobs.get(run.job)
        abandoned = life.started is None and not (job_state and not job_state.resolved.job.outcome)
        if run.ousted and not abandoned:
            self._vacate(run)
        if run.vacated:
            # It may have made it within its grace period. A replacement shows that it did not.
            if pod.succeeded and life.started is not None and (not run.post or life in self._vacant.get(run.post, ())):
                life.runtime, life.succeeded = self._now - life.started, True
        elif life.started is None and not life.limited:
            life.withdrawn = self._now
        else:
            if life.started is not None and (pod.succeeded or not life.limited):
                life.runtime, life.succeeded = self._now - life.started, pod.succeeded
            self._last_end[run.job] = self._now, life
            if run.post:
                self._ended[run.post].append((self._now, life))


def _applies(job_state: JobState) -> bool:
    resolved = job_state.resolved
    waits = job_state.phase not in (Phase.FREE, Phase.FINISHED)
    return waits and isinstance(resolved.kind, JobKind) and resolved.job.suspendable


def _in_order(each: AnyObject) -> tuple[bool, str, str]:
    """Pods come after their jobs."""
    return each.kind == POD.id, each.kind, each.key
