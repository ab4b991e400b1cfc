"""The dashboard's files. They hold no data, so anybody may have them."""

from importlib.resources import files
from pathlib import PurePath

from aiohttp import web

from moorage.adapters.http.api import Handler

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


def add_page(app: web.Application) -> None:
    for file in files(__package__).joinpath("assets").iterdir():
        if content_type := _TYPES.get(PurePath(file.name).suffix):
            path = "/" if file.name == "index.html" else f"/assets/{file.name}"
            app.router.add_get(path, _sending(file.read_bytes(), content_type))


def _sending(body: bytes, content_type: str) -> Handler:
    async def send(request: web.Request) -> web.Response:
        return web.Response(body=body, content_type=content_type, charset="utf-8", headers=_HEADERS)

    return send
