"""Puts off closing sockets until no thread is using them.

A thread that reads a closed socket's descriptor would take the bytes of whichever connection is given that number next.
"""

import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress


def wake_reader(connected: socket.socket) -> None:
    # Not SSLSocket's own, which would pull the TLS state from under the reader.
    with suppress(OSError):
        socket.socket.shutdown(connected, socket.SHUT_RDWR)


class CloseGuard:
    def __init__(self, close: Callable[[], None]) -> None:
        self._close = close
        self._requests = 0
        self._streams: set[socket.socket] = set()
        self._stopped = False
        # The collector may finish an abandoned stream in a thread that holds it.
        self._lock = threading.RLock()

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            self._wind_down()

    @contextmanager
    def request(self) -> Iterator[None]:
        with self._lock:
            self._requests += 1
        try:
            yield
        finally:
            with self._lock:
                self._requests -= 1
                self._wind_down()

    @contextmanager
    def stream(self, connected: socket.socket) -> Iterator[None]:
        """For a request that would not end of itself."""
        with self._lock:
            self._streams.add(connected)
            self._wind_down()
        try:
            yield
        finally:
            with self._lock:
                self._streams.discard(connected)

    def _wind_down(self) -> None:
        if not self._stopped:
            return
        while self._streams:
            wake_reader(self._streams.pop())
        if not self._requests:
            self._close()
