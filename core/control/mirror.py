"""Turns what the watches see into events, dropping whatever changes nothing."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from moorage.core.control.damper import Damper
from moorage.core.control.incumbents import Incumbents
from moorage.core.control.notifier import Notifier
from moorage.core.control.recorder import Recorder
from moorage.core.events import AnyObject, Deferred, Deleted, Observed
from moorage.core.model.node import Node
from moorage.core.model.objects import NODE, POD, Kind, Object
from moorage.core.model.pod import Pod
from moorage.core.state.cluster import ClusterState

log = logging.getLogger(__name__)

_OBJECTS_PER_TURN = 200
# From a pod's creation. It is longer than a newly installed CRD takes to be noticed.
_JOB_SECONDS = 15.0


class Mirror:
    def __init__(
        self,
        recorder: Recorder,
        kinds: Iterable[str],
        incumbents: Incumbents | None = None,
        remark: Callable[[Object[Any], Object[Any] | None], None] | None = None,
        notifier: Notifier | None = None,
    ) -> None:
        """`remark` is told of each object of another kind that changes, and of what that was before."""
        self._incumbents = incumbents or Incumbents((), ())
        self._remark = remark
        self._notifier = notifier
        self.pods_listed = asyncio.Event()
        self._recorder = recorder
        self._unlisted = set(kinds)
        self._disconnected: set[str] = set()
        self._held: list[Callable[[], None]] | None = None
        self.damper = Damper(self._take_in, lambda: recorder.state)
        self._held_by_node: dict[str, list[Observed | Deleted]] = defaultdict(list)

    @property
    def lagging(self) -> set[str]:
        """Name the kinds that are not known well enough to decide by."""
        lagging = self._unlisted | self._disconnected
        return lagging | self._incumbents.appeared if self._incumbents.pods else lagging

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
        return self._recorder.preview(self._held_by_node.get(node, ()))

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
        self.damper.forget_kind(kind.id)
        vanished = dict(self._recorder.state.objects(kind.id).items())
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
        self._recorder.changed.set()

    def changed(self, observed: AnyObject) -> None:
        if not isinstance(observed, Object):
            self._take_in(observed)
        elif not self._hold(self.changed, observed, Observed(observed)):
            self.damper.changed(observed)

    def _take_in(self, observed: AnyObject) -> None:
        if self._hold(self.changed, observed, Observed(observed)):
            return
        known = self._recorder.state.objects(observed.kind).get(observed.key)
        if isinstance(observed, Pod):
            self._incumbents.see(observed)
            if self._notifier:
                self._notifier.see(observed)
        elif isinstance(observed, Object) and self._remark:
            self._remark(observed, None if observed.kind in self._unlisted else known)
        if known == observed:
            return
        if known and known.uid != observed.uid:
            self._recorder.record(Deleted(known.kind, known.key, known.uid))
        if observed.problem and not (known and known.problem == observed.problem):
            log.warning(
                "cannot read an object", extra={"kind": observed.kind, "key": observed.key, "problem": observed.problem}
            )
        self._recorder.record(Observed(observed))
        if isinstance(observed, Pod) and not (observed.node or (known and known.uid == observed.uid)):
            self._await_job(observed)

    def _await_job(self, pod: Pod) -> None:
        """Watches overtake each other, and a pod that came before its job would start without its gang."""
        state = self._recorder.state
        claim, seconds = state.ownerships.get(pod.key), min(pod.created - state.time, 0) + _JOB_SECONDS
        if claim and claim.orphan and seconds > 0 and (workload := state.members[pod.key].workload_key):
            self._recorder.record(Deferred(workload, round(seconds, 3)))

    def deleted(self, observed: AnyObject) -> None:
        event = Deleted(observed.kind, observed.key, observed.uid)
        if not self._hold(self.deleted, observed, event):
            self.damper.forget(observed)
            self._recorder.record(event)
            if isinstance(observed, Pod):
                self._incumbents.see(observed, gone=True)

    def unreadable(self, kind: Kind[Any], served: Sequence[str]) -> None:
        if self._notifier:
            self._notifier.unreadable(kind, served)

    def connected(self, kind: Kind[Any], connected: bool) -> None:
        # Once listed, other kinds may go stale without a node being oversold.
        if connected:
            self._disconnected.discard(kind.id)
            self._recorder.changed.set()
        elif kind.id in (POD.id, NODE.id):
            self._disconnected.add(kind.id)
