"""Asks the API server in which versions it serves a kind."""

from typing import Any

import msgspec

from moorage.adapters.kubernetes.client import Client
from moorage.core.model.objects import Kind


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
