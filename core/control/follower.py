"""The half of a controller that only watches."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from typing import Any

from moorage.core.control.border import Border
from moorage.core.control.mirror import Mirror
from moorage.core.control.recorder import Recorder
from moorage.core.events import Deleted, Started, Stopped
from moorage.core.fold.snapshot import plain_slices
from moorage.core.policy import Policy
from moorage.core.ports import Watcher


class Follower:
    """Keeps a state, and perhaps a log, up to date with the cluster. A standby does no more."""

    def __init__(self, policy: Policy, recorder: Recorder, mirror: Mirror, watcher: Watcher, *, shadow: bool) -> None:
        self.recorder = recorder
        self.mirror = mirror
        self.border = Border(policy, mirror, lambda: recorder.state)
        self._policy = policy
        self._watcher = watcher
        self._started = Started(policy.record, shadow=shadow, slices=plain_slices(recorder.state))

    @property
    def is_current(self) -> bool:
        """Whether the state has all that the watches saw, as they saw it."""
        return not (self.border.settling or any(self.mirror.damper.waiting.values()))

    @asynccontextmanager
    async def following(self, *others: Callable[[], Coroutine[Any, Any, None]]) -> AsyncIterator[asyncio.TaskGroup]:
        """Run the watches and the other services meanwhile, and afterwards write what is left."""
        await self.recorder.begin(self._started)
        self.recorder.mark_interruption()
        self._forget_unwatched_kinds()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.recorder.run())
            services = [tasks.create_task(each()) for each in others]
            services += [tasks.create_task(self._watcher.watch(each, self.border)) for each in self._policy.decoders()]
            yield tasks
            for service in services:
                service.cancel()
            await asyncio.wait(services)
            self.border.close()
            self.mirror.damper.close()
            self.recorder.record(Stopped())
            self.recorder.close()

    def _forget_unwatched_kinds(self) -> None:
        for kind, objects in sorted(self.recorder.state.others.items(), key=lambda item: item[0]):
            if kind not in self._policy.kinds:
                for key in sorted(objects):
                    self.recorder.record(Deleted(kind, key, objects[key].uid))
