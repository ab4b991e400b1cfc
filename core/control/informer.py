"""From watch events to the log's `Observed` and `Deleted`: through the `ShardFilter`, then the `Informer`."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from msgspec.structs import replace

from moorage.core.control.reporting import ObjectWarner
from moorage.core.control.state_store import StateStore
from moorage.core.events import AnyObject, Deferred, Deleted, Observed, Synced
from moorage.core.fold.jobs.expected_pods import SMALL_JOB_PODS
from moorage.core.framework.systems import System
from moorage.core.model.node import Node
from moorage.core.model.objects import NODE, POD, Kind, Object
from moorage.core.model.pod import Pod
from moorage.core.policy import Policy
from moorage.core.sharding import SHARD, as_seen_by_shard
from moorage.core.state.cluster import ClusterState

log = logging.getLogger(__name__)

# A scheduler counts as running for so long after its last pod has gone, in case it is only being restarted.
QUIET_SECONDS = 10.0
# A job update that takes longer to fold pauses its namespace. Planning it then costs about as much again.
_COSTLY_SECONDS = 0.05
_PAUSE_PER_SECOND_SPENT = 10
_OBJECTS_PER_TURN = 200
# How long after its creation a pod waits for its job. A newly installed CRD is noticed sooner.
_JOB_SECONDS = 15.0
# By then the shard that had a node has seen it go, or has noticed that its watch is stalled and has stopped deciding.
SETTLING_SECONDS = 15.0


class ShardFilter:
    """The `Observer` that the watches feed. It makes other shards' work look like another scheduler's.

    A node that comes over from another shard counts as cordoned for a while, so that the two never bind to it at once.
    `settling` has such nodes as they really are.
    """

    def __init__(self, policy: Policy, informer: "Informer", state: Callable[[], ClusterState]) -> None:
        self._shard = policy.record.shard or ""
        # A dialect's pods are all the unnamed shard's, which alone serves it.
        self._schedulers = set(policy.record.scheduler_names) - policy.readers.keys()
        self._informer = informer
        self._state = state
        self.settling: dict[str, tuple[Node, asyncio.TimerHandle]] = {}

    async def listed(self, kind: Kind[Any], objects: Iterable[AnyObject]) -> None:
        if kind is NODE:
            self._resume_settling(objects := list(objects))
        await self._informer.listed(kind, map(self._filtered, objects))

    async def listing(self, objects: Iterable[AnyObject]) -> None:
        await self._informer.listing(map(self._filtered, objects))

    def changed(self, observed: AnyObject) -> None:
        self._informer.changed(self._filtered(observed))

    def deleted(self, observed: AnyObject) -> None:
        if isinstance(observed, Node) and observed.name in self.settling:
            self.settling.pop(observed.name)[1].cancel()
        self._informer.deleted(observed)

    def unreadable(self, kind: Kind[Any], served: Sequence[str]) -> None:
        self._informer.unreadable(kind, served)

    def connected(self, kind: Kind[Any], connected: bool) -> None:
        self._informer.connected(kind, connected)

    def close(self) -> None:
        for _, timer in self.settling.values():
            timer.cancel()

    def _filtered(self, observed: AnyObject) -> AnyObject:
        if not isinstance(observed, Node):
            return as_seen_by_shard(observed, self._shard, self._schedulers)
        known, timer = self.settling.get(observed.name) or (self._state().nodes.get(observed.name), None)
        if known and known.labels.get(SHARD, "") != observed.labels.get(SHARD, "") == self._shard:
            if timer:
                timer.cancel()
            timer = self._timer(observed)
        if timer is None:
            return observed
        self.settling[observed.name] = (observed, timer)
        return replace(observed, unschedulable=True)

    def _resume_settling(self, listed: Sequence[AnyObject]) -> None:
        """After a restart, treat each node that was cordoned and no longer is as one that has just come over.

        The resumed state cannot tell a node that was settling from one that was really cordoned.
        """
        known, nodes = self._state().nodes, [each for each in listed if isinstance(each, Node)]
        if not any(SHARD in node.labels for node in nodes):
            return
        for node in nodes:
            former = known.get(node.name)
            if former and former.unschedulable and not node.unschedulable and node.name not in self.settling:
                self.settling[node.name] = (node, self._timer(node))

    def _timer(self, node: Node) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(SETTLING_SECONDS, self._settle, node.name)

    def _settle(self, name: str) -> None:
        node, _ = self.settling.pop(name)
        if (known := self._state().nodes.get(name)) and known.uid == node.uid:
            self._informer.changed(node)


class Informer:
    """Records watch events in the `StateStore`. It drops those that change nothing, and turns a relist into a diff."""

    def __init__(
        self,
        store: StateStore,
        kinds: Iterable[str],
        conflicts: "SchedulerConflictDetector | None" = None,
        warner: ObjectWarner | None = None,
    ) -> None:
        self._conflicts = conflicts or SchedulerConflictDetector((), ())
        self._warner = warner
        self.pods_listed = asyncio.Event()
        self._store = store
        self._unlisted = set(kinds)
        self._has_synced = not self._unlisted
        self._disconnected: set[str] = set()
        self._has_had_pages = False
        self._held: list[Callable[[], None]] | None = None
        self.throttle = JobUpdateThrottle(self._apply, lambda: store.state)
        self._held_by_node: dict[str, list[Observed | Deleted]] = defaultdict(list)

    @property
    def unsynced(self) -> set[str]:
        """Name the kinds that are not in sync, and any rival schedulers. Nothing is decided while there are any."""
        unsynced = self._unlisted | self._disconnected
        return unsynced | self._conflicts.appeared if self._conflicts.pods else unsynced

    @contextmanager
    def delaying_events(self) -> Iterator[None]:
        """Buffer watch events meanwhile, so that the planner works on a state that stands still."""
        self._held = []
        try:
            yield
        finally:
            self._release()

    @property
    def has_delayed_events(self) -> bool:
        return bool(self._held)

    def _release(self) -> None:
        held, self._held = self._held or [], None
        self._held_by_node.clear()
        for apply in held:
            apply()

    def latest(self, node: str) -> ClusterState:
        """Return the state with the buffered events of this node applied, so that a bind is checked against them."""
        return self._store.preview(self._held_by_node.get(node, ()))

    def _hold(self, apply: Callable[[AnyObject], None], observed: AnyObject, event: Observed | Deleted) -> bool:
        """Buffer the event if events are being held, and say whether they are."""
        if self._held is None:
            return False
        self._held.append(partial(apply, observed))
        if isinstance(observed, Pod | Node):
            self._held_by_node[observed.node if isinstance(observed, Pod) else observed.name].append(event)
        return True

    async def listing(self, objects: Iterable[AnyObject]) -> None:
        self._has_had_pages = True
        for count, observed in enumerate(objects, start=1):
            self._apply(observed)
            if count % _OBJECTS_PER_TURN == 0:
                await asyncio.sleep(0)

    async def listed(self, kind: Kind[Any], objects: Iterable[AnyObject]) -> None:
        # Half of a relist may show a deletion without the new pod that took its capacity.
        self._unlisted.add(kind.id)
        self._release()
        self.throttle.forget_kind(kind.id)
        vanished = dict(self._store.state.objects(kind.id).items())
        # A resumed watch also lists the state's own objects, but the conflict detector and the warner have seen none.
        came_by_page = kind is POD and self._has_had_pages
        for count, observed in enumerate(objects, start=1):
            if vanished.pop(observed.key, None) is not observed or not came_by_page:
                self._apply(observed)
            if count % _OBJECTS_PER_TURN == 0:
                await asyncio.sleep(0)
        for count, key in enumerate(sorted(vanished), start=1):
            self.deleted(vanished[key], missed=kind is POD)
            if count % _OBJECTS_PER_TURN == 0:
                await asyncio.sleep(0)
        self._unlisted.discard(kind.id)
        if not (self._unlisted or self._has_synced):
            self._has_synced = True
            if self._store.state.admission_statuses:
                self._store.record(Synced())
        if kind is POD:
            self.pods_listed.set()
        self._store.changed.set()

    def changed(self, observed: AnyObject) -> None:
        if not isinstance(observed, Object):
            self._apply(observed)
        elif not self._hold(self.changed, observed, Observed(observed)):
            self.throttle.changed(observed)

    def _apply(self, observed: AnyObject) -> None:
        if self._hold(self.changed, observed, Observed(observed)):
            return
        known = self._store.state.objects(observed.kind).get(observed.key)
        if isinstance(observed, Pod):
            self._conflicts.see(observed)
            if self._warner:
                self._warner.check_pod(observed)
        elif isinstance(observed, Object) and self._warner:
            self._warner.check_settings(observed, None if observed.kind in self._unlisted else known)
        if known == observed:
            return
        if known and known.uid != observed.uid:
            self._store.record(Deleted(known.kind, known.key, known.uid))
        if observed.problem and not (known and known.problem == observed.problem):
            facts = {"kind": observed.kind, "key": observed.key, "problem": observed.problem}
            log.warning("cannot read an object", extra=facts)
        self._store.record(Observed(observed))
        if isinstance(observed, Pod) and not (observed.node or (known and known.uid == observed.uid)):
            self._defer_until_job_is_seen(observed)

    def _defer_until_job_is_seen(self, pod: Pod) -> None:
        """Keep a new pod from being planned for a moment if its job is unknown.

        Watches overtake each other, and a pod that came before its job would start without its gang.
        """
        state = self._store.state
        ownership, seconds = state.ownerships.get(pod.key), min(pod.created - state.time, 0) + _JOB_SECONDS
        if ownership and ownership.orphan and seconds > 0 and (workload := state.members[pod.key].workload_key):
            self._store.record(Deferred(workload, round(seconds, 3)))

    def deleted(self, observed: AnyObject, *, missed: bool = False) -> None:
        event = Deleted(observed.kind, observed.key, observed.uid, missed)
        if not self._hold(self.deleted, observed, event):
            self.throttle.forget(observed)
            self._store.record(event)
            if isinstance(observed, Pod):
                self._conflicts.see(observed, gone=True)

    def unreadable(self, kind: Kind[Any], served: Sequence[str]) -> None:
        if self._warner:
            self._warner.unreadable(kind, served)

    def connected(self, kind: Kind[Any], connected: bool) -> None:
        # Only stale pods and nodes could get a node overcommitted, so only they stop the planner.
        if connected:
            self._disconnected.discard(kind.id)
            self._store.changed.set()
        elif kind.id in (POD.id, NODE.id):
            self._disconnected.add(kind.id)


class JobUpdateThrottle:
    """Slows a namespace's updates of large, suspended jobs, since each can cost seconds and a tenant can make many.

    `waiting` has, for each paused namespace, the latest version of each job, by kind and key.
    """

    def __init__(self, apply: Callable[[AnyObject], None], state: Callable[[], ClusterState]) -> None:
        self._apply = apply
        self._state = state
        self.waiting: dict[str, dict[tuple[str, str], AnyObject]] = {}
        self._timers: dict[str, asyncio.TimerHandle] = {}

    def changed(self, observed: AnyObject) -> None:
        if not self._can_wait(observed):
            self.forget(observed)
            self._apply(observed)
        elif observed.namespace in self.waiting:
            self.waiting[observed.namespace][observed.kind, observed.key] = observed
        else:
            self._apply_timed(observed)

    def forget(self, observed: AnyObject) -> None:
        if observed.namespace in self.waiting:
            self.waiting[observed.namespace].pop((observed.kind, observed.key), None)

    def forget_kind(self, kind: str) -> None:
        for observed in [each for jobs in self.waiting.values() for each in jobs.values() if each.kind == kind]:
            self.forget(observed)

    def close(self) -> None:
        for timer in self._timers.values():
            timer.cancel()

    def _can_wait(self, observed: AnyObject) -> bool:
        """Say whether this is a large job that stays suspended, and so has no pods that could start without it."""
        job = observed.job if isinstance(observed, Object) else None
        if not (job and job.suspended and sum(role.left for role in job.roles) > SMALL_JOB_PODS):
            return False
        known = self._state().objects(observed.kind).get(observed.key)
        return known is None or bool(known.job and known.job.suspended and known.job.edited == job.edited)

    def _apply_timed(self, observed: AnyObject) -> None:
        began, namespace = time.thread_time(), observed.namespace
        self._apply(observed)
        if (spent := time.thread_time() - began) > _COSTLY_SECONDS:
            self.waiting[namespace], loop = {}, asyncio.get_running_loop()
            self._timers[namespace] = loop.call_later(spent * _PAUSE_PER_SECOND_SPENT, self._resume, namespace)

    def _resume(self, namespace: str) -> None:
        del self._timers[namespace]
        for observed in self.waiting.pop(namespace).values():
            self.changed(observed)


class SchedulerConflictDetector:
    """Detects a running Volcano, Kueue or other scheduler whose place Moorage was asked to take.

    `assumed` names those that the policy in force takes to be running, and so does not serve. `pods` has their pods, by
    system and pod key.
    """

    def __init__(self, systems: Iterable[System], assumed: Collection[str]) -> None:
        self._systems = list(systems)
        self._namespaces = {system.namespace for system in self._systems}
        self._assumed = set(assumed)
        self.pods: dict[tuple[str, str], Pod] = {}
        self._last_seen = dict.fromkeys(assumed, time.monotonic())
        self._changed = asyncio.Event()

    def see(self, pod: Pod, *, gone: bool = False) -> None:
        if pod.namespace not in self._namespaces:
            return
        for system in self._systems:
            has_labels = any(each.items() <= pod.labels.items() for each in system.labels)
            if has_labels and pod.namespace == system.namespace and not (gone or pod.finished):
                self.pods[system.name, pod.key] = pod
                self._changed.set()
            elif self.pods.pop((system.name, pod.key), None):
                self._last_seen[system.name] = time.monotonic()
                self._changed.set()

    @property
    def appeared(self) -> set[str]:
        """Name the systems that are running although we serve them."""
        return {name for name, _ in self.pods} - self._assumed

    async def changed(self, pods_listed: asyncio.Event) -> set[str]:
        """Wait until the running systems are not the assumed ones, and name them."""
        while True:
            await pods_listed.wait()
            self._changed.clear()
            seen, now = {name for name, _ in self.pods}, time.monotonic()
            quiet_at = {name: self._last_seen[name] + QUIET_SECONDS for name in self._assumed - seen}
            if (live := seen | {name for name, at in quiet_at.items() if at > now}) != self._assumed:
                return live
            with suppress(TimeoutError):
                async with asyncio.timeout(min(quiet_at.values()) - now if quiet_at else None):
                    await self._changed.wait()
