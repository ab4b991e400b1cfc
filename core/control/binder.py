"""Takes a Bind from the log to the executor, by way of its preparation, and logs what came of each pod."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from moorage.core.control.crier import Crier
from moorage.core.control.intent import Intent
from moorage.core.control.mirror import Mirror
from moorage.core.control.outbox import Outbox
from moorage.core.control.preparation import NotPreparedError, Preparation, Workshop
from moorage.core.control.recorder import Recorder
from moorage.core.events import Bind, BindFailed, Deferred, Observed, Outcome
from moorage.core.model.pod import Binding, Cause
from moorage.core.reasons import SCHEDULER_ERROR
from moorage.core.state.cluster import ClusterState

log = logging.getLogger(__name__)

# Deciding far ahead of the API server would put a late, urgent pod behind the whole backlog. The gap between the two
# marks lets decisions be made, and logged, in batches.
_PAUSE_AT = 512
_RESUME_AT = 384

_GANG_RETRY_SECONDS = (1, 1, 2, 4, 8, 14, 30)
_FIRST_RETRY_SECONDS = 1.0
_LONGEST_RETRY_SECONDS = 60.0


class Binder:
    def __init__(self, recorder: Recorder, mirror: Mirror, workshop: Workshop, crier: Crier, outbox: Outbox) -> None:
        self._recorder = recorder
        self._mirror = mirror
        self._workshop = workshop
        self._executor = workshop.executor
        self._crier = crier
        self._outbox = outbox
        # By workload, the decisions that are being prepared, in their order.
        self._preparing: dict[str, list[Intent]] = {}
        self._unsent: set[Binding] = set()
        self._unsettled = 0
        self.saturated = False

    def take(self, bind: Bind) -> None:
        """It must be the last record."""
        state = self._recorder.state
        if state.jobs:
            # An expected pod only holds room.
            bind = replace(bind, bindings=tuple(each for each in bind.bindings if each.pod in state.pods))
        if bind.bindings:
            self._outbox.open()
            self._count_unsettled(len(bind.bindings))
            self._recorder.when_durable(partial(self._start, bind, state))

    def _start(self, bind: Bind, decided: ClusterState) -> None:
        intent = Intent(bind, decided, self._mirror, self._unsent)
        preparation = Preparation(self._workshop, bind.bindings)
        with suppress(NotPreparedError):
            if bind.workload not in self._preparing and preparation.is_ready():
                intent.annotations = preparation.finish()
                self._start_round(intent, bind.bindings, _GANG_RETRY_SECONDS)
                return
        # It may take minutes, in which it holds up neither other decisions nor a shutdown.
        self._count_unsettled(-len(bind.bindings))
        self._outbox.close()
        if self._outbox.accepting:
            self._preparing.setdefault(bind.workload, []).append(intent)
            membership = decided.members[bind.bindings[0].pod].membership
            alone = membership is None or not membership.is_gang
            self._outbox.start(self._prepare(intent, bind, preparation, alone=alone))

    async def _prepare(self, intent: Intent, bind: Bind, preparation: Preparation, *, alone: bool) -> None:
        line = self._preparing[bind.workload]
        try:
            # A member beyond the minimum starts no sooner than the minimum does.
            if await preparation.run(intent.stands, lambda: alone or line[0] is intent):
                intent.annotations = preparation.finish()
                self._outbox.open()
                self._count_unsettled(len(bind.bindings))
                self._start_round(intent, bind.bindings, _GANG_RETRY_SECONDS)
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

    def _start_round(self, intent: Intent, bindings: Sequence[Binding], pauses: Sequence[int]) -> None:
        """Queue the binds in the order in which they were decided. The last to end deals with the refusals."""
        refused: list[BindFailed] = []
        unanswered = set(bindings)

        async def send(binding: Binding) -> None:
            outcome = await self._executor.bind(
                binding, partial(intent.allows, binding), intent.annotations_of(binding)
            )
            if isinstance(outcome, BindFailed) and outcome.refused:
                log.warning("bind refused", extra={"pod": binding.pod, "detail": outcome.message})
                refused.append(outcome)
            else:
                self._record_outcome(intent, binding, outcome)
            self._count_unsettled(-1)
            unanswered.remove(binding)
            if not unanswered:
                await self._end_round(intent, refused, pauses)

        for binding in bindings if self._outbox.accepting else ():
            self._outbox.start(send(binding))

    async def _end_round(self, intent: Intent, refused: list[BindFailed], pauses: Sequence[int]) -> None:
        bindings = [failed.binding for failed in refused]
        # A gang that is partly bound keeps its room through a passing refusal, such as a webhook's restart.
        if pauses and intent.would_strand(bindings, self._recorder.state):
            await asyncio.sleep(pauses[0])
            self._count_unsettled(len(bindings))
            self._start_round(intent, bindings, pauses[1:])
            return
        for failed in refused:
            self._retry_later(intent.workload, failed)
        self._outbox.close()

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
        self._crier.tell_pods(failed, (failed.binding.pod,), cause, now, announce=True)
        last = self._recorder.state.deferrals.get(workload)
        if last is None or last.until <= now:
            seconds = min(max(2 * last.seconds if last else 0, _FIRST_RETRY_SECONDS), _LONGEST_RETRY_SECONDS)
            self._recorder.record(Deferred(workload, seconds))

    def _count_unsettled(self, change: int) -> None:
        self._unsettled += change
        was, self.saturated = self.saturated, self._unsettled > (_RESUME_AT if self.saturated else _PAUSE_AT)
        if was and not self.saturated:
            self._recorder.changed.set()
