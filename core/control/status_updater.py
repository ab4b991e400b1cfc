"""Keeps objects showing what the plugins' projectors say, at a pace that leaves the API server to the binds."""

import asyncio
import logging
import math
import time
from collections.abc import Callable

import msgspec

from moorage.core.control.informer import Informer
from moorage.core.control.state_store import StateStore
from moorage.core.counters import plugin_failures
from moorage.core.framework.plugin import Patch
from moorage.core.framework.view import Projector, View
from moorage.core.model.objects import NODE, POD
from moorage.core.policy import Policy
from moorage.core.ports import Executor

log = logging.getLogger(__name__)

_PAUSE_SECONDS = 1.0
_LONGEST_PAUSE_SECONDS = 30.0
_RETRY_SECONDS = 10.0
_CONCURRENT_PATCHES = 4
# A round that took long, as with thousands of queues, is followed by a pause so many times as long.
_PAUSE_PER_SECOND_SPENT = 4


class StatusUpdater:
    def __init__(
        self,
        policy: Policy,
        view: Callable[[], View | None],
        state_store: StateStore,
        informer: Informer,
        executor: Executor,
    ) -> None:
        self._projectors = [(plugin, each) for plugin, each in policy.projectors if isinstance(each, Projector)]
        self._view = view
        # What every shard has, such as a queue, shows the figures of the one with no name.
        self._shard = policy.record.shard
        self._state_store = state_store
        self._informer = informer
        self._executor = executor
        # For each patch that is wanted. It is never, once the patch has gone through.
        self._next_try: dict[bytes, float] = {}
        self._turns = asyncio.Semaphore(_CONCURRENT_PATCHES)

    async def run(self) -> None:
        shown, pause = None, _PAUSE_SECONDS
        while self._projectors:
            await asyncio.sleep(pause)
            state, began = self._state_store.state, time.monotonic()
            if self._informer.unsynced or (
                state.seq == shown and min(self._next_try.values(), default=math.inf) > began
            ):
                continue
            if (view := self._view()) is None:
                continue
            wanted = self._wanted(view)
            self._next_try = {key: self._next_try.get(key, began) for key in wanted}
            await asyncio.gather(*(self._send(key, wanted[key]) for key in wanted if self._next_try[key] <= began))
            spent = time.monotonic() - began
            shown, pause = state.seq, min(max(_PAUSE_SECONDS, spent * _PAUSE_PER_SECOND_SPENT), _LONGEST_PAUSE_SECONDS)

    def _wanted(self, view: View) -> dict[bytes, Patch]:
        wanted = {}
        for plugin, projector in self._projectors:
            try:
                for patch in projector.project(view):
                    if not self._shard or patch.kind.id in (NODE.id, POD.id):
                        wanted[msgspec.json.encode([patch.uid, patch.status, patch.body])] = patch
            except Exception:
                plugin_failures[plugin] += 1
                log.exception("a projector failed", extra={"plugin": plugin})
        return wanted

    async def _send(self, key: bytes, patch: Patch) -> None:
        async with self._turns:
            done = await self._executor.patch(patch)
        self._next_try[key] = math.inf if done else time.monotonic() + _RETRY_SECONDS
