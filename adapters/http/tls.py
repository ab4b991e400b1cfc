"""The TLS of `--api`. It has two kinds of client, the API server and other replicas, and neither may pass as the other.

So the name that a client asks for chooses a context that trusts only that kind. A context cannot forget an authority,
so a change makes a new one.
"""

import logging
import ssl
import time
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from aiohttp import web

from moorage.adapters.http.authz import User
from moorage.adapters.http.front_proxy import FrontProxy
from moorage.adapters.tls.certificates import Identity, without_authorities
from moorage.adapters.tls.rotation import CertificateRotator
from moorage.core.insight.questions import RefusedError

log = logging.getLogger(__name__)

PEER_NAME = "replica.moorage.invalid"

_PROXY, _PEER, _LEADER = "proxy", "peer", "leader"


class _Makings(NamedTuple):
    # Who is at the other end.
    other: str
    identity: Identity
    trusted: str


class ApiTls:
    def __init__(self, trust: CertificateRotator, proxy: FrontProxy, scratch: Path) -> None:
        self._trust = trust
        self._proxy = proxy
        self._scratch = scratch
        self._latest: dict[str, ssl.SSLContext] = {}
        self._makings: WeakKeyDictionary[ssl.SSLContext, _Makings] = WeakKeyDictionary()
        # It has no certificate, and only hands over.
        self.context = _new_context(ssl.PROTOCOL_TLS_SERVER)
        self.context.sni_callback = self._hand_over

    def to_leader(self) -> ssl.SSLContext | None:
        return self._context_for(_LEADER)

    def user(self, request: web.Request) -> User:
        """Return the one for whom the API server vouches."""
        terms, (trusted, certificate) = self._proxy.terms, self._client(request, _PROXY)
        if certificate and trusted != terms.authorities:
            # It will shake hands again, under the present authorities.
            request.protocol.close()
        elif certificate and terms.allow(certificate) and (user := terms.user(request)):
            return user
        raise RefusedError(HTTPStatus.UNAUTHORIZED, "this port takes only what the API server passes on")

    def require_peer(self, request: web.Request) -> None:
        if self._client(request, _PEER)[1]:
            shown = request.get_extra_info("ssl_object").getpeercert(binary_form=True)
            if ssl.DER_cert_to_PEM_cert(shown) in self._trusted(_PEER):
                return
        raise RefusedError(HTTPStatus.UNAUTHORIZED, "this route is for Moorage's other replicas")

    def _client(self, request: web.Request, other: str) -> tuple[str, dict[str, Any] | None]:
        """Return what was trusted in the handshake, and the client's certificate if it is of this kind."""
        connection = request.get_extra_info("ssl_object")
        makings = self._makings.get(connection.context) if connection else None
        if makings is None or makings.other != other or not (certificate := connection.getpeercert()):
            return "", None
        if ssl.cert_time_to_seconds(certificate["notAfter"]) < time.time():
            request.protocol.close()
            return "", None
        return makings.trusted, certificate

    def _hand_over(self, connection: ssl.SSLObject, name: str | None, _: ssl.SSLContext) -> int | None:
        if (context := self._context_for(_PEER if name == PEER_NAME else _PROXY)) is None:
            return ssl.ALERT_DESCRIPTION_HANDSHAKE_FAILURE
        connection.context = context
        return None

    def _trusted(self, other: str) -> str:
        return self._proxy.terms.authorities if other == _PROXY else without_authorities(self._trust.bundles())

    def _context_for(self, other: str) -> ssl.SSLContext | None:
        if (identity := self._trust.presented) is None:
            return None
        makings = _Makings(other, identity, self._trusted(other))
        if other not in self._latest or self._makings[self._latest[other]] != makings:
            context = _new_context(ssl.PROTOCOL_TLS_CLIENT if other == _LEADER else ssl.PROTOCOL_TLS_SERVER)
            try:
                identity.load_into(context, self._scratch)
                if makings.trusted:
                    context.load_verify_locations(cadata=makings.trusted.encode("ascii", "ignore").decode())
            except OSError as error:
                log.warning("cannot load the certificates", extra={"error": str(error)})
                return None
            self._latest[other], self._makings[context] = context, makings
        return self._latest[other]


def _new_context(protocol: int) -> ssl.SSLContext:
    context = ssl.SSLContext(protocol)
    # A replica is known by its very certificate, and not by a name.
    context.check_hostname = False
    # As in Kubernetes, an authority need not be a root.
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    if protocol == ssl.PROTOCOL_TLS_SERVER:
        # A resumed session would bring along a certificate that another context had checked.
        context.verify_mode, context.num_tickets = ssl.CERT_OPTIONAL, 0
    return context
