"""Logs each decision, hands it to the executor once it is durable, and logs what came of it."""

import asyncio
import logging
from collections.abc import Sequence
from functools import partial

from moorage.core.control.intent import Intent
from moorage.core.control.mirror import Mirror
from moorage.core.control.recorder import Recorder
from moorage.core.events import Bind, BindFailed, Binding, BindSucceeded, Decision, Deferred, Wait
from moorage.core.model.pod import Cause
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
    def __init__(self, recorder: Recorder, mirror: Mirror, executor: Executor | None) -> None:
        """With no executor, decisions are only logged."""
        self._recorder = recorder
        self._mirror = mirror
        self._executor = executor
        self._unsettled = 0
        self._open_decisions = 0
        self._binds = asyncio.TaskGroup()
        self._accepting = False
        self._settled = asyncio.Event()
        self._settled.set()
        self.saturated = False

    async def run(self) -> None:
        """Own the binds under way until cancelled."""
        if self._executor is not None:
            async with self._binds:
                self._accepting = True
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
        if isinstance(decision, Bind):
            self._dispatch_bind(decision, now)
        else:
            self._dispatch_wait(decision, now)

    def _dispatch_bind(self, bind: Bind, now: float) -> None:
        # A line for each bind would cost a twentieth of the bind, and the event log has them all.
        level = logging.DEBUG if self._executor else logging.INFO
        log.log(level, "placed", extra={"workload": bind.workload, "bindings": bind.bindings})
        if self._executor is None:
            self._recorder.record(bind, at=now)
            return
        self._count_open(1)
        self._count_unsettled(len(bind.bindings))
        self._recorder.record(bind, at=now)
        self._recorder.when_durable(partial(self._start_binds, self._executor, bind, self._recorder.state))

    def _dispatch_wait(self, wait: Wait, now: float) -> None:
        level = logging.DEBUG if wait.review else logging.WARNING if wait.reason == SCHEDULER_ERROR else logging.INFO
        log.log(level, "waiting", extra={"workload": wait.workload, "reason": wait.reason, "detail": wait.message})
        self._record_and_report(wait, wait.pods, Cause(wait.reason, wait.message), now, announce=not wait.review)

    def _record_and_report(
        self, event: Wait | BindFailed, pods: tuple[str, ...], cause: Cause, now: float, *, announce: bool
    ) -> None:
        state = self._recorder.state
        # After a restart, a pod may already say this. Once we have written to it, the watch may be behind.
        news = [key for key in pods if key in state.causes or (key in state.pods and state.pods[key].reported != cause)]

        def report() -> None:
            latest = self._recorder.state
            for key in news:
                if self._executor is not None and latest.causes.get(key) == cause:
                    self._executor.report(latest.pods[key], cause, announce=announce)

        self._recorder.record(event, at=now)
        self._recorder.when_durable(report)

    def _start_binds(self, executor: Executor, bind: Bind, decided: ClusterState) -> None:
        if self._accepting:
            self._binds.create_task(self._carry_out(executor, bind, decided))

    async def _carry_out(self, executor: Executor, bind: Bind, decided: ClusterState) -> None:
        intent = Intent(bind, decided, lambda: self._recorder.state, lambda: not self._mirror.lagging)
        refused = await self._send(executor, intent, bind.bindings)
        # A gang that is partly bound keeps its room through a passing refusal, such as a webhook's restart.
        for pause in _GANG_RETRY_SECONDS:
            if not (refused and intent.would_strand(failed.binding for failed in refused)):
                break
            await asyncio.sleep(pause)
            self._count_unsettled(len(refused))
            refused = await self._send(executor, intent, [failed.binding for failed in refused])
        for failed in refused:
            self._retry_later(bind.workload, failed)
        self._count_open(-1)

    async def _send(self, executor: Executor, intent: Intent, bindings: Sequence[Binding]) -> list[BindFailed]:
        """Log each outcome as it comes, except refusals, which are returned."""
        refused = []

        async def send(binding: Binding) -> None:
            match outcome := await executor.bind(binding, partial(intent.allows, binding)):
                case BindSucceeded():
                    self._recorder.record(outcome)
                case BindFailed(refused=True):
                    log.warning("bind refused", extra={"pod": binding.pod, "detail": outcome.message})
                    refused.append(outcome)
                case BindFailed():
                    self._retry_later(intent.workload, outcome)
                case None:
                    for withdrawn in intent.withdraw(binding):
                        self._recorder.record(BindFailed(withdrawn, "the cluster changed before the bind was sent"))
            self._count_unsettled(-1)

        await (send(bindings[0]) if len(bindings) == 1 else asyncio.gather(*map(send, bindings)))
        return refused

    def _retry_later(self, workload: str, failed: BindFailed) -> None:
        log.warning(
            "bind failed", extra={"pod": failed.binding.pod, "node": failed.binding.node, "detail": failed.message}
        )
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
