"""Creates and deletes the pods that the plugins' `PodKeeper`s ask for."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import NamedTuple

from moorage.core.control.informer import Informer
from moorage.core.control.state_store import StateStore
from moorage.core.control.writes import send
from moorage.core.counters import plugin_failures
from moorage.core.framework.pod_keeping import NewPod, PodKeeper
from moorage.core.framework.view import View
from moorage.core.model.meta import object_key
from moorage.core.model.objects import POD
from moorage.core.model.pod import Cause, Pod
from moorage.core.policy import Policy
from moorage.core.ports import Executor, ObjectRef, ObjectWrite, WriteError
from moorage.core.reasons import UNSCHEDULABLE
from moorage.core.state.cluster import ChangeLog, ClusterState
from moorage.core.state.keeper_site import ClusterKeeperSite

log = logging.getLogger(__name__)

_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.5, 30.0
# A keeper that computed for long is next asked after a pause so many times as long.
_PAUSE_PER_SECOND_SPENT = 20
_FIRST_BACKOFF_SECONDS, _LONGEST_BACKOFF_SECONDS = 1.0, 30.0
_CONCURRENT_WRITES = 8


class _Backoff(NamedTuple):
    """Until when a pod of some name is not created again, and how long that wait is."""

    until: float
    seconds: float


class PodReconciler:
    """Runs a loop for each keeper, so that one with many writes holds up no other."""

    def __init__(
        self,
        policy: Policy,
        view: Callable[[], View | None],
        store: StateStore,
        informer: Informer,
        executor: Executor,
    ) -> None:
        self._loops = [
            _KeeperLoop(plugin, each, policy, view, executor)
            for plugin, each in policy.projectors
            if isinstance(each, PodKeeper)
        ]
        self._current = lambda: None if informer.unsynced else store.state

    async def run(self) -> None:
        await asyncio.gather(*(loop.run(self._current) for loop in self._loops))


class _KeeperLoop:
    """Asks one keeper whenever the state has changed, and makes its writes.

    `_followed` has the keys of its pods as of the change log `_seen`. `_backoffs` slows down the creation of a pod that
    is refused, or that keeps disappearing. `_unfinished` says that it must be asked again even if nothing changes.
    """

    def __init__(
        self, plugin: str, keeper: PodKeeper, policy: Policy, view: Callable[[], View | None], executor: Executor
    ) -> None:
        self._plugin = plugin
        self._keeper = keeper
        self._pool = policy.node_selector
        self._planners_view = view
        self._executor = executor
        self._followed: set[str] = set()
        self._seen: ChangeLog | None = None
        self._backoffs: dict[str, _Backoff] = {}
        self._unfinished = False
        self._slots = asyncio.Semaphore(_CONCURRENT_WRITES)

    async def run(self, current: Callable[[], ClusterState | None]) -> None:
        last_seq, pause = None, _PAUSE_SECONDS
        while True:
            await asyncio.sleep(pause)
            if (state := current()) is None or (state.seq == last_seq and not self._unfinished):
                continue
            began, self._unfinished = time.monotonic(), False
            changes = self._ask(state)
            spent = time.monotonic() - began
            last_seq = state.seq
            pause = min(max(_PAUSE_SECONDS, spent * _PAUSE_PER_SECOND_SPENT), _LONGEST_PAUSE_SECONDS)
            await self._carry_out(changes, state)

    def _ask(self, state: ClusterState) -> list[NewPod | Pod]:
        try:
            self._follow(state)
            site = ClusterKeeperSite(state, self._pool, self._followed, self._view)
            return list(self._keeper.reconcile(site)) if self._followed else []
        except Exception:
            plugin_failures[self._plugin] += 1
            log.exception("a pod keeper failed", extra={"plugin": self._plugin})
            return []

    def _follow(self, state: ClusterState) -> None:
        if (changes := state.change_log.since(self._seen) if self._seen else None) is None:
            self._followed = {key for key, pod in state.pods.items() if self._keeper.follows(pod)}
        for key in (key for kind, key in changes or () if kind == POD.id):
            if (pod := state.pods.get(key)) and self._keeper.follows(pod):
                self._followed.add(key)
            else:
                self._followed.discard(key)
        self._seen = state.change_log

    def _view(self) -> View | None:
        view = self._planners_view()
        self._unfinished |= view is None
        return view

    async def _carry_out(self, changes: list[NewPod | Pod], state: ClusterState) -> None:
        deletions = (ObjectWrite("delete", ObjectRef.of(POD, each)) for each in changes if isinstance(each, Pod))
        # What is new may replace what goes, and the two must not count together.
        if all(await asyncio.gather(*map(self._send, deletions))):
            await asyncio.gather(*(self._ensure(each, state) for each in changes if isinstance(each, NewPod)))
        forgotten = time.monotonic() - _LONGEST_BACKOFF_SECONDS
        self._backoffs = {key: backoff for key, backoff in self._backoffs.items() if backoff.until > forgotten}

    async def _ensure(self, new: NewPod, state: ClusterState) -> None:
        """Create the pod or, once the watch has shown it, give it its condition, which a creation cannot."""
        namespace, name = (new.manifest["metadata"][field] for field in ("namespace", "name"))
        if pod := state.pods.get(key := object_key(namespace, name)):
            if new.unschedulable and not (pod.node or pod.reported):
                self._executor.report_waiting(
                    pod, Cause(UNSCHEDULABLE, new.unschedulable), nominated="", with_event=False
                )
            return
        self._unfinished, now = True, time.monotonic()
        if (last := self._backoffs.get(key)) and now < last.until:
            return
        seconds = min(2 * last.seconds, _LONGEST_BACKOFF_SECONDS) if last else _FIRST_BACKOFF_SECONDS
        self._backoffs[key] = _Backoff(now + seconds, seconds)
        await self._send(ObjectWrite("create", ObjectRef(POD, namespace, name), new.manifest))

    async def _send(self, write: ObjectWrite) -> bool:
        try:
            async with self._slots:
                await send(self._executor, write)
        except WriteError as error:
            self._unfinished = True
            log.warning("cannot write a plugin's pod", extra={"plugin": self._plugin, "error": str(error)})
            return False
        return True
