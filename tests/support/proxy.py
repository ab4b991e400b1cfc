"""A proxy before the real API server, which records requests and can disturb them."""

import asyncio
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

import aiohttp
from aiohttp import web

from tests.support.control_plane import write_kubeconfig
from tests.support.kube import eventually


@dataclass
class Call:
    method: str
    path: str
    query: dict
    body: bytes
    time: float

    @property
    def verb(self):
        """Such as `list pods`, `watch nodes`, `POST binding` or `PATCH status`."""
        last = self.path.rpartition("/")[2]
        return (
            f"watch {last}"
            if "watch" in self.query
            else f"list {last}"
            if "limit" in self.query
            else f"{self.method} {last}"
        )


def refusal(status, **headers):
    """Return a fault that answers in the API server's place."""

    async def fault(call, forward):
        return web.json_response(
            {"kind": "Status", "code": status, "message": "injected"}, status=status, headers=headers
        )

    return fault


class Proxy:
    def __init__(self, upstream):
        self.calls = []
        self.kubeconfig = None
        self._upstream = upstream
        self._faults = []
        self._watches = set()

    def inject(self, verb, fault, times=1):
        """Pass the next such calls to `fault(call, forward)`. If it returns None, the connection is cut."""
        self._faults += [(verb, fault)] * times

    def heal(self):
        self._faults.clear()

    def seen(self, verb):
        return [call for call in self.calls if call.verb == verb]

    def writes(self):
        """All but those of the usage totals, which go by the clock."""
        return [call for call in self.calls if call.method != "GET" and "/usagerecords" not in call.path]

    async def cut_watch(self, verb, then, times=1):
        """Cut the watch once it is open, and pass the reconnections to a fault."""

        async def transports():
            return [transport for watching, transport in self._watches if watching == verb]

        for transport in await eventually(transports):
            transport.abort()
        self.inject(verb, then, times)

    async def handle(self, request):
        call = Call(
            request.method, request.path, dict(request.query), await request.read(), asyncio.get_running_loop().time()
        )
        self.calls.append(call)
        found = next((entry for entry in self._faults if entry[0] == call.verb), None)
        if found is None:
            return await self._forward(request, call)
        self._faults.remove(found)
        response = await found[1](call, lambda: self._forward(request, call))
        if response is None and request.transport:
            request.transport.abort()
        return response or web.Response()

    async def _forward(self, request, call):
        headers = {name: request.headers[name] for name in ("Authorization", "Content-Type") if name in request.headers}
        async with self._upstream.request(
            call.method, call.path, params=call.query, data=call.body or None, headers=headers
        ) as reply:
            if "watch" not in call.query or reply.status != 200:
                return web.Response(status=reply.status, body=await reply.read(), content_type=reply.content_type)
            response, watch = web.StreamResponse(), (call.verb, request.transport)
            self._watches.add(watch)
            try:
                with suppress(ConnectionError, aiohttp.ClientError):
                    await response.prepare(request)
                    async for chunk in reply.content.iter_any():
                        await response.write(chunk)
            finally:
                self._watches.discard(watch)
            return response


@asynccontextmanager
async def proxying(plane, directory):
    connector = aiohttp.TCPConnector(ssl=plane.tls, limit=0)
    async with aiohttp.ClientSession(plane.url, connector=connector, timeout=aiohttp.ClientTimeout()) as upstream:
        proxy, app = Proxy(upstream), web.Application()
        app.router.add_route("*", "/{path:.*}", proxy.handle)
        runner = web.AppRunner(app, shutdown_timeout=0.1, handler_cancellation=True, access_log=None)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        url = f"http://127.0.0.1:{runner.addresses[0][1]}"
        proxy.kubeconfig = write_kubeconfig(directory / "proxied.yaml", url, plane.moorage_token)
        try:
            yield proxy
        finally:
            await runner.cleanup()
