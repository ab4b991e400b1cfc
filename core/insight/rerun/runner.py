"""Simulates a trace, and compares the log's usage with two re-runs: under the recorded policy, and under another."""

import dataclasses
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Container, Iterable
from functools import partial

from msgspec.structs import replace

from moorage.core.errors import MoorageError
from moorage.core.events import Decision, Deleted, Evict, Observed, PolicyRecord, Record, Started, Stopped
from moorage.core.fold.snapshot import Snapshot
from moorage.core.framework.jobs import Phase
from moorage.core.insight.answers import Answer, Usage
from moorage.core.insight.history.usage import UsageMeter
from moorage.core.insight.rerun.trace import Cleanup, Trace, TracedJob, TracedPod, TraceEvent, TraceReader, Work
from moorage.core.model.gpus import RESERVATIONS
from moorage.core.model.objects import POD
from moorage.core.model.pod import Pod
from moorage.core.planning.planner import Planner
from moorage.core.policy import Policy
from moorage.core.replay import Replay
from moorage.core.simulation.api_server import Arrival
from moorage.core.simulation.fork import Fork
from moorage.core.simulation.state_operator import StateOperator
from moorage.core.state.jobs import LIVE, JobState, PodPhase

_ACTIVE = (*LIVE, PodPhase.LEAVING)


class _RerunOperator(StateOperator):
    """Gives a requeued job that needs no admission, or a placeholder, the pods back that it had, and no others."""

    def __init__(self, runner: Fork, restore: Callable[[str], None]) -> None:
        super().__init__(runner)
        self._restore = restore

    def reconcile(self, job_state: JobState) -> None:
        job = job_state.resolved.job
        if job_state.resolved.is_placeholder and job_state.phase is Phase.ADMITTED:
            self._restore(job_state.key)
        elif job_state.resolved.terms.queue or job.suspended or job.outcome:
            super().reconcile(job_state)
        else:
            self._restore(job_state.key)


class TraceRunner(Fork):
    """A fork of a trace's first state, in which the trace's events happen and its work runs as long as it did.

    - `_traced` and `_traced_jobs`: what each pod and each job is in the trace, by key.
    - `_begun` and `_ended`: the pods whose dependents have been scheduled.
    - `_requeued`: by job, the pods that a requeue took away.
    - `_done`: how long the runs lasted that were evicted here.
    - `_deferred_deletions`: by kind and key, the objects to delete once their work has ended.
    """

    def __init__(self, trace: Trace, policy: Policy, grace: float) -> None:
        state = replace(Snapshot.of(trace.state), policy=policy.record).restore(policy)
        self._trace, self._grace = trace, grace
        self._traced: dict[str, TracedPod] = {}
        self._ended: set[TracedPod] = set()
        self._requeued: dict[str, list[TracedPod]] = defaultdict(list)
        self._begun: set[TracedPod] = set()
        self._traced_jobs: dict[str, TracedJob] = {}
        self._done: dict[Work, float] = defaultdict(float)
        self._deferred_deletions: dict[tuple[str, str], Deleted] = {}
        super().__init__(state, policy, Planner(policy), trace.since, punctual=False)
        self.jobs.state_operator = _RerunOperator(self, self._restore)
        self.listener = self._meter = UsageMeter(self.state, trace.since, self.policy.devices)

    def measure(self) -> Usage:
        """Run the whole trace, and return its usage."""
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
        """Start to track a pod or a job. If it runs already, it has only the rest of its time to go."""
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
        """Create a requeued job's pods again. Dependent pods follow once the others start, as before."""
        traced_pods = set(self._requeued.pop(job, ()))
        self._begun -= traced_pods
        later = {dependent.traced for traced in traced_pods for dependent in traced.after_start}
        for traced in sorted(traced_pods - later, key=lambda traced: traced.pod.name):
            self._create(traced)

    def _pod_of(self, traced: TracedPod) -> Pod | None:
        """Return the pod that now stands for it, and not a namesake."""
        return self.state.pods.get(traced.pod.key) if self._traced.get(traced.pod.key) is traced else None

    def _create(self, traced: TracedPod) -> None:
        if not (traced in self._ended or self._pod_of(traced)):
            self._traced[traced.pod.key] = traced
            self.create(Arrival(replace(traced.pod, node="", allotted=(), started=0.0)))

    def _end(self, traced: TracedPod) -> None:
        if traced not in self._ended:
            self._ended.add(traced)
            self._schedule_dependents(traced.after_end)

    def _schedule_dependents(self, dependents: Iterable[tuple[float, TracedPod]]) -> None:
        for delay, traced in dependents:
            self.schedule(self.now + delay, partial(self._create, traced))

    def _withdraw(self, work: TracedPod | TracedJob) -> None:
        if isinstance(work, TracedJob):
            self._discard(work.object.kind, work.object.key, work.object.uid)
            return
        self._ended.add(work)
        if pod := self._pod_of(work):
            self.drop(pod)

    def _discard_namesake(self, kind: str, key: str, uid: str) -> None:
        """Delete an earlier job of this name, which in the log had gone by now, though here it may be late."""
        if (former := self._deferred_deletions.get((kind, key))) and former.uid != uid:
            self._discard(kind, key, former.uid)

    def _discard(self, kind: str, key: str, uid: str) -> None:
        """Delete a job or a group at once, with its pods."""
        self._deferred_deletions.pop((kind, key), None)
        if (found := self.state.objects(kind).get(key)) and found.uid == uid:
            for pod in self._pods_reading(kind, key):
                if traced := self._traced.get(pod.key):
                    self._ended.add(traced)
                self.drop(pod)
            self.record(Deleted(kind, key, uid))

    def _clean_up_pod(self, traced: TracedPod) -> None:
        pod = self._pod_of(traced)
        if pod and pod.finished and traced.deleted is not None and round(traced.deleted, 6) <= self.now:
            self.record(Deleted(POD.id, pod.key, pod.uid))

    def _clean_up(self, kind: str, key: str) -> None:
        """Carry out a deferred deletion, if all the object's work has ended."""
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


_USUAL_GRACE = 30.0


class Runtimes(Answer, frozen=True):
    """How many pods or jobs there are, and for how many of them the log shows no runtime."""

    total: int
    unknown: int


class Comparison(Answer, frozen=True, kw_only=True):
    """The usage that was recorded, and that of both re-runs.

    - `rerun`: under the recorded policy, which shows how faithful a re-run is. `alternative` is under the other.
    - `pods` and `jobs`: the pods that arrived, and the jobs that need admission, whose pods are made up.
    - `policies`: how many the log was written under. The last is taken for the recorded one.
    """

    recorded: Usage
    rerun: Usage
    alternative: Usage
    pods: Runtimes
    jobs: Runtimes
    grace_seconds: float
    policies: int


def compare(history: Replay, alternative_to: Callable[[Policy], Policy], mirror_kinds: Container[str]) -> Comparison:
    listeners: tuple[UsageMeter, TraceReader] | None = None
    policies: list[PolicyRecord] = []
    from_nothing = None
    for record, before, after in history.steps(-math.inf):
        from_nothing = before.seq == 0 if from_nothing is None else from_nothing
        # Until its first decision, a new log only lists what was there before it.
        if listeners is None and (isinstance(record.event, Decision) or not from_nothing):
            since = record.time if from_nothing else before.time
            listeners = UsageMeter(before, since, history.policy.devices), TraceReader(before, since, mirror_kinds)
            policies = [before.policy]
        for listener in listeners or ():
            listener.saw(record, before, after)
        if isinstance(record.event, Started) and record.event.policy not in policies:
            policies.append(record.event.policy)
    if listeners is None:
        raise MoorageError("there is nothing to run again: the log has no decision by then")
    meter, trace = listeners[0], listeners[1].trace
    alternative = alternative_to(history.policy)
    grace = round(statistics.median(trace.graces or [_USUAL_GRACE]), 3)
    jobs = [work.unknown for work in trace.work if isinstance(work, TracedJob)]
    pods = [work.unknown for work in trace.work if not isinstance(work, TracedJob)]
    return Comparison(
        recorded=meter.usage(history.state, trace.until),
        rerun=TraceRunner(trace, history.policy, grace).measure(),
        alternative=TraceRunner(trace, alternative, grace).measure(),
        pods=Runtimes(len(pods), sum(pods)),
        jobs=Runtimes(len(jobs), sum(jobs)),
        grace_seconds=grace,
        policies=len(policies),
    )
