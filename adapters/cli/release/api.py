"""Reads a cluster and carries a plan's steps out."""

import time
from collections.abc import Iterator
from http import HTTPStatus
from typing import Any

from moorage.adapters.api_paths import kind_path
from moorage.adapters.remote.connection import Connection
from moorage.adapters.remote.errors import RemoteError
from moorage.adapters.remote.paths import Manifest
from moorage.core.fold.jobs.mutations import Changed
from moorage.core.model.objects import Kind, Object
from moorage.core.release.steps import Step

_MOST_WRITES = 12
# An API server goes on calling a webhook for a moment after its configuration has gone.
_PAUSES = (0.1, 0.5, 2.0)


def listed(connection: Connection, kind: Kind[Any], labels: str = "") -> Iterator[Manifest]:
    """A kind that is not installed has no objects."""
    for version in kind.api_versions:
        try:
            for page in connection.pages(kind_path(kind, api_version=version), {"labelSelector": labels}):
                yield from page["items"]
        except RemoteError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
        else:
            return


def carry_out(connection: Connection, step: Step) -> None:
    for pause in _PAUSES:
        try:
            return _attempt(connection, step)
        except RemoteError as error:
            if not error.is_transient:
                raise
        time.sleep(pause)
    return _attempt(connection, step)


def _attempt(connection: Connection, step: Step) -> None:
    """An object that has gone, or has given way to another of its name, needs nothing."""
    target = step.target
    version = target.api_version if isinstance(target, Object) else ""
    address = kind_path(step.kind, target.namespace, name=target.name, api_version=version)
    for _ in range(_MOST_WRITES):
        if (live := connection.find(address)) is None or live["metadata"]["uid"] != target.uid:
            return
        try:
            if step.change is None:
                connection.request("DELETE", address, body={"preconditions": {"uid": target.uid}})
                return
            if (changed := step.change(live)) is None:
                return
            # It has the resource version that was read.
            connection.request("PUT", f"{address}/status" if changed is Changed.STATUS else address, body=live)
        except RemoteError as error:
            if error.status not in (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND):
                raise
    raise RemoteError("it keeps changing as it is written", HTTPStatus.CONFLICT)
