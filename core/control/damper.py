"""Slows a namespace's changes to large, suspended jobs, since each can cost seconds and a tenant can make many."""

import asyncio
import time
from collections.abc import Callable

from moorage.core.events import AnyObject
from moorage.core.fold.jobs.backlog import SMALL
from moorage.core.model.objects import Object
from moorage.core.state.cluster import ClusterState

_COSTLY_SECONDS = 0.05
# Planning it then costs about as much again as folding it did.
_PAUSE_PER_SECOND_SPENT = 10


class Damper:
    def __init__(self, take_in: Callable[[AnyObject], None], state: Callable[[], ClusterState]) -> None:
        self._take_in = take_in
        self._state = state
        # By namespace that is paused, the latest of each of its jobs, by kind and key.
        self.waiting: dict[str, dict[tuple[str, str], AnyObject]] = {}
        self._timers: dict[str, asyncio.TimerHandle] = {}

    def changed(self, observed: AnyObject) -> None:
        if not self._can_wait(observed):
            self.forget(observed)
            self._take_in(observed)
        elif observed.namespace in self.waiting:
            self.waiting[observed.namespace][observed.kind, observed.key] = observed
        else:
            self._take_in_timed(observed)

    def forget(self, observed: AnyObject) -> None:
        if observed.namespace in self.waiting:
            self.waiting[observed.namespace].pop((observed.kind, observed.key), None)

    def forget_kind(self, kind: str) -> None:
        for observed in [each for jobs in self.waiting.values() for each in jobs.values() if each.kind == kind]:
            self.forget(observed)

    def close(self) -> None:
        for timer in self._timers.values():
            timer.cancel()

    def _can_wait(self, observed: AnyObject) -> bool:
        """One that stays suspended has no pods that could start without it."""
        job = observed.job if isinstance(observed, Object) else None
        if not (job and job.suspended and sum(role.left for role in job.roles) > SMALL):
            return False
        known = self._state().objects(observed.kind).get(observed.key)
        return known is None or bool(known.job and known.job.suspended and known.job.edited == job.edited)

    def _take_in_timed(self, observed: AnyObject) -> None:
        began, namespace = time.thread_time(), observed.namespace
        self._take_in(observed)
        if (spent := time.thread_time() - began) > _COSTLY_SECONDS:
            self.waiting[namespace], loop = {}, asyncio.get_running_loop()
            self._timers[namespace] = loop.call_later(spent * _PAUSE_PER_SECOND_SPENT, self._resume, namespace)

    def _resume(self, namespace: str) -> None:
        del self._timers[namespace]
        for observed in self.waiting.pop(namespace).values():
            self.changed(observed)
