"""Passes questions from a standby to the leader, where only the leader's log has the decisions."""

import logging
from collections.abc import Callable
from http import HTTPStatus

import aiohttp
import msgspec
from aiohttp import web

from moorage.adapters.http.api import LARGEST_BODY, Ask, refusing
from moorage.adapters.http.tls import PEER_NAME, ApiTls
from moorage.adapters.kubernetes.client import Status, describe
from moorage.adapters.query_worker.client import PATIENCE_SECONDS
from moorage.core.insight.questions import AnyQuestion, RefusedError
from moorage.core.visibility import Visibility

log = logging.getLogger(__name__)

# The API server passes on no such path.
RELAY_PATH = "/moorage/relayed"

_TIMEOUT = aiohttp.ClientTimeout(total=PATIENCE_SECONDS + 2, sock_connect=2)


class _Relayed(msgspec.Struct, frozen=True):
    question: AnyQuestion
    # A replica of the last release calls it that.
    visibility: Visibility = msgspec.field(name="sight")


class LeaderProxy:
    def __init__(self, session: aiohttp.ClientSession, handshakes: ApiTls, leader: Callable[[], str]) -> None:
        self._session = session
        self._handshakes = handshakes
        self._leader = leader
        self._complaint = ""

    async def ask(self, question: AnyQuestion, visibility: Visibility) -> bytes | None:
        """Return None if there is no leader to reach."""
        if not (address := self._leader()) or (tls := self._handshakes.to_leader()) is None:
            return None
        try:
            async with self._session.post(
                f"https://{address}{RELAY_PATH}",
                data=msgspec.json.encode(_Relayed(question, visibility)),
                ssl=tls,
                server_hostname=PEER_NAME,
                timeout=_TIMEOUT,
                allow_redirects=False,
            ) as response:
                body = await response.read()
            # That one is about this replica, and not about the asker.
            if response.status == HTTPStatus.UNAUTHORIZED:
                response.raise_for_status()
            refusal = None if response.status == HTTPStatus.OK else msgspec.json.decode(body, type=Status)
        except (aiohttp.ClientError, OSError, msgspec.DecodeError) as failure:
            if self._complaint != address:
                self._complaint = address
                facts = {"leader": address, "error": describe(failure)}
                log.warning("cannot reach the leader; answering from this replica's log", extra=facts)
            return None
        self._complaint = ""
        log.debug("question relayed", extra={"leader": address, "status": response.status})
        if refusal:
            raise RefusedError(response.status, refusal.message)
        return body


def add_relayed(app: web.Application, ask_here: Ask, handshakes: ApiTls) -> None:
    """The peer has checked the asker, so its word for their sight is taken."""

    async def answer(request: web.Request) -> web.StreamResponse:
        handshakes.require_peer(request)
        try:
            relayed = msgspec.json.decode(await request.clone(client_max_size=2 * LARGEST_BODY).read(), type=_Relayed)
        except msgspec.DecodeError as error:
            raise RefusedError(HTTPStatus.BAD_REQUEST, f"the leader cannot read this question: {error}") from None
        return web.Response(body=await ask_here(relayed.question, relayed.visibility), content_type="application/json")

    app.router.add_post(RELAY_PATH, refusing(answer))
