"""`/healthz` and `/readyz`."""

import logging
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from http import HTTPStatus

from aiohttp import web

from moorage.core.errors import MoorageError

log = logging.getLogger(__name__)


@asynccontextmanager
async def serving_health(host: str, port: int, lagging_kinds: Callable[[], Sequence[str]]) -> AsyncIterator[None]:
    async def healthz(request: web.Request) -> web.Response:
        """An answer shows that the loop turns. Losing the API server is no reason to be restarted."""
        return web.Response(text="ok\n")

    async def readyz(request: web.Request) -> web.Response:
        if lagging := lagging_kinds():
            return web.Response(status=HTTPStatus.SERVICE_UNAVAILABLE, text=f"not in sync: {', '.join(lagging)}\n")
        return web.Response(text="ok\n")

    app = web.Application()
    app.add_routes([web.get("/healthz", healthz), web.get("/readyz", readyz)])
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host or None, port).start()
        except OSError as error:
            raise MoorageError(f"cannot listen on {host}:{port}: {error.strerror}") from error
        log.info("listening", extra={"host": runner.addresses[0][0], "port": runner.addresses[0][1]})
        yield
    finally:
        await runner.cleanup()
