"""Loads the controller's credentials, and refreshes them while it runs."""

import asyncio
import logging
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from moorage.adapters.kubeconfig.credentials import Credentials, load_credentials
from moorage.adapters.kubeconfig.files import Access, access_of_this_pod, find_access
from moorage.core.errors import MoorageError

log = logging.getLogger(__name__)

_REFRESH_SECONDS = 60
_LOADING_SECONDS = 30
# Somebody may have to log in with a browser.
_FIRST_LOGIN_SECONDS = 600
_MIN_PAUSE_SECONDS = 1
_EXPIRY_MARGIN_SECONDS = 300


class CredentialRefresher:
    """Holds the current credentials. It renews them each minute, unless an exec plugin's are far from expiry.

    After a 401 it reads the whole kubeconfig again at once.
    """

    access: Access
    credentials: Credentials

    def __init__(self, kubeconfig: Path | None) -> None:
        self._kubeconfig = kubeconfig
        self._unauthorized = asyncio.Event()
        self._provider: Any = None

    @classmethod
    async def load(cls, kubeconfig: Path | None) -> "CredentialRefresher":
        """Use the given kubeconfig, else $KUBECONFIG, else the pod's service account, else ~/.kube/config."""
        refresher = cls(kubeconfig)
        try:
            await refresher._load(refresher._find(), _FIRST_LOGIN_SECONDS)
        except Exception as error:
            source = kubeconfig or os.environ.get("KUBECONFIG") or "the default kubeconfig or service account"
            raise MoorageError(f"cannot load credentials from {source}: {error}") from error
        return refresher

    def on_unauthorized(self) -> None:
        self._unauthorized.set()

    async def run(self) -> None:
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._unauthorized.wait(), _REFRESH_SECONDS)
            try:
                async with asyncio.timeout(_LOADING_SECONDS):
                    await (self._reload() if self._unauthorized.is_set() else self._renew())
            except Exception as error:  # noqa: BLE001 - the old credentials may yet serve
                log.warning("cannot refresh credentials", extra={"error": str(error) or type(error).__name__})
            await asyncio.sleep(_MIN_PAUSE_SECONDS)
            self._unauthorized.clear()

    async def _renew(self) -> None:
        if self.credentials.expires < time.time() + _EXPIRY_MARGIN_SECONDS:
            await self._load(self.access)

    async def _reload(self) -> None:
        access, self._provider = await asyncio.to_thread(self._find), None
        if access.server.url != self.access.server.url:
            raise ValueError(f"the kubeconfig now leads to another server, {access.server.url}")
        await self._load(access)

    def _find(self) -> Access:
        if self._kubeconfig is None and "KUBECONFIG" not in os.environ and "KUBERNETES_SERVICE_HOST" in os.environ:
            return access_of_this_pod()
        return find_access(self._kubeconfig, None)

    async def _load(self, access: Access, seconds: float = _LOADING_SECONDS) -> None:
        if access.user.auth_provider:
            access.user.token = await self._provided_token(msgspec.to_builtins(access.user.auth_provider))
        self.credentials = await asyncio.to_thread(load_credentials, access, timeout=seconds)
        self.access = access

    async def _provided_token(self, provider: dict[str, Any]) -> str:
        """Get a legacy auth-provider's token from kubernetes-asyncio, which is imported only now since that is slow."""
        from kubernetes_asyncio import client
        from kubernetes_asyncio.config.kube_config import KubeConfigLoader

        # It chooses among several files by other rules, so it is shown this user alone.
        alone = {
            "current-context": "it",
            "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
            "clusters": [{"name": "it", "cluster": {"server": ""}}],
            "users": [{"name": "it", "user": {"auth-provider": provider}}],
        }
        self._provider = self._provider or KubeConfigLoader(alone)
        await self._provider.load_and_set(loaded := client.Configuration())
        return str(loaded.api_key.get("BearerToken", "")).removeprefix("Bearer ")
