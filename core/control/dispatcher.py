"""Logs each decision, hands it to the executor once it is durable, and logs what came of it."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from moorage.core.control.crier import Crier
from moorage.core.control.eviction import Eviction
from moorage.core.control.intent import Intent
from moorage.core.control.mirror import Mirror
from moorage.core.control.preparation import NotPreparedError, Preparation, Workshop
from moorage.core.control.recorder import Recorder
from moorage.core.events import (
    Admit,
    Bind,
    BindFailed,
    Decision,
    Deferred,
    Evict,
    Held,
    Observed,
    Outcome,
    Released,
    Staged,
    Wait,
)
from moorage.core.model.pod import Binding, Cause, Pod
from moorage.core.policy import Policy
from moorage.core.ports import Executor
from moorage.core.reasons import SCHEDULER_ERROR
from moorage.core.state import ClusterState

log = logging.getLogger(__name__)

# Deciding far ahead of the API server would put a late, urgent pod behind the whole backlog. The gap between the two
# marks lets decisions be made, and logged, in batches.
_PAUSE_AT = 256
_RESUME_AT = 128

_GANG_RETRY_SECONDS = (1, 1, 2, 4, 8, 14, 30)
_FIRST_RETRY_SECONDS = 1.0
_LONGEST_RETRY_SECONDS = 60.0


class Dispatcher:
    def __init__(self, recorder: Recorder, mirror: Mirror, executor: Executor | None, policy: Policy) -> None:
        """With no executor, decisions are only logged."""
        self._recorder = recorder
        self._mirror = mirror
        self._executor = executor
        self._workshop = Workshop(policy, recorder, mirror, executor) if executor else None
        self._crier = Crier(recorder, executor) if executor else None
        # By workload, the decisions that are being prepared, in their order.
        self._preparing: dict[str, list[Intent]] = {}
        self._unsent: set[Binding] = set()
        self._unsettled = 0
        self._open_decisions = 0
        self._writes = asyncio.TaskGroup()
        self._accepting = self._has_held = False
        self._settled = asyncio.Event()
        self._settled.set()
        self.saturated = False

    async def run(self) -> None:
        """Own the binds and evictions under way until cancelled."""
        if self._executor and self._workshop:
            async with self._writes:
                self._accepting = True
                self._writes.create_task(self._workshop.sweep())
                try:
                    await self._executor.run()
                finally:
                    self._accepting = False

    async def drained(self) -> None:
        await self._settled.wait()
        reported = asyncio.Event()
        self._recorder.when_durable(reported.set)
        await reported.wait()
        if self._executor is not None:
            await self._executor.drained()

    def dispatch(self, decision: Decision, now: float) -> None:
        # A hold makes the state forget what its pods were told.
        self._has_held |= not isinstance(decision, Admit | Bind | Staged | Wait)
        match decision:
            case Bind():
                self._dispatch_bind(decision, now)
            case Admit(workload, grants):
                log.debug("admitted", extra={"workload": workload, "pods": sum(grant.count for grant in grants)})
                self._recorder.record(decision, at=now)
            case Staged(workload, step):
                log.debug("staged", extra={"workload": workload, "step": step})
                self._recorder.record(decision, at=now)
            case Wait():
                self._dispatch_wait(decision, now)
            case Evict():
                self._dispatch_evict(decision, now)
            case Held(workload, hold):
                facts = {"purpose": hold.purpose, "nodes": len(hold.nodes), "start": hold.start}
                log.info("holding", extra={"workload": workload, **facts})
                self._recorder.record(decision, at=now)
            case Released(workload, _, message):
                log.info("hold released", extra={"workload": workload, "detail": message})
                self._recorder.record(decision, at=now)

    def _dispatch_evict(self, evict: Evict, now: float) -> None:
        victims = [victim.pod for victim in evict.victims]
        log.info("evicting", extra={"workload": evict.workload, "reason": evict.ground, "pods": victims})
        self._recorder.record(evict, at=now)
        if self._executor is not None:
            self._count_open(1)
            self._recorder.when_durable(partial(self._start_evictions, self._executor, evict))

    def _start_evictions(self, executor: Executor, evict: Evict) -> None:
        async def send() -> None:
            await Eviction(evict, self._recorder, executor).run()
            self._count_open(-1)

        if self._accepting:
            self._writes.create_task(send())

    def _dispatch_bind(self, bind: Bind, now: float) -> None:
        # A line for each bind would cost a twentieth of the bind, and the event log has them all.
        level = logging.DEBUG if self._executor else logging.INFO
        log.log(level, "placed", extra={"workload": bind.workload, "bindings": bind.bindings})
        self._recorder.record(bind, at=now)
        state = self._recorder.state
        if state.jobs:
            # An expected pod only holds room.
            bind = replace(bind, bindings=tuple(each for each in bind.bindings if each.pod in state.pods))
        if self._executor is not None and bind.bindings:
            self._count_open(1)
            self._count_unsettled(len(bind.bindings))
            self._recorder.when_durable(partial(self._start_binds, self._executor, bind, state))

    def _dispatch_wait(self, wait: Wait, now: float) -> None:
        level = logging.DEBUG if wait.review else logging.WARNING if wait.reason == SCHEDULER_ERROR else logging.INFO
        log.log(level, "waiting", extra={"workload": wait.workload, "reason": wait.reason, "detail": wait.message})
        before = self._recorder.state
        self._record_and_report(wait, wait.pods, Cause(wait.reason, wait.message), now, announce=not wait.review)
        if self._crier and self._recorder.state.jobs and not wait.review:
            self._crier.cry(wait, before)

    def _record_and_report(
        self, event: Wait | BindFailed, pods: tuple[str, ...], cause: Cause, now: float, *, announce: bool
    ) -> None:
        state = self._recorder.state
        nominated = state.nominations(event) if isinstance(event, Wait) else {}

        def is_news(pod: Pod) -> bool:
            # After a restart, a pod may already say this. Once we have written to it, the watch may be behind.
            written = self._has_held or pod.key in state.causes
            return written or (pod.reported, pod.nominated) != (cause, nominated.get(pod.key, ""))

        news = [key for key in pods if key in state.pods and is_news(state.pods[key])]

        def report() -> None:
            latest = self._recorder.state
            for key in news:
                if self._executor is not None and latest.causes.get(key) == cause:
                    self._executor.report(latest.pods[key], cause, nominated=nominated.get(key, ""), announce=announce)

        self._recorder.record(event, at=now)
        self._recorder.when_durable(report)

    def _start_binds(self, executor: Executor, bind: Bind, decided: ClusterState) -> None:
        assert self._workshop is not None
        intent, preparation = (
            Intent(bind, decided, self._mirror, self._unsent),
            Preparation(self._workshop, bind.bindings),
        )
        with suppress(NotPreparedError):
            if bind.workload not in self._preparing and preparation.is_ready():
                intent.annotations = preparation.finish()
                self._start_round(executor, intent, bind.bindings, _GANG_RETRY_SECONDS)
                return
        # It may take minutes, in which it holds up neither other decisions nor a shutdown.
        self._count_unsettled(-len(bind.bindings))
        self._count_open(-1)
        if self._accepting:
            self._preparing.setdefault(bind.workload, []).append(intent)
            membership = decided.members[bind.bindings[0].pod].membership
            alone = membership is None or (membership.minimum <= 1 and not membership.pod_sets)
            self._writes.create_task(self._prepare(executor, intent, bind, preparation, alone=alone))

    async def _prepare(
        self, executor: Executor, intent: Intent, bind: Bind, preparation: Preparation, *, alone: bool
    ) -> None:
        line = self._preparing[bind.workload]
        try:
            # A member beyond the minimum starts no sooner than the minimum does.
            if await preparation.run(intent.stands, lambda: alone or line[0] is intent):
                intent.annotations = preparation.finish()
                self._count_open(1)
                self._count_unsettled(len(bind.bindings))
                self._start_round(executor, intent, bind.bindings, _GANG_RETRY_SECONDS)
            else:
                for binding in intent.abandon():
                    self._recorder.record(BindFailed(binding, "the cluster changed before the bind was sent"))
        except NotPreparedError as error:
            log.warning("preparation failed", extra={"workload": bind.workload, "detail": str(error)})
            for binding in intent.abandon():
                self._retry_later(bind.workload, BindFailed(binding, str(error), refused=True))
        finally:
            line.remove(intent)
            if not line:
                del self._preparing[bind.workload]

    def _start_round(
        self, executor: Executor, intent: Intent, bindings: Sequence[Binding], pauses: Sequence[int]
    ) -> None:
        """Queue the binds in the order in which they were decided. The last to end deals with the refusals."""
        refused: list[BindFailed] = []
        unanswered = set(bindings)

        async def send(binding: Binding) -> None:
            outcome = await executor.bind(
                binding, partial(intent.allows, binding), intent.annotations.get(binding.pod, {})
            )
            if isinstance(outcome, BindFailed) and outcome.refused:
                log.warning("bind refused", extra={"pod": binding.pod, "detail": outcome.message})
                refused.append(outcome)
            else:
                self._record_outcome(intent, binding, outcome)
            self._count_unsettled(-1)
            unanswered.remove(binding)
            if not unanswered:
                await self._end_round(executor, intent, refused, pauses)

        for binding in bindings if self._accepting else ():
            self._writes.create_task(send(binding))

    async def _end_round(
        self, executor: Executor, intent: Intent, refused: list[BindFailed], pauses: Sequence[int]
    ) -> None:
        bindings = [failed.binding for failed in refused]
        # A gang that is partly bound keeps its room through a passing refusal, such as a webhook's restart.
        if pauses and intent.would_strand(bindings, self._recorder.state):
            await asyncio.sleep(pauses[0])
            self._count_unsettled(len(bindings))
            self._start_round(executor, intent, bindings, pauses[1:])
            return
        for failed in refused:
            self._retry_later(intent.workload, failed)
        self._count_open(-1)

    def _record_outcome(self, intent: Intent, binding: Binding, outcome: Outcome | None) -> None:
        if outcome is None:
            for withdrawn in intent.withdraw(binding):
                self._recorder.record(BindFailed(withdrawn, "the cluster changed before the bind was sent"))
            return
        self._recorder.record(outcome)
        if isinstance(outcome, BindFailed):
            log.info("bind failed", extra={"pod": binding.pod, "node": binding.node, "detail": outcome.message})
            # The pod is gone or going. Until the watch says so too, it must not be decided again.
            if (pod := self._recorder.state.pods.get(binding.pod)) and pod.uid == binding.uid and not pod.terminating:
                self._recorder.record(Observed(replace(pod, terminating=True)))

    def _retry_later(self, workload: str, failed: BindFailed) -> None:
        now, cause = self._recorder.now(), Cause(SCHEDULER_ERROR, failed.message)
        self._record_and_report(failed, (failed.binding.pod,), cause, now, announce=True)
        last = self._recorder.state.deferrals.get(workload)
        if last is None or last.until <= now:
            seconds = min(max(2 * last.seconds if last else 0, _FIRST_RETRY_SECONDS), _LONGEST_RETRY_SECONDS)
            self._recorder.record(Deferred(workload, seconds))

    def _count_unsettled(self, change: int) -> None:
        self._unsettled += change
        was, self.saturated = self.saturated, self._unsettled > (_RESUME_AT if self.saturated else _PAUSE_AT)
        if was and not self.saturated:
            self._recorder.changed.set()

    def _count_open(self, change: int) -> None:
        self._open_decisions += change
        if self._open_decisions:
            self._settled.clear()
        else:
            self._settled.set()
