"""List and watch: list a kind, follow its changes, and list again when the server has forgotten where we were.

Asks the API server in which versions it serves a kind.
"""

import asyncio
import logging
import random
import time
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, suppress
from http import HTTPStatus
from typing import Any, NamedTuple

import msgspec
from rpds import HashTrieMap

from moorage.adapters.api_paths import kind_path
from moorage.adapters.kubernetes.client import FAILURES, ApiError, Backoff, Client, Status, describe, is_transient
from moorage.adapters.kubernetes.suspended import SuspendedJobs
from moorage.core.decode.decoder import Decoder
from moorage.core.decode.nesting import at_any_depth
from moorage.core.events import AnyObject
from moorage.core.model.objects import NODE, POD, Kind
from moorage.core.ports import Observer
from moorage.core.state.cluster import ClusterState

log = logging.getLogger(__name__)

PAGE_SIZE = 500
# So many are listed in a moment.
FEW_OBJECTS = 1000
# Bookmarks are not promised, so the server's ending a watch on time is the only sure sign that it has not stalled.
_WATCH_SECONDS, _VITAL_WATCH_SECONDS, _OVERDUE_SECONDS = (100, 145), (8, 10), 3
_HEAD_START_SECONDS = 0.3
_LOOK_FOR_CRD_SECONDS = 10.0
_LOOK_FOR_VERSIONS_SECONDS = 60.0


class _Position(msgspec.Struct, rename="camel"):
    resource_version: str = ""
    next_page: str = msgspec.field(default="", name="continue")


class _Page(msgspec.Struct):
    metadata: _Position
    items: list[msgspec.Raw] | None = None


class _Change(msgspec.Struct):
    type: str
    object: msgspec.Raw


_decode_page = at_any_depth(msgspec.json.Decoder(_Page).decode)
_decode_change = at_any_depth(msgspec.json.Decoder(_Change).decode)


class KubernetesWatcher:
    def __init__(self, client: Client, suspended: SuspendedJobs) -> None:
        self._client = client
        self._suspended = suspended
        self._watches: dict[str, _Watch] = {}
        self._inherited: dict[str, _ResumePoint] = {}

    def successor(self, seen: ClusterState | None) -> "KubernetesWatcher":
        """Return one that need not list the large kinds again, if it is given what this one had seen."""
        heir = KubernetesWatcher(self._client, self._suspended)
        for kind, watch in self._watches.items():
            if seen and watch.is_resumable and len(seen.objects(kind)) > FEW_OBJECTS:
                heir._inherited[kind] = _ResumePoint(watch.version or "", seen.objects(kind))
        return heir

    async def watch(self, decoder: Decoder, observer: Observer) -> None:
        watch = self._watches[decoder.kind.id] = _Watch(self._client, self._suspended, decoder, observer)
        if decoder.kind.id in self._inherited:
            await watch.catch_up(self._inherited.pop(decoder.kind.id))
        await watch.run()


class _ResumePoint(NamedTuple):
    version: str
    objects: "HashTrieMap[str, AnyObject]"


class _Listing(NamedTuple):
    version: str
    objects: list[AnyObject]


class _Watch:
    def __init__(self, client: Client, suspended: SuspendedJobs, decoder: Decoder, observer: Observer) -> None:
        self._client = client
        self._suspended = suspended
        self._decoder = decoder
        self._observer = observer
        self._kind = decoder.kind
        namespace, _, name = self._kind.only.rpartition("/")
        # One for each version that can be read. `_path` is the one that was last served.
        self._paths = [kind_path(self._kind, namespace, api_version=version) for version in self._kind.api_versions]
        self._path = self._paths[0]
        self._next_discovery = 0.0
        self._selection = {"fieldSelector": f"metadata.name={name}"} if name else {}
        self._backoff = Backoff(longest=_LOOK_FOR_CRD_SECONDS)
        # Where to watch from, or None to list first.
        self.version: str | None = None
        self._absent = self._listed = False

    @property
    def is_resumable(self) -> bool:
        """Say whether another watch can go on from its version. One of several paths would race its own list."""
        return bool(self.version) and len(self._paths) == 1

    async def run(self) -> None:
        while True:
            try:
                if self.version is None:
                    await self._take(await self._fetched())
                await self._follow()
            except FAILURES as failure:
                await self._recover(failure)

    async def catch_up(self, heirloom: _ResumePoint) -> None:
        """Do as a list would, by following the changes up to the version that a current list has.

        Nothing less shows every bind of the former leader. A quiet kind may never get that far, so a list races it.
        """
        rivals = [
            asyncio.create_task(self._followed(heirloom)),
            asyncio.create_task(self._fetched(after=_HEAD_START_SECONDS)),
        ]
        try:
            for rival in asyncio.as_completed(rivals):
                with suppress(*FAILURES):
                    listing = await rival
                    break
            else:
                return
        finally:
            for task in rivals:
                task.cancel()
            await asyncio.gather(*rivals, return_exceptions=True)
        await self._take(listing)

    async def _followed(self, heirloom: _ResumePoint) -> _Listing:
        reply = await self._client.request("GET", self._path, params={"limit": "1", **self._selection})
        current, (version, objects) = _decode_page(reply).metadata.resource_version, heirloom
        if _is_before(version, current):
            async with self._stream(version, _WATCH_SECONDS[0]) as lines:
                async for line in lines:
                    observed, gone, version = self._read(_decode_change(line))
                    if observed:
                        objects = objects.discard(observed.key) if gone else objects.insert(observed.key, observed)
                    if not _is_before(version, current):
                        break
                else:
                    raise TimeoutError
        return _Listing(version, sorted(objects.values(), key=lambda each: each.key))

    async def _recover(self, failure: Exception) -> None:
        status = failure.status if isinstance(failure, ApiError) else None
        if status == HTTPStatus.NOT_FOUND and "/" in self._kind.api_version:
            await self._do_without(logging.INFO, "kind is not installed; it will be watched once it is")
            await self._look_for_unread_versions()
        elif status == HTTPStatus.FORBIDDEN and self._kind.optional and not self._listed:
            await self._do_without(logging.WARNING, "kind may not be listed; it will be watched once it may")
        else:
            self._observer.connected(self._kind, False)
            level = logging.INFO if status == HTTPStatus.GONE else logging.WARNING
            log.log(level, "watch interrupted", extra={"kind": self._kind.id, "error": describe(failure)})
        # A 504 can mean a version from the future, as after a restore of etcd; waiting would never mend that.
        if not is_transient(failure) or status == HTTPStatus.GATEWAY_TIMEOUT:
            self.version = None
        await self._backoff.wait(failure)

    async def _do_without(self, level: int, why: str) -> None:
        if not self._absent:
            log.log(level, why, extra={"kind": self._kind.id})
            await self._observer.listed(self._kind, [])
        self._absent = True

    async def _look_for_unread_versions(self) -> None:
        """Tell a kind that is not installed from one that is served only in versions that we cannot read."""
        if time.monotonic() < self._next_discovery:
            return
        self._next_discovery = time.monotonic() + _LOOK_FOR_VERSIONS_SECONDS
        with suppress(*FAILURES):
            served = await served_versions(self._client, self._kind)
            if served and set(served).isdisjoint(self._kind.api_versions):
                self._observer.unreadable(self._kind, served)

    async def _fetched(self, after: float = 0.0) -> _Listing:
        """List it in the first of its versions that is served."""
        await asyncio.sleep(after)
        for path in self._paths[:-1]:
            self._path = path
            try:
                return await self._listing()
            except ApiError as failure:
                if failure.status != HTTPStatus.NOT_FOUND:
                    raise
        self._path = self._paths[-1]
        return await self._listing()

    async def _listing(self) -> _Listing:
        objects: list[AnyObject] = []
        self._suspended.forget(self._kind)
        async for page in self._pages():
            for item in page.items or ():
                objects.append(self._decoder.decode_or_salvage(item).object)
                self._suspended.see(objects[-1], item)
        return _Listing(page.metadata.resource_version, objects)

    async def _take(self, listing: _Listing) -> None:
        await self._observer.listed(self._kind, listing.objects)
        log.info("listed", extra={"kind": self._kind.id, "objects": len(listing.objects)})
        self.version, self._absent, self._listed = listing.version, False, True

    async def _pages(self) -> AsyncIterator[_Page]:
        """With no resourceVersion the list is current, so it shows every bind that an earlier process made."""
        params = {"limit": str(PAGE_SIZE), **self._selection}
        while True:
            try:
                page = _decode_page(await self._client.request("GET", self._path, params=params))
            except ApiError as failure:
                if failure.status != HTTPStatus.TOO_MANY_REQUESTS:
                    raise
                # Starting over would only add to the load.
                await self._backoff.wait(failure)
                continue
            yield page
            if not page.metadata.next_page:
                return
            params["continue"] = page.metadata.next_page

    async def _follow(self) -> None:
        began = time.monotonic()
        seconds = random.randint(*(_VITAL_WATCH_SECONDS if self._kind.id in (POD.id, NODE.id) else _WATCH_SECONDS))
        async with self._stream(self.version or "", seconds) as lines:
            self._observer.connected(self._kind, True)
            async for line in lines:
                observed, gone, self.version = self._read(_decode_change(line))
                if observed:
                    (self._observer.deleted if gone else self._observer.changed)(observed)
                self._backoff.reset()
        if time.monotonic() - began < 1:
            # A server that keeps closing at once must not be hammered.
            await self._backoff.wait()
        else:
            self._backoff.reset()

    def _stream(self, version: str, seconds: int) -> AbstractAsyncContextManager[AsyncIterator[bytes]]:
        terms = {"watch": "true", "allowWatchBookmarks": "true", "timeoutSeconds": str(seconds)}
        silence = seconds + _OVERDUE_SECONDS
        return self._client.stream(
            self._path, {**terms, "resourceVersion": version, **self._selection}, silence=silence
        )

    def _read(self, change: _Change) -> tuple[AnyObject | None, bool, str]:
        """Return the object, unless it is a bookmark; whether it has gone; and the version."""
        if change.type == "ERROR":
            status = msgspec.json.decode(change.object, type=Status)
            raise ApiError(status.code, status.message)
        if change.type == "BOOKMARK":
            return None, False, _decode_page(change.object).metadata.resource_version
        (observed, version), gone = self._decoder.decode_or_salvage(change.object), change.type == "DELETED"
        self._suspended.see(observed, None if gone else change.object)
        return observed, gone, version


def _is_before(version: str, other: str) -> bool:
    """Those of one kind are decimal numbers of any length."""
    return (len(version), version) < (len(other), other)


class _Version(msgspec.Struct, rename="camel"):
    group_version: str


class _Group(msgspec.Struct):
    versions: tuple[_Version, ...] = ()


class _Resource(msgspec.Struct):
    name: str


class _Resources(msgspec.Struct):
    resources: tuple[_Resource, ...] = ()


async def served_versions(client: Client, kind: Kind[Any]) -> list[str]:
    """Raise as the client does, with a 404 if no kind of its API group is installed."""
    reply = await client.request("GET", f"/apis/{kind.api_version.rpartition('/')[0]}")
    served = []
    for version in msgspec.json.decode(reply, type=_Group).versions:
        listed = msgspec.json.decode(await client.request("GET", f"/apis/{version.group_version}"), type=_Resources)
        if any(resource.name == kind.plural for resource in listed.resources):
            served.append(version.group_version)
    return served
