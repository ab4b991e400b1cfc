"""Carries out a decision to evict, as far as it still stands, in a way that fails no job.

An operator counts a pod that somebody else deletes as a failure. So a job that loses all its pods is suspended, and its
operator deletes them. Where only some go, they are of roles that the job can lose, and a Job's pods first lose the
finalizer by which they would be counted. Admitted jobs are left to the job reconciler, which suspends them.
"""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from moorage.core.control.job_reconciler import announce, mark_pods
from moorage.core.control.state_store import StateStore
from moorage.core.control.writes import ObjectCopy
from moorage.core.errors import FieldError
from moorage.core.events import Evict, EvictFailed
from moorage.core.fold.jobs.desired import JobEdit, are_replaceable, edit_for_eviction, pod_finalizer
from moorage.core.fold.jobs.mutations import Mutation, resume, untrack
from moorage.core.framework.jobs import JobKind, Phase
from moorage.core.model.admission import Ground
from moorage.core.model.objects import POD
from moorage.core.model.pod import Binding
from moorage.core.model.workload import MemberPhase
from moorage.core.policy import Policy
from moorage.core.ports import Executor, WriteError
from moorage.core.state.jobs import JobState

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
# The pauses between tries of an edit that is refused, as while some webhook restarts.
_RETRY_SECONDS = (0.25, 0.5, 1, 2, 4)
# For an operator to delete the pods of a job that we have suspended. We then evict them, if that cannot fail the job.
# Otherwise we wait so many times as long, and the planner then looks for other victims.
_OPERATOR_SECONDS = 30.0
_MOST_WAITS = 10
# An owner that undoes so many suspends cannot keep its pods that way.
_MOST_SUSPENDS = 3

_NOT_NEEDED = "its room was no longer needed"

# Victims, by the key of their job or their workload.
_Victims = Mapping[str, list[Binding]]
_Write = Callable[[ObjectCopy, Mutation], Awaitable[object]]


class Eviction:
    def __init__(self, evict: Evict, state_store: StateStore, executor: Executor, policy: Policy) -> None:
        self._evict = evict
        self._state_store = state_store
        self._executor = executor
        self._policy = policy

    async def run(self) -> None:
        victims = self._evict.victims
        # A victim's bind that has yet to be sent is withdrawn instead, which costs nobody anything.
        await self._until(
            lambda: not any(each.pod in self._state_store.state.assumed for each in self._staying(victims))
        )
        self._tell_admitted_victims()
        groups, jobs = self._divided()
        # A gang that has lost members by such a withdrawal cannot stay, whatever becomes of the plan.
        members = filter(None, (self._state_store.state.members.get(victim.pod) for victim in victims))
        begun = {key for each in members if each.phase is MemberPhase.PENDING for key in (each.workload_key, each.job)}
        await asyncio.gather(
            self._all_or_none(
                {key: own for key, own in groups.items() if key not in begun},
                {key: own for key, own in jobs.items() if key not in begun},
            ),
            *(self._evict_pods([own], _always) for key, own in groups.items() if key in begun),
            *(self._stop_job(key, own, _always) for key, own in jobs.items() if key in begun),
        )

    def _tell_admitted_victims(self) -> None:
        state = self._state_store.state
        for victim in self._evict.victims:
            job_state = state.jobs.get(state.members[victim.pod].job) if victim.pod in state.pods else None
            if job_state and job_state.phase is Phase.STOPPING and not job_state.resolved.terms.gate:
                self._executor.evicted(victim, self._evict.ground, self._evict.message)

    def _divided(self) -> tuple[_Victims, _Victims]:
        """Return the victims that are evicted themselves, by workload; and those whose job is edited, by job."""
        state = self._state_store.state
        groups: dict[str, list[Binding]] = defaultdict(list)
        jobs: dict[str, list[Binding]] = defaultdict(list)
        edits: dict[str, JobEdit | None] = {"": None}
        for victim in self._staying(self._evict.victims):
            member = state.members[victim.pod]
            if member.job not in edits:
                edits[member.job] = edit_for_eviction(state.jobs[member.job], self._evict, state.time)
            (jobs[member.job] if edits[member.job] else groups[member.workload_key or ""]).append(victim)
        return groups, jobs

    async def _all_or_none(self, groups: _Victims, jobs: _Victims) -> None:
        """Rehearse the edits where there are several parts, so that one refusal stops nobody for nothing."""
        rehearsed = list(jobs) if len(groups) + len(jobs) > 1 and self._evict.hold else []
        refusals = await asyncio.gather(
            *(self._edit_job(key, ObjectCopy.rehearse, self._still_wanted) for key in rehearsed)
        )
        if refused := {key: refusal for key, refusal in zip(rehearsed, refusals, strict=True) if refusal}:
            staying = [victim for own in (*groups.values(), *jobs.values()) for victim in own]
            self._fail(staying, [victim for key in refused for victim in jobs[key]], refused[min(refused)])
        elif await self._evict_pods(list(groups.values()), self._still_wanted):
            await asyncio.gather(*(self._stop_job(key, own, self._still_wanted) for key, own in jobs.items()))
        elif jobs:
            self._fail([victim for own in jobs.values() for victim in own], [], _NOT_NEEDED)

    async def _stop_job(self, key: str, victims: list[Binding], wanted: Callable[[], bool]) -> None:
        """Suspend the job or, at its time limit, end it; and see that its pods go."""
        evict, job_state = self._evict, self._state_store.state.jobs.get(key)
        refusal = await self._edit_job(key, ObjectCopy.edit, wanted)
        if evict.ground is Ground.TIME_LIMIT:
            if job_state and not refusal:
                announce(self._executor, job_state, "Warning", evict.ground.value, evict.message)
            await self._evict_pods([self._staying(victims)], _always)
            return
        if refusal:
            self._fail(victims, [] if refusal == _NOT_NEEDED else victims, refusal)
            return
        if job_state:
            announce(self._executor, job_state, "Normal", evict.ground.value, evict.message)
        for victim in victims:
            self._executor.evicted(victim, evict.ground, evict.message)
        await self._see_pods_go(key, victims)

    async def _see_pods_go(self, key: str, victims: list[Binding]) -> None:
        """Wait for a suspended job's operator to delete its pods. Evict them if that is safe, or its owner resists."""
        suspends = 1
        for _ in range(_MOST_WAITS):
            with suppress(TimeoutError):
                async with asyncio.timeout(_OPERATOR_SECONDS):
                    await self._until(lambda: not self._staying(victims))
            job_state, staying = self._state_store.state.jobs.get(key), self._staying(victims)
            if not (job_state and self._operator_must_delete(job_state, staying)):
                break
            with suppress(WriteError):
                # This writes only if somebody has resumed the job since.
                suspends += await self._suspend_again(job_state)
            if suspends > _MOST_SUSPENDS:
                message = f"{job_state.resolved.id.full_title} keeps being resumed, so its pods are evicted"
                announce(self._executor, job_state, "Warning", "Reverted", message)
                break
        else:
            assert job_state is not None
            await self._give_up(job_state, staying, untouched=staying == victims)
            return
        await self._evict_pods([staying], _always)

    def _operator_must_delete(self, job_state: JobState, victims: list[Binding]) -> bool:
        """Say whether evicting these would fail the job. A pod that only has its labels is nobody's to delete."""
        owners = ((victim, self._state_store.state.pods[victim.pod].controller) for victim in victims)
        operated = [victim for victim, owner in owners if owner and owner.kind_id in self._policy.job_kinds]
        return not are_replaceable(job_state, operated)

    async def _suspend_again(self, job_state: JobState) -> bool:
        edit = edit_for_eviction(job_state, self._evict, self._state_store.now())
        return edit is not None and await self._live(job_state).edit(edit.change)

    async def _give_up(self, job_state: JobState, staying: list[Binding], *, untouched: bool) -> None:
        """Resume a job that has all its pods yet, or it would die beside the victims that are chosen instead."""
        message = f"{job_state.resolved.id.full_title} was suspended, but its operator has not deleted its pods"
        announce(self._executor, job_state, "Warning", "OperatorStalled", message)
        if untouched and isinstance(kind := job_state.resolved.kind, JobKind):
            with suppress(WriteError):
                await self._live(job_state).edit(partial(resume, kind=kind))
        self._fail(staying, staying, message)

    def _live(self, job_state: JobState) -> ObjectCopy:
        kind, job = job_state.resolved.kind, job_state.resolved.id
        assert isinstance(kind, JobKind)
        return ObjectCopy(self._executor, kind.kind, job.namespace, job.name, job_state.resolved.source.uid)

    async def _edit_job(self, key: str, write: _Write, wanted: Callable[[], bool]) -> str:
        """Make or rehearse the edit that is due to the job, with retries. Return why that failed, or nothing."""
        for pause in (*_RETRY_SECONDS, None):
            job_state = self._state_store.state.jobs.get(key)
            if job_state is None:
                return ""
            edit = edit_for_eviction(job_state, self._evict, self._state_store.now())
            if edit is None or not wanted():
                return _NOT_NEEDED
            job = job_state.resolved.id
            try:
                if write is ObjectCopy.edit and self._evict.ground is not Ground.TIME_LIMIT:
                    await mark_pods(self._executor, job_state, self._state_store.state, edit.message)
                await write(self._live(job_state), edit.change)
                return ""
            except (WriteError, FieldError) as error:
                refusal = f"{job.full_title} cannot be stopped: {error}"
                log.warning("cannot update a job", extra={"job": key, "error": str(error)})
            if pause is None:
                announce(self._executor, job_state, "Warning", "WriteFailed", refusal)
            await asyncio.sleep(pause or 0)
        return refusal

    async def _evict_pods(self, groups: list[list[Binding]], wanted: Callable[[], bool]) -> bool:
        """Evict these workloads' pods, and say whether all of them went."""
        groups = [sorted(group, key=self._goes_last) for group in groups if group]
        if not (victims := tuple(victim for group in groups for victim in group)):
            return True
        counted = self._evict.ground is not Ground.TIME_LIMIT and any(map(self._finalizer_of, victims))
        evict = replace(self._evict, victims=victims)
        if failed := await self._executor.evict(evict, groups, wanted, self._untrack if counted else None):
            self._record(failed)
        return failed is None

    def _finalizer_of(self, victim: Binding) -> str:
        pod = self._state_store.state.pods.get(victim.pod)
        return pod_finalizer(pod, self._policy) if pod else ""

    async def _untrack(self, victim: Binding) -> str:
        """Take its job's finalizer off the pod, and return the version that it must still have when it is evicted."""
        if not (finalizer := self._finalizer_of(victim)):
            return ""
        namespace, _, name = victim.pod.partition("/")
        live = ObjectCopy(self._executor, POD, namespace, name, victim.uid)
        await live.edit(partial(untrack, finalizer=finalizer))
        pod = await live.read()
        return str(pod["metadata"]["resourceVersion"]) if pod else ""

    def _fail(self, staying: list[Binding], refused: list[Binding], message: str) -> None:
        self._record(EvictFailed(tuple(staying), tuple(victim.pod for victim in refused), message))

    def _record(self, failed: EvictFailed) -> None:
        log.warning("eviction failed", extra={"workload": self._evict.workload, "detail": failed.message})
        self._state_store.record(failed)

    def _goes_last(self, victim: Binding) -> bool:
        """Return True for the pods to evict last: those that create the others, such as a Spark driver."""
        state = self._state_store.state
        job_state = state.jobs.get(state.members[victim.pod].job) if victim.pod in state.members else None
        role = job_state.pods.by_key[victim.pod].role if job_state else None
        return job_state is not None and any(
            each.name == role and not each.later for each in job_state.resolved.job.roles
        )

    def _staying(self, victims: Iterable[Binding]) -> list[Binding]:
        state = self._state_store.state
        return [
            victim for victim in victims if victim.pod in state.evicting and state.pods[victim.pod].uid == victim.uid
        ]

    def _still_wanted(self) -> bool:
        """The hold goes if its pods do, or find room elsewhere. Other plans may count on these victims too."""
        holds, hold = self._state_store.state.holds, self._evict.hold
        if hold is None or holds.get(hold.key) is hold:
            return True
        victims = set(self._evict.victims)
        return any(not victims.isdisjoint(other.awaits) for other in holds.values())

    @staticmethod
    async def _until(done: Callable[[], bool]) -> None:
        while not done():  # noqa: ASYNC110 - the state has no event for this
            await asyncio.sleep(_POLL_SECONDS)


def _always() -> bool:
    return True
