"""`--api`: the server behind the APIService."""

import asyncio
import ipaddress
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import aiohttp
from aiohttp import web
from yarl import URL

from moorage.adapters.http.api import add_api
from moorage.adapters.http.discovery import add_discovery
from moorage.adapters.http.front_proxy import FrontProxy
from moorage.adapters.http.guard import Guard
from moorage.adapters.http.handshakes import Handshakes
from moorage.adapters.http.registration import REGISTRATION
from moorage.adapters.http.relay import Relay, add_relayed
from moorage.adapters.http.switchboard import Switchboard
from moorage.adapters.kubernetes.client import Backoff, Client
from moorage.adapters.kubernetes.lease import Lease
from moorage.adapters.listening import listening
from moorage.adapters.tls.trust import Trust
from moorage.core.visibility import Visibility

log = logging.getLogger(__name__)

# Each of a user's groups has a header of its own.
_MOST_HEADERS = 2048


@asynccontextmanager
async def serving_api(
    place: tuple[str, int], client: Client, guard: Guard, switchboard: Switchboard, lease: Lease | None, scratch: Path
) -> AsyncIterator[None]:
    """With a lease, the switchboard of a standby relays to its holder."""
    proxy = FrontProxy()
    trust = Trust(client, [REGISTRATION], scratch, f"nothing calls --api yet; there is no {REGISTRATION}")
    handshakes = Handshakes(trust, proxy, scratch)

    async def gate(request: web.Request, namespace: str) -> Visibility:
        return await guard.visibility(handshakes.user(request), namespace)

    app = web.Application(handler_args={"max_headers": _MOST_HEADERS})
    add_api(app, switchboard.ask, gate)
    add_discovery(app, handshakes.user)
    add_relayed(app, switchboard.ask_here, handshakes)
    async with (
        aiohttp.ClientSession() as session,
        listening(app, *place, handshakes.context) as address,
        asyncio.TaskGroup() as tasks,
    ):
        log.info("serving the aggregated API", extra=address)
        chores = [tasks.create_task(trust.run()), tasks.create_task(proxy.follow(client))]
        if lease:
            switchboard.ask_leader = Relay(session, handshakes, lease.leaders_address).ask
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
