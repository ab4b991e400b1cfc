"""Keeps this process's certificate fresh, and in the caBundle of whatever calls it.

Each process has a key of its own that never leaves it. So there is no Secret, and replicas need no leader: they only
append to the same bundles.
"""

import asyncio
import logging
import ssl
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from http import HTTPStatus
from pathlib import Path

from moorage.adapters.kubernetes.client import FAILURES, ApiError, Client, describe
from moorage.adapters.tls.ca_bundle import CaBundleTarget, ClientConfig, TargetObject
from moorage.adapters.tls.certificates import Identity, bundle_with

log = logging.getLogger(__name__)

LIFETIME = timedelta(days=1)
# Each API server learns of a new bundle through a watch of its own, and nothing tells when it has.
SPREADING = timedelta(seconds=30)
LOOK_SECONDS = 5.0
# Between rounds, so that a writer who keeps wiping a bundle is not fought at full speed.
_PAUSE_SECONDS = 0.2


class CertificateRotator:
    def __init__(
        self, client: Client, ca_bundle_targets: Sequence[CaBundleTarget], scratch: Path, if_uncalled: str
    ) -> None:
        # It fails every handshake until a certificate has been published.
        self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.presented: Identity | None = None
        self._client = client
        self._callers = ca_bundle_targets
        self._scratch = scratch
        self._if_uncalled = if_uncalled
        self._found: dict[CaBundleTarget, TargetObject | None] = {}
        self._changed = asyncio.Event()
        self._next: Identity | None = None
        self._next_published: datetime | None = None
        self._settled = False

    def is_ready(self) -> bool:
        """It has presented a published certificate, or has found that nothing calls it. An outage changes nothing."""
        return self._settled

    def bundles(self) -> bytes:
        """Return what the callers trust, which is the certificates of all the replicas."""
        return b"".join(config.ca_bundle for config in self._client_configs())

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for caller in self._callers:
                tasks.create_task(caller.follow(self._client, partial(self._seen, caller)))
            while True:
                with suppress(TimeoutError):
                    async with asyncio.timeout(LOOK_SECONDS):
                        await self._changed.wait()
                self._changed.clear()
                if len(self._found) == len(self._callers):
                    await self._tend(datetime.now(UTC))
                    await asyncio.sleep(_PAUSE_SECONDS)

    def _seen(self, caller: CaBundleTarget, found: TargetObject | None) -> None:
        self._found[caller] = found
        self._changed.set()

    def _client_configs(self) -> list[ClientConfig]:
        return [config for each, found in self._found.items() if found for _, config in each.client_configs(found)]

    async def _tend(self, now: datetime) -> None:
        calling = {each: found for each, found in self._found.items() if found and any(each.client_configs(found))}
        hosts = frozenset(config.host for config in self._client_configs())
        if not hosts:
            if not self._settled:
                log.warning(self._if_uncalled)
            self._settled = True
            return
        newest = self._next or self.presented
        if newest is None or not hosts <= newest.hosts or newest.expiry - now < LIFETIME / 2:
            self._next, self._next_published = Identity.issue(hosts, now, LIFETIME), None
        published = await asyncio.gather(*(self._publish(caller, found, now) for caller, found in calling.items()))
        if self._next is None:
            return
        self._next_published = (self._next_published or now) if all(published) else None
        if self.presented and self.presented.expiry > now and self.presented.hosts & hosts:
            # The old one still serves somebody, so the new one waits until everybody trusts it.
            patience = SPREADING if hosts <= self.presented.hosts else timedelta()
            due = self._next_published is not None and now - self._next_published >= patience
        else:
            due = any(published)
        if due:
            self._present(self._next)

    async def _publish(self, caller: CaBundleTarget, found: TargetObject, now: datetime) -> bool:
        ours = [each.certificate for each in (self.presented, self._next) if each and each.expiry > now]
        bundles = {
            pointer: bundle
            for pointer, config in caller.client_configs(found)
            if (bundle := bundle_with(config.ca_bundle, ours, now))
        }
        if not bundles:
            return True
        try:
            await caller.set_bundles(self._client, found, bundles)
        except FAILURES as failure:
            # The watch brings what has changed, and with it another round.
            if not (isinstance(failure, ApiError) and failure.status in (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND)):
                log.warning("cannot publish the certificate", extra={"object": str(caller), "error": describe(failure)})
            return False
        log.info("certificate published", extra={"object": str(caller)})
        return True

    def _present(self, identity: Identity) -> None:
        try:
            identity.load_into(self.context, self._scratch)
        except OSError as error:
            log.warning("cannot load the certificate", extra={"error": describe(error)})
            return
        self.presented, self._next, self._settled = identity, None, True
        log.info("certificate in use", extra={"hosts": sorted(identity.hosts), "expiry": identity.expiry.isoformat()})
