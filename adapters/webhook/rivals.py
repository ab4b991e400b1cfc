"""Tells whether a system that Moorage is to replace is still in charge, with a webhook of its own.

Two webhooks that both prepare a pod's GPU, or both write its user, would undo or refuse each other's work.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec

from moorage.adapters.api_paths import kind_path
from moorage.adapters.kubernetes.client import FAILURES, Client
from moorage.core.framework.systems import System
from moorage.core.framework.takeover import MIGRATION_POD
from moorage.core.model.objects import POD
from moorage.core.policy import Policy

# Is given a scheduler name.
HasRival = Callable[[Any], Awaitable[bool]]
_TIMEOUT_SECONDS = 2.0
_LIVE = "status.phase!=Succeeded,status.phase!=Failed"


async def no_rival(scheduler: Any) -> bool:
    return False


class _Metadata(msgspec.Struct):
    name: str
    labels: dict[str, str] = {}


class _Pod(msgspec.Struct):
    metadata: _Metadata


class _List(msgspec.Struct):
    items: list[_Pod] | None = None


class Rivals:
    """Lists a system's pods for each request that names its scheduler. Concurrent requests share one list."""

    def __init__(self, client: Client, policy: Policy) -> None:
        self._client = client
        self._systems = {
            scheduler: system
            for scheduler, (_, system) in policy.readers.items()
            if system.takeover and any(part.stays_for for part in system.takeover.parts)
        }
        self._asking: dict[str, asyncio.Task[bool]] = {}
        self._last_answer: dict[str, bool] = {}

    async def has_rival(self, scheduler: Any) -> bool:
        if not isinstance(scheduler, str) or scheduler not in self._systems:
            return False
        if scheduler not in self._asking:
            self._asking[scheduler] = asyncio.create_task(self._ask(self._systems[scheduler]))
            self._asking[scheduler].add_done_callback(lambda _: self._asking.pop(scheduler))
        return await asyncio.shield(self._asking[scheduler])

    async def _ask(self, system: System) -> bool:
        try:
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                path = kind_path(POD, system.namespace)
                reply = await self._client.request("GET", path, params={"fieldSelector": _LIVE})
        except FAILURES:
            return self._last_answer.get(system.name, False)
        pods = [each.metadata for each in msgspec.json.decode(reply, type=_List).items or ()]
        webhooks = [part for part in system.takeover.parts if part.stays_for] if system.takeover else []
        self._last_answer[system.name] = (
            all(pod.name != MIGRATION_POD for pod in pods)
            and any(each.items() <= pod.labels.items() for each in system.labels for pod in pods)
            and any(part.selects(pod.labels) for part in webhooks for pod in pods)
        )
        return self._last_answer[system.name]
