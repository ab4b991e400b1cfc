"""The webhook's reads from the API server. They are made for each request, since a watch could be a moment behind."""

import asyncio
import re
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

import msgspec

from moorage.adapters.api_paths import kind_path
from moorage.adapters.kubernetes.client import FAILURES, Client, describe
from moorage.adapters.kubernetes.objects import ObjectClient, status_of
from moorage.adapters.webhook.reviews import UnreadableError
from moorage.core.model.objects import NAMESPACE, Kind, Object
from moorage.core.policy import Policy
from moorage.core.ports import ObjectRef, WriteError

_MAX_CACHED = 1000
_TIMEOUT_SECONDS = 2.0


class _Metadata(msgspec.Struct):
    labels: dict[str, str] = {}


class _Namespace(msgspec.Struct):
    metadata: _Metadata


class Namespaces:
    """Reads a namespace's labels. If the API server is slow or fails, the labels that were last read are used."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._last_read: dict[str, dict[str, str]] = {}

    async def labels(self, name: str) -> dict[str, str]:
        known = self._last_read.get(name)
        try:
            # In a burst, requests that wait for us can fill the API server's concurrency limit, and starve this one.
            async with asyncio.timeout(None if known is None else _TIMEOUT_SECONDS):
                reply = await self._client.request("GET", kind_path(NAMESPACE, name=name))
            labels = msgspec.json.decode(reply, type=_Namespace).metadata.labels
        except FAILURES:
            if known is None:
                raise
            return known
        self._last_read.pop(name, None)
        self._last_read[name] = labels
        if len(self._last_read) > _MAX_CACHED:
            del self._last_read[next(iter(self._last_read))]
        return labels


# A pod is not validated before we see it, and what it calls its owner becomes a part of a URL.
_OBJECT_NAME = re.compile(r"[a-z0-9][-a-z0-9.]{0,252}")


class Owners:
    """Reads the jobs that a pod descends from. Concurrent requests for the same object share one read."""

    def __init__(self, client: Client) -> None:
        self._objects = ObjectClient(client)
        self._reading: dict[tuple[str, str, str], asyncio.Task[dict[str, Any] | None]] = {}

    async def read(self, kind: Kind[Any], namespace: str, name: str) -> dict[str, Any] | None:
        if not (namespace and _OBJECT_NAME.fullmatch(name)):
            return None
        if (key := (kind.id, namespace, name)) not in self._reading:
            self._reading[key] = asyncio.create_task(self._objects.read(ObjectRef(kind, namespace, name)))
            self._reading[key].add_done_callback(lambda _: self._reading.pop(key))
        try:
            return await asyncio.shield(self._reading[key])
        except WriteError as error:
            raise UnreadableError(str(error)) from error


class _List(msgspec.Struct):
    items: list[msgspec.Raw] | None = None


class Listings:
    """Lists the kinds that outfitters read.

    Concurrent requests share one list. If the API server is slow or fails, the objects that were last listed are used.
    """

    def __init__(self, client: Client, policy: Policy) -> None:
        self._client = client
        self._policy = policy
        self._listing: dict[str, asyncio.Task[Mapping[str, Object[Any]]]] = {}
        self._last_listed: dict[str, Mapping[str, Object[Any]]] = {}

    async def objects(self, kind: Kind[Any]) -> Mapping[str, Object[Any]]:
        if kind.id not in self._listing:
            self._listing[kind.id] = asyncio.create_task(self._list(kind))
            self._listing[kind.id].add_done_callback(lambda _: self._listing.pop(kind.id))
        return await asyncio.shield(self._listing[kind.id])

    async def _list(self, kind: Kind[Any]) -> Mapping[str, Object[Any]]:
        known = self._last_listed.get(kind.id)
        try:
            async with asyncio.timeout(None if known is None else _TIMEOUT_SECONDS):
                reply = await self._client.request("GET", kind_path(kind))
            items = msgspec.json.decode(reply, type=_List).items or []
        except FAILURES as failure:
            if status_of(failure) in (HTTPStatus.NOT_FOUND, HTTPStatus.FORBIDDEN):
                items = []
            elif known is None:
                raise UnreadableError(f"cannot list {kind.plural}: {describe(failure)}") from failure
            else:
                return known
        decoder = self._policy.decoder(kind)
        found = (decoder.decode_or_salvage(item).object for item in items)
        self._last_listed[kind.id] = {each.key: each for each in found if isinstance(each, Object)}
        return self._last_listed[kind.id]
