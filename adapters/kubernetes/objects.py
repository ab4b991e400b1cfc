"""Reads and writes whole objects, as JSON."""

import logging
from http import HTTPStatus
from typing import Any

import msgspec

from moorage.adapters.api_paths import kind_path
from moorage.adapters.kubernetes import protobuf
from moorage.adapters.kubernetes.client import FAILURES, JSON, PROTOBUF, ApiError, Client, describe
from moorage.core.model.dra import RESOURCE_CLAIM
from moorage.core.ports import ObjectRef, ObjectWrite, WriteError

log = logging.getLogger(__name__)

_JSON_PATCH, _MERGE_PATCH = "application/json-patch+json", "application/merge-patch+json"
_STRATEGIC_PATCH = "application/strategic-merge-patch+json"
_REFUSALS = (
    HTTPStatus.BAD_REQUEST,
    HTTPStatus.FORBIDDEN,
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
    HTTPStatus.UNPROCESSABLE_ENTITY,
)
# By verb, the answers that mean that the cluster already is as wanted.
_ALREADY_DONE = {"create": (HTTPStatus.CONFLICT,), "delete": (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT)}


class ObjectClient:
    """The `read` and `write` of the `Executor` port. Each tries once."""

    def __init__(self, client: Client) -> None:
        self._client = client

    async def read(self, target: ObjectRef) -> dict[str, Any] | None:
        kind, namespace, name, _ = target
        for version in kind.api_versions:
            try:
                reply = await self._client.request("GET", kind_path(kind, namespace, api_version=version, name=name))
                return msgspec.json.decode(reply, type=dict[str, Any])
            except FAILURES as failure:
                if status_of(failure) != HTTPStatus.NOT_FOUND:
                    raise WriteError(f"cannot read {kind.name} {name}: {describe(failure)}") from failure
        return None

    async def write(self, write: ObjectWrite) -> dict[str, Any] | None:
        kind, namespace, name, _ = write.target
        version = write.body["apiVersion"] if write.body.get("apiVersion") in kind.other_versions else ""
        path = kind_path(kind, namespace, api_version=version, name="" if write.verb == "create" else name)
        try:
            reply = await self._send(write, path)
            return msgspec.json.decode(reply, type=dict[str, Any]) if write.verb in ("update", "patch") else None
        except FAILURES as failure:
            code = status_of(failure)
            if code in _ALREADY_DONE.get(write.verb, ()) or (write.background and code == HTTPStatus.NOT_FOUND):
                return None
            if write.background:
                log.warning("cannot write", extra={"path": path, "error": describe(failure)})
            stale = write.verb in ("update", "patch") and code in (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND)
            message = f"cannot write {kind.name} {name}: {describe(failure)}"
            raise WriteError(message, conflict=stale, refused=code in _REFUSALS) from failure

    async def _send(self, write: ObjectWrite, path: str) -> bytes:
        method, content_type, body = _request(write)
        url, params = f"{path}/status" if write.status else path, {"dryRun": "All"} if write.dry_run else None
        try:
            if not params:
                return await self._client.send(method, url, body, content_type)
            return await self._client.request(method, url, body=body, content_type=content_type, params=params)
        except ApiError as failure:
            patches_claim = write.verb == "patch" and write.target.kind.id == RESOURCE_CLAIM.id
            invalid = failure.status == HTTPStatus.UNPROCESSABLE_ENTITY
            if not (invalid and patches_claim and protobuf.can_apply(write.body)):
                raise
        # The patch may have respelled the claim's opaque parameters: see protobuf.py.
        stored = await self._client.request("GET", path, accept=PROTOBUF)
        body = protobuf.patched(stored, write.body, write.target.uid)
        return await self._client.request("PUT", url, body=body, content_type=PROTOBUF, params=params)


def _request(write: ObjectWrite) -> tuple[str, str, object]:
    """Return the HTTP method, content type and body of a write."""
    body, uid = write.body, write.target.uid
    if write.verb == "delete":
        return "DELETE", JSON, {"preconditions": {"uid": uid} if uid else {}}
    if write.verb == "patch":
        return (
            "PATCH",
            _STRATEGIC_PATCH,
            {**body, "metadata": {**body.get("metadata", {}), "uid": uid}} if uid else body,
        )
    if write.verb != "merge":
        return "POST" if write.verb == "create" else "PUT", JSON, body
    if write.overwrite == "keys":
        patch: dict[str, Any] = {"status": body} if write.status else dict(body)
        if uid:
            # A uid cannot be changed, which makes it a precondition.
            patch["metadata"] = {**patch.get("metadata", {}), "uid": uid}
        return "PATCH", _MERGE_PATCH, patch
    parts = {"": body} if write.overwrite == "all" else {f"/{name}": value for name, value in body.items()}
    steps: list[object] = [{"op": "test", "path": "/metadata/uid", "value": uid}] if uid else []
    steps += [{"op": "add", "path": f"/status{part}", "value": value} for part, value in parts.items()]
    return "PATCH", _JSON_PATCH, steps


def status_of(failure: Exception) -> int | None:
    """Return the HTTP status of a failed request, or None if no answer came."""
    return failure.status if isinstance(failure, ApiError) else None
