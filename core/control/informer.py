"""Notices the pods of the real schedulers whose place we were asked to take.

Slows a namespace's changes to large, suspended jobs, since each can cost seconds and a tenant can make many.

Turns what the watches see into events, dropping whatever changes nothing.

Keeps what the watches see to one shard's part of it.
"""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from msgspec.structs import replace

from moorage.core.control.reporting import UnreadableKindReporter
from moorage.core.control.state_store import StateStore
from moorage.core.events import AnyObject, Deferred, Deleted, Observed
from moorage.core.fold.jobs.expected_pods import SMALL_JOB_PODS
from moorage.core.framework.systems import System
from moorage.core.model.node import Node
from moorage.core.model.objects import NODE, POD, Kind, Object
from moorage.core.model.pod import Pod
from moorage.core.policy import Policy
from moorage.core.sharding import SHARD, as_seen_by_shard
from moorage.core.state.cluster import ClusterState

# One that is only being restarted is back by then.
QUIET_SECONDS = 10.0


class SchedulerConflictDetector:
    def __init__(self, systems: Iterable[System], assumed: Collection[str]) -> None:
        """`assumed` names those that the policy in force takes to be live."""
        self._systems = list(systems)
        self._namespaces = {system.namespace for system in self._systems}
        self._assumed = set(assumed)
        # By system and pod key; and when each system last lost a pod.
        self.pods: dict[tuple[str, str], Pod] = {}
        self._lost = dict.fromkeys(assumed, time.monotonic())
        self._stirred = asyncio.Event()

    def see(self, pod: Pod, *, gone: bool = False) -> None:
        for system in self._systems if pod.namespace in self._namespaces else ():
            its = pod.namespace == system.namespace and any(
                each.items() <= pod.labels.items() for each in system.labels
            )
            if its and not (gone or pod.finished):
                self.pods[system.name, pod.key] = pod
                self._stirred.set()
            elif self.pods.pop((system.name, pod.key), None):
                self._lost[system.name] = time.monotonic()
                self._stirred.set()

    @property
    def appeared(self) -> set[str]:
        """Name those that are live and that we serve. Nothing may be decided while there are any."""
        return {name for name, _ in self.pods} - self._assumed

    async def changed(self, settled: asyncio.Event) -> set[str]:
        """Name those that are live, once they are not the assumed ones. `settled` says that the pods are known."""
        while True:
            await settled.wait()
            self._stirred.clear()
            seen, now = {name for name, _ in self.pods}, time.monotonic()
            quiet_at = {name: self._lost[name] + QUIET_SECONDS for name in self._assumed - seen}
            if (live := seen | {name for name, at in quiet_at.items() if at > now}) != self._assumed:
                return live
            with suppress(TimeoutError):
                async with asyncio.timeout(min(quiet_at.values()) - now if quiet_at else None):
                    await self._stirred.wait()


_COSTLY_SECONDS = 0.05
# Planning it then costs about as much again as folding it did.
_PAUSE_PER_SECOND_SPENT = 10


class JobUpdateThrottle:
    def __init__(self, take_in: Callable[[AnyObject], None], state: Callable[[], ClusterState]) -> None:
        self._take_in = take_in
        self._state = state
        # By namespace that is paused, the latest of each of its jobs, by kind and key.
        self.waiting: dict[str, dict[tuple[str, str], AnyObject]] = {}
        self._timers: dict[str, asyncio.TimerHandle] = {}

    def changed(self, observed: AnyObject) -> None:
        if not self._can_wait(observed):
            self.forget(observed)
            self._take_in(observed)
        elif observed.namespace in self.waiting:
            self.waiting[observed.namespace][observed.kind, observed.key] = observed
        else:
            self._take_in_timed(observed)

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
        """One that stays suspended has no pods that could start without it."""
        job = observed.job if isinstance(observed, Object) else None
        if not (job and job.suspended and sum(role.left for role in job.roles) > SMALL_JOB_PODS):
            return False
        known = self._state().objects(observed.kind).get(observed.key)
        return known is None or bool(known.job and known.job.suspended and known.job.edited == job.edited)

    def _take_in_timed(self, observed: AnyObject) -> None:
        began, namespace = time.thread_time(), observed.namespace
        self._take_in(observed)
        if (spent := time.thread_time() - began) > _COSTLY_SECONDS:
            self.waiting[namespace], loop = {}, asyncio.get_running_loop()
            self._timers[namespace] = loop.call_later(spent * _PAUSE_PER_SECOND_SPENT, self._resume, namespace)

    def _resume(self, namespace: str) -> None:
        del self._timers[namespace]
        for observed in self.waiting.pop(namespace).values():
            self.changed(observed)


log = logging.getLogger(__name__)

_OBJECTS_PER_TURN = 200
# From a pod's creation. It is longer than a newly installed CRD takes to be noticed.
_JOB_SECONDS = 15.0


class Informer:
    def __init__(
        self,
        state_store: StateStore,
        kinds: Iterable[str],
        conflicts: SchedulerConflictDetector | None = None,
        remark: Callable[[Object[Any], Object[Any] | None], None] | None = None,
        notifier: UnreadableKindReporter | None = None,
    ) -> None:
        """`remark` is told of each object of another kind that changes, and of what that was before."""
        self._conflicts = conflicts or SchedulerConflictDetector((), ())
        self._remark = remark
        self._notifier = notifier
        self.pods_listed = asyncio.Event()
        self._state_store = state_store
        self._unlisted = set(kinds)
        self._disconnected: set[str] = set()
        self._held: list[Callable[[], None]] | None = None
        self.throttle = JobUpdateThrottle(self._take_in, lambda: state_store.state)
        self._held_by_node: dict[str, list[Observed | Deleted]] = defaultdict(list)

    @property
    def unsynced(self) -> set[str]:
        """Name the kinds that are not known well enough to decide by."""
        unsynced = self._unlisted | self._disconnected
        return unsynced | self._conflicts.appeared if self._conflicts.pods else unsynced

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keep what the watches see out of the state for a moment."""
        self._held = []
        try:
            yield
        finally:
            self._release()

    def _release(self) -> None:
        held, self._held = self._held or [], None
        self._held_by_node.clear()
        for take_in in held:
            take_in()

    def latest(self, node: str) -> ClusterState:
        """Return the state as it will be for this node once the held changes are in. A bind must not wait for that."""
        return self._state_store.preview(self._held_by_node.get(node, ()))

    def _hold(self, take_in: Callable[[AnyObject], None], observed: AnyObject, event: Observed | Deleted) -> bool:
        if self._held is None:
            return False
        self._held.append(partial(take_in, observed))
        if isinstance(observed, Pod | Node):
            self._held_by_node[observed.node if isinstance(observed, Pod) else observed.name].append(event)
        return True

    async def listed(self, kind: Kind[Any], objects: Iterable[AnyObject]) -> None:
        # Half of a relist may show a deletion without the arrival that took its room.
        self._unlisted.add(kind.id)
        self._release()
        self.throttle.forget_kind(kind.id)
        vanished = dict(self._state_store.state.objects(kind.id).items())
        for count, observed in enumerate(objects, start=1):
            vanished.pop(observed.key, None)
            self._take_in(observed)
            if count % _OBJECTS_PER_TURN == 0:
                await asyncio.sleep(0)
        for count, key in enumerate(sorted(vanished), start=1):
            self.deleted(vanished[key])
            if count % _OBJECTS_PER_TURN == 0:
                await asyncio.sleep(0)
        self._unlisted.discard(kind.id)
        if kind is POD:
            self.pods_listed.set()
        self._state_store.changed.set()

    def changed(self, observed: AnyObject) -> None:
        if not isinstance(observed, Object):
            self._take_in(observed)
        elif not self._hold(self.changed, observed, Observed(observed)):
            self.throttle.changed(observed)

    def _take_in(self, observed: AnyObject) -> None:
        if self._hold(self.changed, observed, Observed(observed)):
            return
        known = self._state_store.state.objects(observed.kind).get(observed.key)
        if isinstance(observed, Pod):
            self._conflicts.see(observed)
            if self._notifier:
                self._notifier.see(observed)
        elif isinstance(observed, Object) and self._remark:
            self._remark(observed, None if observed.kind in self._unlisted else known)
        if known == observed:
            return
        if known and known.uid != observed.uid:
            self._state_store.record(Deleted(known.kind, known.key, known.uid))
        if observed.problem and not (known and known.problem == observed.problem):
            log.warning(
                "cannot read an object", extra={"kind": observed.kind, "key": observed.key, "problem": observed.problem}
            )
        self._state_store.record(Observed(observed))
        if isinstance(observed, Pod) and not (observed.node or (known and known.uid == observed.uid)):
            self._await_job(observed)

    def _await_job(self, pod: Pod) -> None:
        """Watches overtake each other, and a pod that came before its job would start without its gang."""
        state = self._state_store.state
        claim, seconds = state.ownerships.get(pod.key), min(pod.created - state.time, 0) + _JOB_SECONDS
        if claim and claim.orphan and seconds > 0 and (workload := state.members[pod.key].workload_key):
            self._state_store.record(Deferred(workload, round(seconds, 3)))

    def deleted(self, observed: AnyObject) -> None:
        event = Deleted(observed.kind, observed.key, observed.uid)
        if not self._hold(self.deleted, observed, event):
            self.throttle.forget(observed)
            self._state_store.record(event)
            if isinstance(observed, Pod):
                self._conflicts.see(observed, gone=True)

    def unreadable(self, kind: Kind[Any], served: Sequence[str]) -> None:
        if self._notifier:
            self._notifier.unreadable(kind, served)

    def connected(self, kind: Kind[Any], connected: bool) -> None:
        # Once listed, other kinds may go stale without a node being oversold.
        if connected:
            self._disconnected.discard(kind.id)
            self._state_store.changed.set()
        elif kind.id in (POD.id, NODE.id):
            self._disconnected.add(kind.id)


# By then the shard that had a node has seen it go, or has noticed that its watch is stalled and has stopped deciding.
SETTLING_SECONDS = 15.0


class ShardFilter:
    """An observer in front of the mirror. A node that comes over from another shard counts as cordoned for a while."""

    def __init__(self, policy: Policy, informer: Informer, state: Callable[[], ClusterState]) -> None:
        self._shard = policy.record.shard or ""
        # A dialect's pods are all the unnamed shard's, which alone serves it.
        self._schedulers = set(policy.record.scheduler_names) - policy.readers.keys()
        self._informer = informer
        self._state = state
        # As they really are.
        self.settling: dict[str, tuple[Node, asyncio.TimerHandle]] = {}

    async def listed(self, kind: Kind[Any], objects: Iterable[AnyObject]) -> None:
        if kind is NODE:
            self._resume_settling(objects := list(objects))
        await self._informer.listed(kind, map(self._seen, objects))

    def changed(self, observed: AnyObject) -> None:
        self._informer.changed(self._seen(observed))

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

    def _seen(self, observed: AnyObject) -> AnyObject:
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
        """The state that was resumed cannot tell a node that was settling from one that was uncordoned since."""
        known, nodes = self._state().nodes, [each for each in listed if isinstance(each, Node)]
        for node in nodes if any(SHARD in node.labels for node in nodes) else ():
            former = known.get(node.name)
            if former and former.unschedulable and not node.unschedulable and node.name not in self.settling:
                self.settling[node.name] = (node, self._timer(node))

    def _timer(self, node: Node) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(SETTLING_SECONDS, self._settle, node.name)

    def _settle(self, name: str) -> None:
        node, _ = self.settling.pop(name)
        if (known := self._state().nodes.get(name)) and known.uid == node.uid:
            self._informer.changed(node)
