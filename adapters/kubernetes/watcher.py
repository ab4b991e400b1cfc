"""The controller's watches, one for each kind. They decode what the API server sends and pass it to an `Observer`."""

import asyncio
import logging
import random
import time
from collections.abc import Sequence
from contextlib import aclosing, suppress
from http import HTTPStatus
from typing import Any, NamedTuple

import msgspec
from rpds import HashTrieMap

from moorage.adapters.api_paths import kind_path
from moorage.adapters.kubernetes.client import FAILURES, ApiError, Backoff, Client, describe
from moorage.adapters.kubernetes.coalescing import Coalescer
from moorage.adapters.kubernetes.list_watch import ListWatch, WatchEvent, decode_event, decode_page
from moorage.adapters.kubernetes.suspended import SuspendedJobs
from moorage.core.decode.decoder import Decoder
from moorage.core.events import AnyObject
from moorage.core.model.objects import NODE, POD, Kind
from moorage.core.ports import Observer
from moorage.core.state.cluster import ClusterState

log = logging.getLogger(__name__)

# A kind with no more objects than this is quicker to list again than to resume.
FEW_OBJECTS = 1000
# Ranges for a watch's timeoutSeconds. A stall shows only at the timeout, so that of pods and nodes is short.
_WATCH_SECONDS, _VITAL_WATCH_SECONDS = (100, 145), (8, 10)
# The API groups of pods, nodes, volumes and devices. Binds wait for their events or are checked against them.
_GROUPS_OF_BINDS = ("", "resource.k8s.io", "storage.k8s.io")
_HEAD_START_SECONDS = 0.3
_LOOK_FOR_CRD_SECONDS = 10.0
_LOOK_FOR_VERSIONS_SECONDS = 60.0


class KubernetesWatcher:
    """The `Watcher` port on a real API server."""

    def __init__(self, client: Client, suspended: SuspendedJobs) -> None:
        self._client = client
        self._suspended = suspended
        self._watches: dict[str, _KindWatch] = {}
        self._resume_points: dict[str, _ResumePoint] = {}

    def successor(self, seen: ClusterState | None) -> "KubernetesWatcher":
        """Return a watcher to replace this one. Given the state that this one fed, it resumes the large kinds."""
        successor = KubernetesWatcher(self._client, self._suspended)
        for kind, watch in self._watches.items():
            if seen and watch.is_resumable and len(seen.objects(kind)) > FEW_OBJECTS:
                successor._resume_points[kind] = _ResumePoint(watch.version or "", seen.objects(kind))
        return successor

    async def watch(self, decoder: Decoder, observer: Observer) -> None:
        watch = self._watches[decoder.kind.id] = _KindWatch(self._client, self._suspended, decoder, observer)
        if decoder.kind.id in self._resume_points:
            await watch.resume(self._resume_points.pop(decoder.kind.id))
        await watch.run()


class _ResumePoint(NamedTuple):
    """The resourceVersion at which an earlier watch stopped, and the objects that it had then."""

    version: str
    objects: "HashTrieMap[str, AnyObject]"


class _Listing(NamedTuple):
    """All the objects of a kind, at one resourceVersion."""

    version: str
    objects: list[AnyObject]


class _KindWatch(ListWatch):
    """Lists and watches one kind, in the first of its API versions that is served. A missing CRD counts as empty."""

    def __init__(self, client: Client, suspended: SuspendedJobs, decoder: Decoder, observer: Observer) -> None:
        self._suspended = suspended
        self._decoder = decoder
        self._observer = observer
        self._kind = decoder.kind
        namespace, _, name = self._kind.only.rpartition("/")
        self._paths = [kind_path(self._kind, namespace, api_version=version) for version in self._kind.api_versions]
        self._next_discovery = 0.0
        is_needed_for_binds = self._kind.api_version.rpartition("/")[0] in _GROUPS_OF_BINDS
        self._coalescer = None if is_needed_for_binds else Coalescer()
        self._absent = self._ever_listed = False
        super().__init__(client, self._paths[0], name, Backoff(longest=_LOOK_FOR_CRD_SECONDS))

    @property
    def is_resumable(self) -> bool:
        """False for a kind with several API versions, since `resume`'s list would change the path under its watch."""
        return bool(self.version) and len(self._paths) == 1

    async def resume(self, point: _ResumePoint) -> None:
        """Get what a list would give, by watching from `point` up to the resourceVersion of a current list.

        Stopping sooner could miss a bind of the former leader. The watch of a quiet kind may never reach that version,
        so a real list races it. If both fail, `run` begins with a list as usual.
        """
        attempts = [
            asyncio.create_task(self._catch_up(point)),
            asyncio.create_task(self._list_any_version(delay=_HEAD_START_SECONDS)),
        ]
        try:
            for attempt in asyncio.as_completed(attempts):
                with suppress(*FAILURES):
                    listing = await attempt
                    break
            else:
                return
        finally:
            for task in attempts:
                task.cancel()
            await asyncio.gather(*attempts, return_exceptions=True)
        await self._deliver(listing)

    async def _catch_up(self, point: _ResumePoint) -> _Listing:
        reply = await self._client.request("GET", self._path, params={"limit": "1", **self._selector})
        current = decode_page(reply).metadata.resource_version
        version, objects = point
        if _is_before(version, current):
            async with self._stream(version, _WATCH_SECONDS[0]) as batches:
                async for line in (line async for lines in batches for line in lines):
                    if (event := decode_event(line)).type == "ERROR":
                        raise event.error()
                    observed, gone, version = self._decode(event)
                    if observed:
                        objects = objects.discard(observed.key) if gone else objects.insert(observed.key, observed)
                    if not _is_before(version, current):
                        break
                else:
                    raise TimeoutError
        return _Listing(version, sorted(objects.values(), key=lambda each: each.key))

    async def _list(self) -> None:
        # Nothing is decided before the first list of pods is complete, so its pages can be passed on as they come.
        is_first = self._kind is POD and not self._ever_listed
        await self._deliver(await (self._list_at(self._path, by_page=True) if is_first else self._list_any_version()))

    async def _list_any_version(self, delay: float = 0.0) -> _Listing:
        """List the first API version that is served, and leave `_path` at it."""
        await asyncio.sleep(delay)
        for path in self._paths[:-1]:
            try:
                return await self._list_at(path)
            except ApiError as failure:
                if failure.status != HTTPStatus.NOT_FOUND:
                    raise
        return await self._list_at(self._paths[-1])

    async def _list_at(self, path: str, *, by_page: bool = False) -> _Listing:
        self._path = path
        objects: list[AnyObject] = []
        self._suspended.forget(self._kind)
        async with aclosing(self._pages()) as pages:
            async for page in pages:
                before = len(objects)
                for item in page.items or ():
                    objects.append(self._decoder.decode_or_salvage(item).object)
                    self._suspended.see(objects[-1], item)
                if by_page:
                    await self._observer.listing(objects[before:])
        return _Listing(page.metadata.resource_version, objects)

    async def _deliver(self, listing: _Listing) -> None:
        await self._observer.listed(self._kind, listing.objects)
        log.info("listed", extra={"kind": self._kind.id, "objects": len(listing.objects)})
        self.version, self._absent, self._ever_listed = listing.version, False, True

    def _watch_seconds(self) -> int:
        return random.randint(*(_VITAL_WATCH_SECONDS if self._kind.id in (POD.id, NODE.id) else _WATCH_SECONDS))

    def _on_connected(self) -> None:
        self._observer.connected(self._kind, True)

    async def _on_batch(self, batch: Sequence[WatchEvent]) -> None:
        await super()._on_batch(self._coalescer.latest(batch) if self._coalescer else batch)
        if self._coalescer and (seconds := self._coalescer.pause_seconds):
            await asyncio.sleep(seconds)

    def _on_event(self, event: WatchEvent) -> None:
        observed, gone, self.version = self._decode(event)
        if observed:
            (self._observer.deleted if gone else self._observer.changed)(observed)

    def _decode(self, event: WatchEvent) -> tuple[AnyObject | None, bool, str]:
        """Return the object (None for a bookmark), whether it was deleted, and the resourceVersion."""
        if event.type == "BOOKMARK":
            return None, False, decode_page(event.object).metadata.resource_version
        observed, version = self._decoder.decode_or_salvage(event.object)
        gone = event.type == "DELETED"
        self._suspended.see(observed, None if gone else event.object)
        return observed, gone, version

    async def _on_failure(self, failure: Exception) -> None:
        status = failure.status if isinstance(failure, ApiError) else None
        if status == HTTPStatus.NOT_FOUND and "/" in self._kind.api_version:
            await self._treat_as_empty(logging.INFO, "kind is not installed; it will be watched once it is")
            await self._report_unreadable_versions()
        elif status == HTTPStatus.FORBIDDEN and self._kind.optional and not self._ever_listed:
            await self._treat_as_empty(logging.WARNING, "kind may not be listed; it will be watched once it may")
        else:
            self._observer.connected(self._kind, False)
            level = logging.INFO if status == HTTPStatus.GONE else logging.WARNING
            log.log(level, "watch interrupted", extra={"kind": self._kind.id, "error": describe(failure)})

    async def _treat_as_empty(self, level: int, why: str) -> None:
        if not self._absent:
            log.log(level, why, extra={"kind": self._kind.id})
            await self._observer.listed(self._kind, [])
        self._absent = True

    async def _report_unreadable_versions(self) -> None:
        """Tell the observer if the kind is installed after all, but served only in versions that we cannot read."""
        if time.monotonic() < self._next_discovery:
            return
        self._next_discovery = time.monotonic() + _LOOK_FOR_VERSIONS_SECONDS
        with suppress(*FAILURES):
            served = await _served_versions(self._client, self._kind)
            if served and set(served).isdisjoint(self._kind.api_versions):
                self._observer.unreadable(self._kind, served)


def _is_before(version: str, other: str) -> bool:
    """Compare two resourceVersions of one kind, which are decimal numbers of any length."""
    return (len(version), version) < (len(other), other)


class _GroupVersion(msgspec.Struct, rename="camel"):
    group_version: str


class _Resource(msgspec.Struct):
    name: str


class _Discovery(msgspec.Struct):
    """An APIGroup, which has versions, or an APIResourceList, which has resources."""

    versions: tuple[_GroupVersion, ...] = ()
    resources: tuple[_Resource, ...] = ()


async def _served_versions(client: Client, kind: Kind[Any]) -> list[str]:
    """Ask the discovery API in which versions a kind is served. It raises a 404 if the whole group is missing."""

    async def discover(path: str) -> _Discovery:
        return msgspec.json.decode(await client.request("GET", f"/apis/{path}"), type=_Discovery)

    served = []
    for version in (await discover(kind.api_version.rpartition("/")[0])).versions:
        listed = await discover(version.group_version)
        if any(resource.name == kind.plural for resource in listed.resources):
            served.append(version.group_version)
    return served
