"""Records each of the planner's decisions, and hands it to the part that carries it out."""

import asyncio
import logging
from functools import partial

from moorage.core.control.binder import Binder, InFlightWrites
from moorage.core.control.eviction import Eviction
from moorage.core.control.informer import Informer
from moorage.core.control.prebind import PreBinder
from moorage.core.control.reporting import UnschedulableReporter
from moorage.core.control.state_store import StateStore
from moorage.core.events import Admit, Bind, Decision, Evict, Held, Overdue, Reassign, Released, Staged, Wait
from moorage.core.policy import Policy
from moorage.core.ports import Executor
from moorage.core.reasons import SCHEDULER_ERROR

log = logging.getLogger(__name__)


class Dispatcher:
    """Records decisions and does no more, as in shadow mode."""

    def __init__(self, store: StateStore) -> None:
        self._store = store

    @property
    def saturated(self) -> bool:
        """Whether so many writes are under way that the planner should pause."""
        return False

    @property
    def is_binding(self) -> bool:
        """Whether any bind that was decided has yet to be answered."""
        return False

    async def run(self) -> None:
        """Run the background work that the writes need, until cancelled."""

    async def drained(self) -> None:
        """Wait until all that was decided is durable and carried out."""
        durable = asyncio.Event()
        self._store.when_durable(durable.set)
        await durable.wait()

    def dispatch(self, decision: Decision, now: float) -> None:
        _log_decision(decision, bind_level=logging.INFO)
        self._store.record(decision, at=now)


class ActingDispatcher(Dispatcher):
    """Records decisions, and starts their binds, evictions and reports once they are durable."""

    def __init__(self, store: StateStore, informer: Informer, executor: Executor, policy: Policy) -> None:
        super().__init__(store)
        self._executor = executor
        self._policy = policy
        self._in_flight = InFlightWrites()
        self._reporter = UnschedulableReporter(store, executor)
        self._prebinder = PreBinder(policy, store, informer, executor)
        self._binder = Binder(store, informer, self._prebinder, self._reporter, self._in_flight)

    @property
    def saturated(self) -> bool:
        return self._binder.saturated

    @property
    def is_binding(self) -> bool:
        return self._binder.is_binding

    async def run(self) -> None:
        async with self._in_flight.sending():
            self._in_flight.start(self._prebinder.collect_garbage())
            await self._executor.run()

    async def drained(self) -> None:
        await self._in_flight.empty.wait()
        await super().drained()
        await self._executor.drained()

    def dispatch(self, decision: Decision, now: float) -> None:
        """Record a decision and act on it. For `Admit`, `Reassign` and `Staged`, the job reconciler sees the state."""
        # A log line for each bind would cost a twentieth of the bind, and the event log has them all.
        _log_decision(decision, bind_level=logging.DEBUG)
        if isinstance(decision, Wait):
            self._reporter.record_wait(decision, now)
            return
        before = self._store.state
        self._store.record(decision, at=now)
        if isinstance(decision, Bind):
            self._binder.submit(decision)
        elif isinstance(decision, Overdue):
            self._reporter.report_overdue(decision, before)
        elif isinstance(decision, Evict | Held | Released):
            self._reporter.has_held = True
        if isinstance(decision, Evict):
            self._in_flight.add()
            self._store.when_durable(partial(self._evict, decision))

    def _evict(self, evict: Evict) -> None:
        async def send() -> None:
            await Eviction(evict, self._store, self._executor, self._policy).run()
            self._in_flight.done()

        if self._in_flight.accepting:
            self._in_flight.start(send())


def _log_decision(decision: Decision, bind_level: int) -> None:
    match decision:
        case Bind(workload, bindings):
            log.log(bind_level, "placed", extra={"workload": workload, "bindings": bindings})
        case Admit(workload, grants):
            log.debug("admitted", extra={"workload": workload, "pods": sum(grant.count for grant in grants)})
        case Reassign(workload, grants, _, unhealthy):
            level = logging.INFO if grants or unhealthy else logging.DEBUG
            log.log(level, "reassigned", extra={"workload": workload, "unhealthy": unhealthy})
        case Staged(workload, step):
            log.debug("staged", extra={"workload": workload, "step": step})
        case Wait(workload=workload, reason=reason, message=message, review=review):
            level = logging.DEBUG if review else logging.WARNING if reason == SCHEDULER_ERROR else logging.INFO
            log.log(level, "waiting", extra={"workload": workload, "reason": reason, "detail": message})
        case Evict(workload=workload, victims=victims, ground=ground):
            log.info("evicting", extra={"workload": workload, "reason": ground, "pods": [each.pod for each in victims]})
        case Held(workload, hold):
            facts = {"purpose": hold.purpose, "nodes": len(hold.nodes), "start": hold.start}
            log.info("holding", extra={"workload": workload, **facts})
        case Overdue(workload, pods):
            log.warning("pods are stuck terminating", extra={"workload": workload, "pods": [each.pod for each in pods]})
        case Released(workload, _, message):
            log.info("hold released", extra={"workload": workload, "detail": message})
