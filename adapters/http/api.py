"""The API's routes. Each turns a request into a question, and sends the answer as it comes."""

from collections.abc import Awaitable, Callable
from functools import partial
from http import HTTPStatus
from typing import Any, get_args

import msgspec
from aiohttp import web

from moorage.adapters.http.access import Gate, NamespaceNeededError
from moorage.adapters.http.stream import Ask, Streams
from moorage.core.errors import FieldError
from moorage.core.insight.questions import PREFIX, AnyQuestion, AskEvents, AskWhatIf, RefusedError

LARGEST_BODY = 3 * 2**20

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
_WORTH_RETRYING = (HTTPStatus.ACCEPTED, HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)


def add_api(app: web.Application, ask: Ask, gate: Gate) -> None:
    streams = Streams(ask, gate)

    async def answer(kind: type[AnyQuestion], request: web.Request) -> web.StreamResponse:
        # Nothing is read for a stranger.
        try:
            visibility = await gate(request, request.query.get("namespace", ""))
        except NamespaceNeededError:
            # A what-if names it in its body.
            if kind is not AskWhatIf:
                raise
        question = await _question(kind, request)
        if isinstance(question, AskWhatIf):
            visibility = await gate(request, question.namespace)
        elif isinstance(question, AskEvents) and request.query.get("watch") == "true":
            return await streams.serve(request, question, visibility)
        return web.Response(body=await ask(question, visibility), content_type="application/json", headers=_HEADERS)

    async def unknown(request: web.Request) -> web.StreamResponse:
        known = ", ".join(kind.resource for kind in get_args(AnyQuestion) if kind is not AskWhatIf)
        raise RefusedError(HTTPStatus.NOT_FOUND, f"this API has GET for {known}, and POST for {AskWhatIf.resource}")

    for kind in get_args(AnyQuestion):
        method = "POST" if kind is AskWhatIf else "GET"
        app.router.add_route(method, f"{PREFIX}/{kind.resource}", refusing(partial(answer, kind)))
    app.router.add_route("*", f"{PREFIX}/{{rest:.+}}", refusing(unknown))
    app.on_shutdown.append(streams.close)


def refusing(handler: Handler) -> Handler:
    """Send a RefusedError as Kubernetes sends a failure."""

    async def handle(request: web.Request) -> web.StreamResponse:
        try:
            return await handler(request)
        except RefusedError as error:
            reason = error.status.phrase.replace(" ", "")
            status = {"kind": "Status", "apiVersion": "v1", "status": "Failure", "reason": reason}
            return web.Response(
                status=error.status,
                body=msgspec.json.encode(status | {"code": error.status.value, "message": str(error)}),
                content_type="application/json",
                headers=_HEADERS | ({"Retry-After": "1"} if error.status in _WORTH_RETRYING else {}),
            )

    return handle


async def _question(kind: type[AnyQuestion], request: web.Request) -> AnyQuestion:
    # Kubernetes clients add `timeout`.
    fields: Any = {key: value for key, value in request.query.items() if key not in ("watch", "timeout")}
    if kind is AskEvents and (resumed := request.headers.get("Last-Event-ID")):
        fields["after"] = resumed
    try:
        if kind is AskWhatIf:
            question: AnyQuestion = msgspec.json.decode(await _body(request), type=kind)
        else:
            question = msgspec.convert(fields, kind, strict=False)
        # It can hold a number, a time or a text that cannot be passed on.
        msgspec.msgpack.decode(msgspec.msgpack.encode(question), type=kind)
    except msgspec.DecodeError as error:
        raise RefusedError(HTTPStatus.BAD_REQUEST, str(FieldError.of(error, kind))) from None
    except (ValueError, OverflowError, RecursionError, web.RequestPayloadError) as error:
        raise RefusedError(HTTPStatus.BAD_REQUEST, f"the request cannot be read: {str(error)!a}") from None
    return question


async def _body(request: web.Request) -> bytes:
    # A form on another site can send no such type.
    if request.content_type != "application/json":
        raise RefusedError(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, "the Content-Type must be application/json")
    too_large = RefusedError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"a request may have {LARGEST_BODY // 2**20} MiB")
    if (request.content_length or 0) > LARGEST_BODY:
        raise too_large
    try:
        return await request.clone(client_max_size=LARGEST_BODY).read()
    except web.HTTPRequestEntityTooLarge:
        raise too_large from None
