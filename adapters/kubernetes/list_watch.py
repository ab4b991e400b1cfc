"""The list-and-watch loop, as in client-go's Reflector, and its simplest user: a watch of one object by name."""

import asyncio
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from http import HTTPStatus
from typing import Any, Generic, TypeVar

import msgspec

from moorage.adapters.api_paths import kind_path
from moorage.adapters.kubernetes.client import FAILURES, ApiError, Backoff, Client, Status, describe, is_transient
from moorage.core.decode.nesting import at_any_depth
from moorage.core.model.objects import Kind

log = logging.getLogger(__name__)

T = TypeVar("T")

PAGE_SIZE = 500
# Bookmarks are not promised, so the only sure sign of a stalled watch is that the server fails to end it on time.
_OVERDUE_SECONDS = 3
_OBJECT_WATCH_SECONDS = 300


class _ListMeta(msgspec.Struct, rename="camel"):
    resource_version: str = ""
    next_page: str = msgspec.field(default="", name="continue")


class Page(msgspec.Struct):
    """One page of a list, with its items left undecoded. A bookmark's object has this shape too."""

    metadata: _ListMeta
    items: list[msgspec.Raw] | None = None


class WatchEvent(msgspec.Struct):
    """One line of a watch."""

    type: str
    object: msgspec.Raw

    def error(self) -> ApiError:
        """Return the error that an event of the type ERROR carries."""
        status = msgspec.json.decode(self.object, type=Status)
        return ApiError(status.code, status.message)


decode_page = at_any_depth(msgspec.json.Decoder(Page).decode)
decode_event = at_any_depth(msgspec.json.Decoder(WatchEvent).decode)


class ListWatch(ABC):
    """Lists a collection, watches it from the list's resourceVersion, and lists again if that version has expired.

    `version` is where the next watch starts, or None if a list must come first. Subclasses keep it up to date.
    Given a `name`, it selects that one object, for which a role that lists only that resourceName is enough.
    """

    def __init__(self, client: Client, path: str, name: str, backoff: Backoff) -> None:
        self.version: str | None = None
        self._client = client
        self._path = path
        self._selector = {"fieldSelector": f"metadata.name={name}"} if name else {}
        self._backoff = backoff

    async def run(self) -> None:
        """Run until cancelled."""
        while True:
            try:
                if self.version is None:
                    await self._list()
                await self._watch(self._watch_seconds())
            except FAILURES as failure:
                await self._on_failure(failure)
                # A 504 can mean a version from the future, as after a restore of etcd; waiting would never mend that.
                if not is_transient(failure) or getattr(failure, "status", 0) == HTTPStatus.GATEWAY_TIMEOUT:
                    self.version = None
                await self._backoff.wait(failure)

    @abstractmethod
    async def _list(self) -> None: ...

    @abstractmethod
    def _watch_seconds(self) -> int: ...

    @abstractmethod
    def _on_event(self, event: WatchEvent) -> None: ...

    @abstractmethod
    async def _on_failure(self, failure: Exception) -> None: ...

    def _on_connected(self) -> None:  # noqa: B027 - optional
        """Called when the server has accepted a watch."""

    async def _pages(self) -> AsyncGenerator[Page]:
        """List with no resourceVersion, which is a consistent read: it shows every bind of an earlier process.

        Each page is asked for before the last is yielded, so that the server and we work at the same time.
        """
        page = await self._page("")
        while page.metadata.next_page:
            following = asyncio.create_task(self._page(page.metadata.next_page))
            try:
                await asyncio.sleep(0)
                yield page
                page = await following
            finally:
                following.cancel()
        yield page

    async def _page(self, token: str) -> Page:
        params = {"limit": str(PAGE_SIZE), **self._selector, **({"continue": token} if token else {})}
        while True:
            try:
                return decode_page(await self._client.request("GET", self._path, params=params))
            except ApiError as failure:
                if failure.status != HTTPStatus.TOO_MANY_REQUESTS:
                    raise
                # Retry this page, since starting over would only add to the load.
                await self._backoff.wait(failure)

    async def _watch(self, seconds: int) -> None:
        began = time.monotonic()
        async with self._stream(self.version or "", seconds) as batches:
            self._on_connected()
            async for lines in batches:
                await self._on_batch([decode_event(line) for line in lines])
        if time.monotonic() - began < 1:
            # A server that keeps closing at once must not be hammered.
            await self._backoff.wait()
        else:
            self._backoff.reset()

    async def _on_batch(self, batch: Sequence[WatchEvent]) -> None:
        for event in batch:
            if event.type == "ERROR":
                raise event.error()
            self._on_event(event)
            self._backoff.reset()

    def _stream(self, version: str, seconds: int) -> AbstractAsyncContextManager[AsyncIterator[list[bytes]]]:
        params = {"watch": "true", "allowWatchBookmarks": "true", "timeoutSeconds": str(seconds)}
        params |= {"resourceVersion": version, **self._selector}
        return self._client.stream(self._path, params, read_timeout=seconds + _OVERDUE_SECONDS)


class ObjectWatch(ListWatch, Generic[T]):
    """Calls `on_change` with each version of the object [NAMESPACE/]NAME, as a `schema`, or None while it is absent."""

    def __init__(
        self, client: Client, kind: Kind[Any], key: str, schema: type[T], on_change: Callable[[T | None], None]
    ) -> None:
        namespace, _, name = key.rpartition("/")
        super().__init__(client, kind_path(kind, namespace), name, Backoff(longest=5))
        self._title = f"{kind.name}/{key}"
        self._schema = schema
        self._on_change = on_change

    async def _list(self) -> None:
        pages = [page async for page in self._pages()]
        found = [msgspec.json.decode(item, type=self._schema) for page in pages for item in page.items or ()]
        self._on_change(found[0] if found else None)
        self.version = pages[-1].metadata.resource_version

    def _watch_seconds(self) -> int:
        return _OBJECT_WATCH_SECONDS

    async def _watch(self, seconds: int) -> None:
        """List again after every watch. That is cheap for one object, so the version need not be tracked."""
        try:
            await super()._watch(seconds)
        finally:
            self.version = None

    def _on_event(self, event: WatchEvent) -> None:
        if event.type != "BOOKMARK":
            self._on_change(None if event.type == "DELETED" else msgspec.json.decode(event.object, type=self._schema))

    async def _on_failure(self, failure: Exception) -> None:
        log.warning("watch interrupted", extra={"object": self._title, "error": describe(failure)})
