import asyncio
from contextlib import AsyncExitStack

import pytest

from tests.support.control_plane import ControlPlane
from tests.support.helm import documents, widest_rbac
from tests.support.kube import administering, collection
from tests.support.kubelet import serving_kubelet
from tests.support.process import moorage_running
from tests.support.programs import find_programs, skipping_if_missing
from tests.support.proxy import proxying
from tests.support.researcher import researching
from tests.support.tenancy import delete_own_objects
from tests.support.webhook import attempt


@pytest.fixture(scope="session")
def plane(tmp_path_factory):
    with skipping_if_missing():
        programs = find_programs()
    rbac = documents(widest_rbac())

    async def grant(plane):
        async with administering(plane) as kube:
            await kube.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "moorage-system"}}, rbac)

    with ControlPlane(programs, tmp_path_factory.mktemp("plane")) as plane:
        asyncio.run(grant(plane))
        yield plane


@pytest.fixture
async def kube(plane):
    """An administrator of a cluster that is emptied after the test."""
    async with administering(plane) as kube:
        yield kube
        namespaces = [each["metadata"]["name"] for each in await kube.items("Namespace")]
        for kind in ("Pod", "PersistentVolumeClaim", "Event"):
            for namespace in namespaces:
                await kube.request("DELETE", collection("v1", kind, namespace), gracePeriodSeconds="0")
        for kind in ("Node", "PersistentVolume"):
            await kube.request("DELETE", collection("v1", kind))
        for kind in ("CSIDriver", "CSINode", "StorageClass", "VolumeAttachment"):
            await kube.request("DELETE", collection("storage.k8s.io/v1", kind))
        await kube.request("DELETE", collection("storage.k8s.io/v1", "CSIStorageCapacity", "default"))
        # No garbage collector runs, so a Workload would outlive its job.
        await attempt(kube.request("DELETE", collection("kueue.x-k8s.io/v1beta2", "Workload", "default")))
        await delete_own_objects(kube)


@pytest.fixture
async def proxy(plane, tmp_path):
    async with proxying(plane, tmp_path) as proxy:
        yield proxy


@pytest.fixture
async def start(plane, kube, tmp_path):
    """Start `moorage run` as the chart's service account."""
    async with AsyncExitStack() as stack:

        async def start(*arguments, via=None, ready=True, **options):
            kubeconfig = via.kubeconfig if via else plane.moorage_kubeconfig
            process = await stack.enter_async_context(
                moorage_running(kubeconfig, tmp_path / "data", arguments, **options)
            )
            if ready:
                await process.ready()
            return process

        yield start


@pytest.fixture
async def researcher(plane, kube, tmp_path):
    async with researching(plane, kube, tmp_path) as researcher:
        yield researcher


@pytest.fixture
async def kubelet(kube):
    async with serving_kubelet(kube) as kubelet:
        yield kubelet
