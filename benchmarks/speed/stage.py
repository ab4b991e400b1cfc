"""A cluster that is filled once, of which each contestant gets a copy with a control plane of its own."""

import asyncio
import shutil
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import asynccontextmanager, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory

import yaml

from benchmarks.speed.clusters import nodes
from tests.support.control_plane import ControlPlane
from tests.support.dra import API
from tests.support.kube import Kube, administering
from tests.support.programs import find_programs

RBAC = Path(__file__).parent.parent.parent / "deploy" / "rbac.yaml"
PATIENCE_SECONDS = 900
CREATED_AT_ONCE = 32


async def create(kube: Kube, objects: Iterable) -> None:
    """Unlike `Kube.create`, it holds only a few at a time."""
    remaining = iter(objects)

    async def create_some() -> None:
        for each in remaining:
            await kube.create(each)

    await asyncio.gather(*(create_some() for _ in range(CREATED_AT_ONCE)))


def staged(node_count: int, fill: Callable[[Kube], Awaitable[None]], controllers: Sequence[str] = ()):
    """Give what makes a copy. The `controllers` of kube-controller-manager run only while it is filled."""

    async def prepare(plane: ControlPlane, kube: Kube) -> None:
        await create(kube, nodes(node_count))
        with plane.controller_manager(*controllers) if controllers else nullcontext():
            await fill(kube)

    return copies_of(prepare)


@asynccontextmanager
async def copies_of(prepare: Callable[[ControlPlane, Kube], Awaitable[None]]):
    """Prepare a cluster that has Moorage's rights, and give what makes a copy of it."""
    with TemporaryDirectory() as original:
        with ControlPlane(find_programs(), Path(original)) as plane:
            async with administering(plane) as kube:
                await kube.create(yaml.safe_load_all(RBAC.read_text()))
                await prepare(plane, kube)
            # etcd is killed, and commits every tenth of a second.
            await asyncio.sleep(1)

        @asynccontextmanager
        async def copy():
            with TemporaryDirectory() as directory:
                shutil.copytree(Path(original, "etcd"), Path(directory, "etcd"))
                with ControlPlane(find_programs(), Path(directory)) as plane:
                    async with administering(plane) as kube, asyncio.timeout(PATIENCE_SECONDS):
                        await _caches_filled(kube)
                        yield plane, kube

        yield copy


async def _caches_filled(kube: Kube) -> None:
    """The API server is ready before it has read all, and that must not count against a contestant."""
    for path in ("/api/v1/pods", "/api/v1/nodes", f"/apis/{API}/resourceclaims", f"/apis/{API}/resourceslices"):
        params = {"resourceVersion": "0", "fieldSelector": "metadata.name=none"}
        while True:
            async with kube.session.get(path, params=params) as response:
                if response.ok:
                    break
            await asyncio.sleep(0.5)
    await asyncio.sleep(2)
