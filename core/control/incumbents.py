"""Notices the pods of the real schedulers whose place we were asked to take."""

import asyncio
import time
from collections.abc import Collection, Iterable
from contextlib import suppress

from moorage.core.framework.systems import System
from moorage.core.model.pod import Pod

# One that is only being restarted is back by then.
QUIET_SECONDS = 10.0


class Incumbents:
    def __init__(self, systems: Iterable[System], assumed: Collection[str]) -> None:
        """`assumed` names those that the policy in force takes to be live."""
        self._systems = list(systems)
        self._namespaces = {system.namespace for system in self._systems}
        self._assumed = set(assumed)
        # By system and pod key; and when each system last lost a pod.
        self.pods: dict[tuple[str, str], Pod] = {}
        self._lost = dict.fromkeys(assumed, time.monotonic())
        self._stirred = asyncio.Event()

    def see(self, pod: Pod, *, gone: bool = False) -> None:
        for system in self._systems if pod.namespace in self._namespaces else ():
            its = pod.namespace == system.namespace and any(
                each.items() <= pod.labels.items() for each in system.labels
            )
            if its and not (gone or pod.finished):
                self.pods[system.name, pod.key] = pod
                self._stirred.set()
            elif self.pods.pop((system.name, pod.key), None):
                self._lost[system.name] = time.monotonic()
                self._stirred.set()

    @property
    def appeared(self) -> set[str]:
        """Name those that are live and that we serve. Nothing may be decided while there are any."""
        return {name for name, _ in self.pods} - self._assumed

    async def changed(self, settled: asyncio.Event) -> set[str]:
        """Name those that are live, once they are not the assumed ones. `settled` says that the pods are known."""
        while True:
            await settled.wait()
            self._stirred.clear()
            seen, now = {name for name, _ in self.pods}, time.monotonic()
            quiet_at = {name: self._lost[name] + QUIET_SECONDS for name in self._assumed - seen}
            if (live := seen | {name for name, at in quiet_at.items() if at > now}) != self._assumed:
                return live
            with suppress(TimeoutError):
                async with asyncio.timeout(min(quiet_at.values()) - now if quiet_at else None):
                    await self._stirred.wait()
