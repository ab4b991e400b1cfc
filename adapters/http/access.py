"""What every way of authorizing a request shares, and the way for a server that only this machine can reach."""

import ipaddress
import os
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from http import HTTPStatus

from aiohttp import web

from moorage.core.insight.questions import RefusedError
from moorage.core.visibility import EVERYTHING, Visibility

# Takes a request and the namespace that it names, if any. Returns what the user may see, or raises RefusedError.
Authorize = Callable[[web.Request, str], Awaitable[Visibility]]


class NamespaceNeededError(RefusedError):
    """The user is authenticated, but must name a namespace before their rights can be checked."""


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def is_private(listening_on: Iterable[str]) -> bool:
    """Say whether only this machine's users can connect, so that authentication may be skipped.

    That is never so in a pod, where a port-forward or a sidecar brings others to the loopback address.
    """
    return "KUBERNETES_SERVICE_HOST" not in os.environ and all(map(is_loopback, listening_on))


def require_local_host(request: web.Request) -> None:
    """Guard against DNS rebinding, by which a web page points its own name at the loopback address."""
    with suppress(ValueError):
        if is_loopback(request.url.host or ""):
            return
    raise RefusedError(HTTPStatus.FORBIDDEN, "the Host header must name this machine's loopback, as localhost does")


async def open_to_this_machine(request: web.Request, namespace: str) -> Visibility:
    """The `Authorize` of a private server: every local user sees everything."""
    require_local_host(request)
    return EVERYTHING
