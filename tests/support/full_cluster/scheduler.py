"""Moorage's own process: the real replica, controller and executor, with watches and an event log in memory."""

import asyncio
from functools import partial

import msgspec

from moorage.adapters.kubernetes.executor import KubernetesExecutor
from moorage.adapters.kubernetes.suspended import SuspendedJobs
from moorage.adapters.stores.encoding import decode_records, encode_records, pack, unpack
from moorage.core.control.controller import Dependencies, Replica
from moorage.core.control.log_writer import LogWriter
from tests.support.full_cluster.client import Client
from tests.support.full_cluster.watch import Watch

_RECORDS_PER_SNAPSHOT = 300
# Other API groups have kinds of these names too, and the model has no objects of those.
_API_VERSIONS = {"Job": "batch/v1", "Queue": "moorage.dev/v1alpha1"}


class MemoryStore:
    """An `EventStore`. It encodes as the real ones do, so that a restart gets only what they would give it."""

    shared = False

    def __init__(self):
        self._rows = []
        self._snapshots = {}

    def checkpoints(self):
        return [(seq, time) for seq, (time, _) in self._snapshots.items()]

    def snapshot(self, seq):
        return unpack(self._snapshots[seq][1], seq, "memory")

    def records(self, after):
        return decode_records(self._rows[after:], "memory")

    def claim(self, term):
        return len(self._rows)

    def append(self, records):
        self._rows += encode_records(records)

    def wants_snapshot(self):
        return len(self._rows) >= max(self._snapshots, default=0) + _RECORDS_PER_SNAPSHOT

    def save(self, snapshot):
        self._snapshots[snapshot.seq] = snapshot.time, pack(snapshot)


class MemoryWatcher:
    """A `Watcher`."""

    def __init__(self, cluster, suspended, dice):
        self._cluster, self._suspended, self._dice = cluster, suspended, dice
        # By the name of the kind.
        self.watches = {}

    async def watch(self, decoder, observer):
        api, kind = self._cluster.api, decoder.kind

        def decode(manifest, gone=False):
            raw = msgspec.json.encode(manifest)
            observed = decoder.decode(raw).object
            self._suspended.see(observed, None if gone else raw)
            return observed

        def deliver(change):
            (observer.deleted if change.gone else observer.changed)(decode(change.new, change.gone))

        await asyncio.sleep(self._dice.uniform(0, 0.5))
        if _API_VERSIONS.get(kind.name, kind.api_version) != kind.api_version:
            await observer.listed(kind, [])
            return
        watch = self.watches[kind.name] = Watch(api, kind.name, deliver, self._cluster.watch_delay())
        try:
            await observer.listed(kind, [decode(each) for each in api.objects[kind.name].values()])
            observer.connected(kind, True)
            await asyncio.Event().wait()
        finally:
            watch.close()


class Scheduler:
    """One run of the process, from its start until it is stopped or killed."""

    def __init__(self, cluster, policy, store, listener, dice):
        suspended = SuspendedJobs()
        self.watcher = MemoryWatcher(cluster, suspended, dice)
        self._client = Client(cluster, policy.kinds.values(), dice)
        dependencies = Dependencies(
            watcher=lambda seen: self.watcher,
            executor=partial(KubernetesExecutor, self._client, suspended),
            without=lambda systems: policy,
            election=None,
            listener=listener,
            api_errors={},
        )
        self._stop = asyncio.Event()
        self.task = asyncio.create_task(Replica(policy, LogWriter(store, policy), dependencies).run(self._stop))

    async def stop(self):
        self._stop.set()
        await self.task

    async def kill(self):
        self._client.connected = False
        self.task.cancel()
        await asyncio.wait([self.task])
        if not self.task.cancelled():
            self.task.result()
