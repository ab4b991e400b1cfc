"""`/healthz`, `/readyz` and `/metrics`."""

from collections.abc import Awaitable, Callable, Sequence
from http import HTTPStatus

from aiohttp import web

_PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"


def add_health(
    app: web.Application,
    unsynced_kinds: Callable[[], Sequence[str]],
    webhook_is_ready: Callable[[], bool] | None,
    log_copy_is_ready: Callable[[], bool] | None,
    scrape: Callable[[], Awaitable[bytes]],
) -> None:
    """Add the probes and the metrics to an application.

    `webhook_is_ready` is None without `--webhook`, and `log_copy_is_ready` where standbys do not copy the log.
    """

    async def healthz(request: web.Request) -> web.Response:
        """Any answer shows that the event loop runs. Losing the API server is no reason for a restart."""
        return web.Response(text="ok\n")

    async def readyz(request: web.Request) -> web.Response:
        if unsynced := unsynced_kinds():
            return web.Response(status=HTTPStatus.SERVICE_UNAVAILABLE, text=f"not in sync: {', '.join(unsynced)}\n")
        if log_copy_is_ready and not log_copy_is_ready():
            return web.Response(status=HTTPStatus.SERVICE_UNAVAILABLE, text="the leader's log is not copied yet\n")
        return await webhook_readyz(request)

    async def webhook_readyz(request: web.Request) -> web.Response:
        """For the webhook's Service. It cannot wait for the watches, since a list may itself need a conversion."""
        if webhook_is_ready and not webhook_is_ready():
            return web.Response(status=HTTPStatus.SERVICE_UNAVAILABLE, text="the webhook has no certificate yet\n")
        return web.Response(text="ok\n")

    async def metrics(request: web.Request) -> web.Response:
        return web.Response(body=await scrape(), headers={"Content-Type": _PROMETHEUS_TEXT})

    app.add_routes([web.get("/healthz", healthz), web.get("/readyz", readyz), web.get("/metrics", metrics)])
    if webhook_is_ready:
        app.router.add_get("/readyz/webhook", webhook_readyz)
