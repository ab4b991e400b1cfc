"""`moorage dashboard`: the page on this machine, with its questions sent on through the API server."""

import asyncio
import secrets
import signal
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

import click
import msgspec
from aiohttp import web
from msgspec.structs import replace

from moorage.adapters.cli.browser import open_browser, url_of
from moorage.adapters.cli.query.client import Client, connect
from moorage.adapters.http.access import is_loopback, open_to_this_machine
from moorage.adapters.http.api import add_api
from moorage.adapters.http.page import add_page
from moorage.adapters.listening import listening
from moorage.adapters.remote.errors import RemoteError
from moorage.core.insight.answers import Overview
from moorage.core.insight.questions import AskOverview, Query, RefusedError
from moorage.core.visibility import Visibility


def dashboard(options: Mapping[str, Any]) -> None:
    if not is_loopback(options["listen"][0]):
        raise click.UsageError("--listen must be a loopback address, since whoever reaches it asks as you")
    with connect(options) as client:
        # A refusal is clearer here than on the page.
        client.ask(AskOverview(namespace=options["namespace"] or ""), Overview)
        # Others who are logged in to this machine can reach its loopback too.
        secret, app = f"/{secrets.token_urlsafe(12)}/", web.Application()
        app.add_subapp(secret, _application(client, options["namespace"] or ""))
        asyncio.run(_serve(app, options, secret))


async def _serve(app: web.Application, options: Mapping[str, Any], path: str) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with listening(app, *options["listen"]) as address:
        click.echo(f"The dashboard is at {(url := url_of(address) + path)}")
        click.echo("Ctrl-C stops it.", err=True)
        if not options["no_browser"]:
            open_browser(url)
        await stop.wait()


def _application(client: Client, namespace: str) -> web.Application:
    async def ask(question: Query, visibility: Visibility) -> bytes:
        try:
            found = await asyncio.to_thread(client.send, replace(question, namespace=question.namespace or namespace))
        except RemoteError as error:
            # A 401 would make the page ask for a token, which is not what is sent.
            status = HTTPStatus.FORBIDDEN if error.status == HTTPStatus.UNAUTHORIZED else error.status
            status = status if status in list(HTTPStatus) else HTTPStatus.SERVICE_UNAVAILABLE
            raise RefusedError(status, str(error)) from None
        if found.get("kind") == "Status":
            raise RefusedError(HTTPStatus.ACCEPTED, str(found.get("message")))
        return msgspec.json.encode(found)

    app = web.Application()
    add_api(app, ask, open_to_this_machine)
    add_page(app)
    return app
