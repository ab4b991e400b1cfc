"""Requests as raw bytes. kubernetes-asyncio supplies the kubeconfig, credentials, TLS and the connection pool."""

import asyncio
import logging
import os
import random
import urllib.request
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import aiohttp
import msgspec
from kubernetes_asyncio import config
from kubernetes_asyncio.client import Configuration
from kubernetes_asyncio.client.rest import RESTClientObject
from yarl import URL

from moorage.core.errors import MoorageError
from moorage.core.model.objects import Kind

log = logging.getLogger(__name__)

_REQUEST_TIMEOUT = aiohttp.ClientTimeout(total=30)
_CREDENTIALS_SECONDS = 60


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


def collection_path(kind: Kind[Any], namespace: str = "") -> str:
    group = f"/{'apis' if '/' in kind.api_version else 'api'}/{kind.api_version}"
    return f"{group}/namespaces/{namespace}/{kind.plural}" if namespace else f"{group}/{kind.plural}"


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
    def __init__(self, configuration: Configuration, session: aiohttp.ClientSession) -> None:
        self.host = str(configuration.host)
        self._server = URL(self.host)
        self._configuration = configuration
        self._session = session
        self._options: dict[str, Any] = {
            "proxy": _proxy(configuration),
            "server_hostname": configuration.tls_server_name,
        }

    async def request(
        self,
        method: str,
        path: str,
        *,
        params: Mapping[str, str] | None = None,
        body: Any = None,
        content_type: str = "application/json",
    ) -> bytes:
        data = None if body is None else msgspec.json.encode(body)
        headers = await self._headers() | {"Content-Type": content_type}
        async with self._session.request(
            method,
            self._url(path),
            params=params,
            data=data,
            headers=headers,
            timeout=_REQUEST_TIMEOUT,
            **self._options,
        ) as response:
            await _check(response)
            return await response.read()

    @asynccontextmanager
    async def stream(
        self, path: str, params: Mapping[str, str], *, silence: float
    ) -> AsyncIterator[AsyncIterator[bytes]]:
        """Give the lines of a reply as they come. A silence of so many seconds is a timeout."""
        timeout = aiohttp.ClientTimeout(connect=_REQUEST_TIMEOUT.total, sock_read=silence)
        headers = await self._headers()
        async with self._session.get(
            self._url(path), params=params, headers=headers, timeout=timeout, **self._options
        ) as response:
            await _check(response)
            yield _lines(response.content)

    def _url(self, path: str) -> URL:
        # Kubernetes names need no quoting, and parsing a whole URL for each bind is dear. A server may have a prefix.
        return self._server.with_path(self._server.raw_path.rstrip("/") + path, encoded=True)

    async def _headers(self) -> dict[str, str]:
        headers = {"Accept": "application/json", "User-Agent": "moorage"}
        if token := await self._configuration.get_api_key_with_prefix("BearerToken"):
            headers["Authorization"] = token.strip()
        return headers


@asynccontextmanager
async def connect(kubeconfig: Path | None) -> AsyncIterator[Client]:
    """Use the given kubeconfig, else $KUBECONFIG, else the pod's service account, else ~/.kube/config."""
    configuration = Configuration()
    # Each lane bounds its own requests, and a watch must never queue behind binds.
    configuration.connection_pool_maxsize = 0
    # aiohttp would otherwise look for proxies and a .netrc on every request, in a thread.
    configuration.trust_env = False
    try:
        loader = await _load(kubeconfig, configuration)
        rest = RESTClientObject(configuration)
    except Exception as error:
        source = kubeconfig or os.environ.get("KUBECONFIG") or "the default kubeconfig or service account"
        # The library trips over a file that is empty or of another shape, with errors that say nothing of that.
        cause = "it is not a kubeconfig" if isinstance(error, TypeError | AttributeError) else error
        raise MoorageError(f"cannot load credentials from {source}: {cause}") from error
    refreshing = asyncio.create_task(_refresh(loader, configuration))
    try:
        yield Client(configuration, rest.pool_manager)
    finally:
        refreshing.cancel()
        await rest.close()


async def _load(kubeconfig: Path | None, configuration: Configuration) -> Any:
    if kubeconfig is None and "KUBECONFIG" not in os.environ and "KUBERNETES_SERVICE_HOST" in os.environ:
        return config.load_incluster_config(configuration)
    path = str(kubeconfig) if kubeconfig else None
    return await config.load_kube_config(path, client_configuration=configuration, persist_config=False)


async def _refresh(loader: Any, configuration: Configuration) -> None:
    """A service account's token refreshes itself on use; a kubeconfig's does not."""
    while loader is not None:
        await asyncio.sleep(_CREDENTIALS_SECONDS)
        try:
            await loader.load_and_set(configuration)
        except Exception as error:  # noqa: BLE001 - the old credentials may yet serve
            log.warning("cannot refresh credentials", extra={"error": describe(error)})


def _proxy(configuration: Configuration) -> str | None:
    server = URL(str(configuration.host))
    bypassed = server.host in ("localhost", "127.0.0.1", "::1") or urllib.request.proxy_bypass(server.host or "")
    proxy: str | None = configuration.proxy
    return proxy or (None if bypassed else urllib.request.getproxies().get(server.scheme))


async def _check(response: aiohttp.ClientResponse) -> None:
    if response.status < 300:
        return
    body = await response.read()
    message = body[:200].decode(errors="replace").strip()
    with suppress(msgspec.DecodeError):
        message = msgspec.json.decode(body, type=Status).message
    retry_after = response.headers.get("Retry-After", "")
    raise ApiError(response.status, message, float(retry_after) if retry_after.isdecimal() else 0.0)


async def _lines(content: aiohttp.StreamReader) -> AsyncIterator[bytes]:
    # aiohttp's own readline fails on a line longer than its buffer, which one large object can be.
    rest = b""
    async for chunk in content.iter_any():
        *lines, rest = (rest + chunk).split(b"\n")
        for line in filter(None, lines):
            yield line
        # Chunks that are already buffered would otherwise come without a turn for anything else.
        await asyncio.sleep(0)
