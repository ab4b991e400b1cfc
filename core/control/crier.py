"""Says why work waits: on each pod, and in an Event on its job, once for each new reason."""

from collections import OrderedDict
from collections.abc import Iterator
from functools import partial
from itertools import islice

from moorage.core.control.recorder import Recorder
from moorage.core.events import BindFailed, Overdue, Wait
from moorage.core.model.meta import Owner
from moorage.core.model.objects import POD
from moorage.core.model.pod import Cause, Pod
from moorage.core.model.workload import Member
from moorage.core.ports import Executor
from moorage.core.state.cluster import ClusterState
from moorage.core.visibility import Visibility

_MOST_REMEMBERED = 10_000
# A job whose pods come in waves is told the same again only after so long.
_REPEAT_SECONDS = 600.0


class Crier:
    def __init__(self, recorder: Recorder, executor: Executor) -> None:
        self._recorder = recorder
        self._executor = executor
        # By the job's uid, its last reason, and when that was told.
        self._told: OrderedDict[str, tuple[str, float]] = OrderedDict()
        # A hold makes the state forget what its pods were told.
        self.has_held = False

    def tell(self, wait: Wait, now: float) -> None:
        before = self._recorder.state
        self.tell_pods(wait, wait.pods, Cause(wait.reason, wait.message), now, announce=not wait.review)
        if self._recorder.state.jobs and not wait.review:
            self._tell_job(wait, before)

    def tell_pods(
        self, event: Wait | BindFailed, pods: tuple[str, ...], cause: Cause, now: float, *, announce: bool
    ) -> None:
        """Record the event, and report it once that is durable."""
        state = self._recorder.state
        nominated = state.nominations(event) if isinstance(event, Wait) else {}

        def is_news(pod: Pod) -> bool:
            # After a restart, a pod may already say this. Once we have written to it, the watch may be behind.
            written = self.has_held or pod.key in state.causes
            return written or (pod.reported, pod.nominated) != (cause, nominated.get(pod.key, ""))

        news = [key for key in pods if key in state.pods and is_news(state.pods[key])]

        def report() -> None:
            latest = self._recorder.state
            for key in news:
                if latest.causes.get(key) == cause:
                    self._executor.report(latest.pods[key], cause, nominated=nominated.get(key, ""), announce=announce)

        self._recorder.record(event, at=now)
        self._recorder.when_durable(report)

    def tell_overdue(self, overdue: Overdue, before: ClusterState) -> None:
        """Put a warning on each of our pods that is stuck, and on its job."""
        for member in (before.members[each.pod] for each in overdue.pods):
            pod = member.pod
            message = (
                f"pod {pod.name} has not finished terminating on node {pod.node}, and may still be running. It keeps "
                "its room there, but no longer counts in its job or its queue"
            )
            subjects = [Owner(POD.api_version, POD.name, pod.name, pod.uid), *islice(_jobs_of(member, before), 1)]
            for about in subjects if member.membership else ():
                announce = partial(
                    self._executor.announce, about, pod.namespace, "Warning", "StuckTerminating", message
                )
                self._recorder.when_durable(announce)

    def _tell_job(self, wait: Wait, state: ClusterState) -> None:
        member, now = state.members[wait.pods[0]], self._recorder.now()
        # After a restart, a pod that already says so shows that its job has been told.
        if (pod := state.pods.get(member.pod.key)) and pod.reported == Cause(wait.reason, wait.message):
            return
        if (job := next(_jobs_of(member, state), None)) is None:
            return
        reason, since = self._told.pop(job.uid, ("", 0.0))
        if reason != wait.reason or now > since + _REPEAT_SECONDS:
            since, namespace = now, member.pod.namespace
            message = Visibility(frozenset([namespace])).told(wait.message)
            announce = partial(self._executor.announce, job, namespace, "Warning", wait.reason, message)
            self._recorder.when_durable(announce)
        self._told[job.uid] = wait.reason, since
        if len(self._told) > _MOST_REMEMBERED:
            self._told.popitem(last=False)


def _jobs_of(member: Member, state: ClusterState) -> Iterator[Owner]:
    """Its job's own object or, where its job is only pods, its controller."""
    owners = state.jobs[member.job].resolved.source.owners[:1] if member.job else ()
    yield from (owner for owner in owners if owner.kind != POD.name)
    if member.pod.key in state.ownerships and (controller := member.pod.controller):
        yield controller
