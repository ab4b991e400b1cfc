"""One process's whole life: it stands by, leads, and stands by again if it is deposed."""

import asyncio
import logging
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import NamedTuple

from moorage.core.control.controller import Controller
from moorage.core.control.follower import Follower
from moorage.core.control.incumbents import Incumbents
from moorage.core.control.journal import Journal
from moorage.core.control.mirror import Mirror
from moorage.core.control.planning_loop import PlanningLoop
from moorage.core.control.recorder import Audience, Recorder
from moorage.core.control.subscribers import Subscribers
from moorage.core.framework.systems import System
from moorage.core.policy import Policy
from moorage.core.ports import ControllerStatus, Election, Executor, RecordListener, Term, Watcher
from moorage.core.state.cluster import ClusterState

log = logging.getLogger(__name__)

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
    witness: RecordListener | None
    api_errors: Mapping[tuple[str, int], int]


class Replica:
    def __init__(self, policy: Policy, journal: Journal, around: Dependencies) -> None:
        self._journal = journal
        self._around = around
        self._systems = [each for _, each in policy.systems if isinstance(each, System) and around.executor]
        # The systems whose own schedulers are running, and the policy that leaves them alone.
        self._live: set[str] = set()
        self._policy = policy
        self._state = ClusterState()
        self._is_current = False
        self._follower: Follower | None = None
        self._planning: PlanningLoop | None = None

    def lagging_kinds(self) -> list[str]:
        """It decides nothing while there are any."""
        return sorted(self._follower.mirror.lagging if self._follower else self._policy.kinds)

    def vitals(self) -> ControllerStatus:
        election, planning = self._around.election, self._planning
        state = self._follower.recorder.state if self._follower else self._state
        return ControllerStatus(
            state=state,
            view=lambda: planning.view() if planning else None,
            leading=planning is not None and (election is None or election.is_leader),
            lagging=self.lagging_kinds(),
            log_lag=self._follower.recorder.lag if self._follower else 0.0,
            log_failing=self._journal.failing,
            logs_set_aside=self._journal.logs_set_aside,
            api_errors=self._around.api_errors,
        )

    async def run(self, stop: asyncio.Event) -> None:
        election, journal = self._around.election, self._journal
        if election is None or not journal.shared:
            self._state = await journal.open(Term()) or self._state
            log.info("resumed", extra={"seq": self._state.seq})
        if election is None:
            await self._lead(stop, asyncio.Event())
        while election and not stop.is_set():
            if term := await self._campaign(election, stop):
                await self._serve(election, term, stop)

    async def _campaign(self, election: Election, stop: asyncio.Event) -> Term | None:
        if self._follower is None:
            with suppress(TimeoutError):
                async with asyncio.timeout(_VACANCY_SECONDS):
                    return await election.won()
        return await self._stand_by(election, stop)

    async def _stand_by(self, election: Election, stop: asyncio.Event) -> Term | None:
        log.info("standing by")
        shared = self._journal.shared
        recorder = Recorder(self._state, self._policy, None if shared else self._journal, time.time)
        mirror, watcher = Mirror(recorder, self._policy.kinds), self._around.watcher(self._seen())
        self._follower, self._planning = Follower(self._policy, recorder, mirror, watcher, shadow=True), None
        self._state = ClusterState()
        async with self._follower.following(*[self._journal.follow] * shared) as tasks:
            # Only now: nothing would renew a lease that was won while the indexes were rebuilt.
            winning, stopping = tasks.create_task(election.won()), tasks.create_task(stop.wait())
            await asyncio.wait([winning, stopping], return_when=asyncio.FIRST_COMPLETED)
            stopping.cancel()
            term = None if winning.cancel() else winning.result()
        self._state, self._is_current = recorder.state, self._follower.is_current
        if term is None:
            # The request that would have won may have gone through.
            await election.resign()
        return term

    async def _serve(self, election: Election, term: Term, stop: asyncio.Event) -> None:
        log.info("leading", extra={"term": term.number})
        ending, abandon = asyncio.Event(), asyncio.Event()
        async with asyncio.TaskGroup() as tasks:
            losing, stopping = tasks.create_task(election.lost()), tasks.create_task(stop.wait())
            leading = tasks.create_task(self._lead(ending, abandon, term if self._journal.shared else None))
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
        around = self._around
        # The log has the history, such as who has used how much, and the watches have the present.
        resumed = (opening and await self._journal.open(opening)) or self._state
        while not stop.is_set():
            audience = Audience(around.witness, Subscribers(self._policy))
            recorder = Recorder(resumed, self._policy, self._journal, time.time, audience)
            executor, incumbents = around.executor and around.executor(), Incumbents(self._systems, self._live)
            controller = Controller(self._policy, recorder, around.watcher(self._seen()), executor, incumbents)
            self._follower, self._planning = controller.follower, controller.planning
            # Or these would be kept alive for the whole term.
            self._state = resumed = ClusterState()
            live = await controller.run(stop, abandon)
            self._state = resumed = recorder.state
            self._is_current = live is None and controller.follower.is_current
            if live is not None:
                log.info("starting again", extra={"notServing": sorted(live)})
                self._live, self._policy = live, around.without(live)

    def _seen(self) -> ClusterState | None:
        return self._state if self._is_current else None
