"""Reads and writes whole objects, as JSON."""

from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

import msgspec

from moorage.adapters.api_paths import kind_path
from moorage.adapters.kubernetes.client import FAILURES, ApiError, Client, describe
from moorage.core.model.objects import Kind
from moorage.core.ports import Verb, WriteError

_REQUESTS: Mapping[Verb, tuple[str, str]] = {
    "create": ("POST", "application/json"),
    "replace": ("PUT", "application/json"),
    "merge": ("PATCH", "application/merge-patch+json"),
    "status": ("PATCH", "application/json-patch+json"),
    "delete": ("DELETE", "application/json"),
}
# What makes a write needless.
_ALREADY = {"create": (HTTPStatus.CONFLICT,), "delete": (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT)}


class Objects:
    def __init__(self, client: Client) -> None:
        self._client = client

    async def read(self, kind: Kind[Any], namespace: str, name: str) -> dict[str, Any] | None:
        for version in kind.api_versions:
            try:
                reply = await self._client.request("GET", kind_path(kind, namespace, api_version=version, name=name))
                return msgspec.json.decode(reply, type=dict[str, Any])
            except FAILURES as failure:
                if _status(failure) != HTTPStatus.NOT_FOUND:
                    raise WriteError(f"cannot read {kind.name} {name}: {describe(failure)}") from failure
        return None

    async def write(
        self,
        verb: Verb,
        kind: Kind[Any],
        namespace: str,
        name: str,
        body: Mapping[str, Any],
        *,
        status: bool = False,
        dry_run: bool = False,
    ) -> dict[str, Any] | None:
        version = body["apiVersion"] if body.get("apiVersion") in kind.other_versions else ""
        path, (method, content_type) = kind_path(kind, namespace, api_version=version), _REQUESTS[verb]
        path += "" if verb == "create" else f"/{name}/status" if status or verb == "status" else f"/{name}"
        sent = [{"op": "add", "path": "/status", "value": body}] if verb == "status" else body
        try:
            params = {"dryRun": "All"} if dry_run else None
            reply = await self._client.request(method, path, body=sent, content_type=content_type, params=params)
            return msgspec.json.decode(reply, type=dict[str, Any]) if verb == "replace" else None
        except FAILURES as failure:
            if _status(failure) in _ALREADY.get(verb, ()):
                return None
            stale = verb == "replace" and _status(failure) in (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND)
            raise WriteError(f"cannot write {kind.name} {name}: {describe(failure)}", conflict=stale) from failure


def _status(failure: Exception) -> int | None:
    return failure.status if isinstance(failure, ApiError) else None
