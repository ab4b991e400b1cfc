"""The binds and evictions that are decided and not yet done.

Whether a decision should still be carried out, after waiting for its turn while the cluster moved on.

Takes a Bind from the log to the executor, by way of its preparation, and logs what came of each pod.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Coroutine, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

from msgspec.structs import replace

from moorage.core.control.informer import Informer
from moorage.core.control.prebind import NotPreparedError, PreBinder, PreBindRun
from moorage.core.control.reporting import UnschedulableReporter
from moorage.core.control.state_store import StateStore
from moorage.core.events import Bind, BindFailed, Deferred, Observed, Outcome
from moorage.core.model.job import GANG_MINIMUM
from moorage.core.model.node import NO_USAGE
from moorage.core.model.pod import Binding, Cause
from moorage.core.model.resources import add
from moorage.core.model.workload import WHOLE, MemberPhase, enclosing_sets, minimums
from moorage.core.reasons import SCHEDULER_ERROR
from moorage.core.sharding import SHARD
from moorage.core.state.cluster import ClusterState


class InFlightWrites:
    def __init__(self) -> None:
        self.accepting = False
        self.empty = asyncio.Event()
        self.empty.set()
        self._open = 0
        self._tasks = asyncio.TaskGroup()

    @asynccontextmanager
    async def sending(self) -> AsyncIterator[None]:
        async with self._tasks:
            self.accepting = True
            try:
                yield
            finally:
                self.accepting = False

    def start(self, write: Coroutine[Any, Any, None]) -> None:
        self._tasks.create_task(write)

    def open(self) -> None:
        """Count one more decision that a shutdown should wait for."""
        self._open += 1
        self.empty.clear()

    def close(self) -> None:
        self._open -= 1
        if not self._open:
            self.empty.set()


class PendingBind:
    """A decision is void as a whole if any of its nodes or pods has changed before its first bind is sent.

    From then on a gang is committed, and a member is dropped only if its bind could not work or would oversell.
    """

    def __init__(self, bind: Bind, decided: ClusterState, informer: Informer, unsent: set[Binding]) -> None:
        """`unsent` is shared by all intents."""
        self.workload = bind.workload
        self._bindings = bind.bindings
        self._decided = decided
        self._informer = informer
        self._unsent = unsent
        self._committed = self._void = False
        # By pod, what its preparation wants written with its bind.
        self.annotations: dict[str, dict[str, str]] = {}
        unsent.update(bind.bindings)

    def annotations_of(self, binding: Binding) -> Mapping[str, str]:
        """Return what is written on the pod with its bind. A gang's minimum lets a later controller tell an edit."""
        annotations, membership = self.annotations.get(binding.pod, {}), self._decided.members[binding.pod].membership
        if membership is None or membership.minimum <= 1:
            return annotations
        return {**annotations, GANG_MINIMUM: str(membership.minimum)}

    def allows(self, binding: Binding) -> bool:
        """Ask just before each request."""
        if self._committed:
            allowed = self._fits(binding, self._informer.latest(binding.node))
        else:
            self._void = self._void or not self._holds()
            allowed = not self._void
            self._committed = allowed and len(self._bindings) > 1
        if allowed:
            self._unsent.discard(binding)
        return allowed

    def still_valid(self) -> bool:
        """Ask while it is being prepared."""
        return self._holds()

    def abandon(self) -> tuple[Binding, ...]:
        """Give up all, of which none has been sent."""
        self._unsent.difference_update(self._bindings)
        return self._bindings

    def withdraw(self, binding: Binding) -> tuple[Binding, ...]:
        """Name the bindings to give up now that this one is not allowed.

        A void gang's go together, and once: if they went one by one, the planner would take it for partly bound.
        """
        withdrawn: tuple[Binding, ...] = (binding,)
        if self._void:
            withdrawn, self._bindings = self._bindings, ()
        self._unsent.difference_update(withdrawn)
        return withdrawn

    def would_strand(self, refused: Iterable[Binding], state: ClusterState) -> bool:
        """Say whether giving up these members would leave others started, and below the minimum."""
        lost = [binding.pod for binding in refused if state.assumed.get(binding.pod) == binding.node]
        return bool(lost) and self._is_partial(state, lost[0], without=lost)

    def _is_partial(self, state: ClusterState, member: str, without: Iterable[str] = ()) -> bool:
        declared = state.members[member].membership
        if declared is None or (workload_pods := state.workloads.get(self.workload)) is None:
            return False
        started = workload_pods.count(MemberPhase.STARTED)
        # Where a pool can grow, the first pods start before there is room for those that come later.
        for later, group in workload_pods.having(MemberPhase.PENDING):
            started.update(dict.fromkeys(enclosing_sets(later), sum(each.pod.expected for each in group.values())))
        for membership in filter(None, (state.members[pod].membership for pod in without)):
            started.subtract(enclosing_sets(membership))
        return started[WHOLE] > 0 and any(started[name] < least for name, least in minimums(declared).items())

    def _holds(self) -> bool:
        if self._informer.unsynced:
            return False
        for binding in self._bindings:
            state = self._informer.latest(binding.node)
            if not self._fits(binding, state):
                return False
            then, now = self._decided.nodes[binding.node], state.nodes[binding.node]
            if (now.labels, now.taints, now.unschedulable) != (then.labels, then.taints, then.unschedulable):
                return False
        # A member beyond the minimum was decided on the strength of the others, whose decision may have been voided.
        membership = state.members[binding.pod].membership
        alone = membership is None or membership.start_only or not membership.is_gang
        return alone or not self._is_partial(state, binding.pod)

    def _fits(self, binding: Binding, state: ClusterState) -> bool:
        node, pod = state.nodes.get(binding.node), state.pods.get(binding.pod)
        if node is None or pod is None or pod.uid != binding.uid or state.assumed.get(binding.pod) != binding.node:
            return False
        moved = node.labels.get(SHARD) != self._decided.nodes[node.name].labels.get(SHARD)
        if moved or state.members[binding.pod].pod.terminating:
            return False
        load = state.loads.get(node.name, NO_USAGE)
        if all(load.requested.get(name, 0) <= node.allocatable.get(name, 0) for name in pod.requests):
            return True
        excess, before = add(load.requested, node.allocatable, times=-1), self._decided.loads[node.name]
        # Later decisions that are still unsent must yield first, and will when their own turn comes.
        earlier = {other.uid for other in before.pods}
        for other in load.pods:
            if other.uid not in earlier and Binding.of(other) in self._unsent:
                excess = add(excess, other.requests, times=-1)
        # With the resources filter off, a decision may overcommit on purpose.
        meant = add(before.requested, self._decided.nodes[node.name].allocatable, times=-1)
        return all(excess.get(name, 0) <= max(meant.get(name, 0), 0) for name in pod.requests)


log = logging.getLogger(__name__)

# Deciding far ahead of the API server would put a late, urgent pod behind the whole backlog. The gap between the two
# marks lets decisions be made, and logged, in batches.
_PAUSE_AT = 512
_RESUME_AT = 384

_GANG_RETRY_SECONDS = (1, 1, 2, 4, 8, 14, 30)
_FIRST_RETRY_SECONDS = 1.0
_LONGEST_RETRY_SECONDS = 60.0


class Binder:
    def __init__(
        self,
        state_store: StateStore,
        informer: Informer,
        prebinder: PreBinder,
        reporter: UnschedulableReporter,
        in_flight: InFlightWrites,
    ) -> None:
        self._state_store = state_store
        self._informer = informer
        self._prebinder = prebinder
        self._executor = prebinder.executor
        self._reporter = reporter
        self._in_flight = in_flight
        # By workload, the decisions that are being prepared, in their order.
        self._preparing: dict[str, list[PendingBind]] = {}
        self._unsent: set[Binding] = set()
        self._unsettled = 0
        self.saturated = False

    def take(self, bind: Bind) -> None:
        """It must be the last record."""
        state = self._state_store.state
        if state.jobs:
            # An expected pod only holds room.
            bind = replace(bind, bindings=tuple(each for each in bind.bindings if each.pod in state.pods))
        if bind.bindings:
            self._in_flight.open()
            self._count_unsettled(len(bind.bindings))
            self._state_store.when_durable(partial(self._start, bind, state))

    def _start(self, bind: Bind, decided: ClusterState) -> None:
        pending = PendingBind(bind, decided, self._informer, self._unsent)
        prebind = PreBindRun(self._prebinder, bind.bindings)
        with suppress(NotPreparedError):
            if bind.workload not in self._preparing and prebind.is_ready():
                pending.annotations = prebind.finish()
                self._start_round(pending, bind.bindings, _GANG_RETRY_SECONDS)
                return
        # It may take minutes, in which it holds up neither other decisions nor a shutdown.
        self._count_unsettled(-len(bind.bindings))
        self._in_flight.close()
        if self._in_flight.accepting:
            self._preparing.setdefault(bind.workload, []).append(pending)
            membership = decided.members[bind.bindings[0].pod].membership
            alone = membership is None or not membership.is_gang
            self._in_flight.start(self._prepare(pending, bind, prebind, alone=alone))

    async def _prepare(self, pending: PendingBind, bind: Bind, prebind: PreBindRun, *, alone: bool) -> None:
        line = self._preparing[bind.workload]
        try:
            # A member beyond the minimum starts no sooner than the minimum does.
            if await prebind.run(pending.still_valid, lambda: alone or line[0] is pending):
                pending.annotations = prebind.finish()
                self._in_flight.open()
                self._count_unsettled(len(bind.bindings))
                self._start_round(pending, bind.bindings, _GANG_RETRY_SECONDS)
            else:
                for binding in pending.abandon():
                    self._state_store.record(BindFailed(binding, "the cluster changed before the bind was sent"))
        except NotPreparedError as error:
            log.warning("preparation failed", extra={"workload": bind.workload, "detail": str(error)})
            for binding in pending.abandon():
                self._retry_later(bind.workload, BindFailed(binding, str(error), refused=True))
        finally:
            line.remove(pending)
            if not line:
                del self._preparing[bind.workload]

    def _start_round(self, pending: PendingBind, bindings: Sequence[Binding], pauses: Sequence[int]) -> None:
        """Queue the binds in the order in which they were decided. The last to end deals with the refusals."""
        refused: list[BindFailed] = []
        unanswered = set(bindings)

        async def send(binding: Binding) -> None:
            outcome = await self._executor.bind(
                binding, partial(pending.allows, binding), pending.annotations_of(binding)
            )
            if isinstance(outcome, BindFailed) and outcome.refused:
                log.warning("bind refused", extra={"pod": binding.pod, "detail": outcome.message})
                refused.append(outcome)
            else:
                self._record_outcome(pending, binding, outcome)
            self._count_unsettled(-1)
            unanswered.remove(binding)
            if not unanswered:
                await self._end_round(pending, refused, pauses)

        for binding in bindings if self._in_flight.accepting else ():
            self._in_flight.start(send(binding))

    async def _end_round(self, pending: PendingBind, refused: list[BindFailed], pauses: Sequence[int]) -> None:
        bindings = [failed.binding for failed in refused]
        # A gang that is partly bound keeps its room through a passing refusal, such as a webhook's restart.
        if pauses and pending.would_strand(bindings, self._state_store.state):
            await asyncio.sleep(pauses[0])
            self._count_unsettled(len(bindings))
            self._start_round(pending, bindings, pauses[1:])
            return
        for failed in refused:
            self._retry_later(pending.workload, failed)
        self._in_flight.close()

    def _record_outcome(self, pending: PendingBind, binding: Binding, outcome: Outcome | None) -> None:
        if outcome is None:
            for withdrawn in pending.withdraw(binding):
                self._state_store.record(BindFailed(withdrawn, "the cluster changed before the bind was sent"))
            return
        self._state_store.record(outcome)
        if isinstance(outcome, BindFailed):
            log.info("bind failed", extra={"pod": binding.pod, "node": binding.node, "detail": outcome.message})
            # The pod is gone or going. Until the watch says so too, it must not be decided again.
            if (
                (pod := self._state_store.state.pods.get(binding.pod))
                and pod.uid == binding.uid
                and not pod.terminating
            ):
                self._state_store.record(Observed(replace(pod, terminating=True)))

    def _retry_later(self, workload: str, failed: BindFailed) -> None:
        now, cause = self._state_store.now(), Cause(SCHEDULER_ERROR, failed.message)
        self._reporter.tell_pods(failed, (failed.binding.pod,), cause, now, announce=True)
        last = self._state_store.state.deferrals.get(workload)
        if last is None or last.until <= now:
            seconds = min(max(2 * last.seconds if last else 0, _FIRST_RETRY_SECONDS), _LONGEST_RETRY_SECONDS)
            self._state_store.record(Deferred(workload, seconds))

    def _count_unsettled(self, change: int) -> None:
        self._unsettled += change
        was, self.saturated = self.saturated, self._unsettled > (_RESUME_AT if self.saturated else _PAUSE_AT)
        if was and not self.saturated:
            self._state_store.changed.set()
