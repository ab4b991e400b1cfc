"""Plays a kubelet on loopback, so that logs, attach and exec go through the API server. It runs no containers."""

import asyncio
import json
import ssl
from collections import defaultdict
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime

import trustme
from aiohttp import web

from tests.support.kube import eventually, pod_path


class Log:
    def __init__(self):
        self.lines = []
        self.closed = False
        self.readers = set()
        self.changed = asyncio.Event()

    def append(self, text):
        """Add whole lines, as text or bytes."""
        data = text.encode() if isinstance(text, str) else text
        *whole, rest = data.split(b"\n")
        self.lines += [(datetime.now(UTC), line) for line in [*(each + b"\n" for each in whole), rest] if line]
        self._wake()

    def close(self):
        self.closed = True
        self._wake()

    async def cut(self):
        """Wait for a reader, and break its connection."""

        async def readers():
            return list(self.readers)

        for transport in await eventually(readers):
            transport.abort()

    def _wake(self):
        self.changed.set()
        self.changed = asyncio.Event()


class Attachment:
    """The container's end of an attach."""

    def __init__(self, socket, query):
        self.query = query
        self.stdin = b""
        self.sizes = []
        self._socket = socket

    async def write(self, data):
        await self._socket.send_bytes(b"\x01" + data)

    async def close(self):
        await self._socket.send_bytes(b'\x03{"status": "Success"}')
        await self._socket.close()


class Kubelet:
    def __init__(self, kube, name):
        self.name = name
        self.attachments = asyncio.Queue()
        # By the pod's name: what turns a command line in it into one that runs here.
        self.commands = {}
        self.processes = []
        self._kube = kube
        self._logs = defaultdict(Log)

    def log(self, pod, container="main", namespace="default"):
        return self._logs[namespace, pod, container]

    async def start(self, name, namespace="default", waiting=None):
        """Take the pod unless it is bound, and report its containers as running, or as waiting for that reason."""
        pod = await self._kube.pod(name, namespace)
        if not pod["spec"].get("nodeName"):
            await self._kube.bind(name, self.name, namespace)
        state = {"waiting": {"reason": waiting}} if waiting else {"running": {"startedAt": _now()}}
        await self._report(pod, "Pending" if waiting else "Running", state)

    async def end(self, name, code=0, namespace="default"):
        """Close its logs, and report that its containers exited so."""
        pod = await self._kube.pod(name, namespace)
        if not pod["spec"].get("nodeName"):
            await self._kube.bind(name, self.name, namespace)
        for container in pod["spec"]["containers"]:
            self.log(name, container["name"], namespace).close()
        state = {"terminated": {"exitCode": code, "reason": "Error" if code else "Completed", "finishedAt": _now()}}
        await self._report(pod, "Failed" if code else "Succeeded", state)

    async def _report(self, pod, phase, state):
        statuses = [
            {"name": each["name"], "image": each["image"], "imageID": "", "ready": "running" in state, "state": state}
            for each in pod["spec"]["containers"]
        ]
        status = {"phase": phase, "startTime": pod["status"].get("startTime", _now()), "containerStatuses": statuses}
        path = pod_path(pod["metadata"]["name"], pod["metadata"]["namespace"])
        await self._kube.patch(f"{path}/status", {"status": status})

    async def serve_log(self, request):
        log, query = self.log(**request.match_info), request.query
        since = datetime.fromisoformat(query.get("sinceTime", "1970-01-01T00:00:00Z"))
        response, sent, transport = web.StreamResponse(), 0, request.transport
        await response.prepare(request)
        log.readers.add(transport)
        try:
            with suppress(ConnectionError):
                while True:
                    changed, closed, fresh, sent = log.changed, log.closed, log.lines[sent:], len(log.lines)
                    stamp = "%Y-%m-%dT%H:%M:%S.%f000Z " if query.get("timestamps") else ""
                    await response.write(
                        b"".join(at.strftime(stamp).encode() + line for at, line in fresh if at >= since)
                    )
                    if closed or not query.get("follow"):
                        break
                    await changed.wait()
        finally:
            log.readers.discard(transport)
        return response

    async def serve_attach(self, request):
        socket = web.WebSocketResponse(protocols=["v4.channel.k8s.io"])
        await socket.prepare(request)
        await socket.send_bytes(b"\x01")
        attachment = Attachment(socket, dict(request.query))
        self.attachments.put_nowait(attachment)
        async for message in socket:
            if message.type is web.WSMsgType.BINARY and message.data[:1] == b"\x00":
                attachment.stdin += message.data[1:]
            elif message.type is web.WSMsgType.BINARY and message.data[:1] == b"\x04":
                attachment.sizes.append(json.loads(message.data[1:]))
        return socket

    async def serve_exec(self, request):
        """Run the command as a process, with pipes even for a terminal."""
        socket = web.WebSocketResponse(protocols=["v4.channel.k8s.io"])
        await socket.prepare(request)
        words = self.commands[request.match_info["pod"]](request.query.getall("command"))
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), asyncio.subprocess.PIPE)
        process = await asyncio.create_subprocess_exec(*words, env={"PATH": "/usr/bin:/bin"}, **pipes)
        self.processes.append(process)

        async def feed():
            try:
                async for message in socket:
                    if message.type is web.WSMsgType.BINARY and message.data[:1] == b"\x00":
                        process.stdin.write(message.data[1:])
            finally:
                process.stdin.close()

        async def drain(channel, stream):
            while data := await stream.read(65536):
                await socket.send_bytes(channel + data)

        feeding = asyncio.create_task(feed())
        try:
            await asyncio.gather(drain(b"\x01", process.stdout), drain(b"\x02", process.stderr))
        finally:
            feeding.cancel()
            process.stdin.close()
        code = await process.wait()
        causes = [{"reason": "ExitCode", "message": str(code if code >= 0 else 128 - code)}]
        status = {"status": "Failure", "details": {"causes": causes}} if code else {"status": "Success"}
        await socket.send_bytes(b"\x03" + json.dumps(status).encode())
        await socket.close()
        return socket


def _now():
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


@asynccontextmanager
async def serving_kubelet(kube, name="node-1", allocatable=None):
    """Serve, and register a Node that leads here. The `kube` fixture deletes it."""
    kubelet, app = Kubelet(kube, name), web.Application()
    app.router.add_get("/containerLogs/{namespace}/{pod}/{container}", kubelet.serve_log)
    app.router.add_get("/attach/{namespace}/{pod}/{container}", kubelet.serve_attach)
    app.router.add_get("/exec/{namespace}/{pod}/{container}", kubelet.serve_exec)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    trustme.CA().issue_cert("127.0.0.1").configure_cert(tls)
    runner = web.AppRunner(app, shutdown_timeout=0.1, handler_cancellation=True, access_log=None)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
        room = allocatable or {"cpu": "64", "memory": "256Gi", "pods": "110"}
        status = {
            "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": runner.addresses[0][1]}},
            "conditions": [{"type": "Ready", "status": "True"}],
            "capacity": room,
            "allocatable": room,
        }
        await kube.create({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}, "status": status})
        yield kubelet
    finally:
        await runner.cleanup()
        for process in kubelet.processes:
            # It kills one that still runs, and does not wait for what that has left behind.
            process._transport.close()
