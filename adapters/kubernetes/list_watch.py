"""Follows one object by its name, apart from the controller's watches."""

import asyncio
import logging
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from moorage.adapters.api_paths import kind_path
from moorage.adapters.kubernetes.client import FAILURES, ApiError, Backoff, Client, Status, describe
from moorage.core.model.objects import Kind

log = logging.getLogger(__name__)

T = TypeVar("T")

_WATCH_SECONDS = 300


class _Metadata(msgspec.Struct, frozen=True, rename="camel"):
    resource_version: str


class _List(msgspec.Struct, frozen=True):
    metadata: _Metadata
    items: tuple[msgspec.Raw, ...] | None = None


class _Change(msgspec.Struct, frozen=True):
    type: str
    object: msgspec.Raw


async def follow(client: Client, kind: Kind[Any], key: str, shape: type[T], seen: Callable[[T | None], None]) -> None:
    """Tell of [NAMESPACE/]NAME, or its absence, and of each change, until cancelled."""
    namespace, _, name = key.rpartition("/")
    backoff = Backoff(longest=5)

    def tell(found: msgspec.Raw | None) -> None:
        seen(None if found is None else msgspec.json.decode(found, type=shape))

    while True:
        try:
            await _list_and_watch(client, kind_path(kind, namespace), name, tell)
            backoff.reset()
            # A server that keeps closing at once must not be hammered.
            await asyncio.sleep(1)
        except FAILURES as failure:
            log.warning("watch interrupted", extra={"object": f"{kind.name}/{key}", "error": describe(failure)})
            await backoff.wait(failure)


async def _list_and_watch(client: Client, path: str, name: str, tell: Callable[[msgspec.Raw | None], None]) -> None:
    # With this selector, a role that names the one object may list and watch.
    params = {"fieldSelector": f"metadata.name={name}"}
    listed = msgspec.json.decode(await client.request("GET", path, params=params), type=_List)
    tell(listed.items[0] if listed.items else None)
    params |= {
        "watch": "true",
        "resourceVersion": listed.metadata.resource_version,
        "timeoutSeconds": str(_WATCH_SECONDS),
    }
    async with client.stream(path, params, silence=_WATCH_SECONDS + 10) as lines:
        async for line in lines:
            change = msgspec.json.decode(line, type=_Change)
            if change.type == "ERROR":
                status = msgspec.json.decode(change.object, type=Status)
                raise ApiError(status.code, status.message)
            tell(None if change.type == "DELETED" else change.object)
