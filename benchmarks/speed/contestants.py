"""Who binds the pods. Each is entered with a control plane, and gives its process if it has one."""

import asyncio
import math
import sys
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import aiohttp
import click
import psutil

from benchmarks.speed.clusters import SCHEDULER_NAME, node_name, pod_name
from tests.support.control_plane import ControlPlane, free_port, running
from tests.support.kube import Kube, eventually

BARE_BINDS_AT_ONCE = 64


@asynccontextmanager
async def kube_scheduler(plane: ControlPlane, kube: Kube, **settings):
    with plane.kube_scheduler(SCHEDULER_NAME, **settings) as process:
        yield process


@asynccontextmanager
async def bare_binds(node_count: int, pod_count: int, plane: ControlPlane, kube: Kube):
    """Decide nothing: this is as fast as the API server goes."""
    indexes = iter(range(pod_count))

    async def bind_some() -> None:
        for index in indexes:
            await kube.bind(pod_name(index), node_name(index % node_count))

    async with asyncio.TaskGroup() as binders:
        for _ in range(BARE_BINDS_AT_ONCE):
            binders.create_task(bind_some())
        yield None


def moorage(plane: ControlPlane, kube: Kube):
    return moorage_running(plane, *chart_flags(free_address()))


def chart_flags(listen: str) -> list[str]:
    return ["--leader-elect", f"--listen={listen}", f"--webhook={free_address()}", f"--api={free_address()}"]


@asynccontextmanager
async def moorage_running(plane: ControlPlane, *options: str, verify: bool = True):
    """It is killed at the end, and its log must then replay."""
    program, data = Path(sys.executable).with_name("moorage"), plane.directory / "data"
    command = [program, "run", "--kubeconfig", plane.moorage_kubeconfig, "--data-dir", data, *options]
    with running(command, log := plane.directory / "moorage.log") as process:
        async with asyncio.TaskGroup() as tasks:
            minding = tasks.create_task(_fail_once_it_ends(process, log))
            yield process
            minding.cancel()
    if verify:
        replay = await asyncio.create_subprocess_exec(
            program, "replay", "--data-dir", data, "--verify", stdout=sys.stderr
        )
        if await replay.wait():
            raise click.ClickException("the log does not replay")


async def _fail_once_it_ends(process, log: Path) -> None:
    await eventually(lambda: asyncio.sleep(0, process.poll() is not None), seconds=math.inf, every=1)
    raise click.ClickException(f"Moorage ended:\n{await asyncio.to_thread(log.read_text)}"[-2000:])


def free_address() -> str:
    return f"127.0.0.1:{free_port()}"


async def is_ready(session: aiohttp.ClientSession) -> bool:
    with suppress(aiohttp.ClientError):
        async with session.get("/readyz") as response:
            return response.ok
    return False


def cpu_seconds(process) -> float:
    """With its children's."""
    return sum(sum(each.cpu_times()[:4]) for each in _family(process))


def peak_memory_mib(process) -> float:
    statuses = (Path(f"/proc/{each.pid}/status").read_text() for each in _family(process))
    return sum(int(status.partition("VmHWM:")[2].split()[0]) for status in statuses) / 1024


def _family(process) -> list[psutil.Process]:
    return [parent := psutil.Process(process.pid), *parent.children(recursive=True)]
