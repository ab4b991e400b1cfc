"""Sends questions to a worker process, so that they share neither the event loop nor the GIL with scheduling.

The worker reads only the log. It starts with the first question, and is stopped when none has come for a while.
"""

import asyncio
import logging
import os
import sys
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from http import HTTPStatus
from pathlib import Path

import msgspec

from moorage.adapters.query_worker.wire import LENGTH_BYTES, LogAddress, Reply, Request, framed
from moorage.core.insight.questions import Query, RefusedError
from moorage.core.visibility import Visibility

log = logging.getLogger(__name__)

# How many questions may wait with one visibility, so that no tenant starves the others; and in all.
MOST_OF_ONE, MOST_WAITING = 16, 64
PATIENCE_SECONDS = 25.0
IDLE_SECONDS = 600.0
# It keeps its own time budget, so this long a silence means that it hangs. Restoring a large snapshot is the slowest.
_HUNG_SECONDS = 600.0
# It takes what scheduling leaves of the cores, and little more.
_NICENESS = 19
_COMMAND = (sys.executable, "-P", "-m", "moorage.adapters.cli.worker")

_Turn = tuple[Query, "asyncio.Future[Reply]"]


class WorkerClient:
    """Owns the worker process, and sends it one question at a time. Askers with different visibility take turns."""

    def __init__(self, address: LogAddress, clock: Callable[[], float]) -> None:
        self._address = address
        self._clock = clock
        self._waiting: dict[Visibility, list[_Turn]] = {}
        self._asked = asyncio.Event()
        self._process: asyncio.subprocess.Process | None = None

    async def ask(self, question: Query, visibility: Visibility) -> bytes:
        own, total = len(self._waiting.get(visibility, ())), sum(map(len, self._waiting.values()))
        if own >= MOST_OF_ONE or total >= MOST_WAITING:
            raise RefusedError(HTTPStatus.TOO_MANY_REQUESTS, "too many questions are waiting; try again")
        answered: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(visibility, []).append((question, answered))
        self._asked.set()
        try:
            reply = await asyncio.wait_for(answered, PATIENCE_SECONDS)
        except TimeoutError:
            raise RefusedError(HTTPStatus.SERVICE_UNAVAILABLE, "the answer is taking too long; try again") from None
        if reply.status != HTTPStatus.OK:
            raise RefusedError(reply.status, reply.body.decode())
        return reply.body

    async def run(self) -> None:
        try:
            while True:
                self._asked.clear()
                while self._waiting:
                    await self._send_next()
                try:
                    await asyncio.wait_for(self._asked.wait(), IDLE_SECONDS if self._process else None)
                except TimeoutError:
                    await self._stop_worker()
        finally:
            await self._stop_worker()

    async def _send_next(self) -> None:
        turns = self._waiting.pop(visibility := next(iter(self._waiting)))
        question, answered = turns.pop(0)
        if turns:
            self._waiting[visibility] = turns
        if answered.done():
            return
        try:
            async with asyncio.timeout(_HUNG_SECONDS):
                reply = await self._exchange(Request(question, visibility, self._clock()))
        except Exception as error:  # noqa: BLE001 - the next question must have its turn
            log.warning("the process that answers questions has failed", extra={"error": repr(error)})
            await self._stop_worker()
            reply = Reply(HTTPStatus.SERVICE_UNAVAILABLE, b"the process that answers questions has failed; try again")
        if not answered.done():
            answered.set_result(reply)

    async def _exchange(self, request: Request) -> Reply:
        greeting = b""
        if self._process is None or self._process.returncode is not None:
            pipe, greeting = asyncio.subprocess.PIPE, framed(self._address)
            self._process = await asyncio.create_subprocess_exec(*_COMMAND, stdin=pipe, stdout=pipe)
            _lower_priority(self._process.pid)
        assert self._process.stdin is not None
        assert self._process.stdout is not None
        self._process.stdin.write(greeting + framed(request))
        length = int.from_bytes(await self._process.stdout.readexactly(LENGTH_BYTES))
        return msgspec.msgpack.decode(await self._process.stdout.readexactly(length), type=Reply)

    async def _stop_worker(self) -> None:
        process, self._process = self._process, None
        if process:
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()


def _lower_priority(pid: int) -> None:
    """Make the worker yield CPU and memory. It could do so itself only after its imports, which take most of a
    second.
    """
    with suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, pid, _NICENESS)
    if sys.platform == "linux":
        # Whatever wakes then has its core at once, and need not wait for the end of a slice.
        with suppress(OSError):
            os.sched_setscheduler(pid, os.SCHED_IDLE, os.sched_param(0))
        # If memory runs out, it is the first to go.
        with suppress(OSError):
            Path(f"/proc/{pid}/oom_score_adj").write_text("1000")


@asynccontextmanager
async def query_worker(address: LogAddress, clock: Callable[[], float] = time.time) -> AsyncIterator[WorkerClient]:
    """Run a `WorkerClient` for as long as this context lasts."""
    worker = WorkerClient(address, clock)
    running = asyncio.create_task(worker.run())
    try:
        yield worker
    finally:
        running.cancel()
        await asyncio.wait([running])
