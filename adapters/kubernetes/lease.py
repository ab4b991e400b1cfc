"""Election by a Lease. Clocks need not agree: each replica times a lease from when it last saw that change."""

import asyncio
import logging
import math
import secrets
import socket
import time
from http import HTTPStatus
from typing import Any

import msgspec

from moorage.adapters.kubernetes.client import FAILURES, ApiError, Client, describe
from moorage.adapters.kubernetes.fence import WriteFence
from moorage.core.model.quantity import timestamp
from moorage.core.ports import Election, Term

log = logging.getLogger(__name__)

# As parts of the duration. Writing stops a third of it before another may start, for what is still on its way.
_WRITABLE, _RENEWAL, _ANSWER = 2 / 3, 2 / 15, 1 / 3
_LOOK_SECONDS = 0.4
_PARTING_SECONDS = 5.0
# Where its holder takes the questions of the others.
ADDRESS = "moorage.dev/api-address"

Manifest = dict[str, Any]


class Lease(Election):
    def __init__(self, client: Client, fence: WriteFence, namespace: str, name: str, seconds: int) -> None:
        # A process that has been restarted is another holder, though its host is the same.
        self.identity = f"{socket.gethostname()}_{secrets.token_hex(4)}"
        # As HOST:PORT. Each renewal publishes it.
        self.address = ""
        self._client = client
        self._fence = fence
        self._namespace = namespace
        self._name = name
        self._leases = f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases"
        self._seconds = seconds
        # As last seen, and when it was first seen so.
        self._known: Manifest | None = None
        self._since = 0.0
        self._complaint = ""

    @property
    def is_leader(self) -> bool:
        return self._fence.is_open

    def leaders_address(self) -> str:
        """Return none unless another replica holds the lease."""
        if self._known is None or self._free_in() <= 0:
            return ""
        return str(self._known["metadata"].get("annotations", {}).get(ADDRESS, ""))

    async def won(self) -> Term:
        while True:
            try:
                found = await self._read()
                if self._free_in() <= 0:
                    taken = await (self._take(found) if found else self._create())
                    return Term(taken["metadata"]["uid"], taken["spec"]["leaseTransitions"])
            except FAILURES as failure:
                self._complain("cannot take the lease", failure)
            await asyncio.sleep(min(self._free_in(), _LOOK_SECONDS) if self._free_in() > 0 else _LOOK_SECONDS)

    async def lost(self) -> None:
        """A renewal is conditional on the last, so even a late one proves that nobody has led in between."""
        unsure = False
        while True:
            await asyncio.sleep(min(_RENEWAL * self._seconds, _LOOK_SECONDS if unsure else math.inf))
            try:
                found = await self._read() if unsure else self._known
                if found is None or _holder(found) != self.identity:
                    self._fence.abort()
                    return
                await self._hold("PUT", found, {})
                unsure = False
            except FAILURES as failure:
                self._complain("cannot renew the lease", failure)
                unsure = True

    async def stop_writing(self) -> None:
        await self._fence.close(_PARTING_SECONDS)

    async def resign(self) -> None:
        self._fence.abort()
        try:
            if (found := await self._read()) and _holder(found) == self.identity:
                spec = found["spec"] | {"holderIdentity": "", "leaseDurationSeconds": 1}
                await self._request("PUT", f"{self._leases}/{self._name}", found | {"spec": spec})
        except FAILURES as failure:
            self._complain("cannot give up the lease", failure)

    def _free_in(self) -> float:
        """One that has been deleted still counts, since its holder may not have noticed."""
        if self._known is None or _holder(self._known) in ("", self.identity):
            return 0.0
        return self._since + float(self._known["spec"].get("leaseDurationSeconds", self._seconds)) - time.monotonic()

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
            return await self._hold("POST", blank, self._acquisition(0))
        except ApiError as failure:
            if failure.status == HTTPStatus.NOT_FOUND:
                await self._request("POST", "/api/v1/namespaces", {"metadata": {"name": self._namespace}})
            raise

    async def _take(self, found: Manifest) -> Manifest:
        return await self._hold("PUT", found, self._acquisition(found.get("spec", {}).get("leaseTransitions", 0) + 1))

    def _acquisition(self, transitions: int) -> Manifest:
        return {
            "holderIdentity": self.identity,
            "leaseDurationSeconds": self._seconds,
            "acquireTime": timestamp(time.time(), "microseconds"),
            "leaseTransitions": transitions,
        }

    async def _hold(self, method: str, lease: Manifest, changes: Manifest) -> Manifest:
        began = time.monotonic()
        spec = lease.get("spec", {}) | changes | {"renewTime": timestamp(time.time(), "microseconds")}
        path = self._leases if method == "POST" else f"{self._leases}/{self._name}"
        annotations = {key: value for key, value in lease["metadata"].get("annotations", {}).items() if key != ADDRESS}
        metadata = lease["metadata"] | {"annotations": annotations | ({ADDRESS: self.address} if self.address else {})}
        self._known = await self._request(method, path, lease | {"metadata": metadata, "spec": spec})
        self._fence.open_until(began + _WRITABLE * self._seconds)
        self._complaint = ""
        return self._known

    async def _request(self, method: str, path: str, body: Manifest | None = None) -> Manifest:
        async with asyncio.timeout(_ANSWER * self._seconds):
            return msgspec.json.decode(await self._client.request(method, path, body=body), type=Manifest)

    def _complain(self, what: str, failure: Exception) -> None:
        """A conflict only means that another was quicker."""
        conflict = isinstance(failure, ApiError) and failure.status == HTTPStatus.CONFLICT
        if not conflict and self._complaint != (complaint := describe(failure)):
            self._complaint = complaint
            log.warning(what, extra={"lease": f"{self._namespace}/{self._name}", "error": complaint})


def _holder(lease: Manifest) -> str:
    return str(lease.get("spec", {}).get("holderIdentity", ""))
