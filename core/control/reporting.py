"""What users are told through pod conditions and Kubernetes Events: why work waits, and what cannot be read."""

import logging
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

from moorage.core.control.state_store import StateStore
from moorage.core.events import BindFailed, Overdue, Wait
from moorage.core.framework.jobs import Lookup
from moorage.core.model.meta import Owner
from moorage.core.model.objects import POD, Kind, Object, pod_reference, warnings_for
from moorage.core.model.pod import Cause, Pod
from moorage.core.model.workload import Member
from moorage.core.notices import Notice, notice_on_crd, notice_on_pod
from moorage.core.policy import Policy
from moorage.core.ports import Executor
from moorage.core.state.cluster import ClusterState
from moorage.core.state.jobs import JobState
from moorage.core.visibility import as_seen_in

log = logging.getLogger(__name__)

_MOST_REMEMBERED = 10_000
# A job whose pods come in waves gets an Event with the same reason again only after so long.
_REPEAT_SECONDS = 600.0


def post_job_event(executor: Executor, job: JobState, severity: str, reason: str, message: str) -> None:
    source = job.resolved.source
    executor.post_event(source.owners[0], source.namespace, severity, reason, message)


def warn_on_pod(executor: Executor, pod: Pod, reason: str, message: str) -> None:
    executor.post_event(pod_reference(pod), pod.namespace, "Warning", reason, message)


class UnschedulableReporter:
    """Says why work waits: in each pod's `PodScheduled=False`, and in an Event on its job for each new reason.

    `_last_event` has the reason and time of each job's last Event, by uid. `has_held` is set by the first hold, since a
    hold makes the state forget what its pods were told.
    """

    def __init__(self, store: StateStore, executor: Executor) -> None:
        self._store = store
        self._executor = executor
        self._last_event: OrderedDict[str, tuple[str, float]] = OrderedDict()
        self.has_held = False

    def record_wait(self, wait: Wait, now: float) -> None:
        before = self._store.state
        self.record_and_report(wait, wait.pods, wait.cause, now, with_event=not wait.review)
        if self._store.state.jobs and not wait.review:
            self._report_on_job(wait, before)

    def record_and_report(
        self, event: Wait | BindFailed, pods: tuple[str, ...], cause: Cause, now: float, *, with_event: bool
    ) -> None:
        """Record the event and, once that is durable, write its cause on those of the pods that do not show it."""
        state = self._store.state
        nominated = state.nominations(event) if isinstance(event, Wait) else {}

        shown = as_seen_in(pods[0].partition("/")[0], cause)

        def needs_write(pod: Pod) -> bool:
            # After a restart, a pod may already say this. Once we have written to it, the watch may be behind.
            written = self.has_held or pod.key in state.causes
            return written or (pod.reported, pod.nominated) != (shown, nominated.get(pod.key, ""))

        stale = [key for key in pods if key in state.pods and needs_write(state.pods[key])]

        def report() -> None:
            latest = self._store.state
            for key in stale:
                if latest.causes.get(key) == cause:
                    node = nominated.get(key, "")
                    self._executor.report_waiting(latest.pods[key], shown, nominated=node, with_event=with_event)

        self._store.record(event, at=now)
        self._store.when_durable(report)

    def report_overdue(self, overdue: Overdue, before: ClusterState) -> None:
        """Put a warning on each of our pods that is stuck terminating, and on its job."""
        members = (before.members[each.pod] for each in overdue.pods)
        for member in (each for each in members if each.membership):
            pod = member.pod
            message = (
                f"pod {pod.name} has not finished terminating on node {pod.node}, and may still be running. It keeps "
                "its room there, but no longer counts in its job or its queue"
            )
            for about in (pod_reference(pod), *islice(_jobs_of(member, before), 1)):
                self._warn_when_durable(about, pod.namespace, "StuckTerminating", message)

    def _warn_when_durable(self, about: Owner, namespace: str, reason: str, message: str) -> None:
        self._store.when_durable(partial(self._executor.post_event, about, namespace, "Warning", reason, message))

    def _report_on_job(self, wait: Wait, state: ClusterState) -> None:
        member, now = state.members[wait.pods[0]], self._store.now()
        shown = as_seen_in(member.pod.namespace, wait.cause)
        # After a restart, a pod that already says so shows that its job has been told.
        if (pod := state.pods.get(member.pod.key)) and pod.reported == shown:
            return
        if (job := next(_jobs_of(member, state), None)) is None:
            return
        reason, since = self._last_event.pop(job.uid, ("", 0.0))
        if reason != wait.reason or now > since + _REPEAT_SECONDS:
            since = now
            self._warn_when_durable(job, member.pod.namespace, wait.reason, shown.message)
        self._last_event[job.uid] = wait.reason, since
        if len(self._last_event) > _MOST_REMEMBERED:
            self._last_event.popitem(last=False)


def _jobs_of(member: Member, state: ClusterState) -> Iterator[Owner]:
    """Yield what may stand for a pod's job, best first: the job's own object, then the pod's controller."""
    owners = state.jobs[member.job].resolved.source.owners[:1] if member.job else ()
    yield from (owner for owner in owners if owner.kind != POD.name)
    if member.pod.key in state.ownerships and (controller := member.pod.controller):
        yield controller


class ObjectWarner:
    """Warns, in Events and in the process's log, of objects that Moorage cannot read or only partly honours.

    Of work that cannot be read as a job, each owner gets one Event, and the log one line for each kind of owner.
    """

    def __init__(self, policy: Policy, store: StateStore, executor: Executor | None) -> None:
        self._policy = policy
        self._store = store
        self._executor = executor
        self._sent: OrderedDict[Hashable, None] = OrderedDict()

    def check_pod(self, pod: Pod) -> None:
        """Warn if a pending pod belongs to a kind of job or group that is not read."""
        if pod.node or not (pod.owners or pod.scheduling_group):
            return
        if notice := notice_on_pod(pod, self._policy, Lookup(self._store.state.objects)):
            # Pods with no owner share the Event of the first of their group.
            self._send(notice, pod.namespace, pod.scheduling_group if notice.about.kind == POD.name else notice.about)

    def check_settings(self, found: Object[Any], former: Object[Any] | None) -> None:
        """Warn of each of an object's settings that has no effect, unless its former version had it too."""
        kind = self._policy.kinds[found.kind]
        if not (kind.remarks or kind.exhaustive):
            return
        known = set(warnings_for(former, kind)) if former else set()
        for reason, message in (each for each in warnings_for(found, kind) if each not in known):
            log.warning("a setting has no effect", extra={"kind": kind.name, "key": found.key, "detail": message})
            if self._executor:
                about = Owner(found.api_version or kind.api_version, kind.name, found.name, found.uid)
                self._executor.post_event(about, found.namespace, "Warning", reason, message)

    def unreadable(self, kind: Kind[Any], served: Sequence[str]) -> None:
        notice = notice_on_crd(kind, served, self._policy)
        self._send(notice, "", notice.message, topic=kind.id)

    def _send(self, notice: Notice, namespace: str, subject: Hashable, topic: str = "") -> None:
        about, reason, message = notice
        if self._is_new((reason, topic or about.kind_id)):
            key = f"{namespace}/{about.name}".lstrip("/")
            log.warning("a kind or version is not read", extra={"kind": about.kind_id, "key": key, "detail": message})
        if self._executor and self._is_new((reason, namespace, subject)):
            self._executor.post_event(about, namespace, "Warning", reason, message)

    def _is_new(self, key: Hashable) -> bool:
        new = key not in self._sent
        self._sent[key] = None
        self._sent.move_to_end(key)
        if len(self._sent) > _MOST_REMEMBERED:
            self._sent.popitem(last=False)
        return new
