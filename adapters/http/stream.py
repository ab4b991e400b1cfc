"""`events?watch=true`, as server-sent events. Each message is one answer of `events`, and its id is the cursor."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from http import HTTPStatus

import msgspec
from aiohttp import web
from msgspec.structs import replace

from moorage.adapters.http.access import Gate
from moorage.core.insight.questions import AnyQuestion, AskEvents, RefusedError
from moorage.core.visibility import EVERYTHING, Visibility

# Gives the answer as JSON, or raises RefusedError.
Ask = Callable[[AnyQuestion, Visibility], Awaitable[bytes]]

# In all, and of one tenant.
MOST_STREAMS, MOST_OF_ONE = 100, 25
_POLL_SECONDS = 1.0
_PASSING = (HTTPStatus.ACCEPTED, HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)


class _Progress(msgspec.Struct):
    cursor: str
    more: bool


class Streams:
    def __init__(self, ask: Ask, gate: Gate) -> None:
        self._ask = ask
        self._gate = gate
        self._open: Counter[Visibility] = Counter()
        self._closing = asyncio.Event()

    async def close(self, app: web.Application) -> None:
        self._closing.set()

    async def serve(self, request: web.Request, question: AskEvents, visibility: Visibility) -> web.StreamResponse:
        if self._open.total() >= MOST_STREAMS or (visibility != EVERYTHING and self._open[visibility] >= MOST_OF_ONE):
            raise RefusedError(HTTPStatus.TOO_MANY_REQUESTS, "too many streams are open")
        self._open[visibility] += 1
        try:
            # Before the headers, so that a cursor that is too old gets its status.
            first = await self._ask(question, visibility)
            response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-store"})
            with suppress(ConnectionError, RefusedError):
                await response.prepare(request)
                await self._follow(request, response, question, first)
            return response
        finally:
            self._open -= Counter([visibility])

    async def _follow(
        self, request: web.Request, response: web.StreamResponse, asked: AskEvents, answer: bytes
    ) -> None:
        told = None
        while not self._closing.is_set():
            progress = msgspec.json.decode(answer, type=_Progress)
            # A comment finds out whether anybody still listens.
            news = b"id: %s\ndata: %s\n\n" % (progress.cursor.encode(), answer)
            await response.write(b":\n\n" if progress.cursor == told else news)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._closing.wait(), _POLL_SECONDS / 10 if progress.more else _POLL_SECONDS)
            told = progress.cursor
            try:
                # Rights can be taken away while it lasts.
                answer = await self._ask(replace(asked, after=told), await self._gate(request, asked.namespace))
            except RefusedError as error:
                if error.status not in _PASSING:
                    raise
