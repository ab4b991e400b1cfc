"""Runs the real Volcano on a test's control plane. It listens only on loopback.

VOLCANO names a folder with its programs, and VOLCANO_SOURCE its source, which has the CRDs.
"""

import os
import re
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from subprocess import Popen
from tempfile import TemporaryDirectory
from typing import NamedTuple

import aiohttp
import pytest
import yaml

from tests.support.control_plane import free_port, running
from tests.support.dialects import VOLCANO
from tests.support.kube import KubeError, administering, collection, eventually
from tests.support.peer_cases import delete

needs_volcano = pytest.mark.skipif(
    not (os.environ.get("VOLCANO") and os.environ.get("VOLCANO_SOURCE")),
    reason="VOLCANO names no folder of Volcano's programs, or VOLCANO_SOURCE not its source",
)
QUEUES = collection(VOLCANO, "Queue")
UNLIMITED = ("--kube-api-qps=100000", "--kube-api-burst=100000")
_CYCLES = re.compile(r"^volcano_e2e_scheduling_latency_milliseconds_count (\S+)", re.MULTILINE)


class Volcano(NamedTuple):
    processes: list[Popen]
    metrics: str
    session: aiohttp.ClientSession
    folder: str

    def configure(self, conf):
        """Replace the conf of one that was started with one. It holds from the next cycle or the one after."""
        _written(self.folder, conf)

    async def cycles(self):
        """Return how many scheduling cycles have ended."""
        assert self.processes[0].poll() is None, "vc-scheduler has ended: see vc-scheduler.log"
        with suppress(aiohttp.ClientConnectionError):
            async with self.session.get(self.metrics, headers={"Accept-Encoding": "identity"}) as response:
                return int(float(found[1])) if (found := _CYCLES.search(await response.text())) else 0
        return 0

    async def cycle(self, count=3):
        """Wait until so many more cycles have ended."""
        goal = await self.cycles() + count

        async def reached():
            return await self.cycles() >= goal

        await eventually(reached, 180, 0.03)


async def install_volcano(kube):
    """Create Volcano's CRDs in place of any of the same names, and the open queues `root` and `default`."""

    async def is_served(path):
        async with kube.session.get(path) as response:
            return response.ok

    for crd in _crds():
        path = f"{collection(crd['apiVersion'], crd['kind'])}/{crd['metadata']['name']}"
        await kube.request("PATCH", path, crd, "application/apply-patch+yaml", fieldManager="test", force="true")
        spec = crd["spec"]
        await eventually(
            partial(is_served, f"/apis/{spec['group']}/{spec['versions'][0]['name']}/{spec['names']['plural']}")
        )
    for name, spec in (("root", {"reclaimable": False}), ("default", {"reclaimable": True, "parent": "root"})):
        with suppress(KubeError):
            await kube.create({"apiVersion": VOLCANO, "kind": "Queue", "metadata": {"name": name}, "spec": spec})
    await open_queues(kube)


def _crds():
    files = sorted(Path(os.environ["VOLCANO_SOURCE"], "config/crd").glob("*/bases/*.yaml"))
    return [yaml.load(file.read_text(), yaml.CSafeLoader) for file in files]


async def open_queues(kube):
    """Do what Volcano's controller does for a new queue, which gets nothing until then."""
    for queue in (await kube.request("GET", QUEUES))["items"]:
        if not queue.get("status", {}).get("state"):
            await kube.patch(f"{QUEUES}/{queue['metadata']['name']}/status", {"status": {"state": "Open"}})


@asynccontextmanager
async def volcano_running(plane, conf=None, *, period="1s", unlimited=True, install=True, wait=True, arguments=()):
    """Run vc-scheduler, which binds by itself, and give a `Volcano`. With `wait`, its first cycle has ended.

    `conf` is the text of volcano-scheduler.conf. A pod needs a PodGroup, and a new queue `open_queues`, unless
    `controllers_running` sees to that.
    """
    if install:
        async with administering(plane) as kube:
            await install_volcano(kube)
    address = f"127.0.0.1:{free_port()}"
    options = [f"--schedule-period={period}", "--enable-metrics", f"--listen-address={address}", "--cache-dumper=false"]
    # It watches the conf's whole folder, and the path of its socket must be short.
    with TemporaryDirectory() as folder, TemporaryDirectory() as sockets:
        if conf:
            options.append(f"--scheduler-conf={_written(folder, conf)}")
        options += ["--leader-elect=false", *(UNLIMITED if unlimited else ()), *arguments]
        with _running(plane, "vc-scheduler", options, DEBUG_SOCKET_DIR=sockets) as process:
            async with aiohttp.ClientSession() as session:
                volcano = Volcano([process], f"http://{address}/metrics", session, folder)
                if wait:
                    await eventually(volcano.cycles, 180, 0.1)
                yield volcano


def _written(folder, conf):
    (draft := Path(folder, "draft")).write_text(conf)
    return draft.replace(Path(folder, "volcano-scheduler.conf"))


def conf_text(config_map):
    return config_map.build()["data"]["volcano-scheduler.conf"]


def controllers_running(plane, *controllers):
    """Run vc-controller-manager with these of its controllers, or with those for Jobs, PodGroups and Queues."""
    chosen = ",".join(f"+{name}-controller" for name in controllers or ("job", "pg", "queue", "gc"))
    return _running(plane, "vc-controller-manager", [f"--controllers={chosen}", "--leader-elect=false", *UNLIMITED])


@asynccontextmanager
async def admission_running(plane, kube):
    """Run vc-webhook-manager with the webhooks that Volcano's installer has, and wait until it answers."""
    port, configurations = free_port(), _webhook_configurations()
    paths = [hook["clientConfig"]["service"]["path"] for each in configurations for hook in each["webhooks"]]
    for hook, path in zip((hook for each in configurations for hook in each["webhooks"]), paths, strict=True):
        hook["clientConfig"] = {"url": f"https://127.0.0.1:{port}{path}"}
    certificate = plane.directory / "server.pem"
    options = [f"--tls-cert-file={certificate}", f"--tls-private-key-file={certificate}", f"--ca-cert-file={plane.ca}"]
    options += ["--listen-address=127.0.0.1", f"--port={port}", f"--webhook-url=https://127.0.0.1:{port}"]

    async def answers():
        with suppress(KubeError):
            queue = {"apiVersion": VOLCANO, "kind": "Queue", "metadata": {"name": "probe"}, "spec": {"weight": 1}}
            return await kube.request("POST", QUEUES, queue, dryRun="All")

    await kube.create(configurations)
    try:
        with _running(plane, "vc-webhook-manager", [*options, f"--enabled-admission={','.join(paths)}"]) as process:
            await eventually(answers, 180, 0.2)
            yield process
    finally:
        await delete(kube, configurations)


def _webhook_configurations():
    text = Path(os.environ["VOLCANO_SOURCE"], "installer/volcano-development.yaml").read_text()
    found = yaml.load_all(text, yaml.CSafeLoader)
    return [each for each in found if each and each["kind"].endswith("WebhookConfiguration")]


def _running(plane, program, options, **variables):
    command = [Path(os.environ["VOLCANO"], program), f"--kubeconfig={plane.admin_kubeconfig}", *options]
    variables["KUBECONFIG"] = str(plane.admin_kubeconfig)
    return running(command, plane.directory / f"{program}.log", env=variables)
