"""Carries out a `Bind` decision: waits until it is durable, runs PreBind, binds each pod and records the outcome."""

import asyncio
import logging
from collections.abc import AsyncIterator, Coroutine, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

from msgspec.structs import replace

from moorage.core.control.informer import Informer
from moorage.core.control.prebind import PreBinder, PreBindError, PreBindRun
from moorage.core.control.reporting import UnschedulableReporter
from moorage.core.control.state_store import StateStore
from moorage.core.events import Bind, BindFailed, Deferred, Observed, Outcome
from moorage.core.fold.jobs.restarts import restart_annotations
from moorage.core.model.job import GANG_MINIMUM
from moorage.core.model.node import NO_USAGE
from moorage.core.model.pod import Binding, Cause
from moorage.core.model.resources import add
from moorage.core.model.set_choice import falls_short
from moorage.core.model.workload import WHOLE, MemberPhase, enclosing_sets
from moorage.core.reasons import SCHEDULER_ERROR
from moorage.core.sharding import SHARD
from moorage.core.state.cluster import ClusterState

log = logging.getLogger(__name__)

# The planner pauses while so many binds are unanswered, or a late, urgent pod would wait behind the whole backlog. The
# gap between the two marks lets decisions be made, and logged, in batches.
_PAUSE_AT = 512
_RESUME_AT = 384

_OUTDATED = "the cluster changed before the bind was sent"
_GANG_RETRY_SECONDS = (1, 1, 2, 4, 8, 14, 30)
_FIRST_RETRY_SECONDS = 1.0
_LONGEST_RETRY_SECONDS = 60.0


class InFlightWrites:
    """Owns the tasks of binds and evictions, and counts the unfinished decisions, which a shutdown waits for."""

    def __init__(self) -> None:
        self.accepting = False
        self.empty = asyncio.Event()
        self.empty.set()
        self._count = 0
        self._tasks = asyncio.TaskGroup()

    @asynccontextmanager
    async def sending(self) -> AsyncIterator[None]:
        """Accept tasks meanwhile. They are cancelled if the body is."""
        async with self._tasks:
            self.accepting = True
            try:
                yield
            finally:
                self.accepting = False

    def start(self, write: Coroutine[Any, Any, None]) -> None:
        self._tasks.create_task(write)

    def add(self) -> None:
        """Count one more decision that a shutdown should wait for."""
        self._count += 1
        self.empty.clear()

    def done(self) -> None:
        self._count -= 1
        if not self._count:
            self.empty.set()


class PendingBind:
    """A `Bind` that waits to be sent while the cluster moves on, and the check that it still should be.

    It is void as a whole if any of its nodes or pods changes before its first bind is sent. From then on a gang is
    committed, and a member is dropped only if its bind could not work or would overcommit the node.

    `decided` is the state just after the decision. `unsent` is shared by all pending binds. `annotations` has, by pod,
    what PreBind wants written with the bind.
    """

    def __init__(self, bind: Bind, decided: ClusterState, informer: Informer, unsent: set[Binding]) -> None:
        self.workload = bind.workload
        self._bindings = bind.bindings
        self._decided = decided
        self._informer = informer
        self._unsent = unsent
        self._committed = self._void = False
        self.annotations: dict[str, dict[str, str]] = {}
        unsent.update(bind.bindings)

    def annotations_of(self, binding: Binding) -> Mapping[str, str]:
        """Return the annotations to write with a bind. A gang's minimum is one, so that a later edit of it shows."""
        member = self._decided.members[binding.pod]
        restarts = restart_annotations(member.pod, self._decided.jobs.get(member.job))
        annotations, membership = self.annotations.get(binding.pod, {}) | restarts, member.membership
        if membership is None or membership.minimum <= 1:
            return annotations
        return {**annotations, GANG_MINIMUM: str(membership.minimum)}

    def may_send(self, binding: Binding) -> bool:
        """Say whether to send this binding. Ask just before each request, since a yes commits the gang."""
        if self._committed:
            allowed = self._fits(binding, self._informer.latest(binding.node))
        else:
            self._void = self._void or not self.still_valid()
            allowed = not self._void
            self._committed = allowed and len(self._bindings) > 1
        if allowed:
            self._unsent.discard(binding)
        return allowed

    def abandon(self) -> tuple[Binding, ...]:
        """Give up all the bindings, of which none has been sent, and return them."""
        self._unsent.difference_update(self._bindings)
        return self._bindings

    def withdraw(self, binding: Binding) -> tuple[Binding, ...]:
        """Return the bindings to give up now that this one may not be sent.

        Those of a void gang go together, and once: if they went one by one, the planner would take it for partly bound.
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
        """Say whether the gang of this pod has some members started, but fewer than its minimum."""
        declared = state.members[member].membership
        if declared is None or (workload_pods := state.workloads.get(self.workload)) is None:
            return False
        started = workload_pods.count(MemberPhase.STARTED)
        # Where a pool can grow, the first pods start before there is capacity for those that come later.
        for later, group in workload_pods.having(MemberPhase.PENDING):
            started.update(dict.fromkeys(enclosing_sets(later), sum(each.pod.expected for each in group.values())))
        for membership in filter(None, (state.members[pod].membership for pod in without)):
            started.subtract(enclosing_sets(membership))
        return started[WHOLE] > 0 and falls_short(declared, started)

    def still_valid(self) -> bool:
        """Say whether the whole decision still holds: its pods fit, and its nodes are as they were."""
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
        """Say whether the pod is still to be bound there, and would not overcommit the node."""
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
        intended = add(before.requested, self._decided.nodes[node.name].allocatable, times=-1)
        return all(excess.get(name, 0) <= max(intended.get(name, 0), 0) for name in pod.requests)


class Binder:
    """Takes each `Bind` through PreBind to the executor, and retries or defers what fails.

    `saturated` asks the planner to pause. `_preparing` has the decisions that are in PreBind, by workload and in order.
    """

    def __init__(
        self,
        store: StateStore,
        informer: Informer,
        prebinder: PreBinder,
        reporter: UnschedulableReporter,
        in_flight: InFlightWrites,
    ) -> None:
        self._store = store
        self._informer = informer
        self._prebinder = prebinder
        self._executor = prebinder.executor
        self._reporter = reporter
        self._in_flight = in_flight
        self._preparing: dict[str, list[PendingBind]] = {}
        self._unsent: set[Binding] = set()
        self._unanswered = 0
        self.saturated = False

    @property
    def is_binding(self) -> bool:
        return bool(self._unsent or self._unanswered)

    def submit(self, bind: Bind) -> None:
        """Take a decision that has just been recorded, with no record since."""
        state = self._store.state
        if state.jobs:
            # An expected pod does not exist yet, and only holds capacity.
            bind = replace(bind, bindings=tuple(each for each in bind.bindings if each.pod in state.pods))
        if bind.bindings:
            self._in_flight.add()
            self._count_unanswered(len(bind.bindings))
            self._store.when_durable(partial(self._start, bind, state))

    def _start(self, bind: Bind, decided: ClusterState) -> None:
        """Send a durable decision at once if its pods are ready, and otherwise start its PreBind."""
        pending = PendingBind(bind, decided, self._informer, self._unsent)
        prebind = PreBindRun(self._prebinder, bind.bindings)
        with suppress(PreBindError):
            if bind.workload not in self._preparing and prebind.is_ready():
                pending.annotations = prebind.finish()
                self._start_round(pending, bind.bindings, _GANG_RETRY_SECONDS)
                return
        # PreBind may take minutes, in which it holds up no shutdown.
        self._in_flight.done()
        if not self._in_flight.accepting:
            self._count_unanswered(-len(bind.bindings))
        else:
            self._preparing.setdefault(bind.workload, []).append(pending)
            membership = decided.members[bind.bindings[0].pod].membership
            alone = membership is None or not membership.is_gang
            self._in_flight.start(self._prepare(pending, bind, prebind, alone=alone))

    async def _prepare(self, pending: PendingBind, bind: Bind, prebind: PreBindRun, *, alone: bool) -> None:
        queue, counted = self._preparing[bind.workload], [len(bind.bindings)]

        def uncount() -> None:
            """Let other decisions be made. Until its first writes are answered, it counts as a bind would."""
            self._count_unanswered(-counted.pop() if counted else 0)

        try:
            # A member beyond the minimum starts no sooner than the minimum does.
            if await prebind.run(pending.still_valid, lambda: alone or queue[0] is pending, uncount):
                pending.annotations = prebind.finish()
                self._in_flight.add()
                self._count_unanswered(len(bind.bindings))
                self._start_round(pending, bind.bindings, _GANG_RETRY_SECONDS)
            else:
                for binding in pending.abandon():
                    self._store.record(BindFailed(binding, _OUTDATED))
        except PreBindError as error:
            log.warning("preparation failed", extra={"workload": bind.workload, "detail": str(error)})
            for binding in pending.abandon():
                self._retry_later(bind.workload, BindFailed(binding, str(error), refused=True))
        finally:
            uncount()
            queue.remove(pending)
            if not queue:
                del self._preparing[bind.workload]

    def _start_round(self, pending: PendingBind, bindings: Sequence[Binding], pauses: Sequence[int]) -> None:
        """Queue the binds in the order in which they were decided. The last to be answered ends the round."""
        refused: list[BindFailed] = []
        unanswered = set(bindings)

        async def send(binding: Binding) -> None:
            still_wanted = partial(pending.may_send, binding)
            outcome = await self._executor.bind(binding, still_wanted, pending.annotations_of(binding))
            if isinstance(outcome, BindFailed) and outcome.refused:
                log.warning("bind refused", extra={"pod": binding.pod, "detail": outcome.message})
                refused.append(outcome)
            else:
                self._record_outcome(pending, binding, outcome)
            self._count_unanswered(-1)
            unanswered.remove(binding)
            if not unanswered:
                await self._end_round(pending, refused, pauses)

        if self._in_flight.accepting:
            for binding in bindings:
                self._in_flight.start(send(binding))

    async def _end_round(self, pending: PendingBind, refused: list[BindFailed], pauses: Sequence[int]) -> None:
        """Deal with the refused binds: send them again after the next of `pauses`, or give them up."""
        bindings = [failed.binding for failed in refused]
        # A gang that is partly bound keeps its capacity through a passing refusal, such as a webhook's restart.
        if pauses and pending.would_strand(bindings, self._store.state):
            await asyncio.sleep(pauses[0])
            self._count_unanswered(len(bindings))
            self._start_round(pending, bindings, pauses[1:])
            return
        for failed in refused:
            self._retry_later(pending.workload, failed)
        self._in_flight.done()

    def _record_outcome(self, pending: PendingBind, binding: Binding, outcome: Outcome | None) -> None:
        if outcome is None:
            for withdrawn in pending.withdraw(binding):
                self._store.record(BindFailed(withdrawn, _OUTDATED))
            return
        self._store.record(outcome)
        if isinstance(outcome, BindFailed):
            log.info("bind failed", extra={"pod": binding.pod, "node": binding.node, "detail": outcome.message})
            # The pod is gone or going. Until the watch says so too, it must not be decided again.
            if (pod := self._store.state.pods.get(binding.pod)) and pod.uid == binding.uid and not pod.terminating:
                self._store.record(Observed(replace(pod, terminating=True)))

    def _retry_later(self, workload: str, failed: BindFailed) -> None:
        """Record a failed bind, and defer its workload with exponential backoff."""
        now, cause = self._store.now(), Cause(SCHEDULER_ERROR, failed.message)
        self._reporter.record_and_report(failed, (failed.binding.pod,), cause, now, with_event=True)
        last = self._store.state.deferrals.get(workload)
        if last is None or last.until <= now:
            seconds = min(max(2 * last.seconds if last else 0, _FIRST_RETRY_SECONDS), _LONGEST_RETRY_SECONDS)
            self._store.record(Deferred(workload, seconds))

    def _count_unanswered(self, change: int) -> None:
        self._unanswered += change
        was, self.saturated = self.saturated, self._unanswered > (_RESUME_AT if self.saturated else _PAUSE_AT)
        if was and not self.saturated:
            self._store.changed.set()
