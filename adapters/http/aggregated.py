"""`--api`: the aggregated API server behind Moorage's APIService, with its discovery documents."""

import asyncio
import ipaddress
import logging
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import NamedTuple

import aiohttp
from aiohttp import web
from yarl import URL

from moorage.adapters.http.api import add_api, with_status_errors
from moorage.adapters.http.authz import Authorizer
from moorage.adapters.http.front_proxy import FrontProxy
from moorage.adapters.http.leader_proxy import LeaderProxy, add_leader_route
from moorage.adapters.http.log_copy import LeaderLogCopier, LogServer
from moorage.adapters.http.routing import ReplicaRouter
from moorage.adapters.http.subresources import add_subresources
from moorage.adapters.http.tls import ApiTls
from moorage.adapters.kubernetes.client import Backoff, Client
from moorage.adapters.kubernetes.lease import Lease
from moorage.adapters.listening import listening
from moorage.adapters.stores.directory import DataDirectory
from moorage.adapters.stores.sqlite_copy import CopyableStore
from moorage.adapters.tls.ca_bundle import OUR_API_SERVICE, plugin_api_services
from moorage.adapters.tls.rotation import CertificateRotator
from moorage.core.control.log_writer import LogWriter
from moorage.core.framework.exports import Subresource
from moorage.core.insight.questions import GROUP, PREFIX, VERSION, AskWhatIf
from moorage.core.visibility import Visibility

log = logging.getLogger(__name__)

# Each of a user's groups has a header of its own.
_MAX_HEADERS = 2048


class OwnLog(NamedTuple):
    """A SQLite log of one of several replicas, with the lease that says whose log has the decisions."""

    store: CopyableStore
    writer: LogWriter
    lease: Lease


@asynccontextmanager
async def serving_api(
    listen: tuple[str, int],
    client: Client,
    authorizer: Authorizer,
    router: ReplicaRouter,
    own_log: OwnLog | None,
    data_dir: Path,
    subresources: Sequence[Subresource],
) -> AsyncIterator[Callable[[], bool] | None]:
    """Serve the API at this host and port.

    Given `own_log`, a standby forwards questions to the leader and copies its log. What is yielded then says whether
    readiness need no longer wait for that copy.
    """
    proxy = FrontProxy()
    if_missing = f"nothing calls --api yet; there is no {OUR_API_SERVICE}"
    rotator = CertificateRotator(client, [OUR_API_SERVICE], data_dir, if_missing, plugin_api_services(subresources))
    api_tls = ApiTls(rotator, proxy, data_dir)

    async def authorize(request: web.Request, namespace: str) -> Visibility:
        return await authorizer.visibility(api_tls.user(request), namespace)

    app = web.Application(handler_args={"max_headers": _MAX_HEADERS})
    add_api(app, router.ask, authorize)
    add_discovery(app, api_tls.user)
    add_subresources(app, subresources, router.ask, api_tls.user, authorizer.reviews)
    add_leader_route(app, router.ask_here, api_tls)
    copier = None
    if own_log:
        store, writer, lease = own_log
        (server := LogServer(data_dir, writer, lease, api_tls)).add_route(app)
        writer.copy_with(copier := LeaderLogCopier(store, writer, lease, api_tls, server))
        lease.seconds_to_yield, router.has_log = copier.seconds_to_yield, DataDirectory(data_dir).has_log
    async with (
        aiohttp.ClientSession() as session,
        listening(app, *listen, api_tls.context) as address,
        asyncio.TaskGroup() as tasks,
    ):
        log.info("serving the aggregated API", extra=address)
        background = [tasks.create_task(rotator.run()), tasks.create_task(proxy.watch(client))]
        if own_log:
            router.ask_leader = LeaderProxy(session, api_tls, lease.leaders_address).ask
            background.append(tasks.create_task(_advertise(lease, URL(client.host), **address)))
        yield copier.is_ready if copier else None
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
