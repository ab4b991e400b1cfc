"""Mutual TLS for `--api`. Its clients are the API server and other replicas, and neither may pass as the other.

So the name that a client asks for (SNI) chooses a context that trusts only that kind of client. An SSLContext cannot
forget a CA, so each change makes a new one.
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


class _ContextInputs(NamedTuple):
    """What an SSLContext was built from: who is at the other end, our certificate, and the PEM that it trusts."""

    remote: str
    identity: Identity
    trusted: str


class ApiTls:
    """The TLS contexts of `--api`, and the checks of a request's client certificate."""

    def __init__(self, rotator: CertificateRotator, proxy: FrontProxy, temp_dir: Path) -> None:
        self._rotator = rotator
        self._proxy = proxy
        self._temp_dir = temp_dir
        self._latest: dict[str, ssl.SSLContext] = {}
        self._inputs: WeakKeyDictionary[ssl.SSLContext, _ContextInputs] = WeakKeyDictionary()
        # The listening context has no certificate. It only picks another by SNI.
        self.context = _new_context(ssl.PROTOCOL_TLS_SERVER)
        self.context.sni_callback = self._select_context

    def to_leader(self) -> ssl.SSLContext | None:
        """Return the client context for calling the leader, or None while we have no certificate."""
        return self._context_for(_LEADER)

    def is_unregistered(self) -> bool:
        """Say whether there is known to be no APIService, and so no certificate that another replica would trust."""
        return self._rotator.is_ready() and self._rotator.presented is None

    def user(self, request: web.Request) -> User:
        """Return the user whom the API server names, or raise RefusedError if the client is not the API server."""
        config = self._proxy.config
        trusted, certificate = self._client_certificate(request, _PROXY)
        if certificate and trusted != config.authorities:
            # The CAs have changed since the handshake, so make the client connect again.
            request.protocol.close()
        elif certificate and config.allow(certificate) and (user := config.user(request)):
            return user
        raise RefusedError(HTTPStatus.UNAUTHORIZED, "this port takes only what the API server passes on")

    def require_peer(self, request: web.Request) -> None:
        """Raise RefusedError unless the client is another replica, with a certificate that is still trusted."""
        if self._client_certificate(request, _PEER)[1]:
            shown = request.get_extra_info("ssl_object").getpeercert(binary_form=True)
            if ssl.DER_cert_to_PEM_cert(shown) in self._trusted(_PEER):
                return
        raise RefusedError(HTTPStatus.UNAUTHORIZED, "this route is for Moorage's other replicas")

    def _client_certificate(self, request: web.Request, remote: str) -> tuple[str, dict[str, Any] | None]:
        """Return what was trusted in the handshake, and the client's certificate if it is of this kind."""
        connection = request.get_extra_info("ssl_object")
        inputs = self._inputs.get(connection.context) if connection else None
        if inputs is None or inputs.remote != remote or not (certificate := connection.getpeercert()):
            return "", None
        if ssl.cert_time_to_seconds(certificate["notAfter"]) < time.time():
            request.protocol.close()
            return "", None
        return inputs.trusted, certificate

    def _select_context(self, connection: ssl.SSLObject, name: str | None, _: ssl.SSLContext) -> int | None:
        if (context := self._context_for(_PEER if name == PEER_NAME else _PROXY)) is None:
            return ssl.ALERT_DESCRIPTION_HANDSHAKE_FAILURE
        connection.context = context
        return None

    def _trusted(self, remote: str) -> str:
        return self._proxy.config.authorities if remote == _PROXY else without_authorities(self._rotator.bundles())

    def _context_for(self, remote: str) -> ssl.SSLContext | None:
        """Return the context for this kind of peer, built anew if our certificate or its CAs have changed."""
        if (identity := self._rotator.presented) is None:
            return None
        inputs = _ContextInputs(remote, identity, self._trusted(remote))
        if remote not in self._latest or self._inputs[self._latest[remote]] != inputs:
            context = _new_context(ssl.PROTOCOL_TLS_CLIENT if remote == _LEADER else ssl.PROTOCOL_TLS_SERVER)
            try:
                identity.load_into(context, self._temp_dir)
                if inputs.trusted:
                    context.load_verify_locations(cadata=inputs.trusted.encode("ascii", "ignore").decode())
            except OSError as error:
                log.warning("cannot load the certificates", extra={"error": str(error)})
                return None
            self._latest[remote], self._inputs[context] = context, inputs
        return self._latest[remote]


def _new_context(protocol: int) -> ssl.SSLContext:
    context = ssl.SSLContext(protocol)
    # A replica is recognised by its exact certificate, and not by a name.
    context.check_hostname = False
    # As in Kubernetes, an authority need not be a root.
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    if protocol == ssl.PROTOCOL_TLS_SERVER:
        # A resumed session would bring along a certificate that another context had checked.
        context.verify_mode, context.num_tickets = ssl.CERT_OPTIONAL, 0
    return context
