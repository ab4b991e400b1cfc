"""Stops pods at their time limit without deleting them, so that their logs and exit codes can still be read.

A pod whose `activeDeadlineSeconds` has passed is stopped by its kubelet, with its grace period, and stays as Failed.
A job that fails has its running pods deleted. So it is first only marked, which keeps its new pods from being placed,
and the job reconciler fails it once its pods have stopped.
"""

import asyncio
import logging
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from moorage.core.control.job_reconciler import job_ref
from moorage.core.control.reporting import post_job_event
from moorage.core.control.state_store import StateStore
from moorage.core.control.writes import ObjectCopy, send
from moorage.core.events import Evict
from moorage.core.fold.jobs.desired import pod_finalizer
from moorage.core.fold.jobs.mutations import Mutation, begin_ending, end, has_started, time_out
from moorage.core.fold.jobs.timed_out import KUBELET_SECONDS, may_stay
from moorage.core.framework.jobs import JobKind, Phase
from moorage.core.model.job import ENDED
from moorage.core.model.objects import POD
from moorage.core.model.pod import Binding, Pod
from moorage.core.policy import Policy
from moorage.core.ports import Executor, ObjectRef, ObjectWrite, WriteError
from moorage.core.state.jobs import JobState
from moorage.core.visibility import as_seen_in

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
_CONCURRENT_REQUESTS = 16
# How long the watch has to show a job's mark.
_ECHO_SECONDS = 5.0


class TimeLimitStop:
    """The execution of one `Evict` for a time limit. It can be repeated, as it is after a restart."""

    def __init__(self, evict: Evict, store: StateStore, executor: Executor, policy: Policy) -> None:
        self._evict = evict
        self._store = store
        self._executor = executor
        self._policy = policy
        self._slots = asyncio.Semaphore(_CONCURRENT_REQUESTS)

    async def run(self) -> bool:
        """Stop the victims. Return False, with none stopped, if they are to be deleted as other victims are."""
        state, pods, alone = self._store.state, self._running(self._evict.victims), self._evict.spares_job
        if not all(may_stay(pod, state, self._policy, alone=alone) for pod in pods.values()):
            return False
        keys = set() if alone else {state.members[victim.pod].job for victim in pods} - {""}
        jobs = [state.jobs[key] for key in sorted(keys)]
        # The job reconciler waits for an admitted job's pods to stop, so those cannot be left to it.
        admitted = any(job.phase is not Phase.FREE for job in jobs)
        # An admitted job whose only limit is its admission's is suspended, and may be activated again.
        has_own_limit = any((own := state.members[victim.pod].membership) and own.time_limit for victim in pods)
        ending = [job for job in jobs if has_own_limit and isinstance(job.resolved.kind, JobKind)]
        can_stay = await asyncio.gather(*map(self._kubelet_can_stop, pods.values()))
        if not ((any(can_stay) or alone or admitted) and (await self._mark(ending) or admitted)):
            return False
        stays = await asyncio.gather(*map(self._time_out, pods, pods.values(), can_stay))
        staying = {victim: pod for (victim, pod), stay in zip(pods.items(), stays, strict=True) if stay}
        await self._delete([victim for victim in pods if victim not in staying], self._evict.graces)
        grace = max((pod.grace for pod in staying.values()), default=0)
        await _until(lambda: not self._running(staying), grace + KUBELET_SECONDS)
        # These have had their grace period.
        late = self._running(staying)
        await self._delete(late, {victim.pod: 1 for victim in late})
        # The job reconciler would wait for the deleted pods, which on a dead node never go.
        for job in ending if late or len(staying) < len(pods) else ():
            kind = job.resolved.kind
            assert isinstance(kind, JobKind)
            await self._update(job_ref(job), partial(end, kind=kind, message=self._message_for(job.key)))
        return True

    def _running(self, victims: Iterable[Binding]) -> dict[Binding, Pod]:
        found = ((victim, self._store.state.pods.get(victim.pod)) for victim in victims)
        own = ((victim, pod) for victim, pod in found if pod and pod.uid == victim.uid)
        return {victim: pod for victim, pod in own if pod.node and not (pod.finished or pod.terminating)}

    async def _kubelet_can_stop(self, pod: Pod) -> bool:
        """A deadline cannot shorten a grace period, and a kubelet that pulls an image does not look at it."""
        node = self._store.state.nodes.get(pod.node)
        if pod.key in self._evict.graces or node is None or node.is_down:
            return False
        async with self._slots:
            with suppress(WriteError):
                return has_started(await ObjectCopy(self._executor, ObjectRef.of(POD, pod)).read() or {})
        return False

    async def _mark(self, jobs: list[JobState]) -> bool:
        """Mark the jobs as ending, and say whether the planner has seen that, and so places no new pod of theirs."""

        def is_seen() -> bool:
            current = filter(None, (self._store.state.jobs.get(job.key) for job in jobs))
            return all(ENDED in job.resolved.source.annotations for job in current)

        for job in jobs:
            if not await self._update(job_ref(job), partial(begin_ending, message=self._message_for(job.key))):
                return False
        await _until(is_seen, _ECHO_SECONDS)
        if not is_seen():
            return False
        for job in jobs:
            post_job_event(self._executor, job, "Warning", self._evict.ground.value, self._message_for(job.key))
        return True

    async def _time_out(self, victim: Binding, pod: Pod, stays: bool) -> bool:
        """Say why on the pod and, if it `stays`, lower its deadline. Return whether its kubelet will now stop it.

        Where the whole job stops, no pod's failure may be counted, or the first would cost the slower ones their logs.
        """
        finalizer = "" if self._evict.spares_job else pod_finalizer(pod, self._policy)
        message = self._message_for(pod.key)
        change = partial(time_out, message=message, finalizer=finalizer, stays=stays)
        if not (await self._update(ObjectRef.of(POD, pod), change) and stays):
            return False
        self._executor.report_evicted(victim, self._evict.ground, message)
        return True

    async def _update(self, target: ObjectRef, change: Mutation) -> bool:
        try:
            async with self._slots:
                await send(self._executor, ObjectWrite("update", target, change=change))
        except WriteError as error:
            log.warning("cannot update an object", extra={"object": target.name, "error": str(error)})
            return False
        return True

    async def _delete(self, victims: Iterable[Binding], graces: Mapping[str, int]) -> None:
        evict = replace(self._evict, victims=tuple(victims), graces=graces)
        if evict.victims and (failed := await self._executor.evict(evict, [evict.victims], lambda: True, None)):
            log.warning("eviction failed", extra={"workload": evict.workload, "detail": failed.message})
            self._store.record(failed)

    def _message_for(self, key: str) -> str:
        return as_seen_in(key.partition("/")[0], self._evict.cause).message


async def _until(done: Callable[[], bool], seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while not done():  # noqa: ASYNC110 - the state has no event for this
                await asyncio.sleep(_POLL_SECONDS)
