"""The scheduling loop: it calls the planner whenever the state has changed or a timer is due."""

import asyncio
import logging
import time
from contextlib import nullcontext, suppress

from opentelemetry import trace

from moorage.core.control.dispatcher import Dispatcher
from moorage.core.control.informer import Informer
from moorage.core.control.job_reconciler import JobReconciler
from moorage.core.control.state_store import StateStore
from moorage.core.counters import cycle_seconds, plugin_failures
from moorage.core.events import Admit, Bind, Decision, Deferred, Evict, Held, Overdue, Reassign, Released, Staged, Wait
from moorage.core.framework.view import View
from moorage.core.planning.planner import Planner

log = logging.getLogger(__name__)
tracer = trace.get_tracer("moorage")

# A turn is how long the planner keeps the event loop. Binds are sent only in between, so long ones idle the API server.
_TURN_SECONDS = 0.005
_LONGEST_TURN_SECONDS = 0.1
_GIVE_WAY_SECONDS = 0.05

# A search that costs more than this and fails is not repeated for each pod that is placed meanwhile.
_COSTLY_SECONDS = 0.02
_BACKOFF_PER_SECOND_SPENT = 20
_MOST_REMEMBERED = 100_000
_AFTER_A_FAULT_SECONDS = 300.0

# The counts in waiting pods' messages drift as the cluster moves. They are reworded at most this often, and less
# often when many wait, since each is a write.
_REVIEW_SECONDS = 5.0
_REVIEWED_PODS_PER_SECOND = 20


class PlanningLoop:
    """Runs the `Planner`, which has no clock, in turns short enough to leave the event loop responsive.

    When there is nothing to decide, it reviews the messages of waiting pods, and then sleeps.
    """

    def __init__(
        self,
        planner: Planner,
        store: StateStore,
        informer: Informer,
        dispatcher: Dispatcher,
        job_reconciler: JobReconciler | None = None,
    ) -> None:
        self._planner = planner
        self._store = store
        self._informer = informer
        self._dispatcher = dispatcher
        self._job_reconciler = job_reconciler
        # Even a span that does nothing costs more than all the metrics.
        self._tracing = not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)
        self._in_thread = False
        self._bound_at = 0.0
        self._was_interrupted = False
        # When each workload was deferred for a costly search, until its next costly one.
        self._deferred: dict[str, float] = {}
        self._to_review: list[str] = []
        self._reviewed_revision = 0
        self._reviewed_at = store.now()

    async def run(self) -> None:
        while True:
            self._store.changed.clear()
            now = self._store.now()
            if self._paused:
                await self._store.changed.wait()
            elif await self._catch_up(now) or self._planner.up_next(self._store.state, now):
                await self._plan()
                # Slow down for the job reconciler, but never stop: slow job writes must not block binds.
                await asyncio.sleep(_GIVE_WAY_SECONDS if self._job_reconciler and self._job_reconciler.behind else 0)
            elif (review_due := self._review_due()) is not None and review_due <= now:
                self._review(now)
                await asyncio.sleep(0)
            else:
                await self._sleep(now, review_due, self._planner.next_timer)

    def view(self) -> View | None:
        """Return the planner's view of the present, or None while the planner is far behind it."""
        state = self._store.state
        return None if self._in_thread or self._planner.is_far_behind(state) else self._planner.view(state)

    async def _catch_up(self, now: float) -> bool:
        """If the planner's caches are far behind, update them in a thread, and return True.

        That leaves the event loop free to renew the lease and serve the webhooks.
        """
        if not self._planner.is_far_behind(state := self._store.state):
            return False
        self._in_thread = True
        await asyncio.to_thread(self._planner.up_next, state, now)
        self._in_thread = False
        return True

    @property
    def _paused(self) -> bool:
        return self._dispatcher.saturated or bool(self._informer.unsynced)

    async def _plan(self) -> None:
        """Retry whatever the last changes woke until something is decided, and then go on deciding for a turn.

        Each change can wake the waiting pods again, ahead of the rest. So changes are held back, and the clock with
        them, until the first decision: otherwise a cluster that changes faster than they can be retried would never get
        to the rest. They may interrupt it once, since events come in pairs, such as a pod's termination and its end.
        """
        attributes = {"moorage.seq": self._store.state.seq}
        span = tracer.start_as_current_span("cycle", attributes=attributes) if self._tracing else nullcontext()
        with self._informer.delaying_events(), span:
            await self._catch_up(self._store.now())
            began, now = time.monotonic(), self._store.now()
            while not self._turn(now, _TURN_SECONDS, until_decided=True):
                await self._let_binds_through()
                if self._informer.has_delayed_events and not self._was_interrupted:
                    self._was_interrupted = True
                    return
            self._was_interrupted = False
            # Retries must not crowd out decisions either, so the longer they took, the longer the turn.
            seconds = min(max(time.monotonic() - began, _TURN_SECONDS), _LONGEST_TURN_SECONDS)
            self._turn(now, seconds, until_decided=False)
            cycle_seconds.add(time.monotonic() - began)

    async def _let_binds_through(self) -> None:
        """Pause the retries just after a bind is decided, or each step of sending it would wait for a turn of them."""
        deadline = self._bound_at + _GIVE_WAY_SECONDS
        await asyncio.sleep(0)
        while self._dispatcher.is_binding and time.monotonic() < deadline:  # noqa: ASYNC110 - it is brief
            await asyncio.sleep(0.001)

    def _turn(self, now: float, seconds: float, *, until_decided: bool) -> bool:
        """Try workloads and dispatch the decisions. Return False if the time ran out first."""
        now = max(now, self._store.state.time)
        deadline, cpu_before = time.monotonic() + seconds, time.thread_time()
        traced = self._tracing and trace.get_current_span().is_recording()
        while workload := self._up_next(now):
            began = time.time_ns()
            try:
                decision = self._planner.step(self._store.state, now)
            except Exception:  # noqa: BLE001 - it is logged there
                self._defer_after_fault(workload, now)
                return True
            if decision:
                self._dispatcher.dispatch(decision, now)
                self._bound_at = time.monotonic() if isinstance(decision, Bind) else self._bound_at
                if traced:
                    _trace(decision, self._store.state.seq, began)
                if until_decided:
                    break
            elif (elapsed := (time.time_ns() - began) / 1e9) > _COSTLY_SECONDS:
                # Time spent waiting for a core is not the workload's doing. This clock is too slow for each step.
                self._defer_if_costly(workload, min(elapsed, time.thread_time() - cpu_before), now)
            if time.monotonic() > deadline:
                return False
        return True

    def _up_next(self, now: float) -> str | None:
        state = self._store.state
        return None if self._paused or self._planner.is_far_behind(state) else self._planner.up_next(state, now)

    def _defer_after_fault(self, workload: str, now: float) -> None:
        """Defer a workload on which the planner raised, or that bug would crash each replica in turn."""
        log.exception("planning failed; the workload is tried again later", extra={"workload": workload})
        plugin_failures["(core)"] += 1
        self._planner.forget()
        self._store.record(Deferred(workload, _AFTER_A_FAULT_SECONDS), at=now)

    def _defer_if_costly(self, workload: str, spent: float, now: float) -> None:
        # The end of a backoff brings a try, whether or not anything has changed. That one must not start another.
        if self._deferred.pop(workload, None) is None and spent > _COSTLY_SECONDS:
            self._deferred[workload] = now
            if len(self._deferred) > _MOST_REMEMBERED:
                del self._deferred[next(iter(self._deferred))]
            # It is an event, so that a replay skips the workload exactly when this run did.
            self._store.record(Deferred(workload, round(spent * _BACKOFF_PER_SECOND_SPENT, 3), costly=True), at=now)

    def _review_due(self) -> float | None:
        """Return when the messages of waiting pods are next to be reviewed, or None if nothing has changed."""
        if self._to_review:
            return 0.0
        waiting = len(self._store.state.causes)
        if not waiting or self._planner.revision == self._reviewed_revision:
            return None
        return self._reviewed_at + max(_REVIEW_SECONDS, waiting / _REVIEWED_PODS_PER_SECOND)

    def _review(self, now: float) -> None:
        """Bring the messages of waiting pods up to date, for one turn."""
        if not self._to_review:
            self._to_review = self._planner.waiting(self._store.state, now)
            self._reviewed_revision, self._reviewed_at = self._planner.revision, now
        deadline = time.monotonic() + _TURN_SECONDS
        while self._to_review and time.monotonic() < deadline:
            state, pod = self._store.state, self._to_review.pop()
            try:
                wait = self._planner.review(state, now, pod)
            except Exception:  # noqa: BLE001 - it is logged there
                self._defer_after_fault(state.members[pod].workload_key or "", now)
                return
            if wait:
                self._dispatcher.dispatch(wait, now)

    async def _sleep(self, now: float, *timers: float | None) -> None:
        seconds = min((timer - now for timer in timers if timer is not None), default=None)
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._store.changed.wait()


def _trace(decision: Decision, seq: int, began: int) -> None:
    """Emit the span of one decision."""
    match decision:
        case Bind():
            outcome, pods = "Bind", len(decision.bindings)
        case Admit():
            outcome, pods = "Admit", sum(grant.count for grant in decision.grants)
        case Wait():
            outcome, pods = decision.reason, len(decision.pods)
        case Evict():
            outcome, pods = decision.ground.value, len(decision.victims)
        case Held():
            outcome, pods = decision.hold.purpose.value, len(decision.hold.places)
        case Released():
            outcome, pods = "Released", 0
        case Overdue():
            outcome, pods = "Overdue", len(decision.pods)
        case Reassign():
            outcome, pods = "Reassign", len(decision.places)
        case Staged():
            outcome, pods = decision.step.value, 0
    attributes: dict[str, str | int] = {
        "moorage.workload": decision.workload,
        "moorage.outcome": outcome,
        "moorage.pods": pods,
        "moorage.seq": seq,
    }
    tracer.start_span("workload", start_time=began, attributes=attributes).end()
