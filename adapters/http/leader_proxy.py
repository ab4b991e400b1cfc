"""Forwards questions from a standby to the leader, for when only the leader's log has the decisions."""

import logging
from collections.abc import Callable
from http import HTTPStatus

import aiohttp
import msgspec
from aiohttp import web

from moorage.adapters.http.api import LARGEST_BODY, Ask, with_status_errors
from moorage.adapters.http.tls import PEER_NAME, ApiTls
from moorage.adapters.kubernetes.client import Status, describe
from moorage.adapters.query_worker.client import PATIENCE_SECONDS
from moorage.core.insight.questions import Query, RefusedError
from moorage.core.visibility import Visibility

log = logging.getLogger(__name__)

# The API server proxies no such path, so users cannot reach it that way.
RELAY_PATH = "/moorage/relayed"

_TIMEOUT = aiohttp.ClientTimeout(total=PATIENCE_SECONDS + 2, sock_connect=2)


class _Forwarded(msgspec.Struct, frozen=True):
    """The body of a forwarded request: the question, and what its user may see."""

    question: Query
    # A replica of the last release calls it that.
    visibility: Visibility = msgspec.field(name="sight")


class LeaderProxy:
    """The standby's side. `leader` returns the leader's address, or "" if no other replica leads."""

    def __init__(self, session: aiohttp.ClientSession, api_tls: ApiTls, leader: Callable[[], str]) -> None:
        self._session = session
        self._api_tls = api_tls
        self._leader = leader
        self._unreachable = ""

    async def ask(self, question: Query, visibility: Visibility) -> bytes | None:
        """Return the leader's answer, or None if there is no leader to reach."""
        if not (address := self._leader()) or (tls := self._api_tls.to_leader()) is None:
            return None
        try:
            async with self._session.post(
                f"https://{address}{RELAY_PATH}",
                data=msgspec.json.encode(_Forwarded(question, visibility)),
                ssl=tls,
                server_hostname=PEER_NAME,
                timeout=_TIMEOUT,
                allow_redirects=False,
            ) as response:
                body = await response.read()
            # A 401 means that the leader refuses this replica, and is not the user's error.
            if response.status == HTTPStatus.UNAUTHORIZED:
                response.raise_for_status()
            refusal = None if response.status == HTTPStatus.OK else msgspec.json.decode(body, type=Status)
        except (aiohttp.ClientError, OSError, msgspec.DecodeError) as failure:
            if self._unreachable != address:
                self._unreachable = address
                facts = {"leader": address, "error": describe(failure)}
                log.warning("cannot reach the leader; answering from this replica's log", extra=facts)
            return None
        self._unreachable = ""
        log.debug("question relayed", extra={"leader": address, "status": response.status})
        if refusal:
            raise RefusedError(response.status, refusal.message)
        return body


def add_leader_route(app: web.Application, ask_here: Ask, api_tls: ApiTls) -> None:
    """Add the leader's route. The standby has authorized the user, so the visibility that it sends is trusted."""

    async def answer(request: web.Request) -> web.StreamResponse:
        api_tls.require_peer(request)
        try:
            body = await request.clone(client_max_size=2 * LARGEST_BODY).read()
            forwarded = msgspec.json.decode(body, type=_Forwarded)
        except msgspec.DecodeError as error:
            raise RefusedError(HTTPStatus.BAD_REQUEST, f"the leader cannot read this question: {error}") from None
        answer = await ask_here(forwarded.question, forwarded.visibility)
        return web.Response(body=answer, content_type="application/json")

    app.router.add_post(RELAY_PATH, with_status_errors(answer))
