"""The half of a controller that only watches.

The controller: watches feed the log, the planner decides on its fold, and the executor acts.

One process's whole life: it stands by, leads, and stands by again if it is deposed.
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
from moorage.core.control.reporting import UnreadableKindReporter
from moorage.core.control.state_store import Listeners, StateStore, Subscribers
from moorage.core.control.status_updater import StatusUpdater
from moorage.core.events import Deleted, Started, Stopped
from moorage.core.fold.snapshot import plain_slices
from moorage.core.framework.systems import System
from moorage.core.model.meta import Owner
from moorage.core.model.objects import Object, warnings_for
from moorage.core.planning.planner import Planner
from moorage.core.policy import Policy
from moorage.core.ports import ControllerStatus, Election, Executor, RecordListener, Term, Watcher
from moorage.core.state.cluster import ClusterState


class WatchRunner:
    """Keeps a state, and perhaps a log, up to date with the cluster. A standby does no more."""

    def __init__(
        self, policy: Policy, state_store: StateStore, informer: Informer, watcher: Watcher, *, shadow: bool
    ) -> None:
        self.state_store = state_store
        self.informer = informer
        self.shard_filter = ShardFilter(policy, informer, lambda: state_store.state)
        self._policy = policy
        self._watcher = watcher
        self._started = Started(policy.record, shadow=shadow, slices=plain_slices(state_store.state))

    @property
    def is_current(self) -> bool:
        """Whether the state has all that the watches saw, as they saw it."""
        return not (self.shard_filter.settling or any(self.informer.throttle.waiting.values()))

    @asynccontextmanager
    async def following(self, *others: Callable[[], Coroutine[Any, Any, None]]) -> AsyncIterator[asyncio.TaskGroup]:
        """Run the watches and the other services meanwhile, and afterwards write what is left."""
        await self.state_store.begin(self._started)
        self.state_store.mark_interruption()
        self._forget_unwatched_kinds()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.state_store.run())
            services = [tasks.create_task(each()) for each in others]
            services += [
                tasks.create_task(self._watcher.watch(each, self.shard_filter)) for each in self._policy.decoders()
            ]
            yield tasks
            for service in services:
                service.cancel()
            await asyncio.wait(services)
            self.shard_filter.close()
            self.informer.throttle.close()
            self.state_store.record(Stopped())
            self.state_store.close()

    def _forget_unwatched_kinds(self) -> None:
        for kind, objects in sorted(self.state_store.state.others.items(), key=lambda item: item[0]):
            if kind not in self._policy.kinds:
                for key in sorted(objects):
                    self.state_store.record(Deleted(kind, key, objects[key].uid))


log = logging.getLogger(__name__)

# With a dead collector's 10 seconds on top, this is within a pod's default grace period of 30.
_DRAIN_SECONDS = 15.0


class Controller:
    def __init__(
        self,
        policy: Policy,
        state_store: StateStore,
        watcher: Watcher,
        executor: Executor | None,
        conflicts: SchedulerConflictDetector,
    ) -> None:
        """With no executor it runs in shadow: it plans and logs, and writes nothing to the cluster."""
        self._policy = policy
        informer = self._informer = Informer(
            state_store, policy.kinds, conflicts, self._remark, UnreadableKindReporter(policy, state_store, executor)
        )
        self.watches = WatchRunner(policy, state_store, informer, watcher, shadow=executor is None)
        self._conflicts = conflicts
        self._executor = executor
        self._dispatcher = (
            ActingDispatcher(state_store, informer, executor, policy) if executor else Dispatcher(state_store)
        )
        self._job_reconciler = JobReconciler(policy, state_store, informer, executor) if executor else None
        self.planning = PlanningLoop(Planner(policy), state_store, informer, self._dispatcher, self._job_reconciler)
        self._status_updater = executor and StatusUpdater(policy, self.planning.view, state_store, informer, executor)

    async def run(self, stop: asyncio.Event, abandon: asyncio.Event) -> set[str] | None:
        """Schedule until `stop` is set, or other systems are live than its policy assumes, which it then names.

        Until `abandon` is set, it first finishes what was decided, so that no gang is left half bound.
        """
        services = (each.run for each in (self._dispatcher, self._status_updater, self._job_reconciler) if each)
        async with self.watches.following(*services) as tasks:
            planning = tasks.create_task(self.planning.run())
            stopping = tasks.create_task(stop.wait())
            changing = tasks.create_task(self._conflicts.changed(self._informer.pods_listed))
            await asyncio.wait([stopping, changing], return_when=asyncio.FIRST_COMPLETED)
            live = None if stop.is_set() else changing.result()
            for task in (stopping, changing, planning):
                task.cancel()
            self._say_who_is_live()
            draining, giving_up = tasks.create_task(self._dispatcher.drained()), tasks.create_task(abandon.wait())
            await asyncio.wait([draining, giving_up], timeout=_DRAIN_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            giving_up.cancel()
            if draining.cancel():
                log.warning("stopping with writes unsent")
        return live

    def _say_who_is_live(self) -> None:
        for (system, _), pod in sorted(self._conflicts.pods.items(), key=lambda item: item[0]):
            if system in self._conflicts.appeared:
                why = f"moorage does not serve {system} while its own pod {pod.key} is there, or both would act"
                log.warning("not serving", extra={"system": system, "detail": why})
                if self._executor:
                    self._executor.announce(
                        Owner("v1", "Pod", pod.name, pod.uid), pod.namespace, "Warning", "NotServed", why
                    )

    def _remark(self, found: Object[Any], former: Object[Any] | None) -> None:
        kind = self._policy.kinds[found.kind]
        if kind.remarks is None:
            return
        known = set(warnings_for(former, kind)) if former else set()
        for reason, message in (each for each in warnings_for(found, kind) if each not in known):
            log.warning("a setting has no effect", extra={"kind": kind.name, "key": found.key, "detail": message})
            if self._executor:
                about = Owner(kind.api_version, kind.name, found.name, found.uid)
                self._executor.announce(about, found.namespace, "Warning", reason, message)


# A successor is waiting, and will complete whatever is left half done.
_HANDOVER_SECONDS = 1.0
# A process that finds the lease free has won by then, and need not list everything first as a standby.
_VACANCY_SECONDS = 0.2


class Dependencies(NamedTuple):
    # Given what the last watcher saw, the new one may go on from where that stopped.
    watcher: Callable[[ClusterState | None], Watcher]
    # None in shadow.
    executor: Callable[[], Executor] | None
    # The policy as it would be had these systems not been served.
    without: Callable[[Collection[str]], Policy]
    election: Election | None
    listener: RecordListener | None
    api_errors: Mapping[tuple[str, int], int]


class Replica:
    def __init__(self, policy: Policy, log_writer: LogWriter, dependencies: Dependencies) -> None:
        self._log_writer = log_writer
        self._dependencies = dependencies
        self._systems = [each for _, each in policy.systems if isinstance(each, System) and dependencies.executor]
        # The systems whose own schedulers are running, and the policy that leaves them alone.
        self._live: set[str] = set()
        self._policy = policy
        self._state = ClusterState()
        self._is_current = False
        self._watches: WatchRunner | None = None
        self._planning: PlanningLoop | None = None

    def unsynced_kinds(self) -> list[str]:
        """It decides nothing while there are any."""
        return sorted(self._watches.informer.unsynced if self._watches else self._policy.kinds)

    def status(self) -> ControllerStatus:
        election, planning = self._dependencies.election, self._planning
        state = self._watches.state_store.state if self._watches else self._state
        return ControllerStatus(
            state=state,
            view=lambda: planning.view() if planning else None,
            leading=planning is not None and (election is None or election.is_leader),
            unsynced=self.unsynced_kinds(),
            log_lag=self._watches.state_store.lag if self._watches else 0.0,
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
                await self._serve(election, term, stop)

    async def _campaign(self, election: Election, stop: asyncio.Event) -> Term | None:
        if self._watches is None:
            with suppress(TimeoutError):
                async with asyncio.timeout(_VACANCY_SECONDS):
                    return await election.won()
        return await self._stand_by(election, stop)

    async def _stand_by(self, election: Election, stop: asyncio.Event) -> Term | None:
        log.info("standing by")
        shared = self._log_writer.shared
        state_store = StateStore(self._state, self._policy, None if shared else self._log_writer, time.time)
        informer, watcher = Informer(state_store, self._policy.kinds), self._dependencies.watcher(self._seen())
        self._watches, self._planning = WatchRunner(self._policy, state_store, informer, watcher, shadow=True), None
        self._state = ClusterState()
        async with self._watches.following(*[self._log_writer.follow] * shared) as tasks:
            # Only now: nothing would renew a lease that was won while the indexes were rebuilt.
            winning, stopping = tasks.create_task(election.won()), tasks.create_task(stop.wait())
            await asyncio.wait([winning, stopping], return_when=asyncio.FIRST_COMPLETED)
            stopping.cancel()
            term = None if winning.cancel() else winning.result()
        self._state, self._is_current = state_store.state, self._watches.is_current
        if term is None:
            # The request that would have won may have gone through.
            await election.resign()
        return term

    async def _serve(self, election: Election, term: Term, stop: asyncio.Event) -> None:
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
            # For its last records. A store that hangs must not keep the successor waiting.
            await asyncio.wait([leading], timeout=_HANDOVER_SECONDS)
            await election.resign()

    async def _lead(self, stop: asyncio.Event, abandon: asyncio.Event, opening: Term | None = None) -> None:
        dependencies = self._dependencies
        # The log has the history, such as who has used how much, and the watches have the present.
        resumed = (opening and await self._log_writer.open(opening)) or self._state
        while not stop.is_set():
            listeners = Listeners(dependencies.listener, Subscribers(self._policy))
            state_store = StateStore(resumed, self._policy, self._log_writer, time.time, listeners)
            executor, conflicts = (
                dependencies.executor and dependencies.executor(),
                SchedulerConflictDetector(self._systems, self._live),
            )
            controller = Controller(self._policy, state_store, dependencies.watcher(self._seen()), executor, conflicts)
            self._watches, self._planning = controller.watches, controller.planning
            # Or these would be kept alive for the whole term.
            self._state = resumed = ClusterState()
            live = await controller.run(stop, abandon)
            self._state = resumed = state_store.state
            self._is_current = live is None and controller.watches.is_current
            if live is not None:
                log.info("starting again", extra={"notServing": sorted(live)})
                self._live, self._policy = live, dependencies.without(live)

    def _seen(self) -> ClusterState | None:
        return self._state if self._is_current else None
