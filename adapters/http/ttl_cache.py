"""Remembers answers briefly. Whoever asks while one is being fetched waits for that one."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Hashable
from http import HTTPStatus
from typing import Generic, TypeVar

from moorage.core.insight.questions import RefusedError

T = TypeVar("T")

MOST_KEPT, MOST_UNDER_WAY = 4096, 128
# Long enough that an API server in trouble is not asked again for each request.
_REFUSAL_SECONDS = 1.0


class TtlCache(Generic[T]):
    def __init__(self, seconds: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._seconds = seconds
        self._clock = clock
        # Oldest first, each with its expiry.
        self._kept: dict[Hashable, tuple[float, T | RefusedError]] = {}
        self._under_way: dict[Hashable, asyncio.Task[T | RefusedError]] = {}

    async def get(self, key: Hashable, fetch: Callable[[], Awaitable[T]]) -> T:
        if (kept := self._kept.get(key)) and kept[0] > self._clock():
            outcome = kept[1]
        else:
            if key not in self._under_way:
                if len(self._under_way) >= MOST_UNDER_WAY:
                    raise RefusedError(HTTPStatus.SERVICE_UNAVAILABLE, "too many askers are being checked; try again")
                self._under_way[key] = asyncio.create_task(self._fetch(key, fetch))
            # One who gives up must not take the answer from the others.
            outcome = await asyncio.shield(self._under_way[key])
        if isinstance(outcome, RefusedError):
            raise RefusedError(outcome.status, str(outcome))
        return outcome

    async def _fetch(self, key: Hashable, fetch: Callable[[], Awaitable[T]]) -> T | RefusedError:
        outcome: T | RefusedError
        try:
            outcome, seconds = await fetch(), self._seconds
        except RefusedError as refusal:
            outcome, seconds = refusal, _REFUSAL_SECONDS
        finally:
            del self._under_way[key]
        self._kept.pop(key, None)
        self._kept[key] = (self._clock() + seconds, outcome)
        if len(self._kept) > MOST_KEPT:
            del self._kept[next(iter(self._kept))]
        return outcome
