"""Says on a job why it waits, in an Event: once for each new reason, however many pods have that."""

from collections import OrderedDict
from collections.abc import Iterator
from functools import partial

from moorage.core.control.recorder import Recorder
from moorage.core.events import Wait
from moorage.core.model.meta import Owner
from moorage.core.model.objects import POD
from moorage.core.model.pod import Cause
from moorage.core.model.workload import Member
from moorage.core.ports import Executor
from moorage.core.sight import Sight
from moorage.core.state import ClusterState

_MOST_REMEMBERED = 10_000
# A job whose pods come in waves is told the same again only after so long.
_REPEAT_SECONDS = 600.0


class Crier:
    def __init__(self, recorder: Recorder, executor: Executor) -> None:
        self._recorder = recorder
        self._executor = executor
        # By the job's uid, its last reason, and when that was told.
        self._told: OrderedDict[str, tuple[str, float]] = OrderedDict()

    def cry(self, wait: Wait, state: ClusterState) -> None:
        member, now = state.members[wait.pods[0]], self._recorder.now()
        # After a restart, a pod that already says so shows that its job has been told.
        if (pod := state.pods.get(member.pod.key)) and pod.reported == Cause(wait.reason, wait.message):
            return
        if (job := next(_jobs_of(member, state), None)) is None:
            return
        reason, since = self._told.pop(job.uid, ("", 0.0))
        if reason != wait.reason or now > since + _REPEAT_SECONDS:
            since, namespace = now, member.pod.namespace
            message = Sight(frozenset([namespace])).told(wait.message)
            announce = partial(self._executor.announce, job, namespace, "Warning", wait.reason, message)
            self._recorder.when_durable(announce)
        self._told[job.uid] = wait.reason, since
        if len(self._told) > _MOST_REMEMBERED:
            self._told.popitem(last=False)


def _jobs_of(member: Member, state: ClusterState) -> Iterator[Owner]:
    """Its job's own object or, where its job is only pods, its controller."""
    owners = state.jobs[member.job].charter.source.owners[:1] if member.job else ()
    yield from (owner for owner in owners if owner.kind != POD.name)
    if member.pod.key in state.claims and (controller := member.pod.controller):
        yield controller
