"""The PreBind stage: runs the plugins' `Preparer`s between a decision and its binds, for volumes and devices."""

import asyncio
import copy
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from operator import attrgetter
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import msgspec

from moorage.core.control.informer import Informer
from moorage.core.control.reporting import warn_on_pod
from moorage.core.control.state_store import StateStore
from moorage.core.control.writes import send, send_patches
from moorage.core.counters import plugin_failures
from moorage.core.errors import PluginError
from moorage.core.fold.jobs.mutations import Changed
from moorage.core.framework.preparation import Preparer, Progress, Site, Write
from moorage.core.model.meta import object_key
from moorage.core.model.objects import POD
from moorage.core.model.pod import Binding, Pod
from moorage.core.model.quantity import format_seconds
from moorage.core.paths import get_path
from moorage.core.policy import Policy
from moorage.core.ports import Executor, ObjectRef, ObjectWrite, WriteError
from moorage.core.state.site import ClusterSite

log = logging.getLogger(__name__)

_FIRST_POLL_SECONDS, _LONGEST_POLL_SECONDS, _SWEEP_SECONDS = 0.02, 1.0, 1.0
# How long a write may take to show in its watch before its object is read. A shorter wait is not reported on the pod.
_SETTLING_SECONDS = 3.0
_CONCURRENT_WRITES = 16

T = TypeVar("T")

# What tells one write from another. The first three name its object.
_Address = tuple[str, str, str, bool, str]


class PreBindError(Exception):
    """A pod cannot be made ready, so its decision is given up."""


class PreBinder:
    """What all `PreBindRun`s share: the preparers, a limit on concurrent writes, and garbage collection.

    `_deleting` has the pods that are to be deleted, by uid, until the watch shows them going. No pod may count on one
    of them meanwhile.
    """

    def __init__(self, policy: Policy, store: StateStore, informer: Informer, executor: Executor) -> None:
        self.preparers = policy.preparers
        self.executor = executor
        self._policy = policy
        self._store = store
        self._informer = informer
        self._slots = asyncio.Semaphore(_CONCURRENT_WRITES)
        self._turns: WeakValueDictionary[tuple[str, str, str], asyncio.Lock] = WeakValueDictionary()
        self._deleting: dict[str, Pod] = {}
        self._undoing: tuple[int, Mapping[_Address, tuple[Sequence[Pod], Write]]] = -1, {}

    def site(self) -> Site:
        return ClusterSite(self._store.state, self._policy.node_selector, self._deleting)

    async def send(self, writes: Sequence[Write]) -> None:
        """Carry out plugins' writes to one object, in order. Raise PreBindError if one fails.

        Decisions take turns at an object, since those of pods that share a claim would make each other's conflict.
        """
        turn = self._turns.setdefault(_address(writes[0])[:3], asyncio.Lock())
        async with turn, self._slots:
            try:
                for verb, run in groupby(map(_object_write, writes), attrgetter("verb")):
                    if verb == "patch":
                        await send_patches(self.executor, list(run))
                        continue
                    for write in run:
                        await send(self.executor, write)
            except Exception as error:  # an edit is a plugin's code
                raise PreBindError(str(error)) from error

    async def watch_lags(self, write: Write) -> bool:
        """Say whether the API server has another version of the written object than the state had at this call."""
        if write.kind.id not in self._policy.kinds:
            return False
        seen = self._store.state.objects(write.kind.id).get(object_key(write.namespace, write.name))
        try:
            async with self._slots:
                stored = await self.executor.read(ObjectRef(write.kind, write.namespace, write.name))
        except WriteError:
            return False
        decoder = self._policy.decoder(self._policy.kinds[write.kind.id])
        return seen != (decoder.decode_or_salvage(msgspec.json.encode(stored)).object if stored else None)

    async def collect_garbage(self) -> None:
        """Keep deleting the pods that the preparers no longer need, and undoing their writes, until cancelled."""
        seen = None
        while any(preparer.sweep or preparer.undo for _, preparer in self.preparers):
            await asyncio.sleep(_SWEEP_SECONDS)
            state = self._store.state
            if state.seq != seen and not self._informer.unsynced:
                seen, self._deleting = state.seq, self._deleting | {pod.uid: pod for pod in self._unwanted()}
                found = ((uid, state.pods.get(pod.key)) for uid, pod in self._deleting.items())
                self._deleting = {uid: pod for uid, pod in found if pod and pod.uid == uid and not pod.terminating}
            await asyncio.gather(*map(self._delete, self._deleting.values()))
            await asyncio.gather(*(self._undo(*each) for each in self._to_undo().values()))

    def _to_undo(self) -> Mapping[_Address, tuple[Sequence[Pod], Write]]:
        """Ask the preparers which writes to take back. The answer is cached until the state changes."""
        state = self._store.state
        if self._informer.unsynced:
            return {}
        if self._undoing[0] != state.seq:
            found = self._ask_all(lambda preparer: preparer.undo)
            self._undoing = state.seq, {_address(write): (pods, write) for pods, write in found}
        return self._undoing[1]

    async def _undo(self, pods: Sequence[Pod], write: Write) -> None:
        """Make an edit unless one of its pods has a node after all, or has been decided again meanwhile."""

        def edit(manifest: dict[str, Any]) -> None:
            if write.edit and _address(write) in self._to_undo():
                write.edit(manifest)

        try:
            async with self._slots:
                # A bind whose answer was lost may have worked, and the watch may not show that yet.
                found = [await self.executor.read(ObjectRef.of(POD, pod)) for pod in pods]
            if not any(get_path(each, ("spec", "nodeName")) for each in found):
                await self.send([replace(write, edit=edit)])
        except (WriteError, PreBindError) as error:
            log.warning(
                "cannot undo a preparation", extra={"key": f"{write.namespace}/{write.name}", "error": str(error)}
            )

    def _unwanted(self) -> Iterator[Pod]:
        return self._ask_all(lambda preparer: preparer.sweep)

    def _ask_all(self, question: Callable[[Preparer], Callable[[Site], Iterable[T]] | None]) -> Iterator[T]:
        for plugin, preparer in self.preparers:
            try:
                yield from ask(self.site()) if (ask := question(preparer)) else ()
            except Exception:
                plugin_failures[plugin] += 1
                log.exception("a sweep failed", extra={"plugin": plugin})

    async def _delete(self, pod: Pod) -> None:
        async with self._slots:
            try:
                await send(self.executor, ObjectWrite("delete", ObjectRef.of(POD, pod)))
            except WriteError as error:
                log.warning("cannot delete a pod", extra={"pod": pod.key, "error": str(error)})


class PreBindRun:
    """The PreBind of one decision: it polls the preparers, and sends their writes, until all its pods are ready."""

    def __init__(self, prebinder: PreBinder, bindings: Sequence[Binding]) -> None:
        self._prebinder = prebinder
        self._bindings = bindings
        self._began = time.monotonic()
        self._sent: dict[_Address, float] = {}
        self._reported: dict[str, object] = {}
        self._progress: list[tuple[Pod, Progress]] = []

    def is_ready(self) -> bool:
        """Ask the preparers anew whether all pods are ready. Raise PreBindError if one gives up."""
        site = self._prebinder.site()
        self._progress = [
            (pod, progress)
            for pod in filter(None, (site.pod(binding.pod) for binding in self._bindings))
            for plugin, preparer in self._prebinder.preparers
            if (progress := self._ask(plugin, preparer, pod, site))
        ]
        return not any(progress.waiting for _, progress in self._progress)

    async def run(
        self, still_valid: Callable[[], bool], may_start: Callable[[], bool], waits: Callable[[], None]
    ) -> bool:
        """Return True once all pods are ready and may start, or False once the decision is no longer valid.

        Raise PreBindError if they cannot be made ready. `waits` is called whenever there is nothing to write, and it
        has only to wait for others.
        """
        pause = _FIRST_POLL_SECONDS
        while still_valid():
            if self.is_ready() and may_start():
                return True
            self._report_waiting()
            wanted = {_address(write): write for _, progress in self._progress for write in progress.writes}
            if await self._check_overdue(wanted):
                continue
            if not (by_object := self._unsent_writes(wanted)):
                waits()
            outcomes = await asyncio.gather(*map(self._send, by_object), return_exceptions=True)
            if failure := next(filter(None, outcomes), None):
                raise failure
            await asyncio.sleep(pause)
            pause = min(pause * 1.5, _LONGEST_POLL_SECONDS)
        return False

    def finish(self) -> dict[str, dict[str, str]]:
        """Send the warnings, and return the annotations by pod."""
        annotations: dict[str, dict[str, str]] = {}
        for pod, progress in self._progress:
            annotations.setdefault(pod.key, {}).update(progress.annotations)
            if warning := progress.warning:
                warn_on_pod(self._prebinder.executor, pod, warning.reason, warning.message)
        return annotations

    def _ask(self, plugin: str, preparer: Preparer, pod: Pod, site: Site) -> Progress | None:
        try:
            if not (pod.node and preparer.when(pod)):
                return None
            if not isinstance(progress := preparer.prepare(pod, site), Progress):
                raise TypeError(f"a preparer must return Progress, not {progress!r}")
        except ValueError as error:
            raise PreBindError(str(error)) from None
        except Exception as error:
            raise PreBindError(str(PluginError(plugin, error))) from error
        if progress.waiting and time.monotonic() > self._began + preparer.seconds:
            raise PreBindError(f"after {format_seconds(preparer.seconds)}, {progress.waiting.message}")
        return progress

    async def _check_overdue(self, wanted: Mapping[_Address, Write]) -> bool:
        """Raise PreBindError if a write is still wanted well after it was sent, unless the watch lags: it was undone.

        Return whether any was overdue. The watch then has more time for them all, since one read is enough to tell.
        """
        long_ago = time.monotonic() - _SETTLING_SECONDS
        overdue = sorted(address for address in wanted.keys() & self._sent.keys() if self._sent[address] < long_ago)
        if overdue and not await self._prebinder.watch_lags(wanted[overdue[0]]):
            raise PreBindError(wanted[overdue[0]].undone)
        self._sent |= dict.fromkeys(overdue, time.monotonic())
        return bool(overdue)

    def _unsent_writes(self, wanted: Mapping[_Address, Write]) -> list[list[Write]]:
        """Return the wanted writes not yet sent, by object."""
        by_object: dict[object, list[Write]] = {}
        for address, write in wanted.items():
            if address not in self._sent:
                by_object.setdefault(address[:3], []).append(write)
        return list(by_object.values())

    async def _send(self, writes: list[Write]) -> None:
        await self._prebinder.send(writes)
        self._sent |= dict.fromkeys(map(_address, writes), time.monotonic())

    def _report_waiting(self) -> None:
        """Say on each pod what it waits for, unless the wait is still short."""
        if time.monotonic() <= self._began + _SETTLING_SECONDS:
            return
        causes = {pod.key: (pod, progress.waiting) for pod, progress in self._progress if progress.waiting}
        for key, (pod, cause) in causes.items():
            if self._reported.get(key) != cause:
                self._reported[key] = cause
                self._prebinder.executor.report_waiting(pod, cause, nominated="", with_event=True)


def _apply_edit(write: Write, edited: set[str], manifest: dict[str, Any]) -> Changed | None:
    """Make a plugin's edit, and say whether that changed the part of the object that it is for.

    `edited` has the resourceVersions that it was made on. To meet one again means that the API server dropped the edit,
    as it does a field whose feature gate is off. The write then counts as undone, and its plugin says what that means.
    """
    assert write.edit is not None
    if version := get_path(manifest, ("metadata", "resourceVersion")):
        if version in edited:
            return None
        edited.add(version)
    before = copy.deepcopy(manifest.get("status") if write.status else manifest)
    write.edit(manifest)
    if (manifest.get("status") if write.status else manifest) == before:
        return None
    return Changed.STATUS if write.status else Changed.OBJECT


def _object_write(write: Write) -> ObjectWrite:
    target = ObjectRef(write.kind, write.namespace, write.name, write.uid)
    if write.create is not None:
        return ObjectWrite("create", target, write.create)
    if write.patch is not None:
        return ObjectWrite("patch", target, write.patch, status=write.status)
    return ObjectWrite("update", target, change=partial(_apply_edit, write, set()))


def _address(write: Write) -> _Address:
    return write.kind.id, write.namespace, write.name, write.status, write.purpose
