"""Puts off closing sockets until no thread is using them.

A thread that reads a closed socket's descriptor would take the bytes of whichever connection is given that number next.
"""

import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress


def wake_reader(connected: socket.socket) -> None:
    """Shut a socket down without closing it, so that a thread that is blocked on it returns."""
    # Not SSLSocket's own, which would pull the TLS state from under the reader.
    with suppress(OSError):
        socket.socket.shutdown(connected, socket.SHUT_RDWR)


class CloseGuard:
    """Counts the requests in flight. After `stop`, it interrupts streams, and calls `close` once none is left."""

    def __init__(self, close: Callable[[], None]) -> None:
        self._close = close
        self._requests = 0
        self._streams: set[socket.socket] = set()
        self._stopped = False
        # Reentrant, since the garbage collector may finish an abandoned stream in a thread that holds the lock.
        self._lock = threading.RLock()

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            self._close_if_stopped()

    @contextmanager
    def request(self) -> Iterator[None]:
        with self._lock:
            self._requests += 1
        try:
            yield
        finally:
            with self._lock:
                self._requests -= 1
                self._close_if_stopped()

    @contextmanager
    def stream(self, connected: socket.socket) -> Iterator[None]:
        """Register the socket of a request that would not end by itself, such as a watch."""
        with self._lock:
            self._streams.add(connected)
            self._close_if_stopped()
        try:
            yield
        finally:
            with self._lock:
                self._streams.discard(connected)

    def _close_if_stopped(self) -> None:
        if not self._stopped:
            return
        while self._streams:
            wake_reader(self._streams.pop())
        if not self._requests:
            self._close()
