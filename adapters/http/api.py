"""The routes of the read-only API. Each turns a request into a question, and sends the answer's JSON unchanged."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from typing import Any, get_args

import msgspec
from aiohttp import web
from msgspec.structs import replace

from moorage.adapters.http.access import Authorize, NamespaceNeededError
from moorage.core.errors import FieldError
from moorage.core.insight.questions import PREFIX, AnyQuestion, AskEvents, AskWhatIf, Query, RefusedError
from moorage.core.visibility import EVERYTHING, Visibility

# Returns the answer as JSON, or raises RefusedError.
Ask = Callable[[Query, Visibility], Awaitable[bytes]]

MAX_STREAMS, MAX_STREAMS_PER_TENANT = 100, 25
_POLL_SECONDS = 1.0
_WORTH_RETRYING = (HTTPStatus.ACCEPTED, HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)


class _Cursor(msgspec.Struct):
    """The fields of an `events` answer that say where to go on."""

    cursor: str
    more: bool


class EventStreams:
    """Serves `events?watch=true` as server-sent events. Each message is one answer, and its id is the cursor."""

    def __init__(self, ask: Ask, authorize: Authorize) -> None:
        self._ask = ask
        self._authorize = authorize
        self._open: Counter[Visibility] = Counter()
        self._closing = asyncio.Event()

    async def close(self, app: web.Application) -> None:
        self._closing.set()

    async def serve(self, request: web.Request, question: AskEvents, visibility: Visibility) -> web.StreamResponse:
        tenant_is_at_limit = visibility != EVERYTHING and self._open[visibility] >= MAX_STREAMS_PER_TENANT
        if self._open.total() >= MAX_STREAMS or tenant_is_at_limit:
            raise RefusedError(HTTPStatus.TOO_MANY_REQUESTS, "too many streams are open")
        self._open[visibility] += 1
        try:
            # Before the headers, so that a cursor that is too old gets its status.
            first = await self._ask(question, visibility)
            response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-store"})
            with suppress(ConnectionError, RefusedError):
                await response.prepare(request)
                await self._poll(request, response, question, first)
            return response
        finally:
            self._open -= Counter([visibility])

    async def _poll(self, request: web.Request, response: web.StreamResponse, asked: AskEvents, answer: bytes) -> None:
        last_cursor = None
        while not self._closing.is_set():
            position = msgspec.json.decode(answer, type=_Cursor)
            # With nothing new, send an SSE comment, which fails if the client has gone.
            message = b"id: %s\ndata: %s\n\n" % (position.cursor.encode(), answer)
            await response.write(b":\n\n" if position.cursor == last_cursor else message)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._closing.wait(), _POLL_SECONDS / 10 if position.more else _POLL_SECONDS)
            last_cursor = position.cursor
            try:
                # Authorize each poll, since rights can be revoked while the stream lasts.
                visibility = await self._authorize(request, asked.namespace)
                answer = await self._ask(replace(asked, after=last_cursor), visibility)
            except RefusedError as error:
                if error.status not in _WORTH_RETRYING:
                    raise


LARGEST_BODY = 3 * 2**20

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}


def add_api(app: web.Application, ask: Ask, authorize: Authorize) -> None:
    """Add a route for each kind of question."""
    streams = EventStreams(ask, authorize)

    async def answer(kind: type[AnyQuestion], request: web.Request) -> web.StreamResponse:
        # Authorize first, so that no body is read for an unauthenticated user.
        try:
            visibility = await authorize(request, request.query.get("namespace", ""))
        except NamespaceNeededError:
            # A what-if names it in its body.
            if kind is not AskWhatIf:
                raise
        question = await _parse_question(kind, request)
        if isinstance(question, AskWhatIf):
            visibility = await authorize(request, question.namespace)
        elif isinstance(question, AskEvents) and request.query.get("watch") == "true":
            return await streams.serve(request, question, visibility)
        return web.Response(body=await ask(question, visibility), content_type="application/json", headers=_HEADERS)

    async def unknown(request: web.Request) -> web.StreamResponse:
        known = ", ".join(kind.resource for kind in get_args(AnyQuestion) if kind is not AskWhatIf)
        raise RefusedError(HTTPStatus.NOT_FOUND, f"this API has GET for {known}, and POST for {AskWhatIf.resource}")

    for kind in get_args(AnyQuestion):
        method = "POST" if kind is AskWhatIf else "GET"
        app.router.add_route(method, f"{PREFIX}/{kind.resource}", with_status_errors(partial(answer, kind)))
    app.router.add_route("*", f"{PREFIX}/{{rest:.+}}", with_status_errors(unknown))
    app.on_shutdown.append(streams.close)


def with_status_errors(handler: Handler) -> Handler:
    """Wrap a handler so that it sends a RefusedError as a Kubernetes Status."""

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


async def _parse_question(kind: type[AnyQuestion], request: web.Request) -> AnyQuestion:
    """Parse and validate the question in the query string or, for a what-if, in the body."""
    # Kubernetes clients add `timeout`.
    fields: Any = {key: value for key, value in request.query.items() if key not in ("watch", "timeout")}
    if kind is AskEvents and (resumed := request.headers.get("Last-Event-ID")):
        fields["after"] = resumed
    try:
        if kind is AskWhatIf:
            question: AnyQuestion = msgspec.json.decode(await _read_body(request), type=kind)
        else:
            question = msgspec.convert(fields, kind, strict=False)
        # Refuse a number, a time or a text that could not be sent to the worker process.
        msgspec.msgpack.decode(msgspec.msgpack.encode(question), type=kind)
    except msgspec.DecodeError as error:
        raise RefusedError(HTTPStatus.BAD_REQUEST, str(FieldError.of(error, kind))) from None
    except (ValueError, OverflowError, RecursionError, web.RequestPayloadError) as error:
        raise RefusedError(HTTPStatus.BAD_REQUEST, f"the request cannot be read: {str(error)!a}") from None
    return question


async def _read_body(request: web.Request) -> bytes:
    # This stops cross-site forms, which cannot send this type.
    if request.content_type != "application/json":
        raise RefusedError(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, "the Content-Type must be application/json")
    too_large = RefusedError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"a request may have {LARGEST_BODY // 2**20} MiB")
    if (request.content_length or 0) > LARGEST_BODY:
        raise too_large
    try:
        return await request.clone(client_max_size=LARGEST_BODY).read()
    except web.HTTPRequestEntityTooLarge:
        raise too_large from None
