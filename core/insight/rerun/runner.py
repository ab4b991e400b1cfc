"""Plays a script under one policy."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from moorage.core.events import Deleted, Evict, Observed, Record, Started, Stopped
from moorage.core.fold.snapshot import Snapshot
from moorage.core.insight.answers import Usage
from moorage.core.insight.history.usage import UsageMeter
from moorage.core.insight.rerun.trace import Cleanup, DependentPod, Trace, TracedJob, TracedPod, TraceEvent, Work
from moorage.core.model.gpus import RESERVATIONS
from moorage.core.model.objects import POD
from moorage.core.model.pod import Pod
from moorage.core.planning.planner import Planner
from moorage.core.policy import Policy
from moorage.core.simulation.api_server import Arrival
from moorage.core.simulation.fork import Fork
from moorage.core.simulation.state_operator import StateOperator
from moorage.core.state.jobs import LIVE, JobState, PodPhase

_ACTIVE = (*LIVE, PodPhase.LEAVING)


class _RerunOperator(StateOperator):
    """A job that needs no admission gets the pods back that it had, and no others."""

    def __init__(self, runner: Fork, restore: Callable[[str], None]) -> None:
        super().__init__(runner)
        self._restore = restore

    def reconcile(self, job_state: JobState) -> None:
        job = job_state.resolved.job
        if job_state.resolved.terms.queue or job.suspended or job.outcome:
            super().reconcile(job_state)
        else:
            self._restore(job_state.key)


class TraceRunner(Fork):
    def __init__(self, trace: Trace, policy: Policy, grace: float) -> None:
        state = replace(Snapshot.of(trace.state), policy=policy.record).restore(policy)
        self._trace, self._grace = trace, grace
        # By key, the life of the latest pod; the lives that are over; and by job, those that a requeue has taken.
        self._traced: dict[str, TracedPod] = {}
        self._ended: set[TracedPod] = set()
        self._requeued: dict[str, list[TracedPod]] = defaultdict(list)
        self._begun: set[TracedPod] = set()
        # By the key of their job states.
        self._traced_jobs: dict[str, TracedJob] = {}
        # How long the runs have lasted that were evicted here.
        self._done: dict[Work, float] = defaultdict(float)
        # By kind and key, what is to be deleted once its work has ended.
        self._deferred_deletions: dict[tuple[str, str], Deleted] = {}
        super().__init__(state, policy, Planner(policy), trace.since, punctual=False)
        self.jobs.state_operator = _RerunOperator(self, self._restore)
        self.listener = self._meter = UsageMeter(self.state, trace.since, self.policy.devices)

    def measure(self) -> Usage:
        trace = self._trace
        # The simulated kubelets share GPUs without them.
        for pod in [pod for pod in self.state.pods.values() if pod.namespace == RESERVATIONS]:
            self.drop(pod)
        for work in trace.inherited:
            self._track(work)
        for time, event in trace.events:
            self.schedule(time, partial(self._apply, event))
        for work in trace.work:
            if work.withdrawn is not None:
                self.schedule(work.withdrawn, partial(self._withdraw, work))
            elif isinstance(work, TracedPod) and work.deleted is not None:
                self.schedule(work.deleted, partial(self._clean_up_pod, work))
        for since, until in trace.gaps:
            # As in the record, what falls into a gap happens at its end, and no usage is measured.
            self._run_until(since)
            for time, edge in ((since, Stopped()), (until, Started(self.policy.record))):
                self._meter.saw(Record(self.state.seq, time, edge), self.state, self.state)
            self.now = until
        self._run_until(trace.until)
        return self._meter.usage(self.state, trace.until)

    def update(self, pod: Pod) -> None:
        super().update(pod)
        if (traced := self._traced.get(pod.key)) and pod.node and traced not in self._begun:
            self._begun.add(traced)
            self._schedule_dependents(traced.after_start)

    def _run_until(self, until: float) -> None:
        # The timeline rounds its times.
        for _ in self.running(max(until, round(until, 6))):
            pass

    def _apply(self, event: TraceEvent) -> None:
        match event:
            case Observed(seen):
                self._discard_namesake(seen.kind, seen.key, seen.uid)
                self.record(Observed(self.policy.typed(seen)))
            case Deleted():
                self.record(event)
            case Cleanup(deletion):
                self._deferred_deletions[deletion.kind, deletion.key] = deletion
                self._clean_up(deletion.kind, deletion.key)
            case TracedJob():
                self._apply(Observed(event.object))
                self._track(event)
            case TracedPod() if event not in self._ended:
                self.runs.pop(event.pod.key, None)
                self._traced[event.pod.key] = event
                self.add_pod(event.pod, Arrival(event.pod))
                self._track(event)

    def _track(self, work: TracedPod | TracedJob) -> None:
        """What runs already has only the rest of its time to go."""
        if isinstance(work, TracedPod):
            self._traced[work.pod.key], pods = work, [work.pod.key]
        else:
            self._traced_jobs[work.key] = work
            self.start_job(work.key)
            pods = sorted(job_state.pods.by_key) if (job_state := self.state.jobs.get(work.key)) else []
        for key in pods:
            if (left := work.left(0.0)) is not None and key in self.state.starts:
                end = max(self.state.starts[key] + left, self.now)
                self.schedule(end, partial(self.finish_pod, key, self.state.pods[key].uid))

    def _work_of(self, pod: str) -> Work | None:
        return self._traced.get(pod) or self._traced_jobs.get(self.state.members[pod].job)

    def arrival_of(self, pod: Pod) -> Arrival:
        work = self._work_of(pod.key)
        runtime = work.left(self._done.get(work, 0.0)) if work else None
        return dataclasses.replace(super().arrival_of(pod), runtime=runtime, grace=self._grace)

    def evict_victims(self, evict: Evict) -> None:
        starts = self.state.starts
        running = (victim.pod for victim in evict.victims if victim.pod in self.state.pods and victim.pod in starts)
        for work, start in {self._work_of(pod): starts[pod] for pod in running}.items():
            if work:
                self._done[work] += self.now - start
        super().evict_victims(evict)

    def finish_pod(self, key: str, uid: str) -> None:
        pod, traced = self.state.pods.get(key), self._traced.get(key)
        if pod is None or pod.uid != uid or pod.finished:
            return
        self.update(replace(pod, finished=True, succeeded=traced.succeeded if traced else True))
        job_state, reads = self.state.jobs.get(self.state.members[key].job), self._reads(key)
        if traced:
            self._end(traced)
            self._clean_up_pod(traced)
        elif job_state and not job_state.pods.count(*_ACTIVE):
            self.jobs.state_operator.end(job_state, "Succeeded")
        for read in reads:
            self._clean_up(*read)

    def remove_pod(self, key: str, uid: str, *, returns: bool) -> None:
        member, traced, reads = self.state.members.get(key), self._traced.get(key), self._reads(key)
        super().remove_pod(key, uid, returns=returns)
        if not (member and traced) or key in self.state.pods:
            return
        if returns and member.pod.owners and traced not in self._ended:
            self._requeued[member.job].append(traced)
            return
        self._end(traced)
        for read in reads:
            self._clean_up(*read)

    def _restore(self, job: str) -> None:
        """Those that came only once others had started do so again."""
        traced_pods = set(self._requeued.pop(job, ()))
        self._begun -= traced_pods
        later = {dependent.traced for traced in traced_pods for dependent in traced.after_start}
        for traced in sorted(traced_pods - later, key=lambda traced: traced.pod.name):
            self._create(traced)

    def _create(self, traced: TracedPod) -> None:
        if not (
            traced in self._ended or (self._traced.get(traced.pod.key) is traced and traced.pod.key in self.state.pods)
        ):
            self._traced[traced.pod.key] = traced
            self.create(Arrival(replace(traced.pod, node="", allotted=(), started=0.0)))

    def _end(self, traced: TracedPod) -> None:
        if traced not in self._ended:
            self._ended.add(traced)
            self._schedule_dependents(traced.after_end)

    def _schedule_dependents(self, dependents: list[DependentPod]) -> None:
        for delay, traced in dependents:
            self.schedule(self.now + delay, partial(self._create, traced))

    def _withdraw(self, work: TracedPod | TracedJob) -> None:
        if isinstance(work, TracedJob):
            self._discard(work.object.kind, work.object.key, work.object.uid)
            return
        self._ended.add(work)
        if self._traced.get(work.pod.key) is work and (pod := self.state.pods.get(work.pod.key)):
            self.drop(pod)

    def _discard_namesake(self, kind: str, key: str, uid: str) -> None:
        """An earlier job of its name had gone by now, though here it may be late."""
        if (former := self._deferred_deletions.get((kind, key))) and former.uid != uid:
            self._discard(kind, key, former.uid)

    def _discard(self, kind: str, key: str, uid: str) -> None:
        self._deferred_deletions.pop((kind, key), None)
        if (found := self.state.objects(kind).get(key)) and found.uid == uid:
            for pod in self._pods_reading(kind, key):
                self._ended.update([self._traced[pod.key]] if pod.key in self._traced else ())
                self.drop(pod)
            self.record(Deleted(kind, key, uid))

    def _clean_up_pod(self, traced: TracedPod) -> None:
        pod = self.state.pods.get(traced.pod.key) if self._traced.get(traced.pod.key) is traced else None
        if pod and pod.finished and traced.deleted is not None and round(traced.deleted, 6) <= self.now:
            self.record(Deleted(POD.id, pod.key, pod.uid))

    def _clean_up(self, kind: str, key: str) -> None:
        if (deletion := self._deferred_deletions.get((kind, key))) is None:
            return
        pods = self._pods_reading(kind, key)
        jobs = list(filter(None, map(self.state.jobs.get, self.state.dependents.get((kind, key), ()))))
        traced_pods = [self._traced[pod.key] for pod in pods if pod.key in self._traced]
        if not (
            any(not pod.finished for pod in pods)
            or any(each.expected or self._requeued.get(each.key) for each in jobs)
            or any(dependent.traced not in self._ended for traced in traced_pods for dependent in traced.after_end)
        ):
            self._discard(kind, key, deletion.uid)

    def _pods_reading(self, kind: str, key: str) -> list[Pod]:
        return list(filter(None, map(self.state.pods.get, sorted(self.state.dependents.get((kind, key), ())))))

    def _reads(self, pod: str) -> list[tuple[str, str]]:
        return sorted(claim.reads) if (claim := self.state.ownerships.get(pod)) else []
