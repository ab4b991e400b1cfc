"""A minimal HTTP/1.1 client for the writes that every pod or job needs, such as its bind, its status and its Events.

It sends ready-made bytes on keep-alive connections, and httptools parses the replies. aiohttp takes over three times
the CPU for a request (benchmarks/client.py), which is more than the planner spends on a pod.
"""

import asyncio
import socket
import ssl
import time
from collections.abc import Callable
from typing import NamedTuple

import aiohappyeyeballs
import aiohttp
import httptools
from yarl import URL

# As in aiohttp. A load balancer may drop an idle connection without a word.
_IDLE_SECONDS = 15.0


class UnreachableError(aiohttp.ClientConnectionError):
    """The request was not sent."""


class Reply(NamedTuple):
    """The parts of an HTTP response that the client uses."""

    status: int
    retry_after: str
    body: bytes


class RawHttpPool:
    """A pool of connections to one server. `new_socket` lets a `WriteFence` create the sockets."""

    def __init__(
        self,
        server: URL,
        server_name: str,
        tls: Callable[[], ssl.SSLContext],
        new_socket: Callable[[aiohttp.AddrInfoType], socket.socket] | None,
    ) -> None:
        self._server = server
        self._server_name = server_name or server.raw_host
        self._tls = tls
        self._new_socket = new_socket
        self._idle: list[_Connection] = []

    async def send(self, request: bytes, seconds: float) -> Reply:
        connection = self._take_idle() or await self._connect(seconds)
        try:
            reply = await connection.exchange(request, seconds)
        except BaseException:
            connection.close()
            raise
        # The server checks the client certificate on each request, so a connection with an expired one is useless.
        if reply.status == 401:
            connection.close()
        else:
            self._idle.append(connection)
        return reply

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def _take_idle(self) -> "_Connection | None":
        while self._idle:
            if time.monotonic() < (connection := self._idle.pop()).usable_until:
                return connection
            connection.close()
        return None

    async def _connect(self, seconds: float) -> "_Connection":
        loop, server = asyncio.get_running_loop(), self._server
        tls, name = (self._tls(), self._server_name) if server.scheme == "https" else (None, None)
        try:
            async with asyncio.timeout(seconds):
                addresses = await loop.getaddrinfo(server.raw_host, server.port, type=socket.SOCK_STREAM)
                connected = await aiohappyeyeballs.start_connection(
                    addresses, happy_eyeballs_delay=0.25, socket_factory=self._new_socket
                )
                return (await loop.create_connection(_Connection, sock=connected, ssl=tls, server_hostname=name))[1]
        except OSError as error:
            raise UnreachableError(f"cannot connect to {server}: {str(error) or 'no answer in time'}") from error


class _Connection(asyncio.Protocol):
    """One connection, with one request at a time. The `on_` methods are the parser's callbacks."""

    _transport: asyncio.Transport

    def __init__(self) -> None:
        self.usable_until = 0.0
        self._loop = asyncio.get_running_loop()
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._reply: asyncio.Future[Reply] | None = None
        self._status, self._retry_after, self._body = 0, "", b""

    async def exchange(self, request: bytes, seconds: float) -> Reply:
        if self._transport.is_closing():
            raise UnreachableError("the server closed the connection")
        self._reply = self._loop.create_future()
        self._status, self._retry_after, self._body = 0, "", b""
        timer = self._loop.call_later(seconds, self._fail, TimeoutError)
        try:
            self._transport.write(request)
            return await self._reply
        finally:
            timer.cancel()

    def close(self) -> None:
        self.usable_until = 0.0
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport  # type: ignore[assignment]

    def connection_lost(self, error: Exception | None) -> None:
        # Break the reference cycle with the parser, since the garbage collector seldom runs.
        self._parser = None
        # A reply without a length ends like this.
        if self._status >= 200 and self._reply and not self._reply.done():
            self._reply.set_result(Reply(self._status, self._retry_after, self._body))
        self._fail(aiohttp.ServerDisconnectedError)

    def data_received(self, data: bytes) -> None:
        assert self._parser is not None
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._fail(aiohttp.ClientPayloadError("the reply is not HTTP"))

    def on_header(self, name: bytes, value: bytes) -> None:
        if name.lower() == b"retry-after":
            self._retry_after = value.decode("latin-1")

    def on_headers_complete(self) -> None:
        assert self._parser is not None
        self._status = self._parser.get_status_code()

    def on_body(self, body: bytes) -> None:
        self._body += body

    def on_message_complete(self) -> None:
        assert self._parser is not None
        if self._status < 200:
            return
        if self._reply is None or self._reply.done():
            # A proxy may say 408 before it closes an idle connection.
            self.close()
            return
        self.usable_until = time.monotonic() + _IDLE_SECONDS if self._parser.should_keep_alive() else 0.0
        self._reply.set_result(Reply(self._status, self._retry_after, self._body))

    def _fail(self, error: Exception | type[Exception]) -> None:
        self.close()
        if self._reply and not self._reply.done():
            self._reply.set_exception(error)
