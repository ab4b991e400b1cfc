"""Rotates this process's serving certificate, and keeps it in the caBundle of whatever calls it.

Each process has a key of its own that never leaves it. So there is no Secret, and replicas need no leader: they only
append to the same bundles.
"""

import asyncio
import logging
import ssl
from collections.abc import Iterable, Sequence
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
# How long a new certificate waits before use. Each API server watches the bundle, and nothing tells when it has it.
PROPAGATION_DELAY = timedelta(seconds=30)
RESYNC_SECONDS = 5.0
# The pause between rounds, so that a writer who keeps wiping a bundle is not fought at full speed.
_PAUSE_SECONDS = 0.2


class CertificateRotator:
    """Issues a certificate, publishes it in the targets' caBundles, and only then serves with it.

    `presented` is the one in use. `_next` will replace it, and `_next_published` is since when every target has had
    that. `if_uncalled` is the warning to log if no target exists. The `optional` targets get the certificate too, but
    nothing waits to read them, and no replica is trusted for being in their bundles.
    """

    def __init__(
        self,
        client: Client,
        targets: Sequence[CaBundleTarget],
        temp_dir: Path,
        if_uncalled: str,
        optional: Sequence[CaBundleTarget] = (),
    ) -> None:
        # It fails every handshake until a certificate has been published.
        self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.presented: Identity | None = None
        self._client = client
        self._targets = targets
        self._optional = optional
        self._temp_dir = temp_dir
        self._if_uncalled = if_uncalled
        self._found: dict[CaBundleTarget, TargetObject | None] = {}
        self._changed = asyncio.Event()
        self._next: Identity | None = None
        self._next_published: datetime | None = None
        self._ready = False

    def is_ready(self) -> bool:
        """True once it serves a published certificate, or has found that nothing calls it. It stays true."""
        return self._ready

    def bundles(self) -> bytes:
        """Return what the callers trust, which is the certificates of all the replicas."""
        return b"".join(config.ca_bundle for config in self._client_configs(self._targets))

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for target in (*self._targets, *self._optional):
                tasks.create_task(target.watch(self._client, partial(self._on_change, target)))
            while True:
                with suppress(TimeoutError):
                    async with asyncio.timeout(RESYNC_SECONDS):
                        await self._changed.wait()
                self._changed.clear()
                if self._found.keys() >= set(self._targets):
                    await self._reconcile(datetime.now(UTC))
                    await asyncio.sleep(_PAUSE_SECONDS)

    def _on_change(self, target: CaBundleTarget, found: TargetObject | None) -> None:
        self._found[target] = found
        self._changed.set()

    def _client_configs(self, targets: Iterable[CaBundleTarget]) -> list[ClientConfig]:
        known = ((each, found) for each in targets if (found := self._found.get(each)))
        return [config for each, found in known for _, config in each.client_configs(found)]

    async def _reconcile(self, now: datetime) -> None:
        """Issue a certificate if one is due, publish ours, and switch to the new one when that is safe."""
        calling = {each: found for each, found in self._found.items() if found and any(each.client_configs(found))}
        hosts = frozenset(config.host for config in self._client_configs(calling))
        if not hosts:
            if not self._ready:
                log.warning(self._if_uncalled)
            self._ready = True
            return
        newest = self._next or self.presented
        if newest is None or not hosts <= newest.hosts or newest.expiry - now < LIFETIME / 2:
            self._next, self._next_published = Identity.issue(hosts, now, LIFETIME), None
        published = await asyncio.gather(*(self._publish(target, found, now) for target, found in calling.items()))
        if self._next is None:
            return
        self._next_published = (self._next_published or now) if all(published) else None
        if self.presented and self.presented.expiry > now and self.presented.hosts & hosts:
            # The old one still serves somebody, so the new one waits until everybody trusts it.
            delay = PROPAGATION_DELAY if hosts <= self.presented.hosts else timedelta()
            due = self._next_published is not None and now - self._next_published >= delay
        else:
            due = any(published)
        if due:
            self._present(self._next)

    async def _publish(self, target: CaBundleTarget, found: TargetObject, now: datetime) -> bool:
        """Add our certificates to a target's bundles, and return whether it now has them."""
        ours = [each.certificate for each in (self.presented, self._next) if each and each.expiry > now]
        bundles = {
            pointer: bundle
            for pointer, config in target.client_configs(found)
            if (bundle := bundle_with(config.ca_bundle, ours, now))
        }
        if not bundles or found.spec.unverified:
            return True
        try:
            await target.set_bundles(self._client, found, bundles)
        except FAILURES as failure:
            # The watch brings what has changed, and with it another round.
            if not (isinstance(failure, ApiError) and failure.status in (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND)):
                log.warning("cannot publish the certificate", extra={"object": str(target), "error": describe(failure)})
            return False
        log.info("certificate published", extra={"object": str(target)})
        return True

    def _present(self, identity: Identity) -> None:
        try:
            identity.load_into(self.context, self._temp_dir)
        except OSError as error:
            log.warning("cannot load the certificate", extra={"error": describe(error)})
            return
        self.presented, self._next, self._ready = identity, None, True
        log.info("certificate in use", extra={"hosts": sorted(identity.hosts), "expiry": identity.expiry.isoformat()})
