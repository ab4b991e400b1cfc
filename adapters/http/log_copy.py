"""Keeps each standby's SQLite log a copy of the leader's, so that history outlasts a failover and a rollout.

A standby asks the leader's `--api` for what follows its own last record. If nothing does, the leader holds the request
until it has written more. Only replicas may ask, since the log has every tenant's data.
"""

import asyncio
import logging
import math
import time
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from pathlib import Path

import aiohttp
import msgspec
from aiohttp import web

from moorage.adapters.http.api import with_status_errors
from moorage.adapters.http.tls import PEER_NAME, ApiTls
from moorage.adapters.kubernetes.client import Backoff, describe
from moorage.adapters.kubernetes.lease import Lease
from moorage.adapters.stores.sqlite import FORMAT_VERSION
from moorage.adapters.stores.sqlite_copy import CopyableStore, Excerpt, Position
from moorage.core.control.log_writer import LogWriter
from moorage.core.errors import MoorageError
from moorage.core.insight.questions import RefusedError
from moorage.core.ports import LogCopier, Term, UnreadableLogError

log = logging.getLogger(__name__)

# The API server proxies no such path, so users cannot reach it that way.
LOG_PATH = "/moorage/log"

_HOLD_SECONDS = 5.0
_TIMEOUT = aiohttp.ClientTimeout(sock_connect=2, sock_read=_HOLD_SECONDS + 10)
# TLS encrypts on the event loop, and a snapshot may have many MiB.
_CHUNK_BYTES = 2**18
# A standby that has caught up asks no more often than this, so that a busy leader sends many records at once.
_PAUSE_SECONDS = 0.1
_LOOK_FOR_LEADER_SECONDS = 0.25
# How long readiness waits for a copy that makes no progress, and for one that never catches up.
_STALLED_SECONDS, _LONGEST_COPY_SECONDS = 30.0, 300.0
# How long a replica without the copy leaves a free lease to the others. They look at it several times meanwhile.
_YIELD_SECONDS = 2.0
_HANDOVER_SECONDS = 1.0


class LogServer:
    """The leader's side.

    `_copied` has, for the connection of each standby that has caught up, the count of `LogWriter.writes` that it is
    known to have stored, or -1.
    """

    def __init__(self, data_dir: Path, log_writer: LogWriter, lease: Lease, api_tls: ApiTls) -> None:
        self._data_dir = data_dir
        self._log_writer = log_writer
        self._lease = lease
        self._api_tls = api_tls
        self._copied: dict[asyncio.Transport, int] = {}

    def add_route(self, app: web.Application) -> None:
        app.router.add_post(LOG_PATH, with_status_errors(self._serve))

    def standbys_have_all(self) -> bool:
        """Say whether each connected standby that has ever caught up has stored all that is written."""
        return all(writes == self._log_writer.writes for each, writes in self._copied.items() if not each.is_closing())

    async def _serve(self, request: web.Request) -> web.StreamResponse:
        self._api_tls.require_peer(request)
        try:
            position = msgspec.msgpack.decode(await request.read(), type=Position)
        except msgspec.DecodeError as error:
            raise RefusedError(HTTPStatus.BAD_REQUEST, f"the leader cannot read this position: {error}") from None
        writes = self._log_writer.writes
        excerpt = await self._excerpt(position)
        if not excerpt.rows and excerpt.after == position.last:
            self._note_copied(request.transport, writes)
            if request.query.get("wait") and await self._log_writer.writes_again(writes, _HOLD_SECONDS):
                excerpt = await self._excerpt(position)
        elif not excerpt.more:
            self._note_copied(request.transport, -1)
        body, response = memoryview(msgspec.msgpack.encode(excerpt)), web.StreamResponse()
        with suppress(ConnectionError):
            await response.prepare(request)
            for start in range(0, len(body), _CHUNK_BYTES):
                await response.write(body[start : start + _CHUNK_BYTES])
                await asyncio.sleep(0)
        return response

    async def _excerpt(self, position: Position) -> Excerpt:
        def read() -> Excerpt:
            with CopyableStore.for_reading(self._data_dir) as store:
                return store.excerpt(position)

        # The asker may have an old address, and would set its history aside to match a log that is not the leader's.
        if not self._lease.is_holder:
            raise RefusedError(HTTPStatus.SERVICE_UNAVAILABLE, "this replica does not lead")
        try:
            return await asyncio.to_thread(read)
        except MoorageError as error:
            raise RefusedError(HTTPStatus.SERVICE_UNAVAILABLE, str(error)) from None

    def _note_copied(self, connection: asyncio.Transport | None, writes: int) -> None:
        self._copied = {each: had for each, had in self._copied.items() if not each.is_closing()}
        if connection:
            self._copied[connection] = writes


class _NoCopyError(Exception):
    """The leader's log cannot be copied, and waiting will not change that."""


class LeaderLogCopier(LogCopier):
    """The standby's side, and the `LogCopier` port.

    - `_settled`: it has had the copy, or has stopped waiting for it. That stays so.
    - `_progress_at` and `_caught_up_at`: when an excerpt last came, and when one last reached the log's end.
    - `_no_copy`: why the latest leader's log is not to be had, if it is not.
    - `_following`: the leader with which it has caught up, so that its requests may wait for new records.
    """

    def __init__(
        self, store: CopyableStore, log_writer: LogWriter, lease: Lease, api_tls: ApiTls, server: LogServer
    ) -> None:
        self._store = store
        self._log_writer = log_writer
        self._lease = lease
        self._api_tls = api_tls
        self._server = server
        self._settled = self._was_unreadable = False
        self._began = self._progress_at = time.monotonic()
        self._caught_up_at = -math.inf
        self._no_copy = self._following = self._last_error = ""

    def is_ready(self) -> bool:
        now = time.monotonic()
        self._settled |= self._lease.is_holder
        if not self._settled and now > min(self._progress_at + _STALLED_SECONDS, self._began + _LONGEST_COPY_SECONDS):
            log.warning("ready without a copy of the leader's log", extra={"error": self._last_error})
            self._settled = True
        return self._settled

    def seconds_to_yield(self) -> float:
        """Say how long to leave a free lease to the other replicas, which may have history that this one lacks."""
        is_recent = time.monotonic() < self._caught_up_at + self._lease.seconds + _STALLED_SECONDS
        return 0.0 if is_recent or self._no_copy else _YIELD_SECONDS

    async def hand_over(self) -> None:
        deadline = time.monotonic() + _HANDOVER_SECONDS
        while not self._server.standbys_have_all():
            if time.monotonic() > deadline:
                log.warning("a standby lacks the log's last records")
                return
            await asyncio.sleep(_PAUSE_SECONDS / 10)

    async def run(self) -> None:
        async with aiohttp.ClientSession(timeout=_TIMEOUT) as session, asyncio.TaskGroup() as tasks:
            address, copying = "", None
            while True:
                if self._api_tls.is_unregistered():
                    self._do_without("there is no APIService, by which the replicas would know each other")
                elif self._lease.is_held_by_another and not self._lease.leaders_address():
                    self._do_without("the leader has no --api")
                # Between two leaders it stays with the former, which may still be sending its last records.
                if (latest := self._lease.leaders_address() or address) != address:
                    if copying:
                        copying.cancel()
                    address, copying = latest, tasks.create_task(self._copy_from(session, latest))
                await asyncio.sleep(_LOOK_FOR_LEADER_SECONDS)

    async def _copy_from(self, session: aiohttp.ClientSession, address: str) -> None:
        backoff, self._following = Backoff(longest=2.0), ""
        while True:
            try:
                await self._copy_next(session, address)
            except _NoCopyError as why:
                self._do_without(str(why))
                # Another release may come to listen at that address.
                await asyncio.sleep(_HOLD_SECONDS)
            except Exception as failure:  # noqa: BLE001 - whatever spoils the copy, the replica must still stand by
                self._note_failure(address, failure)
                await backoff.wait()
            else:
                backoff.reset()

    async def _copy_next(self, session: aiohttp.ClientSession, address: str) -> None:
        """Fetch one excerpt and store it or, if this log has records that the leader's lacks, set those aside."""
        writer, store = self._log_writer, self._store
        try:
            position = await writer.call_store(store.position)
            excerpt = await self._fetch(session, address, position)
            self._progress_at, self._no_copy, self._last_error = time.monotonic(), "", ""
            if excerpt.after < position.last:
                writer.copy_is_behind, self._following = True, ""
                await writer.set_aside(partial(store.set_aside_after, excerpt.after), "the leader's log lacks it")
                return
            writer.copy_is_behind = excerpt.more
            if excerpt.rows:
                await writer.call_store(partial(store.add, excerpt))
        except UnreadableLogError as error:
            # Only once, or a disk that spoils each new copy would be filled with them.
            if not self._was_unreadable:
                await writer.set_aside(partial(store.set_aside, Term()), str(error))
                self._was_unreadable = True
            raise
        if not excerpt.more:
            self._settled, self._caught_up_at = True, time.monotonic()
            if self._following != address:
                self._following = address
                log.info("the leader's log is copied", extra={"leader": address})
            await asyncio.sleep(_PAUSE_SECONDS)

    async def _fetch(self, session: aiohttp.ClientSession, address: str, position: Position) -> Excerpt:
        if (tls := self._api_tls.to_leader()) is None:
            raise ConnectionError("this replica has no certificate yet")
        async with session.post(
            f"https://{address}{LOG_PATH}",
            params={"wait": "true"} if self._following else {},
            data=msgspec.msgpack.encode(position),
            ssl=tls,
            server_hostname=PEER_NAME,
            allow_redirects=False,
        ) as response:
            if response.status == HTTPStatus.NOT_FOUND:
                raise _NoCopyError("the leader is of an older release, or keeps its log in PostgreSQL")
            response.raise_for_status()
            excerpt = msgspec.msgpack.decode(await response.read(), type=Excerpt)
        if excerpt.version > FORMAT_VERSION:
            raise _NoCopyError(f"the leader's log has the newer format version {excerpt.version}")
        return excerpt

    def _do_without(self, why: str) -> None:
        if self._no_copy != why:
            log.warning("the leader's log is not to be had", extra={"detail": why})
        self._no_copy, self._settled = why, True

    def _note_failure(self, address: str, failure: Exception) -> None:
        """Log each new error once, unless it is brief, as while the leader changes or learns of a new certificate."""
        self._following = ""
        if time.monotonic() > self._progress_at + 2 * _HOLD_SECONDS and self._last_error != describe(failure):
            self._last_error = describe(failure)
            log.warning("cannot copy the leader's log", extra={"leader": address, "error": self._last_error})
