"""Adds what was used to the UsageRecords in the cluster, so that the totals outlast every log."""

import asyncio
import logging
from contextlib import suppress
from typing import Any

import msgspec

from moorage.core.control.informer import Informer
from moorage.core.control.state_store import StateStore
from moorage.core.control.writes import send
from moorage.core.fold.queues import translate
from moorage.core.fold.usage import live_usage, recorded_through, unwatched
from moorage.core.model.quantity import timestamp
from moorage.core.model.usage import DAY, DAYS_KEPT, USAGE_RECORD, DayRecord, Totals, add_usage, day_of, pack, unpack
from moorage.core.policy import Policy
from moorage.core.ports import Executor, ObjectRef, ObjectWrite, WriteError
from moorage.core.state.cluster import ClusterState

log = logging.getLogger(__name__)

_EVERY_SECONDS = 300.0
_LOOK_SECONDS = 5.0
# It writes sooner once so many runs have ended, since those are in memory until then.
_MANY_RUNS = 2000


class UsageRecorder:
    """Writes one UsageRecord for each day, every few minutes and as its leader stops.

    Each write reads the record first, and adds only the time after its `through`. So no second counts twice, whichever
    replica wrote last and however stale the watch is.
    """

    def __init__(self, policy: Policy, store: StateStore, informer: Informer, executor: Executor) -> None:
        self._policy = policy
        self._shard = policy.record.shard or ""
        self._store = store
        self._informer = informer
        self._executor = executor
        self._writing = asyncio.Lock()
        self._is_failing = False

    async def run(self) -> None:
        due = 0.0
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            is_crowded = len(self._store.state.ended_runs) > _MANY_RUNS and not self._is_failing
            if (is_crowded or due <= self._store.now()) and await self.flush():
                due = self._store.now() + _EVERY_SECONDS

    async def flush(self) -> bool:
        """Write all that is unrecorded, and say whether that was tried. Nothing is written until something has run."""
        async with self._writing:
            state, now = self._store.state, self._store.now()
            has_any = state.starts or state.ended_runs or state.objects(USAGE_RECORD.id)
            if self._informer.unsynced or not has_any:
                return False
            since = max(recorded_through(state, self._policy), now - DAYS_KEPT * DAY)
            try:
                for day in range(int(day_of(since)), int(now) + 1, DAY):
                    await self._write_day(state, max(since, day), min(now, day + DAY))
                await self._delete_old(state, now)
            except WriteError as error:
                level, self._is_failing = logging.DEBUG if self._is_failing else logging.WARNING, True
                log.log(level, "usage is not kept in the cluster; apply `moorage crds`", extra={"error": str(error)})
            else:
                self._is_failing = False
            return True

    async def _write_day(self, state: ClusterState, since: float, until: float) -> None:
        name = "-".join(filter(None, (timestamp(since)[:10], self._shard)))
        target = ObjectRef(USAGE_RECORD, "", name)
        found, record = await self._executor.read(target), DayRecord(shard=self._shard, since=since, through=since)
        with suppress(msgspec.ValidationError, KeyError):
            record = msgspec.convert(found["spec"], DayRecord) if found else record
        if record.through >= until:
            return
        spec = msgspec.to_builtins(await asyncio.to_thread(self._extended, record, state, until))
        blank = {"apiVersion": USAGE_RECORD.api_version, "kind": USAGE_RECORD.name, "metadata": {"name": name}}
        manifest: dict[str, Any] = {**(found or blank), "spec": spec}
        # An update has the resource version that was read, so it fails if another replica wrote in between.
        await send(self._executor, ObjectWrite("update" if found else "create", target, manifest))

    def _extended(self, record: DayRecord, state: ClusterState, until: float) -> DayRecord:
        totals: Totals = {}
        rows, gaps = unpack(record.totals), (*record.gaps, *unwatched(state, record.through, until))
        add_usage(totals, rows or ())
        add_usage(totals, live_usage(state, self._policy, record.through, until).items())
        queues = translate(state, self._policy).queues
        parents = {**record.parents, **{name: each.parent for name, each in queues.items() if each.parent}}
        since = record.through if rows is None else record.since
        return DayRecord(shard=self._shard, since=since, through=until, gaps=gaps, parents=parents, totals=pack(totals))

    async def _delete_old(self, state: ClusterState, now: float) -> None:
        for each in state.objects(USAGE_RECORD.id).values():
            if each.body and each.body.spec.through < now - DAYS_KEPT * DAY:
                await send(self._executor, ObjectWrite("delete", ObjectRef.of(USAGE_RECORD, each)))
