"""Requests to one API server. Whatever goes wrong is a RemoteError. Threads may share a connection."""

import re
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from http import HTTPStatus
from typing import TYPE_CHECKING, Any
from urllib.parse import urlencode

import httpx2
import msgspec

from moorage.adapters.kubeconfig.credentials import obtain
from moorage.adapters.kubeconfig.files import Access, KubeconfigError
from moorage.adapters.remote.close_guard import CloseGuard, wake_reader
from moorage.adapters.remote.errors import PlainTextError, RemoteError, UnsentError
from moorage.adapters.remote.paths import Manifest
from moorage.core.decode.nesting import pruned

if TYPE_CHECKING:
    from httpx2.websockets import WebSocketSession

Query = Mapping[str, str]

_SECONDS = 30.0
_CONNECT_SECONDS = 10.0
_MOST_TRIES = 4
_PAGE = "500"
_WARNING = re.compile(r'299 \S+ "((?:[^"\\]|\\.)*)"')


class Connection:
    def __init__(self, access: Access, *, patience: float | None = None) -> None:
        """With `patience`, no step takes more seconds than that, and the user is asked nothing."""
        self.warnings: list[str] = []
        self._access = access
        self._patience = patience
        self._url = access.server.url
        self._extensions = {"sni_hostname": name} if (name := access.server.tls_server_name) else {}
        # The last has the newest credentials. The others may still be streaming.
        self._clients: list[httpx2.Client] = []
        self._lock = threading.Lock()
        self._traffic = CloseGuard(self._close_clients)

    def close(self) -> None:
        self._traffic.stop()

    def request(self, method: str, path: str, query: Query | None = None, body: Any = None) -> Manifest:
        with self._exchange(), closing(self._send(method, path, query, body, self._patience or _SECONDS)) as reply:
            return self.decode(reply.read())

    def find(self, path: str) -> Manifest | None:
        try:
            return self.request("GET", path)
        except RemoteError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return None
            raise

    def pages(self, path: str, query: Query) -> Iterator[Manifest]:
        onward = ""
        while True:
            page = self.request("GET", path, {**query, "limit": _PAGE, "continue": onward})
            if "items" not in page:
                raise self._stranger()
            # The items of built-in kinds do not say what they are.
            identity = {"apiVersion": page["apiVersion"], "kind": page["kind"].removesuffix("List")}
            yield page | {"items": [identity | item for item in page["items"] or ()]}
            if not (onward := page["metadata"].get("continue")):
                return

    def lines(self, path: str, query: Query, *, read_timeout: float = _SECONDS) -> Iterator[list[bytes]]:
        """Yield the reply's lines, with their ends, in the batches in which they come."""
        with (
            self._exchange(),
            closing(self._send("GET", path, query, None, read_timeout)) as reply,
            self._traffic.stream(reply.extensions["network_stream"].get_extra_info("socket")),
        ):
            rest = bytearray()
            for chunk in reply.iter_bytes():
                whole, newline, begun = chunk.rpartition(b"\n")
                if newline:
                    yield [line + b"\n" for line in (bytes(rest) + whole).split(b"\n")]
                    rest.clear()
                rest += begun
            if rest:
                yield [bytes(rest)]

    @contextmanager
    def websocket(self, path: str, query: Query, protocol: str) -> Iterator["WebSocketSession"]:
        from httpx2.websockets import HTTPXWSException

        def check(reply: httpx2.Response) -> None:
            # Only a hook can still read why the upgrade was refused.
            if reply.status_code != HTTPStatus.SWITCHING_PROTOCOLS:
                raise self._refusal(reply)

        with ExitStack() as stack:
            client = stack.enter_context(self._new_client())
            client.event_hooks["response"].append(check)
            try:
                with self._exchange():
                    session = stack.enter_context(
                        client.websocket(
                            self._address(path, query),
                            subprotocols=[protocol],
                            extensions=self._extensions,
                            timeout=_SECONDS,
                            max_message_size_bytes=2**22,
                            # Pongs wait behind output that a slow terminal has not taken.
                            keepalive_ping_timeout_seconds=None,
                        )
                    )
            except HTTPXWSException:
                raise self._stranger() from None
            try:
                yield session
            finally:
                # Closing alone would not wake the library's reading thread, which the interpreter waits for.
                wake_reader(session.stream.get_extra_info("socket"))
                with suppress(HTTPXWSException, TimeoutError):
                    while True:
                        session.receive(timeout=0.1)

    def decode(self, data: bytes) -> Manifest:
        try:
            return msgspec.json.decode(data, type=Manifest)
        except (msgspec.DecodeError, UnicodeDecodeError):
            raise self._stranger() from None
        except RecursionError:
            # One object must not hide a whole list. But by itself it might be written back without what was cut.
            if "items" in (page := self.decode(pruned(data))):
                return page
            raise RemoteError("the object is nested too deep to be read", HTTPStatus.UNPROCESSABLE_ENTITY) from None

    def _send(self, method: str, path: str, query: Query | None, body: Any, read_timeout: float) -> httpx2.Response:
        try:
            content = None if body is None else msgspec.json.encode(body)
        except (TypeError, UnicodeEncodeError) as error:
            raise UnsentError(f"the object cannot be written as JSON: {error}") from None
        headers = {"Content-Type": "application/merge-patch+json" if method == "PATCH" else "application/json"}
        timeout = httpx2.Timeout(read_timeout, connect=self._patience or _CONNECT_SECONDS)
        client, renewed, tries = self._client(), False, _MOST_TRIES if self._patience else 1
        while True:
            url = self._address(path, query)
            request = client.build_request(
                method, url, content=content, headers=headers, timeout=timeout, extensions=self._extensions
            )
            reply = client.send(request, stream=True)
            for warning in _WARNING.findall(reply.headers.get("Warning", "")):
                if (text := re.sub(r"\\(.)", r"\1", warning)) not in self.warnings:
                    self.warnings.append(text)
            if reply.is_success:
                return reply
            with closing(reply):
                refusal = self._refusal(reply)
            user = self._access.user
            if refusal.status == HTTPStatus.UNAUTHORIZED and not renewed and (user.exec or user.token_file):
                client, renewed = self._client(stale=client), True
            elif refusal.status == HTTPStatus.TOO_MANY_REQUESTS and tries < _MOST_TRIES:
                asked, tries = reply.headers.get("Retry-After", ""), tries + 1
                time.sleep(min(int(asked), 10) if asked.isdecimal() else 1)
            else:
                raise refusal

    def _address(self, path: str, query: Query | None) -> str:
        given = urlencode({key: value for key, value in (query or {}).items() if value}, errors="replace")
        return f"{self._url}{path}?{given}" if given else self._url + path

    def _client(self, stale: httpx2.Client | None = None) -> httpx2.Client:
        with self._lock:
            if not self._clients or self._clients[-1] is stale:
                self._clients.append(self._new_client())
            return self._clients[-1]

    def _close_clients(self) -> None:
        with self._lock:
            while self._clients:
                self._clients.pop().close()

    def _new_client(self) -> httpx2.Client:
        try:
            credentials = obtain(self._access, patience=self._patience)
            return httpx2.Client(
                headers=[*credentials.headers, (b"User-Agent", b"moorage")],
                verify=credentials.tls,
                proxy=self._access.server.proxy(),
                limits=httpx2.Limits(max_connections=None),
                trust_env=False,
            )
        except KubeconfigError as error:
            raise UnsentError(str(error)) from None
        except (ValueError, httpx2.InvalidURL) as error:
            raise UnsentError(f"the address of the API server or its proxy is wrong: {error}") from None

    def _refusal(self, reply: httpx2.Response) -> RemoteError:
        status, body = reply.status_code, reply.read()
        if status == HTTPStatus.UNAUTHORIZED:
            return RemoteError(f"{self._url} does not accept the kubeconfig's credentials; log in again", status)
        with suppress(RemoteError, KeyError):
            return RemoteError(str(self.decode(body)["message"]), status)
        return PlainTextError(f"{self._url} answered {status}: {body[:200].decode(errors='replace').strip()}", status)

    def _stranger(self) -> RemoteError:
        return RemoteError(f"{self._url} does not answer as a Kubernetes API server does")

    @contextmanager
    def _exchange(self) -> Iterator[None]:
        """Count as traffic, and put failures in words."""
        try:
            with self._traffic.request():
                yield
        except (
            httpx2.ConnectError,
            httpx2.ConnectTimeout,
            httpx2.ProxyError,
            httpx2.UnsupportedProtocol,
            httpx2.InvalidURL,
        ) as error:
            cause = re.sub(r"^\[[^]]*\] | \(_ssl\.c:\d+\)", "", str(error))
            raise UnsentError(f"cannot connect to {self._url}: {cause}") from None
        except httpx2.TimeoutException:
            raise RemoteError(f"{self._url} did not answer in time") from None
        except (httpx2.HTTPError, OSError) as error:
            raise RemoteError(f"lost the connection to {self._url}: {error}") from None
