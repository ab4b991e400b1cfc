"""Who is asking, and what they may see."""

import ipaddress
import os
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from http import HTTPStatus

from aiohttp import web

from moorage.core.insight.questions import RefusedError
from moorage.core.visibility import EVERYTHING, Visibility

# It is given the namespace that the question names, if any. It raises RefusedError unless they may see that.
Gate = Callable[[web.Request, str], Awaitable[Visibility]]


class NamespaceNeededError(RefusedError):
    """The asker is known, but what they may see can be told only of a namespace that they name."""


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def is_private(listening_on: Iterable[str]) -> bool:
    """Only then may identity be skipped. In a pod, a port-forward or a sidecar brings others to the loopback."""
    return "KUBERNETES_SERVICE_HOST" not in os.environ and all(map(is_loopback, listening_on))


def require_local_host(request: web.Request) -> None:
    """A web page could otherwise reach us by pointing its own name at the loopback address."""
    with suppress(ValueError):
        if is_loopback(request.url.host or ""):
            return
    raise RefusedError(HTTPStatus.FORBIDDEN, "the Host header must name this machine's loopback, as localhost does")


async def open_to_this_machine(request: web.Request, namespace: str) -> Visibility:
    require_local_host(request)
    return EVERYTHING
