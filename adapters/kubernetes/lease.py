"""Leader election by a Lease. Clocks need not agree: each replica times the lease from when it last saw it change."""

import asyncio
import logging
import math
import secrets
import socket
import time
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

import msgspec

from moorage.adapters.kubernetes.client import FAILURES, ApiError, Client, describe
from moorage.adapters.kubernetes.fence import WriteFence
from moorage.core.model.quantity import timestamp
from moorage.core.ports import Election, Term

log = logging.getLogger(__name__)

# Fractions of the lease's duration. Writes stop a third before another may lead, to let those in flight land.
_WRITABLE_FOR, _RENEW_EVERY, _REQUEST_TIMEOUT = 2 / 3, 2 / 15, 1 / 3
_POLL_SECONDS = 0.4
_DRAIN_SECONDS = 5.0
# The annotation with the address at which the leader takes questions from standbys.
ADDRESS = "moorage.dev/api-address"

Manifest = dict[str, Any]


class Lease(Election):
    """The `Election` port. It keeps the `WriteFence` open for as long as this replica is sure to hold the lease.

    `address` is this replica's HOST:PORT, which each renewal publishes. `_known` is the Lease as last seen, and
    `_since` is when its spec was first seen so. `seconds_to_yield` says how long to leave a free lease to other
    replicas, if its last holder published an address at which they could copy its log. `_yielded_since` is the
    `_since` for which that was last logged.
    """

    def __init__(self, client: Client, fence: WriteFence, namespace: str, name: str, seconds: int) -> None:
        # A process that has been restarted is another holder, though its host is the same.
        self.identity = f"{socket.gethostname()}_{secrets.token_hex(4)}"
        self.address = ""
        self.seconds = seconds
        self.seconds_to_yield: Callable[[], float] = lambda: 0.0
        self._client = client
        self._fence = fence
        self._namespace = namespace
        self._name = name
        self._leases = f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases"
        self._known: Manifest | None = None
        self._since = self._yielded_since = 0.0
        self._last_error = ""

    @property
    def is_leader(self) -> bool:
        return self._fence.is_open

    @property
    def is_holder(self) -> bool:
        """Whether the Lease named this replica when it was last seen. That outlasts its right to write."""
        return self._known is not None and _holder(self._known) == self.identity

    @property
    def is_held_by_another(self) -> bool:
        return self._seconds_left() > 0

    def leaders_address(self) -> str:
        """Return the leader's HOST:PORT, or "" unless another replica holds the lease."""
        return _address(self._known) if self._known and self.is_held_by_another else ""

    async def won(self) -> Term:
        while True:
            try:
                found = await self._read()
                if self._seconds_until_ours() <= 0:
                    taken = await (self._take(found) if found else self._create())
                    return Term(taken["metadata"]["uid"], taken["spec"]["leaseTransitions"])
                if not self.is_held_by_another and self._yielded_since != self._since:
                    self._yielded_since = self._since
                    log.info("leaving the lease to a replica that has the log, if there is one")
            except FAILURES as failure:
                self._warn_once("cannot take the lease", failure)
            left = self._seconds_until_ours()
            await asyncio.sleep(left if 0 < left < _POLL_SECONDS else _POLL_SECONDS)

    async def lost(self) -> None:
        """Renew the lease until another holds it.

        A renewal carries the last one's resourceVersion, so even a late one proves that nobody has led in between.
        """
        must_reread = False
        while True:
            await asyncio.sleep(min(_RENEW_EVERY * self.seconds, _POLL_SECONDS if must_reread else math.inf))
            try:
                found = await self._read() if must_reread else self._known
                if found is None or _holder(found) != self.identity:
                    self._fence.abort()
                    return
                await self._renew("PUT", found, {})
                must_reread = False
            except FAILURES as failure:
                self._warn_once("cannot renew the lease", failure)
                must_reread = True

    async def stop_writing(self) -> None:
        await self._fence.close(_DRAIN_SECONDS)

    async def resign(self) -> None:
        self._fence.abort()
        try:
            if (found := await self._read()) and _holder(found) == self.identity:
                spec = found["spec"] | {"holderIdentity": "", "leaseDurationSeconds": 1}
                await self._request("PUT", f"{self._leases}/{self._name}", found | {"spec": spec})
        except FAILURES as failure:
            self._warn_once("cannot give up the lease", failure)

    def _seconds_left(self) -> float:
        """Return the seconds until the lease may be taken. A deleted one still counts: its holder may not know yet."""
        if self._known is None or _holder(self._known) in ("", self.identity):
            return 0.0
        return self._since + float(self._known["spec"].get("leaseDurationSeconds", self.seconds)) - time.monotonic()

    def _seconds_until_ours(self) -> float:
        """Return the seconds until this replica tries to take the lease."""
        if self._known is None or self.is_holder or not _address(self._known):
            return self._seconds_left()
        left = self._seconds_left() if _holder(self._known) else self._since - time.monotonic()
        return left + self.seconds_to_yield()

    async def _read(self) -> Manifest | None:
        try:
            found = await self._request("GET", f"{self._leases}/{self._name}")
        except ApiError as failure:
            if failure.status == HTTPStatus.NOT_FOUND:
                return None
            raise
        if self._known is None or found.get("spec") != self._known.get("spec"):
            self._since = time.monotonic()
        self._known = found
        return found

    async def _create(self) -> Manifest:
        metadata = {"name": self._name, "labels": {"app.kubernetes.io/name": "moorage"}}
        blank = {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata}
        try:
            return await self._renew("POST", blank, self._acquisition(0))
        except ApiError as failure:
            if failure.status == HTTPStatus.NOT_FOUND:
                await self._request("POST", "/api/v1/namespaces", {"metadata": {"name": self._namespace}})
            raise

    async def _take(self, found: Manifest) -> Manifest:
        return await self._renew("PUT", found, self._acquisition(found.get("spec", {}).get("leaseTransitions", 0) + 1))

    def _acquisition(self, transitions: int) -> Manifest:
        """Return the fields of the spec that make this replica the holder."""
        return {
            "holderIdentity": self.identity,
            "leaseDurationSeconds": self.seconds,
            "acquireTime": timestamp(time.time(), "microseconds"),
            "leaseTransitions": transitions,
        }

    async def _renew(self, method: str, lease: Manifest, changes: Manifest) -> Manifest:
        """Write the lease as renewed, and open the fence, counting from before the request was sent."""
        began = time.monotonic()
        spec = lease.get("spec", {}) | changes | {"renewTime": timestamp(time.time(), "microseconds")}
        path = self._leases if method == "POST" else f"{self._leases}/{self._name}"
        annotations = {key: value for key, value in lease["metadata"].get("annotations", {}).items() if key != ADDRESS}
        metadata = lease["metadata"] | {"annotations": annotations | ({ADDRESS: self.address} if self.address else {})}
        self._known = await self._request(method, path, lease | {"metadata": metadata, "spec": spec})
        self._fence.open_until(began + _WRITABLE_FOR * self.seconds)
        self._last_error = ""
        return self._known

    async def _request(self, method: str, path: str, body: Manifest | None = None) -> Manifest:
        async with asyncio.timeout(_REQUEST_TIMEOUT * self.seconds):
            return msgspec.json.decode(await self._client.request(method, path, body=body), type=Manifest)

    def _warn_once(self, what: str, failure: Exception) -> None:
        """Log each new error once, but never a conflict, which only means that another replica was quicker."""
        conflict = isinstance(failure, ApiError) and failure.status == HTTPStatus.CONFLICT
        if not conflict and self._last_error != (error := describe(failure)):
            self._last_error = error
            log.warning(what, extra={"lease": f"{self._namespace}/{self._name}", "error": error})


def _address(lease: Manifest) -> str:
    return str(lease["metadata"].get("annotations", {}).get(ADDRESS, ""))


def _holder(lease: Manifest) -> str:
    return str(lease.get("spec", {}).get("holderIdentity", ""))
