"""The controller: watches feed the log, the planner decides on its fold, and the executor acts."""

import asyncio
import logging
from typing import Any

from moorage.core.control.clerk import Clerk
from moorage.core.control.dispatcher import ActingDispatcher, Dispatcher
from moorage.core.control.follower import Follower
from moorage.core.control.incumbents import Incumbents
from moorage.core.control.mirror import Mirror
from moorage.core.control.notifier import Notifier
from moorage.core.control.planning_loop import PlanningLoop
from moorage.core.control.projection import Projection
from moorage.core.control.recorder import Recorder
from moorage.core.model.meta import Owner
from moorage.core.model.objects import Object, remarks_on
from moorage.core.planning.planner import Planner
from moorage.core.policy import Policy
from moorage.core.ports import Executor, Watcher

log = logging.getLogger(__name__)

# With a dead collector's 10 seconds on top, this is within a pod's default grace period of 30.
_DRAIN_SECONDS = 15.0


class Controller:
    def __init__(
        self, policy: Policy, recorder: Recorder, watcher: Watcher, executor: Executor | None, incumbents: Incumbents
    ) -> None:
        """With no executor it runs in shadow: it plans and logs, and writes nothing to the cluster."""
        self._policy = policy
        mirror = self._mirror = Mirror(
            recorder, policy.kinds, incumbents, self._remark, Notifier(policy, recorder, executor)
        )
        self.follower = Follower(policy, recorder, mirror, watcher, shadow=executor is None)
        self._incumbents = incumbents
        self._executor = executor
        self._dispatcher = ActingDispatcher(recorder, mirror, executor, policy) if executor else Dispatcher(recorder)
        self._clerk = Clerk(policy, recorder, mirror, executor) if executor else None
        self.planning = PlanningLoop(Planner(policy), recorder, mirror, self._dispatcher, self._clerk)
        self._projection = executor and Projection(policy, self.planning.view, recorder, mirror, executor)

    async def run(self, stop: asyncio.Event, abandon: asyncio.Event) -> set[str] | None:
        """Schedule until `stop` is set, or other systems are live than its policy assumes, which it then names.

        Until `abandon` is set, it first finishes what was decided, so that no gang is left half bound.
        """
        services = (each.run for each in (self._dispatcher, self._projection, self._clerk) if each)
        async with self.follower.following(*services) as tasks:
            planning = tasks.create_task(self.planning.run())
            stopping = tasks.create_task(stop.wait())
            changing = tasks.create_task(self._incumbents.changed(self._mirror.pods_listed))
            await asyncio.wait([stopping, changing], return_when=asyncio.FIRST_COMPLETED)
            live = None if stop.is_set() else changing.result()
            for task in (stopping, changing, planning):
                task.cancel()
            self._say_who_is_live()
            draining, giving_up = tasks.create_task(self._dispatcher.drained()), tasks.create_task(abandon.wait())
            await asyncio.wait([draining, giving_up], timeout=_DRAIN_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            giving_up.cancel()
            if draining.cancel():
                log.warning("stopping with writes unsent")
        return live

    def _say_who_is_live(self) -> None:
        for (system, _), pod in sorted(self._incumbents.pods.items(), key=lambda item: item[0]):
            if system in self._incumbents.appeared:
                why = f"moorage does not serve {system} while its own pod {pod.key} is there, or both would act"
                log.warning("not serving", extra={"system": system, "detail": why})
                if self._executor:
                    self._executor.announce(
                        Owner("v1", "Pod", pod.name, pod.uid), pod.namespace, "Warning", "NotServed", why
                    )

    def _remark(self, found: Object[Any], former: Object[Any] | None) -> None:
        kind = self._policy.kinds[found.kind]
        if kind.remarks is None:
            return
        known = set(remarks_on(former, kind)) if former else set()
        for reason, message in (each for each in remarks_on(found, kind) if each not in known):
            log.warning("a setting has no effect", extra={"kind": kind.name, "key": found.key, "detail": message})
            if self._executor:
                about = Owner(kind.api_version, kind.name, found.name, found.uid)
                self._executor.announce(about, found.namespace, "Warning", reason, message)
