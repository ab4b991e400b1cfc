"""Requests to the API server, as raw bytes."""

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

JSON = "application/json"

_REQUEST_TIMEOUT = aiohttp.ClientTimeout(total=30)
_UNFENCED = nullcontext()


class Status(msgspec.Struct):
    code: int = 0
    message: str = ""


class ApiError(Exception):
    def __init__(self, status: int, message: str, retry_after: float = 0.0) -> None:
        super().__init__(f"{status}: {message}")
        self.status = status
        self.retry_after = retry_after


# Whatever can go wrong between us and the API server.
FAILURES = (ApiError, aiohttp.ClientError, TimeoutError, msgspec.DecodeError)


def is_transient(failure: Exception) -> bool:
    # A 401 passes when the credentials are next refreshed.
    return not isinstance(failure, ApiError) or failure.status in (401, 408, 429) or failure.status >= 500


def describe(failure: Exception) -> str:
    return str(failure) or type(failure).__name__


class Backoff:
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
    def __init__(self, login: CredentialRefresher, session: aiohttp.ClientSession) -> None:
        server = login.access.server
        self.host = server.url
        # By method and HTTP status, which is 0 where no answer came.
        self.failures: Counter[tuple[str, int]] = Counter()
        self._server = URL(self.host)
        self._prefix = self._server.raw_path.rstrip("/")
        self._login = login
        self._reads = self._writes = session
        self._fence: WriteFence | None = None
        self._route: dict[str, Any] = {"proxy": server.proxy(), "server_hostname": server.tls_server_name or None}
        self._express = self._new_express()
        self._heads: tuple[Credentials | None, bytes] = None, b""

    @asynccontextmanager
    async def behind(self, fence: WriteFence) -> AsyncIterator["Client"]:
        """Give a client whose writes go through the fence."""
        async with _session(fence) as session:
            fenced = copy.copy(self)
            fenced._writes, fenced._fence = session, fence
            fenced._express = fenced._new_express()
            with closing(fenced):
                yield fenced

    def close(self) -> None:
        self._express.close()

    async def request(
        self,
        method: str,
        path: str,
        *,
        params: Mapping[str, str] | None = None,
        body: Any = None,
        content_type: str = JSON,
    ) -> bytes:
        data, reading = None if body is None else msgspec.json.encode(body), method == "GET"
        with _UNFENCED if reading or self._fence is None else self._fence:
            try:
                async with (self._reads if reading else self._writes).request(
                    method,
                    self._url(path),
                    params=params,
                    data=data,
                    headers=[*self._headers(), ("Content-Type", content_type)],
                    timeout=_REQUEST_TIMEOUT,
                    ssl=self._login.credentials.tls,
                    **self._route,
                ) as response:
                    await _check(response)
                    return await response.read()
            except FAILURES as failure:
                self._note(method, failure)
                raise

    async def send(self, method: str, path: str, body: Any, content_type: str = JSON) -> None:
        """Write at a fraction of the cost of `request`. The path must have only names that the API server gave."""
        if self._route["proxy"] or self._server.user:
            await self.request(method, path, body=body, content_type=content_type)
            return
        data = msgspec.json.encode(body)
        start = f"{method} {self._prefix}{path} HTTP/1.1\r\nContent-Type: {content_type}\r\n"
        request = b"%bContent-Length: %d\r\n%b\r\n%b" % (start.encode(), len(data), self._header_lines(), data)
        with self._fence or _UNFENCED:
            try:
                if (reply := await self._express.send(request, _REQUEST_TIMEOUT.total or 0)).status >= 300:
                    raise _refusal(reply)
            except FAILURES as failure:
                self._note(method, failure)
                raise

    @asynccontextmanager
    async def stream(
        self, path: str, params: Mapping[str, str], *, read_timeout: float
    ) -> AsyncIterator[AsyncIterator[bytes]]:
        """Give the lines of a reply as they come. A silence of so many seconds is a timeout."""
        timeout = aiohttp.ClientTimeout(connect=_REQUEST_TIMEOUT.total, sock_read=read_timeout)
        tls = self._login.credentials.tls
        try:
            async with self._reads.get(
                self._url(path), params=params, headers=self._headers(), timeout=timeout, ssl=tls, **self._route
            ) as response:
                await _check(response)
                yield _lines(response.content)
        except FAILURES as failure:
            self._note("WATCH", failure)
            raise

    def _new_express(self) -> RawHttpPool:
        name, new_socket = self._login.access.server.tls_server_name, self._fence.new_socket if self._fence else None
        return RawHttpPool(self._server, name, lambda: self._login.credentials.tls, new_socket)

    def _note(self, method: str, failure: Exception) -> None:
        status = failure.status if isinstance(failure, ApiError) else 0
        self.failures[method, status] += 1
        if status == HTTPStatus.UNAUTHORIZED:
            self._login.note_refusal()

    def _url(self, path: str) -> URL:
        # Kubernetes names need no quoting.
        return self._server.with_path(self._prefix + path, encoded=True)

    def _headers(self) -> list[tuple[str, str]]:
        own = [(name.decode(), value.decode()) for name, value in self._login.credentials.headers]
        return [("Accept", JSON), ("User-Agent", "moorage"), *own]

    def _header_lines(self) -> bytes:
        if self._heads[0] is not self._login.credentials:
            headers = [("Host", self._server.host_port_subcomponent), *self._headers()]
            self._heads = self._login.credentials, "".join(f"{name}: {value}\r\n" for name, value in headers).encode()
        return self._heads[1]


@asynccontextmanager
async def connect(kubeconfig: Path | None) -> AsyncIterator[Client]:
    login = await CredentialRefresher.load(kubeconfig)
    refreshing = asyncio.create_task(login.keep_fresh())
    try:
        async with _session() as session:
            with closing(Client(login, session)) as client:
                yield client
    finally:
        refreshing.cancel()


def _session(fence: WriteFence | None = None) -> aiohttp.ClientSession:
    # Each lane bounds its own requests, and neither a watch nor the lease must ever queue behind binds.
    connector = aiohttp.TCPConnector(limit=0, socket_factory=fence.new_socket if fence else None)
    return aiohttp.ClientSession(connector=connector, read_bufsize=2**21)


async def _check(response: aiohttp.ClientResponse) -> None:
    if response.status >= 300:
        raise _refusal(Reply(response.status, response.headers.get("Retry-After", ""), await response.read()))


def _refusal(reply: Reply) -> ApiError:
    message = reply.body[:200].decode(errors="replace").strip()
    with suppress(msgspec.DecodeError):
        message = msgspec.json.decode(reply.body, type=Status).message
    return ApiError(reply.status, message, float(reply.retry_after) if reply.retry_after.isdecimal() else 0.0)


async def _lines(content: aiohttp.StreamReader) -> AsyncIterator[bytes]:
    # aiohttp's own readline fails on a line longer than its buffer, which one large object can be.
    rest = b""
    async for chunk in content.iter_any():
        *lines, rest = (rest + chunk).split(b"\n")
        for line in filter(None, lines):
            yield line
        # Chunks that are already buffered would otherwise come without a turn for anything else.
        await asyncio.sleep(0)
