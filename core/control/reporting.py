"""Says why work waits: on each pod, and in an Event on its job, once for each new reason.

Sends the notices on work that cannot be read as a job, each as a Warning Event and a line of the log.
"""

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
from moorage.core.model.objects import POD, Kind
from moorage.core.model.pod import Cause, Pod
from moorage.core.model.workload import Member
from moorage.core.notices import Notice, notice_on_crd, notice_on_pod
from moorage.core.policy import Policy
from moorage.core.ports import Executor
from moorage.core.state.cluster import ClusterState
from moorage.core.visibility import Visibility

_MOST_REMEMBERED = 10_000
# A job whose pods come in waves is told the same again only after so long.
_REPEAT_SECONDS = 600.0


class UnschedulableReporter:
    def __init__(self, state_store: StateStore, executor: Executor) -> None:
        self._state_store = state_store
        self._executor = executor
        # By the job's uid, its last reason, and when that was told.
        self._told: OrderedDict[str, tuple[str, float]] = OrderedDict()
        # A hold makes the state forget what its pods were told.
        self.has_held = False

    def tell(self, wait: Wait, now: float) -> None:
        before = self._state_store.state
        self.tell_pods(wait, wait.pods, Cause(wait.reason, wait.message), now, announce=not wait.review)
        if self._state_store.state.jobs and not wait.review:
            self._tell_job(wait, before)

    def tell_pods(
        self, event: Wait | BindFailed, pods: tuple[str, ...], cause: Cause, now: float, *, announce: bool
    ) -> None:
        """Record the event, and report it once that is durable."""
        state = self._state_store.state
        nominated = state.nominations(event) if isinstance(event, Wait) else {}

        def is_news(pod: Pod) -> bool:
            # After a restart, a pod may already say this. Once we have written to it, the watch may be behind.
            written = self.has_held or pod.key in state.causes
            return written or (pod.reported, pod.nominated) != (cause, nominated.get(pod.key, ""))

        news = [key for key in pods if key in state.pods and is_news(state.pods[key])]

        def report() -> None:
            latest = self._state_store.state
            for key in news:
                if latest.causes.get(key) == cause:
                    self._executor.report(latest.pods[key], cause, nominated=nominated.get(key, ""), announce=announce)

        self._state_store.record(event, at=now)
        self._state_store.when_durable(report)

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
                self._state_store.when_durable(announce)

    def _tell_job(self, wait: Wait, state: ClusterState) -> None:
        member, now = state.members[wait.pods[0]], self._state_store.now()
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
            self._state_store.when_durable(announce)
        self._told[job.uid] = wait.reason, since
        if len(self._told) > _MOST_REMEMBERED:
            self._told.popitem(last=False)


def _jobs_of(member: Member, state: ClusterState) -> Iterator[Owner]:
    """Its job's own object or, where its job is only pods, its controller."""
    owners = state.jobs[member.job].resolved.source.owners[:1] if member.job else ()
    yield from (owner for owner in owners if owner.kind != POD.name)
    if member.pod.key in state.ownerships and (controller := member.pod.controller):
        yield controller


log = logging.getLogger(__name__)


class UnreadableKindReporter:
    """Each owner gets one Event, and the log gets one line for each kind of owner."""

    def __init__(self, policy: Policy, state_store: StateStore, executor: Executor | None) -> None:
        self._policy = policy
        self._state_store = state_store
        self._executor = executor
        self._sent: OrderedDict[Hashable, None] = OrderedDict()

    def see(self, pod: Pod) -> None:
        if pod.node or not (pod.owners or pod.scheduling_group):
            return
        if notice := notice_on_pod(pod, self._policy, Lookup(self._state_store.state.objects)):
            # Pods with no owner share the Event of the first of their group.
            self._send(notice, pod.namespace, pod.scheduling_group if notice.about.kind == POD.name else notice.about)

    def unreadable(self, kind: Kind[Any], served: Sequence[str]) -> None:
        notice = notice_on_crd(kind, served, self._policy)
        self._send(notice, "", notice.message, topic=kind.id)

    def _send(self, notice: Notice, namespace: str, subject: Hashable, topic: str = "") -> None:
        about, reason, message = notice
        if self._is_new((reason, topic or about.kind_id)):
            key = f"{namespace}/{about.name}".lstrip("/")
            log.warning("a kind or version is not read", extra={"kind": about.kind_id, "key": key, "detail": message})
        if self._executor and self._is_new((reason, namespace, subject)):
            self._executor.announce(about, namespace, "Warning", reason, message)

    def _is_new(self, key: Hashable) -> bool:
        new = key not in self._sent
        self._sent[key] = None
        self._sent.move_to_end(key)
        if len(self._sent) > _MOST_REMEMBERED:
            self._sent.popitem(last=False)
        return new
