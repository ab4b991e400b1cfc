"""`--api`: the aggregated API server behind Moorage's APIService, with its discovery documents."""

import asyncio
import ipaddress
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path

import aiohttp
from aiohttp import web
from yarl import URL

from moorage.adapters.http.api import add_api, with_status_errors
from moorage.adapters.http.authz import Authorizer
from moorage.adapters.http.front_proxy import FrontProxy
from moorage.adapters.http.leader_proxy import LeaderProxy, add_leader_route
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
_MAX_HEADERS = 2048


@asynccontextmanager
async def serving_api(
    listen: tuple[str, int],
    client: Client,
    authorizer: Authorizer,
    router: ReplicaRouter,
    lease: Lease | None,
    temp_dir: Path,
) -> AsyncIterator[None]:
    """Serve the API at this host and port. Given a lease, a standby forwards questions to its holder."""
    proxy = FrontProxy()
    if_missing = f"nothing calls --api yet; there is no {OUR_API_SERVICE}"
    rotator = CertificateRotator(client, [OUR_API_SERVICE], temp_dir, if_missing)
    api_tls = ApiTls(rotator, proxy, temp_dir)

    async def authorize(request: web.Request, namespace: str) -> Visibility:
        return await authorizer.visibility(api_tls.user(request), namespace)

    app = web.Application(handler_args={"max_headers": _MAX_HEADERS})
    add_api(app, router.ask, authorize)
    add_discovery(app, api_tls.user)
    add_leader_route(app, router.ask_here, api_tls)
    async with (
        aiohttp.ClientSession() as session,
        listening(app, *listen, api_tls.context) as address,
        asyncio.TaskGroup() as tasks,
    ):
        log.info("serving the aggregated API", extra=address)
        background = [tasks.create_task(rotator.run()), tasks.create_task(proxy.watch(client))]
        if lease:
            router.ask_leader = LeaderProxy(session, api_tls, lease.leaders_address).ask
            background.append(tasks.create_task(_advertise(lease, URL(client.host), **address)))
        yield
        for task in background:
            task.cancel()


async def _advertise(lease: Lease, api_server: URL, host: str, port: int) -> None:
    """Give the lease our address. For a wildcard host, use the one that reaches the API server: in a pod, its IP."""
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
    """Serve the discovery documents to any authenticated user, as Kubernetes does its own."""

    async def send(request: web.Request) -> web.StreamResponse:
        identify(request)
        return web.json_response(_DOCUMENTS[request.path])

    for path in _DOCUMENTS:
        app.router.add_get(path, with_status_errors(send))
