"""The binds and evictions that are decided and not yet done."""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from typing import Any


class Outbox:
    def __init__(self) -> None:
        self.accepting = False
        self.empty = asyncio.Event()
        self.empty.set()
        self._open = 0
        self._tasks = asyncio.TaskGroup()

    @asynccontextmanager
    async def sending(self) -> AsyncIterator[None]:
        async with self._tasks:
            self.accepting = True
            try:
                yield
            finally:
                self.accepting = False

    def start(self, write: Coroutine[Any, Any, None]) -> None:
        self._tasks.create_task(write)

    def open(self) -> None:
        """Count one more decision that a shutdown should wait for."""
        self._open += 1
        self.empty.clear()

    def close(self) -> None:
        self._open -= 1
        if not self._open:
            self.empty.set()
