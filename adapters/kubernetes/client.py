"""The controller's Kubernetes client. Replies stay raw bytes, so that callers decode only the fields that they need.

benchmarks/client.py measures why this is not kubernetes-asyncio's.
"""

import asyncio
import copy
import random
from collections import Counter
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, closing, nullcontext, suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any

import aiohttp
import msgspec
from yarl import URL

from moorage.adapters.kubeconfig.credentials import Credentials
from moorage.adapters.kubernetes.credentials import CredentialRefresher
from moorage.adapters.kubernetes.fence import WriteFence
from moorage.adapters.kubernetes.raw_http import RawHttpPool, Reply

JSON, PROTOBUF = "application/json", "application/vnd.kubernetes.protobuf"

_REQUEST_TIMEOUT = aiohttp.ClientTimeout(total=30)
_UNFENCED = nullcontext()


class Status(msgspec.Struct):
    """The body of an error from the API server."""

    code: int = 0
    message: str = ""


class ApiError(Exception):
    """The API server answered with an error status."""

    def __init__(self, status: int, message: str, retry_after: float = 0.0) -> None:
        super().__init__(f"{status}: {message}")
        self.status = status
        self.retry_after = retry_after


# Whatever can go wrong between us and the API server.
FAILURES = (ApiError, aiohttp.ClientError, TimeoutError, msgspec.DecodeError)


def is_transient(failure: Exception) -> bool:
    """Say whether the same request may succeed later."""
    # A 401 ends when the credentials are next refreshed.
    return not isinstance(failure, ApiError) or failure.status in (401, 408, 429) or failure.status >= 500


def describe(failure: Exception) -> str:
    """Return the message of an error or, as for a timeout, its type if it has none."""
    return str(failure) or type(failure).__name__


class Backoff:
    """Exponential backoff with jitter, which honours Retry-After."""

    def __init__(self, first: float = 0.2, longest: float = 15.0) -> None:
        self._first = self._next = first
        self._longest = longest

    def reset(self) -> None:
        self._next = self._first

    async def wait(self, failure: Exception | None = None) -> None:
        asked = failure.retry_after if isinstance(failure, ApiError) else 0.0
        seconds, self._next = self._next * random.uniform(0.5, 1), min(2 * self._next, self._longest)
        await asyncio.sleep(max(seconds, asked))


class Client:
    """Sends requests to one API server. Its methods raise one of `FAILURES`.

    `failures` counts them for the metrics, by method and HTTP status, which is 0 if no answer came.
    """

    def __init__(self, refresher: CredentialRefresher, session: aiohttp.ClientSession) -> None:
        server = refresher.access.server
        self.host = server.url
        self.failures: Counter[tuple[str, int]] = Counter()
        self._server = URL(self.host)
        self._prefix = self._server.raw_path.rstrip("/")
        self._refresher = refresher
        self._reads = self._writes = session
        self._fence: WriteFence | None = None
        self._route: dict[str, Any] = {"proxy": server.proxy(), "server_hostname": server.tls_server_name or None}
        self._raw_http = self._new_raw_http()
        self._header_cache: tuple[Credentials | None, bytes] = None, b""

    @asynccontextmanager
    async def fenced(self, fence: WriteFence) -> AsyncIterator["Client"]:
        """Yield a copy of this client whose writes have connections of their own, which the fence controls."""
        async with _session(fence) as session:
            client = copy.copy(self)
            client._writes, client._fence = session, fence
            client._raw_http = client._new_raw_http()
            with closing(client):
                yield client

    def close(self) -> None:
        self._raw_http.close()

    async def request(
        self,
        method: str,
        path: str,
        *,
        params: Mapping[str, str] | None = None,
        body: Any = None,
        content_type: str = JSON,
        accept: str = JSON,
    ) -> bytes:
        """Send a request through aiohttp, and return the body of the reply."""
        data = body if body is None or content_type == PROTOBUF else msgspec.json.encode(body)
        reading = method == "GET"
        with _UNFENCED if reading or self._fence is None else self._fence:
            try:
                async with (self._reads if reading else self._writes).request(
                    method,
                    self._url(path),
                    params=params,
                    data=data,
                    headers=[*self._headers(accept), ("Content-Type", content_type)],
                    timeout=_REQUEST_TIMEOUT,
                    ssl=self._refresher.credentials.tls,
                    **self._route,
                ) as response:
                    await _raise_for_status(response)
                    return await response.read()
            except FAILURES as failure:
                self._count_failure(method, failure)
                raise

    async def send(self, method: str, path: str, body: Any, content_type: str = JSON) -> bytes:
        """Write through `RawHttpPool`, at about a third of the CPU time of `request`, and return the reply's body.

        The path must be escaped already, or hold only names that came from the API server.
        """
        if self._route["proxy"] or self._server.user:
            return await self.request(method, path, body=body, content_type=content_type)
        data = msgspec.json.encode(body)
        start = f"{method} {self._prefix}{path} HTTP/1.1\r\nContent-Type: {content_type}\r\n"
        request = b"%bContent-Length: %d\r\n%b\r\n%b" % (start.encode(), len(data), self._header_lines(), data)
        with self._fence or _UNFENCED:
            try:
                reply = await self._raw_http.send(request, _REQUEST_TIMEOUT.total or 0)
                if reply.status >= 300:
                    raise _api_error(reply)
                return reply.body
            except FAILURES as failure:
                self._count_failure(method, failure)
                raise

    @asynccontextmanager
    async def stream(
        self, path: str, params: Mapping[str, str], *, read_timeout: float
    ) -> AsyncIterator[AsyncIterator[list[bytes]]]:
        """Yield the lines of a streaming GET, such as a watch, in batches of all that have come.

        It times out after `read_timeout` silent seconds.
        """
        timeout = aiohttp.ClientTimeout(connect=_REQUEST_TIMEOUT.total, sock_read=read_timeout)
        tls = self._refresher.credentials.tls
        try:
            async with self._reads.get(
                self._url(path), params=params, headers=self._headers(), timeout=timeout, ssl=tls, **self._route
            ) as response:
                await _raise_for_status(response)
                yield _batches_of_lines(response.content)
        except FAILURES as failure:
            self._count_failure("WATCH", failure)
            raise

    def _new_raw_http(self) -> RawHttpPool:
        name = self._refresher.access.server.tls_server_name
        new_socket = self._fence.new_socket if self._fence else None
        return RawHttpPool(self._server, name, lambda: self._refresher.credentials.tls, new_socket)

    def _count_failure(self, method: str, failure: Exception) -> None:
        status = failure.status if isinstance(failure, ApiError) else 0
        self.failures[method, status] += 1
        if status == HTTPStatus.UNAUTHORIZED:
            self._refresher.on_unauthorized()

    def _url(self, path: str) -> URL:
        # Paths come quoted already.
        return self._server.with_path(self._prefix + path, encoded=True)

    def _headers(self, accept: str = JSON) -> list[tuple[str, str]]:
        own = [(name.decode(), value.decode()) for name, value in self._refresher.credentials.headers]
        return [("Accept", accept), ("User-Agent", "moorage"), *own]

    def _header_lines(self) -> bytes:
        """Return the headers as bytes, cached until the credentials change."""
        if self._header_cache[0] is not self._refresher.credentials:
            headers = [("Host", self._server.host_port_subcomponent), *self._headers()]
            lines = "".join(f"{name}: {value}\r\n" for name, value in headers)
            self._header_cache = self._refresher.credentials, lines.encode()
        return self._header_cache[1]


@asynccontextmanager
async def connect(kubeconfig: Path | None) -> AsyncIterator[Client]:
    """Yield a client whose credentials are refreshed in the background."""
    refresher = await CredentialRefresher.load(kubeconfig)
    refreshing = asyncio.create_task(refresher.run())
    try:
        async with _session() as session:
            with closing(Client(refresher, session)) as client:
                yield client
    finally:
        refreshing.cancel()


def _session(fence: WriteFence | None = None) -> aiohttp.ClientSession:
    # No connection limit: callers limit themselves, and a watch or the lease must never queue behind binds.
    connector = aiohttp.TCPConnector(limit=0, socket_factory=fence.new_socket if fence else None)
    return aiohttp.ClientSession(connector=connector, read_bufsize=2**21)


async def _raise_for_status(response: aiohttp.ClientResponse) -> None:
    if response.status >= 300:
        raise _api_error(Reply(response.status, response.headers.get("Retry-After", ""), await response.read()))


def _api_error(reply: Reply) -> ApiError:
    message = reply.body[:200].decode(errors="replace").strip()
    with suppress(msgspec.DecodeError):
        message = msgspec.json.decode(reply.body, type=Status).message
    return ApiError(reply.status, message, float(reply.retry_after) if reply.retry_after.isdecimal() else 0.0)


async def _batches_of_lines(content: aiohttp.StreamReader) -> AsyncIterator[list[bytes]]:
    # aiohttp's own readline fails on a line longer than its buffer, which one large object can be.
    rest = b""
    async for chunk in content.iter_any():
        *lines, rest = (rest + chunk).split(b"\n")
        if batch := list(filter(None, lines)):
            yield batch
        # Chunks that are already buffered would otherwise come without a turn for anything else.
        await asyncio.sleep(0)
