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
    """A write was stopped before it was sent, since this replica is not the leader."""

    def __init__(self) -> None:
        super().__init__("this replica does not hold the lease")


class WriteFence:
    """Open until a deadline, which each renewal of the lease extends. Every write runs inside `with fence:`."""

    def __init__(self) -> None:
        self._deadline = -math.inf
        self._sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()
        self._in_flight = 0
        self._idle = asyncio.Event()
        signal.signal(signal.SIGALRM, lambda *_: self.abort())

    @property
    def is_open(self) -> bool:
        return time.monotonic() < self._deadline

    def open_until(self, deadline: float) -> None:
        if (seconds := deadline - time.monotonic()) > 0:
            signal.setitimer(signal.ITIMER_REAL, seconds)
            self._deadline = deadline

    async def close(self, seconds: float) -> None:
        """Refuse new writes, give those in flight so many seconds to end, and then abort."""
        self._deadline = -math.inf
        self._idle.clear()
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                if self._in_flight:
                    await self._idle.wait()
        self.abort()

    def abort(self) -> None:
        """Close at once, and shut down every connection that writes."""
        self._deadline = -math.inf
        signal.setitimer(signal.ITIMER_REAL, 0)
        for each in list(self._sockets):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def __enter__(self) -> None:
        """Count one write as in flight, or raise FenceError."""
        if not self.is_open:
            raise FenceError
        self._in_flight += 1

    def __exit__(self, *exception: object) -> None:
        self._in_flight -= 1
        if not self._in_flight:
            self._idle.set()

    def new_socket(self, address: aiohttp.AddrInfoType) -> socket.socket:
        """Create a socket that `abort` will shut down. It is registered before the check, to leave no gap."""
        self._sockets.add(created := socket.socket(*address[:3]))
        if not self.is_open:
            created.close()
            raise ConnectionAbortedError(str(FenceError()))
        return created
