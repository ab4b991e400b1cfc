"""Gets a decision's pods ready for their binds, and deletes what that has left behind."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from moorage.core.control.informer import Informer
from moorage.core.control.state_store import StateStore
from moorage.core.control.writes import ObjectCopy
from moorage.core.counters import plugin_failures
from moorage.core.errors import PluginError
from moorage.core.fold.jobs.mutations import Changed
from moorage.core.framework.preparation import Preparer, Progress, Site, Write
from moorage.core.model.meta import Owner
from moorage.core.model.objects import POD
from moorage.core.model.pod import Binding, Pod
from moorage.core.model.quantity import format_seconds
from moorage.core.policy import Policy
from moorage.core.ports import Executor, WriteError
from moorage.core.state.site import ClusterSite

log = logging.getLogger(__name__)

_FIRST_POLL_SECONDS, _LONGEST_POLL_SECONDS, _SWEEP_SECONDS = 0.02, 1.0, 1.0
# For a write to show in its watch. Only a wait that is longer is worth telling, too.
_SETTLING_SECONDS = 3.0
_CONCURRENT_WRITES = 16


class NotPreparedError(Exception):
    pass


class PreBinder:
    """What all preparations share."""

    def __init__(self, policy: Policy, state_store: StateStore, informer: Informer, executor: Executor) -> None:
        self.preparers = policy.preparers
        self.executor = executor
        self._pool = policy.node_selector
        self._state_store = state_store
        self._informer = informer
        self._turns = asyncio.Semaphore(_CONCURRENT_WRITES)
        # By uid, until the watch shows that they go. No pod may count on one of them meanwhile.
        self._swept: dict[str, Pod] = {}

    def site(self) -> Site:
        return ClusterSite(self._state_store.state, self._pool, self._swept)

    async def send(self, write: Write) -> None:
        def change(manifest: dict[str, Any]) -> Changed | None:
            before = repr(manifest)
            assert write.edit is not None
            write.edit(manifest)
            return None if repr(manifest) == before else Changed.OBJECT

        async with self._turns:
            try:
                if write.create is not None:
                    await self.executor.write("create", write.kind, write.namespace, write.name, write.create)
                else:
                    await ObjectCopy(self.executor, write.kind, write.namespace, write.name, write.uid).edit(change)
            except Exception as error:  # an edit is a plugin's code
                raise NotPreparedError(str(error)) from error

    async def sweep(self) -> None:
        seen = None
        while any(preparer.sweep for _, preparer in self.preparers):
            await asyncio.sleep(_SWEEP_SECONDS)
            state = self._state_store.state
            if state.seq != seen and not self._informer.unsynced:
                seen, self._swept = state.seq, self._swept | {pod.uid: pod for pod in self._unwanted()}
                found = ((uid, state.pods.get(pod.key)) for uid, pod in self._swept.items())
                self._swept = {uid: pod for uid, pod in found if pod and pod.uid == uid and not pod.terminating}
            await asyncio.gather(*map(self._delete, self._swept.values()))

    def _unwanted(self) -> Iterator[Pod]:
        for plugin, preparer in self.preparers:
            try:
                yield from preparer.sweep(self.site()) if preparer.sweep else ()
            except Exception:
                plugin_failures[plugin] += 1
                log.exception("a sweep failed", extra={"plugin": plugin})

    async def _delete(self, pod: Pod) -> None:
        async with self._turns:
            try:
                await self.executor.write("delete", POD, pod.namespace, pod.name, {"preconditions": {"uid": pod.uid}})
            except WriteError as error:
                log.warning("cannot delete a pod", extra={"pod": pod.key, "error": str(error)})


class PreBindRun:
    """That of one decision."""

    def __init__(self, prebinder: PreBinder, bindings: Sequence[Binding]) -> None:
        self._prebinder = prebinder
        self._bindings = bindings
        self._began = time.monotonic()
        self._sent: dict[tuple[str, str, str], float] = {}
        self._told: dict[str, object] = {}
        self._progress: list[tuple[Pod, Progress]] = []

    def is_ready(self) -> bool:
        """Ask the preparers anew. Raise NotPreparedError if one gives up."""
        site = self._prebinder.site()
        self._progress = [
            (pod, progress)
            for pod in filter(None, (site.pod(binding.pod) for binding in self._bindings))
            for plugin, preparer in self._prebinder.preparers
            if (progress := self._ask(plugin, preparer, pod, site))
        ]
        return not any(progress.waiting for _, progress in self._progress)

    async def run(self, still_valid: Callable[[], bool], may_start: Callable[[], bool]) -> bool:
        """Say whether all became ready while the decision stood. Raise NotPreparedError if they cannot."""
        pause = _FIRST_POLL_SECONDS
        while still_valid():
            if self.is_ready() and may_start():
                return True
            self._tell()
            outcomes = await asyncio.gather(*map(self._send, self._due()), return_exceptions=True)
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
                about = Owner(POD.api_version, POD.name, pod.name, pod.uid)
                self._prebinder.executor.announce(about, pod.namespace, "Warning", warning.reason, warning.message)
        return annotations

    def _ask(self, plugin: str, preparer: Preparer, pod: Pod, site: Site) -> Progress | None:
        try:
            if not (pod.node and preparer.when(pod)):
                return None
            if not isinstance(progress := preparer.prepare(pod, site), Progress):
                raise TypeError(f"a preparer must return Progress, not {progress!r}")
        except ValueError as error:
            raise NotPreparedError(str(error)) from None
        except Exception as error:
            raise NotPreparedError(str(PluginError(plugin, error))) from error
        if progress.waiting and time.monotonic() > self._began + preparer.seconds:
            raise NotPreparedError(f"after {format_seconds(preparer.seconds)}, {progress.waiting.message}")
        return progress

    def _due(self) -> list[Write]:
        wanted = {_address(write): write for _, progress in self._progress for write in progress.writes}
        for address in sorted(wanted.keys() & self._sent.keys()):
            if time.monotonic() > self._sent[address] + _SETTLING_SECONDS:
                raise NotPreparedError(wanted[address].undone)
        return [write for address, write in wanted.items() if address not in self._sent]

    async def _send(self, write: Write) -> None:
        await self._prebinder.send(write)
        self._sent[_address(write)] = time.monotonic()

    def _tell(self) -> None:
        causes = {pod.key: (pod, progress.waiting) for pod, progress in self._progress if progress.waiting}
        for key, (pod, cause) in causes.items() if time.monotonic() > self._began + _SETTLING_SECONDS else ():
            if self._told.get(key) != cause:
                self._told[key] = cause
                self._prebinder.executor.report(pod, cause, nominated="", announce=True)


def _address(write: Write) -> tuple[str, str, str]:
    return write.kind.id, write.namespace, write.name
