"""A small cache for the results of reviews."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Hashable
from http import HTTPStatus
from typing import Generic, TypeVar

from moorage.core.insight.questions import RefusedError

T = TypeVar("T")

MAX_ENTRIES, MAX_IN_FLIGHT = 4096, 128
# Long enough that an API server in trouble is not asked again for each request.
_REFUSAL_SECONDS = 1.0


class TtlCache(Generic[T]):
    """Keeps each result for `seconds`, and a RefusedError briefly. Concurrent callers of one key share one fetch.

    `_entries` maps each key to its expiry and its result, oldest first.
    """

    def __init__(self, seconds: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._seconds = seconds
        self._clock = clock
        self._entries: dict[Hashable, tuple[float, T | RefusedError]] = {}
        self._in_flight: dict[Hashable, asyncio.Task[T | RefusedError]] = {}

    async def get(self, key: Hashable, fetch: Callable[[], Awaitable[T]]) -> T:
        if (entry := self._entries.get(key)) and entry[0] > self._clock():
            outcome = entry[1]
        else:
            if key not in self._in_flight:
                if len(self._in_flight) >= MAX_IN_FLIGHT:
                    raise RefusedError(HTTPStatus.SERVICE_UNAVAILABLE, "too many askers are being checked; try again")
                self._in_flight[key] = asyncio.create_task(self._fetch(key, fetch))
            # Shielded, so that one cancelled caller does not cancel the fetch for the others.
            outcome = await asyncio.shield(self._in_flight[key])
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
            del self._in_flight[key]
        self._entries.pop(key, None)
        self._entries[key] = (self._clock() + seconds, outcome)
        if len(self._entries) > MAX_ENTRIES:
            del self._entries[next(iter(self._entries))]
        return outcome
