"""How the API server vouches for a user, as its ConfigMap for extension servers describes."""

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
    # In PEM.
    authorities: str = ""
    # The common names that its certificate may have. With none, any will do.
    names: tuple[str, ...] = ()
    username_headers: tuple[str, ...] = ()
    uid_headers: tuple[str, ...] = ()
    group_headers: tuple[str, ...] = ()
    extra_prefixes: tuple[str, ...] = ()

    @classmethod
    def of(cls, data: Mapping[str, str]) -> "RequestHeaderConfig":
        """The API server strips only these headers from what a user sends, so no other may be believed."""
        keys = ("allowed-names", "username-headers", "uid-headers", "group-headers", "extra-headers-prefix")
        lists = (msgspec.json.decode(data.get(f"requestheader-{key}") or "[]", type=list[str] | None) for key in keys)
        return cls(data.get("requestheader-client-ca-file", ""), *(tuple(each or ()) for each in lists))

    def allow(self, certificate: Mapping[str, Any]) -> bool:
        names = [value for part in certificate["subject"] for key, value in part if key == "commonName"]
        return not self.names or (bool(names) and names[-1] in self.names)

    def user(self, request: web.Request) -> User | None:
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
    def __init__(self) -> None:
        self.terms = RequestHeaderConfig()

    async def follow(self, client: Client) -> None:
        await ObjectWatch(client, _CONFIG_MAP, _KEY, _ConfigMap, self._seen).run()

    def _seen(self, found: _ConfigMap | None) -> None:
        # What cannot be read vouches for nobody.
        self.terms = RequestHeaderConfig()
        self.terms = RequestHeaderConfig.of(found.data if found else {})
        if self.terms.authorities:
            log.info("front proxy known", extra={"names": self.terms.names})
        else:
            log.warning("the API server has no --requestheader-client-ca-file, so it cannot pass questions on")
