"""The life of a process, and the wiring of its parts.

A `Replica` stands by with only a `WatchRunner`, and runs a `Controller` for as long as it leads.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Collection, Coroutine, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any, NamedTuple

from moorage.core.control.dispatcher import ActingDispatcher, Dispatcher
from moorage.core.control.informer import Informer, SchedulerConflictDetector, ShardFilter
from moorage.core.control.job_reconciler import JobReconciler
from moorage.core.control.log_writer import LogWriter
from moorage.core.control.planning_loop import PlanningLoop
from moorage.core.control.pod_reconciler import PodReconciler
from moorage.core.control.reporting import ObjectWarner, warn_on_pod
from moorage.core.control.state_store import Listeners, StateStore, Subscribers
from moorage.core.control.status_updater import StatusUpdater
from moorage.core.control.terms_recorder import TermsRecorder
from moorage.core.control.usage_recorder import UsageRecorder
from moorage.core.events import Deleted, Started, Stopped
from moorage.core.fold.snapshot import plain_slices
from moorage.core.framework.systems import System
from moorage.core.model.usage import USAGE_RECORD
from moorage.core.planning.planner import Planner
from moorage.core.policy import Policy
from moorage.core.ports import ControllerStatus, Election, Executor, RecordListener, Term, Watcher
from moorage.core.state.cluster import ClusterState

log = logging.getLogger(__name__)

# How long a shutdown waits for writes. With 10 seconds for a dead telemetry collector, it fits a grace period of 30.
_DRAIN_SECONDS = 15.0
# With an election it waits less, since a successor will complete whatever is left half done.
_HANDOVER_SECONDS = 1.0
# A process that finds the lease free has won by then, and need not list everything first as a standby.
_FREE_LEASE_SECONDS = 0.2


class Dependencies(NamedTuple):
    """What the adapters give a `Replica`.

    `watcher` is given the state that the last watcher left, if the new one may go on from there. `executor` is None in
    shadow mode. `without` builds the policy that does not serve the named systems.
    """

    watcher: Callable[[ClusterState | None], Watcher]
    executor: Callable[[], Executor] | None
    without: Callable[[Collection[str]], Policy]
    election: Election | None
    listener: RecordListener | None
    api_errors: Mapping[tuple[str, int], int]


class Replica:
    """One process: it stands by, leads, and stands by again if it loses the lease.

    `_rivals` names the systems whose own schedulers are running, and `_policy` is the one that leaves them alone.
    """

    def __init__(self, policy: Policy, log_writer: LogWriter, dependencies: Dependencies) -> None:
        self._log_writer = log_writer
        self._dependencies = dependencies
        self._systems = [each for _, each in policy.systems if isinstance(each, System) and dependencies.executor]
        self._rivals: set[str] = set()
        self._policy = policy
        self._state = ClusterState()
        self._is_current = False
        self._watches: WatchRunner | None = None
        self._planning: PlanningLoop | None = None

    def unsynced_kinds(self) -> list[str]:
        """Name the kinds that are not in sync. Nothing is decided while there are any."""
        return sorted(self._watches.informer.unsynced if self._watches else self._policy.kinds)

    def status(self) -> ControllerStatus:
        election, planning = self._dependencies.election, self._planning
        state = self._watches.store.state if self._watches else self._state
        return ControllerStatus(
            state=state,
            view=lambda: planning.view() if planning else None,
            leading=planning is not None and (election is None or election.is_leader),
            unsynced=self.unsynced_kinds(),
            log_lag=self._watches.store.lag if self._watches else 0.0,
            log_failing=self._log_writer.failing,
            logs_set_aside=self._log_writer.logs_set_aside,
            api_errors=self._dependencies.api_errors,
        )

    async def run(self, stop: asyncio.Event) -> None:
        election, log_writer = self._dependencies.election, self._log_writer
        if election is None or not log_writer.shared:
            self._state = await log_writer.open(Term()) or self._state
            log.info("resumed", extra={"seq": self._state.seq})
        if election is None:
            await self._lead(stop, asyncio.Event())
        while election and not stop.is_set():
            if term := await self._campaign(election, stop):
                await self._serve_term(election, term, stop)

    async def _campaign(self, election: Election, stop: asyncio.Event) -> Term | None:
        """Wait to win the election. Return None if `stop` is set first."""
        if self._watches is None:
            with suppress(TimeoutError):
                async with asyncio.timeout(_FREE_LEASE_SECONDS):
                    return await election.won()
        return await self._stand_by(election, stop)

    async def _stand_by(self, election: Election, stop: asyncio.Event) -> Term | None:
        """Keep the state up to date until the election is won, so that a takeover needs no relist."""
        log.info("standing by")
        shared = self._log_writer.shared
        store = StateStore(self._state, self._policy, None if shared else self._log_writer, time.time)
        informer, watcher = Informer(store, self._policy.kinds), self._dependencies.watcher(self._watched_state())
        self._watches, self._planning = WatchRunner(self._policy, store, informer, watcher, shadow=True), None
        self._state = ClusterState()
        services = [self._log_writer.follow] if shared else []
        async with self._watches.running(*services) as tasks:
            # Campaign only now: nothing would renew a lease that was won while the indexes were rebuilt.
            winning, stopping = tasks.create_task(election.won()), tasks.create_task(stop.wait())
            await asyncio.wait([winning, stopping], return_when=asyncio.FIRST_COMPLETED)
            stopping.cancel()
            term = None if winning.cancel() else winning.result()
        self._state, self._is_current = store.state, self._watches.is_current
        if term is None:
            # The request that would have won may have gone through.
            await election.resign()
        return term

    async def _serve_term(self, election: Election, term: Term, stop: asyncio.Event) -> None:
        """Lead until the lease is lost, or until `stop` is set and the lease has been handed over."""
        log.info("leading", extra={"term": term.number})
        ending, abandon = asyncio.Event(), asyncio.Event()
        async with asyncio.TaskGroup() as tasks:
            losing, stopping = tasks.create_task(election.lost()), tasks.create_task(stop.wait())
            leading = tasks.create_task(self._lead(ending, abandon, term if self._log_writer.shared else None))
            await asyncio.wait([losing, stopping], return_when=asyncio.FIRST_COMPLETED)
            ending.set()
            if losing.done():
                log.warning("no longer leading")
                stopping.cancel()
                abandon.set()
                return
            await asyncio.wait([leading], timeout=_HANDOVER_SECONDS)
            losing.cancel()
            await election.stop_writing()
            abandon.set()
            # Wait for its last records. A store that hangs must not keep the successor waiting.
            await asyncio.wait([leading], timeout=_HANDOVER_SECONDS)
            await self._log_writer.hand_over()
            await election.resign()

    async def _lead(self, stop: asyncio.Event, abandon: asyncio.Event, opening: Term | None = None) -> None:
        """Run a `Controller`, and a new one whenever a rival scheduler comes or goes. `opening` claims a shared log."""
        dependencies = self._dependencies
        # The log has the history, such as who has used how much, and the watches have the present.
        resumed = (opening and await self._log_writer.open(opening)) or self._state
        while not stop.is_set():
            listeners = Listeners(dependencies.listener, Subscribers(self._policy))
            store = StateStore(resumed, self._policy, self._log_writer, time.time, listeners)
            executor = dependencies.executor and dependencies.executor()
            conflicts = SchedulerConflictDetector(self._systems, self._rivals)
            watcher = dependencies.watcher(self._watched_state())
            controller = Controller(self._policy, store, watcher, executor, conflicts)
            self._watches, self._planning = controller.watches, controller.planning
            # Drop the old state, which would otherwise stay in memory for the whole term.
            self._state = resumed = ClusterState()
            rivals = await controller.run(stop, abandon)
            self._state = resumed = store.state
            self._is_current = rivals is None and controller.watches.is_current
            if rivals is not None:
                log.info("starting again", extra={"notServing": sorted(rivals)})
                self._rivals, self._policy = rivals, dependencies.without(rivals)

    def _watched_state(self) -> ClusterState | None:
        """Return the state from which new watches may go on, or None if they must list everything again."""
        return self._state if self._is_current else None


class Controller:
    """A leader's parts, wired together under one policy.

    With no executor it runs in shadow mode: it plans and logs, and writes nothing to the cluster.
    """

    def __init__(
        self,
        policy: Policy,
        store: StateStore,
        watcher: Watcher,
        executor: Executor | None,
        conflicts: SchedulerConflictDetector,
    ) -> None:
        informer = Informer(store, policy.kinds, conflicts, ObjectWarner(policy, store, executor))
        self.watches = WatchRunner(policy, store, informer, watcher, shadow=executor is None)
        self._conflicts = conflicts
        self._executor = executor
        self._dispatcher = ActingDispatcher(store, informer, executor, policy) if executor else Dispatcher(store)
        self._job_reconciler = JobReconciler(policy, store, informer, executor) if executor else None
        self.planning = PlanningLoop(Planner(policy), store, informer, self._dispatcher, self._job_reconciler)
        self._status_updater = executor and StatusUpdater(policy, self.planning.view, store, informer, executor)
        self._terms_recorder = executor and TermsRecorder(policy, self.planning.view, store, informer, executor)
        self._pod_reconciler = executor and PodReconciler(policy, self.planning.view, store, informer, executor)
        keeps_usage = USAGE_RECORD.id in policy.kinds
        self._usage_recorder = UsageRecorder(policy, store, informer, executor) if executor and keeps_usage else None

    async def run(self, stop: asyncio.Event, abandon: asyncio.Event) -> set[str] | None:
        """Schedule until `stop` is set, or until the rival schedulers change, in which case it names them.

        Unless `abandon` is set, it first finishes what was decided, so that no gang is left half bound.
        """
        recorders = (self._status_updater, self._terms_recorder, self._usage_recorder)
        services = (
            each.run for each in (self._dispatcher, self._job_reconciler, self._pod_reconciler, *recorders) if each
        )
        async with self.watches.running(*services) as tasks:
            planning = tasks.create_task(self.planning.run())
            stopping = tasks.create_task(stop.wait())
            changing = tasks.create_task(self._conflicts.changed(self.watches.informer.pods_listed))
            await asyncio.wait([stopping, changing], return_when=asyncio.FIRST_COMPLETED)
            rivals = None if stop.is_set() else changing.result()
            for task in (stopping, changing, planning):
                task.cancel()
            self._report_conflicts()
            draining, giving_up = tasks.create_task(self._drain()), tasks.create_task(abandon.wait())
            await asyncio.wait([draining, giving_up], timeout=_DRAIN_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            giving_up.cancel()
            if draining.cancel():
                log.warning("stopping with writes unsent")
        return rivals

    async def _drain(self) -> None:
        await asyncio.gather(
            self._dispatcher.drained(), *([self._usage_recorder.flush()] if self._usage_recorder else [])
        )

    def _report_conflicts(self) -> None:
        for (system, _), pod in sorted(self._conflicts.pods.items(), key=lambda item: item[0]):
            if system in self._conflicts.appeared:
                why = f"moorage does not serve {system} while its own pod {pod.key} is there, or both would act"
                log.warning("not serving", extra={"system": system, "detail": why})
                if self._executor:
                    warn_on_pod(self._executor, pod, "NotServed", why)


class WatchRunner:
    """Runs the watches and the `StateStore`, to keep a state and perhaps a log up to date. A standby does no more."""

    def __init__(
        self, policy: Policy, store: StateStore, informer: Informer, watcher: Watcher, *, shadow: bool
    ) -> None:
        self.store = store
        self.informer = informer
        self._shard = ShardFilter(policy, informer, lambda: store.state)
        self._policy = policy
        self._watcher = watcher
        self._started = Started(policy.record, shadow=shadow, slices=plain_slices(store.state))

    @property
    def is_current(self) -> bool:
        """Whether the state has all that the watches saw, as they saw it."""
        return not (self._shard.settling or any(self.informer.throttle.waiting.values()))

    @asynccontextmanager
    async def running(self, *others: Callable[[], Coroutine[Any, Any, None]]) -> AsyncIterator[asyncio.TaskGroup]:
        """Record `Started`, and run the watches and the other services meanwhile. Then record `Stopped` and flush."""
        await self.store.begin(self._started)
        self.store.mark_interruption()
        self._forget_unwatched_kinds()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.store.run())
            services = [tasks.create_task(each()) for each in others]
            services += [tasks.create_task(self._watcher.watch(each, self._shard)) for each in self._policy.decoders()]
            yield tasks
            for service in services:
                service.cancel()
            await asyncio.wait(services)
            self._shard.close()
            self.informer.throttle.close()
            self.store.record(Stopped())
            self.store.close()

    def _forget_unwatched_kinds(self) -> None:
        for kind, objects in sorted(self.store.state.others.items(), key=lambda item: item[0]):
            if kind not in self._policy.kinds:
                for key in sorted(objects):
                    self.store.record(Deleted(kind, key, objects[key].uid))
