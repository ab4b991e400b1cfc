"""Request-header authentication: as a front proxy, the API server names the user in headers of what it passes on."""

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote

import msgspec
from aiohttp import web

from moorage.adapters.http.authz import User
from moorage.adapters.kubernetes.client import Client
from moorage.adapters.kubernetes.list_watch import ObjectWatch
from moorage.core.model.objects import Kind

log = logging.getLogger(__name__)

_CONFIG_MAP: Kind[None] = Kind("v1", "ConfigMap", "configmaps")
_KEY = "kube-system/extension-apiserver-authentication"


class _ConfigMap(msgspec.Struct, frozen=True):
    data: Mapping[str, str] = {}


class RequestHeaderConfig(NamedTuple):
    """The API server's `--requestheader-*` flags, as it publishes them for extension servers.

    `authorities` are the CAs of its client certificate, in PEM. `names` are the common names that the certificate may
    have; with none, any will do.
    """

    authorities: str = ""
    names: tuple[str, ...] = ()
    username_headers: tuple[str, ...] = ()
    uid_headers: tuple[str, ...] = ()
    group_headers: tuple[str, ...] = ()
    extra_prefixes: tuple[str, ...] = ()

    @classmethod
    def of(cls, data: Mapping[str, str]) -> "RequestHeaderConfig":
        """Parse the ConfigMap. The API server strips only these headers from a request, so trust no others."""
        keys = ("allowed-names", "username-headers", "uid-headers", "group-headers", "extra-headers-prefix")
        lists = (msgspec.json.decode(data.get(f"requestheader-{key}") or "[]", type=list[str] | None) for key in keys)
        return cls(data.get("requestheader-client-ca-file", ""), *(tuple(each or ()) for each in lists))

    def allow(self, certificate: Mapping[str, Any]) -> bool:
        """Say whether a verified client certificate has an allowed common name."""
        names = [value for part in certificate["subject"] for key, value in part if key == "commonName"]
        return not self.names or (bool(names) and names[-1] in self.names)

    def user(self, request: web.Request) -> User | None:
        """Return the user whom the headers name. The caller must have checked the client certificate."""

        def values(headers: tuple[str, ...]) -> tuple[str, ...]:
            return tuple(value for header in headers for value in request.headers.getall(header, ()) if value)

        if not (usernames := values(self.username_headers)):
            return None
        extra: dict[str, Any] = {}
        for prefix in map(str.lower, self.extra_prefixes):
            for header, value in request.headers.items():
                if header.lower().startswith(prefix):
                    extra.setdefault(unquote(header.lower().removeprefix(prefix)), []).append(value)
        return User(usernames[0], next(iter(values(self.uid_headers)), ""), values(self.group_headers), extra)


class FrontProxy:
    """Keeps the `RequestHeaderConfig` up to date, by watching its ConfigMap."""

    def __init__(self) -> None:
        self.config = RequestHeaderConfig()

    async def watch(self, client: Client) -> None:
        await ObjectWatch(client, _CONFIG_MAP, _KEY, _ConfigMap, self._on_change).run()

    def _on_change(self, found: _ConfigMap | None) -> None:
        # Cleared first, so that a ConfigMap that cannot be parsed authenticates nobody.
        self.config = RequestHeaderConfig()
        self.config = RequestHeaderConfig.of(found.data if found else {})
        if self.config.authorities:
            log.info("front proxy known", extra={"names": self.config.names})
        else:
            log.warning("the API server has no --requestheader-client-ca-file, so it cannot pass questions on")
