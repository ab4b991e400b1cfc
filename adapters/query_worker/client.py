"""Puts questions to a process of their own, so that they share neither the loop nor the GIL with scheduling.

It reads the log, and nothing of ours. It starts with the first question, and ends when none has come for a while.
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
from moorage.core.insight.questions import AnyQuestion, RefusedError
from moorage.core.visibility import Visibility

log = logging.getLogger(__name__)

# Of each asker's sight, so that one tenant cannot keep the others from their turns; and in all.
MOST_OF_ONE, MOST_WAITING = 16, 64
PATIENCE_SECONDS = 25.0
IDLE_SECONDS = 600.0
# It keeps its own time budget, so this long a silence means that it hangs. Restoring a large snapshot is the slowest.
_HUNG_SECONDS = 600.0
# It takes what scheduling leaves of the cores, and little more.
_NICENESS = 19
_COMMAND = (sys.executable, "-P", "-m", "moorage.adapters.cli.worker")

_Turn = tuple[AnyQuestion, "asyncio.Future[Reply]"]


class WorkerClient:
    def __init__(self, address: LogAddress, clock: Callable[[], float]) -> None:
        self._address = address
        self._clock = clock
        # The sights take turns.
        self._waiting: dict[Visibility, list[_Turn]] = {}
        self._asked = asyncio.Event()
        self._process: asyncio.subprocess.Process | None = None

    async def ask(self, question: AnyQuestion, visibility: Visibility) -> bytes:
        if (
            len(self._waiting.get(visibility, ())) >= MOST_OF_ONE
            or sum(map(len, self._waiting.values())) >= MOST_WAITING
        ):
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
                    await self._take_a_turn()
                try:
                    await asyncio.wait_for(self._asked.wait(), IDLE_SECONDS if self._process else None)
                except TimeoutError:
                    await self._dismiss()
        finally:
            await self._dismiss()

    async def _take_a_turn(self) -> None:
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
            await self._dismiss()
            reply = Reply(HTTPStatus.SERVICE_UNAVAILABLE, b"the process that answers questions has failed; try again")
        if not answered.done():
            answered.set_result(reply)

    async def _exchange(self, request: Request) -> Reply:
        greeting = b""
        if self._process is None or self._process.returncode is not None:
            pipe, greeting = asyncio.subprocess.PIPE, framed(self._address)
            self._process = await asyncio.create_subprocess_exec(*_COMMAND, stdin=pipe, stdout=pipe)
            _make_give_way(self._process.pid)
        assert self._process.stdin is not None
        assert self._process.stdout is not None
        self._process.stdin.write(greeting + framed(request))
        length = int.from_bytes(await self._process.stdout.readexactly(LENGTH_BYTES))
        return msgspec.msgpack.decode(await self._process.stdout.readexactly(length), type=Reply)

    async def _dismiss(self) -> None:
        process, self._process = self._process, None
        if process:
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()


def _make_give_way(pid: int) -> None:
    """It could do this itself only after its imports, which take most of a second."""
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
    worker = WorkerClient(address, clock)
    running = asyncio.create_task(worker.run())
    try:
        yield worker
    finally:
        running.cancel()
        await asyncio.wait([running])
