"""Runs an aiohttp application."""

import logging
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError

from moorage.core.errors import MoorageError


@asynccontextmanager
async def listening(
    app: web.Application, host: str, port: int, tls: ssl.SSLContext | None = None
) -> AsyncIterator[dict[str, Any]]:
    """Serve the application, and yield the host and port that were bound."""
    logging.getLogger("aiohttp.server").addFilter(_redact_request)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host or None, port, ssl_context=tls).start()
        except OSError as error:
            raise MoorageError(f"cannot listen on {host}:{port}: {error.strerror}") from error
        yield {"host": runner.addresses[0][0], "port": runner.addresses[0][1]}
    finally:
        await runner.cleanup()


def _redact_request(record: logging.LogRecord) -> bool:
    """Drop a parse error's traceback from the log: aiohttp quotes the line, which may hold a token."""
    if record.exc_info and isinstance(error := record.exc_info[1], HttpProcessingError):
        record.exc_info, record.error = None, type(error).__name__
    return True
