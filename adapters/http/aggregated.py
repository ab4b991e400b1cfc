"""`--api`: the server behind the APIService.

What the API server asks of an aggregated API about itself.
"""

import asyncio
import ipaddress
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path

import aiohttp
from aiohttp import web
from yarl import URL

from moorage.adapters.http.api import add_api, refusing
from moorage.adapters.http.authz import Authorizer
from moorage.adapters.http.front_proxy import FrontProxy
from moorage.adapters.http.leader_proxy import LeaderProxy, add_relayed
from moorage.adapters.http.routing import ReplicaRouter
from moorage.adapters.http.tls import ApiTls
from moorage.adapters.kubernetes.client import Backoff, Client
from moorage.adapters.kubernetes.lease import Lease
from moorage.adapters.listening import listening
from moorage.adapters.tls.ca_bundle import OUR_API_SERVICE
from moorage.adapters.tls.rotation import CertificateRotator
from moorage.core.insight.questions import GROUP, PREFIX, VERSION, AskWhatIf
from moorage.core.visibility import Visibility

log = logging.getLogger(__name__)

# Each of a user's groups has a header of its own.
_MOST_HEADERS = 2048


@asynccontextmanager
async def serving_api(
    place: tuple[str, int], client: Client, guard: Authorizer, router: ReplicaRouter, lease: Lease | None, scratch: Path
) -> AsyncIterator[None]:
    """With a lease, the switchboard of a standby relays to its holder."""
    proxy = FrontProxy()
    trust = CertificateRotator(
        client, [OUR_API_SERVICE], scratch, f"nothing calls --api yet; there is no {OUR_API_SERVICE}"
    )
    handshakes = ApiTls(trust, proxy, scratch)

    async def gate(request: web.Request, namespace: str) -> Visibility:
        return await guard.visibility(handshakes.user(request), namespace)

    app = web.Application(handler_args={"max_headers": _MOST_HEADERS})
    add_api(app, router.ask, gate)
    add_discovery(app, handshakes.user)
    add_relayed(app, router.ask_here, handshakes)
    async with (
        aiohttp.ClientSession() as session,
        listening(app, *place, handshakes.context) as address,
        asyncio.TaskGroup() as tasks,
    ):
        log.info("serving the aggregated API", extra=address)
        chores = [tasks.create_task(trust.run()), tasks.create_task(proxy.follow(client))]
        if lease:
            router.ask_leader = LeaderProxy(session, handshakes, lease.leaders_address).ask
            chores.append(tasks.create_task(_advertise(lease, URL(client.host), **address)))
        yield
        for chore in chores:
            chore.cancel()


async def _advertise(lease: Lease, api_server: URL, host: str, port: int) -> None:
    """Of all this machine's addresses, take the one from which it reaches the API server: in a pod, the pod's."""
    backoff = Backoff()
    while ipaddress.ip_address(host).is_unspecified:
        try:
            # To connect such a socket sends nothing.
            probe, _ = await asyncio.get_running_loop().create_datagram_endpoint(
                asyncio.DatagramProtocol, remote_addr=(api_server.host or "", api_server.port or 0)
            )
        except OSError:
            await backoff.wait()
        else:
            host = probe.get_extra_info("sockname")[0]
            probe.close()
    lease.address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


# Clients complain of an empty list. The other questions are left out, or `kubectl get workloads` could land here.
# The garbage collector and the namespace controller pass over what cannot be listed and deleted.
_RESOURCE = {"name": AskWhatIf.resource, "singularName": "", "namespaced": False, "kind": "WhatIf", "verbs": ["create"]}
_DOCUMENTS = {
    PREFIX: {
        "kind": "APIResourceList",
        "apiVersion": "v1",
        "groupVersion": f"{GROUP}/{VERSION}",
        "resources": [_RESOURCE],
    },
    # Without them, the API server would keep asking, and log an error each time.
    "/openapi/v2": {"swagger": "2.0", "info": {"title": "Moorage", "version": VERSION}, "paths": {}},
    "/openapi/v3": {"paths": {}},
}


def add_discovery(app: web.Application, identify: Callable[[web.Request], object]) -> None:
    """Any user may have them, as with Kubernetes' own."""

    async def send(request: web.Request) -> web.StreamResponse:
        identify(request)
        return web.json_response(_DOCUMENTS[request.path])

    for path in _DOCUMENTS:
        app.router.add_get(path, refusing(send))
