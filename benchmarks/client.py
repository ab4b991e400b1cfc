"""Compares the CPU time of Moorage's Kubernetes client with that of kubernetes-asyncio: to import, bind and watch.

Run it as `python -m benchmarks.client`. A stub API server answers from another process, so only the client is timed.
"""

import asyncio
import json
import multiprocessing
import socket
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import uvloop
from aiohttp import web
from kubernetes_asyncio import client as library
from kubernetes_asyncio import watch

from moorage.adapters.kubernetes.client import connect
from moorage.adapters.kubernetes.list_watch import decode_event
from moorage.adapters.registry import load_policy
from moorage.core.model.objects import POD

COUNT, ROUNDS, BINDS_AT_ONCE = 1024, 3, 32
BINDING = {"apiVersion": "v1", "kind": "Binding", "metadata": {"name": "a"}, "target": {"name": "node"}}
BINDING_PATH = "/api/v1/namespaces/default/pods/a/binding"


def event(index: int) -> bytes:
    metadata = {"namespace": "default", "name": f"a-{index}", "uid": f"uid-{index}", "resourceVersion": str(index)}
    metadata |= {"creationTimestamp": "2026-01-01T00:00:00Z", "labels": {"app": "train"}}
    container = {"name": "main", "image": "train", "resources": {"requests": {"cpu": "1", "memory": "1Gi"}}}
    container["env"] = [{"name": f"VARIABLE_{each}", "value": "value"} for each in range(10)]
    spec = {"schedulerName": "moorage", "containers": [container]}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec, "status": {"phase": "Pending"}}
    return json.dumps({"type": "ADDED", "object": pod}).encode() + b"\n"


def serve(listener: socket.socket) -> None:
    events = b"".join(map(event, range(COUNT)))

    async def answer(request: web.Request) -> web.Response:
        await request.read()
        return web.Response(body=events if request.method == "GET" else b"{}", content_type="application/json")

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", answer)
    web.run_app(app, sock=listener, print=None, access_log=None)


def import_seconds(module: str) -> float:
    """Return what importing it adds to a process that has aiohttp and PyYAML, as the controller does."""
    script = f"import aiohttp, yaml, time; t = time.process_time(); import {module}; print(time.process_time() - t)"
    return min(float(subprocess.check_output([sys.executable, "-c", script])) for _ in range(ROUNDS))


async def compare(title: str, contestants: dict) -> None:
    """Print the least CPU time of each, and its ratio to that of the first."""
    least = dict.fromkeys(contestants, float("inf"))
    for _ in range(ROUNDS):
        for name, run in contestants.items():
            began = time.process_time()
            await run()
            least[name] = min(least[name], time.process_time() - began)
    ours = next(iter(least.values()))
    for name, seconds in least.items():
        click.echo(f"{title:12} {name:36} {seconds / COUNT * 1e6:6.0f} us {seconds / ours:5.1f} x")


def binding_with(send):
    async def lane() -> None:
        for _ in range(COUNT // BINDS_AT_ONCE):
            await send()

    return lambda: asyncio.gather(*(lane() for _ in range(BINDS_AT_ONCE)))


async def measure(url: str, kubeconfig: Path) -> None:
    decoder = next(each for each in load_policy(None)[1].decoders() if each.kind.id == POD.id)
    configuration = library.Configuration(host=url)
    configuration.proxy = None
    async with connect(kubeconfig) as client, library.ApiClient(configuration) as api_client:
        core = library.CoreV1Api(api_client)

        async def library_bind() -> None:
            await (await core.create_namespaced_pod_binding("a", "default", BINDING, _preload_content=False)).read()

        async def our_watch() -> None:
            async with client.stream("/api/v1/pods", {"watch": "true"}, read_timeout=30) as batches:
                events = (decode_event(line) async for lines in batches for line in lines)
                pods = [decoder.decode_or_salvage(event.object) async for event in events]
            assert len(pods) == COUNT

        async def library_watch(return_type: str) -> None:
            """The pods must still be decoded into Moorage's own, which is not counted."""
            async with watch.Watch(return_type).stream(core.list_pod_for_all_namespaces, timeout_seconds=30) as events:
                assert len([each async for each in events]) == COUNT

        binds = {
            "raw_http": binding_with(lambda: client.send("POST", BINDING_PATH, BINDING)),
            "aiohttp": binding_with(lambda: client.request("POST", BINDING_PATH, body=BINDING)),
            "kubernetes-asyncio, without models": binding_with(library_bind),
        }
        await compare("bind", binds)
        watches = {
            "list_watch, decoded": our_watch,
            "kubernetes-asyncio, as dicts": lambda: library_watch("object"),
            "kubernetes-asyncio, as models": lambda: library_watch("V1Pod"),
        }
        await compare("watch event", watches)


def main() -> None:
    for module in ("moorage.adapters.kubernetes.client", "moorage.adapters.cli.run", "kubernetes_asyncio.config"):
        click.echo(f"{'import':12} {module:36} {import_seconds(module) * 1e3:6.0f} ms")
    with socket.create_server(("127.0.0.1", 0)) as listener, TemporaryDirectory() as folder:
        url, kubeconfig = f"http://127.0.0.1:{listener.getsockname()[1]}", Path(folder, "config.json")
        clusters = [{"name": "stub", "cluster": {"server": url}}]
        contexts = [{"name": "stub", "context": {"cluster": "stub"}}]
        kubeconfig.write_text(json.dumps({"current-context": "stub", "clusters": clusters, "contexts": contexts}))
        server = multiprocessing.Process(target=serve, args=(listener,), daemon=True)
        server.start()
        try:
            uvloop.run(measure(url, kubeconfig))
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
