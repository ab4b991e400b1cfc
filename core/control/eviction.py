"""Carries out a decision to evict, as far as it still stands, in a way that fails no job.

An operator counts a pod that somebody else deletes as a failure. So a job that loses all its pods is suspended, and its
operator deletes them. Where only some go, they are of roles that the job can lose, and a Job's pods first lose the
finalizer by which they would be counted. Admitted jobs are left to the job reconciler, which suspends them.
"""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from moorage.core.control.job_reconciler import job_ref, mark_pods_disrupted
from moorage.core.control.reporting import post_job_event
from moorage.core.control.state_store import StateStore
from moorage.core.control.time_limit import TimeLimitStop
from moorage.core.control.writes import ObjectCopy, send
from moorage.core.errors import FieldError
from moorage.core.events import Evict, EvictFailed
from moorage.core.fold.jobs.desired import JobEdit, are_replaceable, edit_for_eviction, pod_finalizer
from moorage.core.fold.jobs.mutations import resume, untrack
from moorage.core.framework.jobs import JobKind, Phase
from moorage.core.model.admission import Ground
from moorage.core.model.objects import POD
from moorage.core.model.pod import Binding
from moorage.core.model.workload import MemberPhase
from moorage.core.policy import Policy
from moorage.core.ports import Executor, ObjectRef, ObjectWrite, WriteError
from moorage.core.state.jobs import JobState
from moorage.core.visibility import as_seen_in

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
# The pauses between tries of an edit that is refused, as while some webhook restarts.
_RETRY_SECONDS = (0.25, 0.5, 1, 2, 4)
# How long an operator has to delete the pods of a job that we have suspended. We then evict them, if that cannot fail
# the job. Otherwise we wait up to so many times, and the planner then looks for other victims.
_OPERATOR_SECONDS = 30.0
_MOST_WAITS = 10
# A job that is resumed after so many suspends has its pods evicted.
_MOST_SUSPENDS = 3

_NOT_NEEDED = "its room was no longer needed"

# Victims, by the key of their job or their workload.
_Victims = Mapping[str, list[Binding]]


class Eviction:
    """The execution of one `Evict` decision. What it cannot do is recorded as `EvictFailed`, for the planner."""

    def __init__(self, evict: Evict, store: StateStore, executor: Executor, policy: Policy) -> None:
        self._evict = evict
        self._store = store
        self._executor = executor
        self._policy = policy

    async def run(self) -> None:
        victims = self._evict.victims
        # A victim's bind that has yet to be sent is withdrawn instead, which costs nobody anything.
        await self._until(lambda: not any(each.pod in self._store.state.assumed for each in self._remaining(victims)))
        at_limit = self._evict.ground is Ground.TIME_LIMIT
        if at_limit and await TimeLimitStop(self._evict, self._store, self._executor, self._policy).run():
            return
        self._report_admitted_victims()
        groups, jobs = self._split_victims()
        # A gang that has lost members by such a withdrawal cannot stay, whatever becomes of the plan.
        members = filter(None, (self._store.state.members.get(victim.pod) for victim in victims))
        broken = {key for each in members if each.phase is MemberPhase.PENDING for key in (each.workload_key, each.job)}
        intact_groups, intact_jobs = ({key: each[key] for key in each if key not in broken} for each in (groups, jobs))
        await asyncio.gather(
            self._all_or_none(intact_groups, intact_jobs),
            *(self._evict_pods([pods], _always) for key, pods in groups.items() if key in broken),
            *(self._stop_job(key, pods, _always) for key, pods in jobs.items() if key in broken),
        )

    def _report_admitted_victims(self) -> None:
        """Say on the pods of admitted jobs why they go. The job reconciler is what suspends those jobs."""
        state = self._store.state
        for victim in self._evict.victims:
            job = state.jobs.get(state.members[victim.pod].job) if victim.pod in state.pods else None
            if job and job.phase is Phase.STOPPING and not job.resolved.terms.gate:
                self._report_evicted(victim)

    def _report_evicted(self, victim: Binding) -> None:
        self._executor.report_evicted(victim, self._evict.ground, _message_for(victim.pod, self._evict))

    def _split_victims(self) -> tuple[_Victims, _Victims]:
        """Return the victims that are evicted as pods, by workload; and those whose job is suspended, by job."""
        state = self._store.state
        groups: dict[str, list[Binding]] = defaultdict(list)
        jobs: dict[str, list[Binding]] = defaultdict(list)
        edits: dict[str, JobEdit | None] = {"": None}
        for victim in self._remaining(self._evict.victims):
            member = state.members[victim.pod]
            if member.job not in edits:
                edits[member.job] = edit_for_eviction(state.jobs[member.job], self._evict, state.time)
            if edits[member.job]:
                jobs[member.job].append(victim)
            else:
                groups[member.workload_key or ""].append(victim)
        return groups, jobs

    async def _all_or_none(self, groups: _Victims, jobs: _Victims) -> None:
        """Stop these workloads and jobs. Of several, try the edits as dry runs first, so that none stops in vain."""
        tried = list(jobs) if len(groups) + len(jobs) > 1 and self._evict.hold else []
        refusals = await asyncio.gather(*(self._edit_job(key, self._still_wanted, dry_run=True) for key in tried))
        if refused := {key: refusal for key, refusal in zip(tried, refusals, strict=True) if refusal}:
            remaining = [victim for pods in (*groups.values(), *jobs.values()) for victim in pods]
            self._fail(remaining, [victim for key in refused for victim in jobs[key]], refused[min(refused)])
        elif await self._evict_pods(list(groups.values()), self._still_wanted):
            await asyncio.gather(*(self._stop_job(key, pods, self._still_wanted) for key, pods in jobs.items()))
        elif jobs:
            self._fail([victim for pods in jobs.values() for victim in pods], [], _NOT_NEEDED)

    async def _stop_job(self, key: str, victims: list[Binding], wanted: Callable[[], bool]) -> None:
        """Suspend the job or, at its time limit, end it; and see that its pods go."""
        evict, job = self._evict, self._store.state.jobs.get(key)
        if job and evict.graces:
            await self._delete_with_capped_grace(job, victims, wanted)
        refusal = await self._edit_job(key, wanted)
        if evict.ground is Ground.TIME_LIMIT:
            if job and not refusal:
                post_job_event(self._executor, job, "Warning", evict.ground.value, evict.message)
            await self._evict_pods([self._remaining(victims)], _always)
            return
        if refusal:
            self._fail(victims, [] if refusal == _NOT_NEEDED else victims, refusal)
            return
        if job:
            post_job_event(self._executor, job, "Normal", evict.ground.value, _message_for(key, evict))
        for victim in victims:
            self._report_evicted(victim)
        await self._await_deletion(key, victims)

    async def _delete_with_capped_grace(
        self, job: JobState, victims: list[Binding], wanted: Callable[[], bool]
    ) -> None:
        """Delete pods before their operator does, where that fails no job. A kubelet keeps to the first grace."""
        slow = [victim for victim in victims if victim.pod in self._evict.graces]
        if (
            slow
            and not self._operator_must_delete(job, slow)
            and not await self._edit_job(job.key, wanted, dry_run=True)
        ):
            await self._evict_pods([slow], wanted, past_budgets=True)

    async def _await_deletion(self, key: str, victims: list[Binding]) -> None:
        """Wait for a suspended job's operator to delete its pods. Evict them if that is safe, or its owner resists."""
        suspends = 1
        for _ in range(_MOST_WAITS):
            with suppress(TimeoutError):
                async with asyncio.timeout(_OPERATOR_SECONDS):
                    await self._until(lambda: not self._remaining(victims))
            job, remaining = self._store.state.jobs.get(key), self._remaining(victims)
            if not (job and self._operator_must_delete(job, remaining)):
                break
            with suppress(WriteError):
                # This writes only if somebody has resumed the job since.
                suspends += await self._suspend_again(job)
            if suspends > _MOST_SUSPENDS:
                message = f"{job.resolved.id.full_title} keeps being resumed, so its pods are evicted"
                post_job_event(self._executor, job, "Warning", "Reverted", message)
                break
        else:
            assert job is not None
            await self._give_up(job, remaining, untouched=remaining == victims)
            return
        await self._evict_pods([remaining], _always)

    def _operator_must_delete(self, job: JobState, victims: list[Binding]) -> bool:
        """Say whether evicting these pods would fail the job. One that only has its labels has no operator."""
        owners = ((victim, self._store.state.pods[victim.pod].controller) for victim in victims)
        operated = [victim for victim, owner in owners if owner and owner.kind_id in self._policy.job_kinds]
        return not are_replaceable(job, operated)

    async def _suspend_again(self, job: JobState) -> bool:
        edit = edit_for_eviction(job, self._evict, self._store.now())
        return edit is not None and await send(self._executor, ObjectWrite("update", job_ref(job), change=edit.change))

    async def _give_up(self, job: JobState, remaining: list[Binding], *, untouched: bool) -> None:
        """Record that a job's pods stay. If it has lost none, resume it, or it would die beside the next victims."""
        message = f"{job.resolved.id.full_title} was suspended, but its operator has not deleted its pods"
        post_job_event(self._executor, job, "Warning", "OperatorStalled", message)
        if untouched and isinstance(kind := job.resolved.kind, JobKind):
            with suppress(WriteError):
                await send(self._executor, ObjectWrite("update", job_ref(job), change=partial(resume, kind=kind)))
        self._fail(remaining, remaining, message)

    async def _edit_job(self, key: str, wanted: Callable[[], bool], *, dry_run: bool = False) -> str:
        """Make the edit that stops the job, with retries. Return why that failed, or "" if it did not."""
        for pause in (*_RETRY_SECONDS, None):
            job = self._store.state.jobs.get(key)
            if job is None:
                return ""
            edit = edit_for_eviction(job, self._evict, self._store.now())
            if edit is None or not wanted():
                return _NOT_NEEDED
            try:
                if not dry_run and self._evict.ground is not Ground.TIME_LIMIT:
                    await mark_pods_disrupted(self._executor, job, self._store.state, edit.message)
                await send(self._executor, ObjectWrite("update", job_ref(job), change=edit.change, dry_run=dry_run))
                return ""
            except (WriteError, FieldError) as error:
                refusal = f"{job.resolved.id.full_title} cannot be stopped: {error}"
                log.warning("cannot update a job", extra={"job": key, "error": str(error)})
            if pause is None:
                post_job_event(self._executor, job, "Warning", "WriteFailed", refusal)
            await asyncio.sleep(pause or 0)
        return refusal

    async def _evict_pods(
        self, groups: list[list[Binding]], wanted: Callable[[], bool], *, past_budgets: bool = False
    ) -> bool:
        """Evict these workloads' pods, and say whether all of them went."""
        groups = [sorted(group, key=self._goes_last) for group in groups if group]
        if not (victims := tuple(victim for group in groups for victim in group)):
            return True
        counted = self._evict.ground is not Ground.TIME_LIMIT and any(map(self._finalizer_of, victims))
        evict = replace(self._evict, victims=victims, past_budgets=past_budgets or self._evict.past_budgets)
        if failed := await self._executor.evict(evict, groups, wanted, self._untrack if counted else None):
            self._record(failed)
        return failed is None

    def _finalizer_of(self, victim: Binding) -> str:
        state = self._store.state
        pod, member = state.pods.get(victim.pod), state.members.get(victim.pod)
        if member and (job := state.jobs.get(member.job)) and not job.resolved.terms.requeue:
            return ""
        return pod_finalizer(pod, self._policy) if pod else ""

    async def _untrack(self, victim: Binding) -> str:
        """Take its job's finalizer off the pod, and return the version that it must still have when it is evicted."""
        if not (finalizer := self._finalizer_of(victim)):
            return ""
        namespace, _, name = victim.pod.partition("/")
        copy = ObjectCopy(self._executor, ObjectRef(POD, namespace, name, victim.uid))
        change = partial(untrack, finalizer=finalizer)
        await send(self._executor, ObjectWrite("update", copy.target, change=change), copy)
        pod = await copy.read()
        return str(pod["metadata"]["resourceVersion"]) if pod else ""

    def _fail(self, remaining: list[Binding], refused: list[Binding], message: str) -> None:
        self._record(EvictFailed(tuple(remaining), tuple(victim.pod for victim in refused), message))

    def _record(self, failed: EvictFailed) -> None:
        log.warning("eviction failed", extra={"workload": self._evict.workload, "detail": failed.message})
        self._store.record(failed)

    def _goes_last(self, victim: Binding) -> bool:
        """Return True for the pods to evict last: those that create the others, such as a Spark driver."""
        state = self._store.state
        if victim.pod not in state.members or (job := state.jobs.get(state.members[victim.pod].job)) is None:
            return False
        role = job.pods.by_key[victim.pod].role
        return any(each.name == role and not each.later for each in job.resolved.job.roles)

    def _remaining(self, victims: Iterable[Binding]) -> list[Binding]:
        """Return the victims that have yet to go."""
        state = self._store.state
        return [each for each in victims if each.pod in state.evicting and state.pods[each.pod].uid == each.uid]

    def _still_wanted(self) -> bool:
        """Say whether any hold still waits for these victims.

        The decision's own hold ends if its pods are deleted or placed elsewhere, but other plans may count on them too.
        """
        holds, hold = self._store.state.holds, self._evict.hold
        if hold is None or holds.get(hold.key) is hold:
            return True
        victims = set(self._evict.victims)
        return any(not victims.isdisjoint(other.awaits) for other in holds.values())

    @staticmethod
    async def _until(done: Callable[[], bool]) -> None:
        while not done():  # noqa: ASYNC110 - the state has no event for this
            await asyncio.sleep(_POLL_SECONDS)


def _message_for(key: str, evict: Evict) -> str:
    """Return the eviction's message as the tenant of this pod or job may read it."""
    return as_seen_in(key.partition("/")[0], evict.cause).message


def _always() -> bool:
    return True
