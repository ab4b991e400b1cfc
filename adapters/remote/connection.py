"""The blocking HTTP client under `Cluster` and the commands. It needs no event loop, so it works in a notebook."""

import re
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from http import HTTPStatus
from typing import TYPE_CHECKING, Any
from urllib.parse import urlencode

import httpx2
import msgspec

from moorage.adapters.kubeconfig.credentials import load_credentials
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
_MAX_RETRIES = 3
_PAGE = "500"
_WARNING = re.compile(r'299 \S+ "((?:[^"\\]|\\.)*)"')


class Connection:
    """Sends requests to one API server. Every failure is a RemoteError. Threads may share it.

    With a `timeout`, as for shell completion, no step takes longer, a 429 is not retried, and the user is asked
    nothing. `warnings` collects the server's Warning headers.
    """

    def __init__(self, access: Access, *, timeout: float | None = None) -> None:
        self.warnings: list[str] = []
        self._access = access
        self._timeout = timeout
        self._url = access.server.url
        self._extensions = {"sni_hostname": name} if (name := access.server.tls_server_name) else {}
        # One for each renewal of the credentials. Older ones are kept, since they may still be streaming.
        self._clients: list[httpx2.Client] = []
        self._lock = threading.Lock()
        self._close_guard = CloseGuard(self._close_clients)

    def close(self) -> None:
        self._close_guard.stop()

    def request(self, method: str, path: str, query: Query | None = None, body: Any = None) -> Manifest:
        with self._guarded(), closing(self._send(method, path, query, body, self._timeout or _SECONDS)) as reply:
            return self.decode(reply.read())

    def find(self, path: str) -> Manifest | None:
        """GET an object, or return None if there is none."""
        try:
            return self.request("GET", path)
        except RemoteError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return None
            raise

    def pages(self, path: str, query: Query) -> Iterator[Manifest]:
        """List a collection, page by page."""
        next_page = ""
        while True:
            page = self.request("GET", path, {**query, "limit": _PAGE, "continue": next_page})
            if "items" not in page:
                raise self._not_kubernetes()
            # The items of built-in kinds do not say what they are.
            identity = {"apiVersion": page["apiVersion"], "kind": page["kind"].removesuffix("List")}
            yield page | {"items": [identity | item for item in page["items"] or ()]}
            if not (next_page := page["metadata"].get("continue")):
                return

    def lines(self, path: str, query: Query, *, read_timeout: float = _SECONDS) -> Iterator[list[bytes]]:
        """Yield the reply's lines, with their ends, in the batches in which they come."""
        with (
            self._guarded(),
            closing(self._send("GET", path, query, None, read_timeout)) as reply,
            self._close_guard.stream(reply.extensions["network_stream"].get_extra_info("socket")),
        ):
            rest = bytearray()
            for chunk in reply.iter_bytes():
                whole, newline, partial_line = chunk.rpartition(b"\n")
                if newline:
                    yield [line + b"\n" for line in (bytes(rest) + whole).split(b"\n")]
                    rest.clear()
                rest += partial_line
            if rest:
                yield [bytes(rest)]

    @contextmanager
    def websocket(
        self, path: str, query: Mapping[str, str | Sequence[str]], protocol: str
    ) -> Iterator["WebSocketSession"]:
        """Open a WebSocket, as for attaching to a container."""
        from httpx2.websockets import HTTPXWSException

        def check(reply: httpx2.Response) -> None:
            # Only a hook can still read why the upgrade was refused.
            if reply.status_code != HTTPStatus.SWITCHING_PROTOCOLS:
                raise self._error_from(reply)

        with ExitStack() as stack:
            client = stack.enter_context(self._new_client())
            client.event_hooks["response"].append(check)
            try:
                with self._guarded():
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
                raise self._not_kubernetes() from None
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
            raise self._not_kubernetes() from None
        except RecursionError:
            # Prune a list, so that one object cannot hide the rest. A lone object is refused: it might be written back.
            if "items" in (page := self.decode(pruned(data))):
                return page
            raise RemoteError("the object is nested too deep to be read", HTTPStatus.UNPROCESSABLE_ENTITY) from None

    def _send(self, method: str, path: str, query: Query | None, body: Any, read_timeout: float) -> httpx2.Response:
        """Return a successful reply, unread. Renew the credentials once after a 401, and retry after a 429."""
        try:
            content = None if body is None else msgspec.json.encode(body)
        except (TypeError, UnicodeEncodeError) as error:
            raise UnsentError(f"the object cannot be written as JSON: {error}") from None
        headers = {"Content-Type": "application/merge-patch+json" if method == "PATCH" else "application/json"}
        timeout = httpx2.Timeout(read_timeout, connect=self._timeout or _CONNECT_SECONDS)
        client, renewed = self._client(), False
        retries_left = 0 if self._timeout else _MAX_RETRIES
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
                failure = self._error_from(reply)
            user = self._access.user
            if failure.status == HTTPStatus.UNAUTHORIZED and not renewed and (user.exec or user.token_file):
                client, renewed = self._client(stale=client), True
            elif failure.status == HTTPStatus.TOO_MANY_REQUESTS and retries_left:
                retries_left -= 1
                asked = reply.headers.get("Retry-After", "")
                time.sleep(min(int(asked), 10) if asked.isdecimal() else 1)
            else:
                raise failure

    def _address(self, path: str, query: Mapping[str, str | Sequence[str]] | None) -> str:
        given = urlencode({key: value for key, value in (query or {}).items() if value}, doseq=True, errors="replace")
        return f"{self._url}{path}?{given}" if given else self._url + path

    def _client(self, stale: httpx2.Client | None = None) -> httpx2.Client:
        """Return the current HTTP client, or a new one with fresh credentials if the current one is `stale`."""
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
            credentials = load_credentials(self._access, timeout=self._timeout)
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

    def _error_from(self, reply: httpx2.Response) -> RemoteError:
        status, body = reply.status_code, reply.read()
        if status == HTTPStatus.UNAUTHORIZED:
            return RemoteError(f"{self._url} does not accept the kubeconfig's credentials; log in again", status)
        with suppress(RemoteError, KeyError):
            return RemoteError(str(self.decode(body)["message"]), status)
        return PlainTextError(f"{self._url} answered {status}: {body[:200].decode(errors='replace').strip()}", status)

    def _not_kubernetes(self) -> RemoteError:
        return RemoteError(f"{self._url} does not answer as a Kubernetes API server does")

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """Keep the sockets open during a request, and turn its failures into RemoteErrors."""
        try:
            with self._close_guard.request():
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
