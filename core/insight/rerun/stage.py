"""Plays a script under one policy."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from moorage.core.events import Deleted, Evict, Observed, Record, Started, Stopped
from moorage.core.fold.jobs.crew import LIVE, PodPhase
from moorage.core.fold.jobs.dossier import JobState
from moorage.core.fold.snapshot import Snapshot
from moorage.core.insight.answers import Usage
from moorage.core.insight.history.meter import Meter
from moorage.core.insight.rerun.script import Applicant, Cleanup, Cue, Follower, Life, Script, Work
from moorage.core.model.gpus import RESERVATIONS
from moorage.core.model.objects import POD
from moorage.core.model.pod import Pod
from moorage.core.planning.planner import Planner
from moorage.core.policy import Policy
from moorage.core.simulation.api_server import Arrival
from moorage.core.simulation.fork import Fork
from moorage.core.simulation.state_operator import StateOperator

_UNDER_WAY = (*LIVE, PodPhase.LEAVING)


class _Operators(StateOperator):
    """A job that needs no admission gets the pods back that it had, and no others."""

    def __init__(self, stage: Fork, restore: Callable[[str], None]) -> None:
        super().__init__(stage)
        self._restore = restore

    def attend(self, job_state: JobState) -> None:
        job = job_state.resolved.job
        if job_state.resolved.terms.queue or job.suspended or job.outcome:
            super().attend(job_state)
        else:
            self._restore(job_state.key)


class Stage(Fork):
    def __init__(self, script: Script, policy: Policy, grace: float) -> None:
        state = replace(Snapshot.of(script.state), policy=policy.record).restore(policy)
        self._script, self._grace = script, grace
        # By key, the life of the latest pod; the lives that are over; and by job, those that a requeue has taken.
        self._lives: dict[str, Life] = {}
        self._over: set[Life] = set()
        self._requeued: dict[str, list[Life]] = defaultdict(list)
        self._begun: set[Life] = set()
        # By the key of their job states.
        self._applicants: dict[str, Applicant] = {}
        # How long the runs have lasted that were evicted here.
        self._done: dict[Work, float] = defaultdict(float)
        # By kind and key, what is to be deleted once its work has ended.
        self._leftovers: dict[tuple[str, str], Deleted] = {}
        super().__init__(state, policy, Planner(policy), script.since, punctual=False)
        self._jobs.state_operator = _Operators(self, self._restore)
        self.witness = self._meter = Meter(self.state, script.since)

    def play(self) -> Usage:
        script = self._script
        # The simulated kubelets share GPUs without them.
        for pod in [pod for pod in self.state.pods.values() if pod.namespace == RESERVATIONS]:
            self.drop(pod)
        for work in script.inherited:
            self._take_up(work)
        for time, cue in script.cues:
            self.schedule(time, partial(self._act, cue))
        for work in script.work:
            if work.withdrawn is not None:
                self.schedule(work.withdrawn, partial(self._withdraw, work))
            elif isinstance(work, Life) and work.deleted is not None:
                self.schedule(work.deleted, partial(self._clean_up_pod, work))
        for since, until in script.gaps:
            # As in the record, what falls into a gap happens at its end, and no usage is measured.
            self._go_on(since)
            for time, event in ((since, Stopped()), (until, Started(self.policy.record))):
                self._meter.saw(Record(self.state.seq, time, event), self.state, self.state)
            self.now = until
        self._go_on(script.until)
        return self._meter.usage(self.state, script.until)

    def update(self, pod: Pod) -> None:
        super().update(pod)
        if (life := self._lives.get(pod.key)) and pod.node and life not in self._begun:
            self._begun.add(life)
            self._call(life.after_start)

    def _go_on(self, until: float) -> None:
        # The timeline rounds its times.
        for _ in self.running(max(until, round(until, 6))):
            pass

    def _act(self, cue: Cue) -> None:
        match cue:
            case Observed(seen):
                self._supplant(seen.kind, seen.key, seen.uid)
                self.record(Observed(self.policy.typed(seen)))
            case Deleted():
                self.record(cue)
            case Cleanup(deletion):
                self._leftovers[deletion.kind, deletion.key] = deletion
                self._clean_up(deletion.kind, deletion.key)
            case Applicant():
                self._act(Observed(cue.object))
                self._take_up(cue)
            case Life() if cue not in self._over:
                self.runs.pop(cue.pod.key, None)
                self._lives[cue.pod.key] = cue
                self._admit(cue.pod, Arrival(cue.pod))
                self._take_up(cue)

    def _take_up(self, work: Life | Applicant) -> None:
        """What runs already has only the rest of its time to go."""
        if isinstance(work, Life):
            self._lives[work.pod.key], pods = work, [work.pod.key]
        else:
            self._applicants[work.key] = work
            self.start_job(work.key)
            pods = sorted(job_state.pods.by_key) if (job_state := self.state.jobs.get(work.key)) else []
        for key in pods:
            if (left := work.left(0.0)) is not None and key in self.state.starts:
                end = max(self.state.starts[key] + left, self.now)
                self.schedule(end, partial(self._succeed, key, self.state.pods[key].uid))

    def _work_of(self, pod: str) -> Work | None:
        return self._lives.get(pod) or self._applicants.get(self.state.members[pod].job)

    def _origin(self, pod: Pod) -> Arrival:
        work = self._work_of(pod.key)
        runtime = work.left(self._done.get(work, 0.0)) if work else None
        return dataclasses.replace(super()._origin(pod), runtime=runtime, grace=self._grace)

    def _evict(self, evict: Evict) -> None:
        starts = self.state.starts
        running = (victim.pod for victim in evict.victims if victim.pod in self.state.pods and victim.pod in starts)
        for work, start in {self._work_of(pod): starts[pod] for pod in running}.items():
            if work:
                self._done[work] += self.now - start
        super()._evict(evict)

    def _succeed(self, key: str, uid: str) -> None:
        pod, life = self.state.pods.get(key), self._lives.get(key)
        if pod is None or pod.uid != uid or pod.finished:
            return
        self.update(replace(pod, finished=True, succeeded=life.succeeded if life else True))
        job_state, reads = self.state.jobs.get(self.state.members[key].job), self._reads(key)
        if life:
            self._end(life)
            self._clean_up_pod(life)
        elif job_state and not job_state.pods.count(*_UNDER_WAY):
            self._jobs.state_operator.end(job_state, "Succeeded")
        for read in reads:
            self._clean_up(*read)

    def _remove(self, key: str, uid: str, *, returns: bool) -> None:
        member, life, reads = self.state.members.get(key), self._lives.get(key), self._reads(key)
        super()._remove(key, uid, returns=returns)
        if not (member and life) or key in self.state.pods:
            return
        if returns and member.pod.owners and life not in self._over:
            self._requeued[member.job].append(life)
            return
        self._end(life)
        for read in reads:
            self._clean_up(*read)

    def _restore(self, job: str) -> None:
        """Those that came only once others had started do so again."""
        lives = set(self._requeued.pop(job, ()))
        self._begun -= lives
        later = {follower.life for life in lives for follower in life.after_start}
        for life in sorted(lives - later, key=lambda life: life.pod.name):
            self._create(life)

    def _create(self, life: Life) -> None:
        if not (life in self._over or (self._lives.get(life.pod.key) is life and life.pod.key in self.state.pods)):
            self._lives[life.pod.key] = life
            self.create(Arrival(replace(life.pod, node="", allotted=(), started=0.0)))

    def _end(self, life: Life) -> None:
        if life not in self._over:
            self._over.add(life)
            self._call(life.after_end)

    def _call(self, followers: list[Follower]) -> None:
        for delay, life in followers:
            self.schedule(self.now + delay, partial(self._create, life))

    def _withdraw(self, work: Life | Applicant) -> None:
        if isinstance(work, Applicant):
            self._discard(work.object.kind, work.object.key, work.object.uid)
            return
        self._over.add(work)
        if self._lives.get(work.pod.key) is work and (pod := self.state.pods.get(work.pod.key)):
            self.drop(pod)

    def _supplant(self, kind: str, key: str, uid: str) -> None:
        """An earlier job of its name had gone by now, though here it may be late."""
        if (former := self._leftovers.get((kind, key))) and former.uid != uid:
            self._discard(kind, key, former.uid)

    def _discard(self, kind: str, key: str, uid: str) -> None:
        self._leftovers.pop((kind, key), None)
        if (found := self.state.objects(kind).get(key)) and found.uid == uid:
            for pod in self._pods_reading(kind, key):
                self._over.update([self._lives[pod.key]] if pod.key in self._lives else ())
                self.drop(pod)
            self.record(Deleted(kind, key, uid))

    def _clean_up_pod(self, life: Life) -> None:
        pod = self.state.pods.get(life.pod.key) if self._lives.get(life.pod.key) is life else None
        if pod and pod.finished and life.deleted is not None and round(life.deleted, 6) <= self.now:
            self.record(Deleted(POD.id, pod.key, pod.uid))

    def _clean_up(self, kind: str, key: str) -> None:
        if (deletion := self._leftovers.get((kind, key))) is None:
            return
        pods = self._pods_reading(kind, key)
        jobs = list(filter(None, map(self.state.jobs.get, self.state.readers.get((kind, key), ()))))
        lives = [self._lives[pod.key] for pod in pods if pod.key in self._lives]
        if not (
            any(not pod.finished for pod in pods)
            or any(each.expected or self._requeued.get(each.key) for each in jobs)
            or any(follower.life not in self._over for life in lives for follower in life.after_end)
        ):
            self._discard(kind, key, deletion.uid)

    def _pods_reading(self, kind: str, key: str) -> list[Pod]:
        return list(filter(None, map(self.state.pods.get, sorted(self.state.readers.get((kind, key), ())))))

    def _reads(self, pod: str) -> list[tuple[str, str]]:
        return sorted(claim.reads) if (claim := self.state.ownerships.get(pod)) else []
