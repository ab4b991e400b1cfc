"""The watch of one object by its name, against a stub of the API server."""

import asyncio
import json

import msgspec
from aiohttp import web
from aiohttp.test_utils import TestServer

from moorage.adapters.kubernetes.client import connect
from moorage.adapters.kubernetes.list_watch import ObjectWatch
from moorage.core.model.objects import Kind
from tests.support.control_plane import write_kubeconfig


class ConfigMap(msgspec.Struct):
    data: str


def events(*pairs):
    return "".join(json.dumps({"type": kind, "object": body}) + "\n" for kind, body in pairs)


def listing(version, *items):
    return json.dumps({"metadata": {"resourceVersion": version}, "items": items})


async def test_it_reports_each_version_and_lists_again_however_a_watch_ends(tmp_path):
    replies = [
        listing("1"),
        events(("ADDED", {"data": "added"}), ("BOOKMARK", {}), ("DELETED", {}), ("ERROR", {"code": 410})),
        listing("2", {"data": "after an expired version"}),
        events(("MODIFIED", {"data": ["not of the schema"]})),
        listing("3", {"data": "after a malformed object"}),
        events(),
        listing("4", {"data": "after a clean end"}),
    ]
    requests, seen = [], asyncio.Queue()

    async def answer(request):
        requests.append((request.query["fieldSelector"], request.query.get("resourceVersion")))
        return web.Response(text=replies.pop(0) if replies else "")

    app = web.Application()
    app.router.add_get("/api/v1/namespaces/lab/configmaps", answer)
    async with (
        asyncio.timeout(30),
        TestServer(app) as server,
        connect(write_kubeconfig(tmp_path / "config", str(server.make_url("")), "token")) as client,
    ):
        watch = ObjectWatch(client, Kind("v1", "ConfigMap", "configmaps"), "lab/a", ConfigMap, seen.put_nowait)
        running = asyncio.create_task(watch.run())
        reported = [await seen.get() for _ in range(6)]
        running.cancel()
    assert [each and each.data for each in reported] == [
        None,
        "added",
        None,
        "after an expired version",
        "after a malformed object",
        "after a clean end",
    ]
    assert requests[:7] == [("metadata.name=a", version) for version in (None, "1", None, "2", None, "3", None)]
