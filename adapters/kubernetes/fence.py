"""Lets writes out only while the lease is sure to be ours.

A look at the clock before each request is not enough. A process can be frozen after that look, with the request still
to be sent. So writes have connections of their own, which a timer's signal shuts down at the deadline. If the process
is frozen then, the signal is the first thing that it handles when it wakes.
"""

import asyncio
import math
import signal
import socket
import time
import weakref
from contextlib import suppress

import aiohttp

from moorage.adapters.kubernetes.raw_http import UnreachableError


class FenceError(UnreachableError):
    def __init__(self) -> None:
        super().__init__("this replica does not hold the lease")


class WriteFence:
    def __init__(self) -> None:
        self._deadline = -math.inf
        self._sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()
        self._under_way = 0
        self._quiet = asyncio.Event()
        signal.signal(signal.SIGALRM, lambda *_: self.abort())

    @property
    def is_open(self) -> bool:
        return time.monotonic() < self._deadline

    def open_until(self, deadline: float) -> None:
        if (seconds := deadline - time.monotonic()) > 0:
            signal.setitimer(signal.ITIMER_REAL, seconds)
            self._deadline = deadline

    async def close(self, patience: float) -> None:
        """Let the writes that are under way end first."""
        self._deadline = -math.inf
        self._quiet.clear()
        with suppress(TimeoutError):
            async with asyncio.timeout(patience):
                if self._under_way:
                    await self._quiet.wait()
        self.abort()

    def abort(self) -> None:
        self._deadline = -math.inf
        signal.setitimer(signal.ITIMER_REAL, 0)
        for each in list(self._sockets):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def __enter__(self) -> None:
        """Scope one write."""
        if not self.is_open:
            raise FenceError
        self._under_way += 1

    def __exit__(self, *exception: object) -> None:
        self._under_way -= 1
        if not self._under_way:
            self._quiet.set()

    def new_socket(self, address: aiohttp.AddrInfoType) -> socket.socket:
        self._sockets.add(made := socket.socket(*address[:3]))
        if not self.is_open:
            made.close()
            raise ConnectionAbortedError(str(FenceError()))
        return made
