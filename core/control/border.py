"""Keeps what the watches see to one shard's part of it."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from msgspec.structs import replace

from moorage.core.control.mirror import Mirror
from moorage.core.events import AnyObject
from moorage.core.model.node import Node
from moorage.core.model.objects import NODE, Kind
from moorage.core.policy import Policy
from moorage.core.sharding import SHARD, as_seen_by_shard
from moorage.core.state.cluster import ClusterState

# By then the shard that had a node has seen it go, or has noticed that its watch is stalled and has stopped deciding.
SETTLING_SECONDS = 15.0


class Border:
    """An observer in front of the mirror. A node that comes over from another shard counts as cordoned for a while."""

    def __init__(self, policy: Policy, mirror: Mirror, state: Callable[[], ClusterState]) -> None:
        self._shard = policy.record.shard or ""
        # A dialect's pods are all the unnamed shard's, which alone serves it.
        self._schedulers = set(policy.record.scheduler_names) - policy.readers.keys()
        self._mirror = mirror
        self._state = state
        # As they really are.
        self.settling: dict[str, tuple[Node, asyncio.TimerHandle]] = {}

    async def listed(self, kind: Kind[Any], objects: Iterable[AnyObject]) -> None:
        if kind is NODE:
            self._resume_settling(objects := list(objects))
        await self._mirror.listed(kind, map(self._seen, objects))

    def changed(self, observed: AnyObject) -> None:
        self._mirror.changed(self._seen(observed))

    def deleted(self, observed: AnyObject) -> None:
        if isinstance(observed, Node) and observed.name in self.settling:
            self.settling.pop(observed.name)[1].cancel()
        self._mirror.deleted(observed)

    def unreadable(self, kind: Kind[Any], served: Sequence[str]) -> None:
        self._mirror.unreadable(kind, served)

    def connected(self, kind: Kind[Any], connected: bool) -> None:
        self._mirror.connected(kind, connected)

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
            self._mirror.changed(node)
