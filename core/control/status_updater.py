"""Writes the `Patch`es of the plugins' projectors, such as each queue's status."""

import asyncio
import logging
import math
import time
from collections.abc import Callable

import msgspec

from moorage.core.control.informer import Informer
from moorage.core.control.state_store import StateStore
from moorage.core.control.writes import send
from moorage.core.counters import plugin_failures
from moorage.core.framework.plugin import Patch
from moorage.core.framework.view import Projector, View
from moorage.core.model.objects import NODE, POD
from moorage.core.policy import Policy
from moorage.core.ports import Executor, ObjectRef, ObjectWrite, WriteError

log = logging.getLogger(__name__)

_PAUSE_SECONDS = 1.0
_LONGEST_PAUSE_SECONDS = 30.0
_RETRY_SECONDS = 10.0
# While nothing happens, what drifts is looked at after so many pauses.
_PAUSES_AT_REST = 10
_CONCURRENT_PATCHES = 4
# A round that took long, as with thousands of queues, is followed by a pause so many times as long.
_PAUSE_PER_SECOND_SPENT = 4


class StatusUpdater:
    """A slow loop that asks the projectors what objects should show, and sends the patches that are new.

    Its pace leaves the API server to the binds. `_next_try` has the time at which each wanted patch is due, which is
    infinity once it has gone through.
    """

    def __init__(
        self,
        policy: Policy,
        view: Callable[[], View | None],
        store: StateStore,
        informer: Informer,
        executor: Executor,
    ) -> None:
        self._projectors = [(plugin, each) for plugin, each in policy.projectors if isinstance(each, Projector)]
        self._view = view
        self._shard = policy.record.shard
        self._store = store
        self._informer = informer
        self._executor = executor
        self._next_try: dict[bytes, float] = {}
        self._slots = asyncio.Semaphore(_CONCURRENT_PATCHES)

    async def run(self) -> None:
        last_seq, pause, drifted_at = None, _PAUSE_SECONDS, math.inf
        drifts = any(projector.drifts for _, projector in self._projectors)
        while self._projectors:
            await asyncio.sleep(pause)
            seq, began = self._store.state.seq, time.monotonic()
            is_due = min([drifted_at, *self._next_try.values()]) <= began
            if self._informer.unsynced or (seq == last_seq and not is_due) or (view := self._view()) is None:
                continue
            wanted = self._wanted(view)
            self._next_try = {key: self._next_try.get(key, began) for key in wanted}
            await asyncio.gather(*(self._send(key, wanted[key]) for key in wanted if self._next_try[key] <= began))
            spent = time.monotonic() - began
            last_seq, pause = seq, min(max(_PAUSE_SECONDS, spent * _PAUSE_PER_SECOND_SPENT), _LONGEST_PAUSE_SECONDS)
            drifted_at = began + pause * _PAUSES_AT_REST if drifts else math.inf

    def _wanted(self, view: View) -> dict[bytes, Patch]:
        """Return the patches that are wanted now, by their content.

        Each shard patches its own nodes and pods. What all of them see, such as a queue, is written by one.
        """
        wanted = {}
        for plugin, projector in self._projectors:
            try:
                for patch in projector.project(view):
                    if patch.shard == (self._shard or "") or patch.kind.id in (NODE.id, POD.id):
                        wanted[msgspec.json.encode([patch.uid, patch.status, patch.body])] = patch
            except Exception:
                plugin_failures[plugin] += 1
                log.exception("a projector failed", extra={"plugin": plugin})
        return wanted

    async def _send(self, key: bytes, patch: Patch) -> None:
        target = ObjectRef(patch.kind, patch.namespace, patch.name, patch.uid)
        write = ObjectWrite("merge", target, patch.body, background=True)
        if patch.status:
            write = write._replace(status=True, overwrite="fields" if patch.partial else "all")
        try:
            async with self._slots:
                await send(self._executor, write)
            self._next_try[key] = math.inf
        except WriteError:
            self._next_try[key] = time.monotonic() + _RETRY_SECONDS
