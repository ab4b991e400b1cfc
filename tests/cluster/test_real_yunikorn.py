"""Moorage beside the real YuniKorn, its admission controller and KubeRay. docs/yunikorn.md says how to run these."""

import os
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path

import pytest

from moorage.adapters.testing import JobBuilder, PodBuilder
from tests.operators.containers import Nodes, is_live, labels, ray_dashboards
from tests.operators.kinds import Order, ray_cluster, ray_job
from tests.operators.operators import KUBERAY, Installation
from tests.support.actors import acting
from tests.support.control_plane import ControlPlane
from tests.support.dialects import Y, node, yunikorn_config, yunikorn_queue
from tests.support.helm import documents, widest_rbac
from tests.support.kube import KubeError, administering, eventually
from tests.support.kueue import thing
from tests.support.programs import find_programs
from tests.support.real_yunikorn import (
    admission_running,
    has_own_network,
    install_yunikorn,
    program,
    scheduler_running,
)
from tests.support.tenancy import trusted_controllers
from tests.support.webhook import dry_run, webhook_called

pytestmark = [
    pytest.mark.skipif(not program("yunikorn-scheduler"), reason="YUNIKORN names no folder with YuniKorn's programs"),
    pytest.mark.skipif(not has_own_network(), reason="some of these programs listen on every address"),
]

OPERATORS = (home := os.environ.get("OPERATORS")) and Path(home).resolve()
ACCESS = "admissionController.accessControl."
# In a cluster, the controllers have service accounts that it trusts.
TRUSTED = {f"{ACCESS}systemUsers": "^system:kube-controller-manager$"}
KUBERAY_FOR_YUNIKORN = replace(
    KUBERAY, arguments=lambda *given: [[*each, "--batch-scheduler=yunikorn"] for each in KUBERAY.arguments(*given)]
)


@pytest.fixture
def plane(tmp_path):
    with ControlPlane(find_programs(), tmp_path) as plane:
        yield plane


@pytest.fixture
async def kube(plane):
    async with administering(plane) as kube:
        await kube.create(thing("v1", "Namespace", "moorage-system"), documents(widest_rbac()))
        yield kube


@pytest.fixture
async def set_up(plane, kube, start):
    """Start a cluster with one node of two cores. Its only queue is `root.team`, so a pod that loses that fails."""
    async with AsyncExitStack() as stack:

        async def set_up(mode, *, admission=False, operator=None, data=None):
            await install_yunikorn(kube, data=TRUSTED | (data or {}))
            await kube.create(yunikorn_config(yunikorn_queue("team")), node("n1", cpu=2, memory="99Gi"))
            nodes = Nodes(kube)
            await stack.enter_async_context(acting(kube, nodes))
            if operator:
                if not OPERATORS:
                    pytest.skip("OPERATORS names no folder with the real operators: see docs/jobs.md")
                await stack.enter_async_context(ray_dashboards(nodes))
                installation = Installation(operator, OPERATORS, plane)
                await installation.prepare(kube)
                installation.start(stack)
                await installation.register_webhooks(kube)
            stack.enter_context(trusted_controllers(plane, "job-controller"))
            if mode == "--delegate":
                stack.enter_context(scheduler_running(plane))
            await stack.enter_async_context(webhook_called(kube, start, mode, "yunikorn"))
            if admission:
                await stack.enter_async_context(admission_running(plane, kube))
            return nodes

        yield set_up


async def until(kube, *, running=0, waiting=0, placeholders=0):
    """Wait for so many pods of each sort, and return the real ones."""
    seen = []

    async def reached():
        pods = list(filter(is_live, await kube.items("Pod")))
        real = [pod for pod in pods if not pod["metadata"]["name"].startswith("tg-")]
        bound = sum("nodeName" in pod["spec"] for pod in real)
        held = sum("nodeName" in pod["spec"] for pod in pods) - bound
        seen[:] = bound, len(real) - bound, held
        return seen == [running, waiting, placeholders] and real

    try:
        return await eventually(reached, 60, 0.2)
    except AssertionError:
        pytest.fail(f"running, waiting and placeholders are {seen}")


@pytest.mark.parametrize("admission", [False, True])
async def test_a_delegated_gang_starts_whole_in_its_queue(kube, set_up, admission):
    await set_up("--delegate", admission=admission)
    job = JobBuilder("j").parallelism(3).completions(3).requests(cpu=1).gang().suspend(False)
    await kube.create(job.label(f"{Y}queue", "root.team"))
    await until(kube, waiting=3, placeholders=2)
    await kube.create(node("n2", cpu=1))
    pods = await until(kube, running=3)
    assert len({labels(pod)["applicationId"] for pod in pods}) == 1


def ray(kind, **more):
    (manifest,) = kind(Order("ray", "yunikorn"))
    manifest["metadata"]["labels"] = {f"{Y}queue": "root.team", **more}
    return manifest


@pytest.mark.parametrize(
    ("operator", "admission"), [(KUBERAY, False), (KUBERAY, True), (KUBERAY_FOR_YUNIKORN, True)], ids=range(3)
)
async def test_a_delegated_ray_job_holds_room_for_its_submitter_and_completes(kube, set_up, operator, admission):
    nodes = await set_up("--delegate", admission=admission, operator=operator)
    await kube.create(node("n2", cpu=1, memory="99Gi"), ray(ray_job))
    await until(kube, waiting=3, placeholders=3)
    await kube.create(node("n3", cpu=1, memory="99Gi"))
    pods = await until(kube, running=4)
    assert len({labels(pod)["applicationId"] for pod in pods}) == 1
    await nodes.exit(
        next(pod for pod in pods if pod["metadata"]["annotations"][f"{Y}task-group-name"] == "submittergroup")
    )

    async def status():
        found = await kube.request("GET", "/apis/ray.io/v1/namespaces/default/rayjobs/ray")
        return found["status"]["jobDeploymentStatus"] == "Complete"

    await eventually(status, 60, 0.2)


@pytest.mark.parametrize("kind", [ray_cluster, ray_job])
async def test_the_task_groups_that_kuberay_writes_are_a_gang_when_served(kube, set_up, kind):
    await set_up("--serve", operator=KUBERAY_FOR_YUNIKORN)
    job = ray(kind, **{f"{Y}app-id": "ray", "ray.io/gang-scheduling-enabled": "true"})
    job["spec"].get("rayClusterSpec", job["spec"])["workerGroupSpecs"][0]["minReplicas"] = 2
    await kube.create(job)
    for pod in await until(kube, waiting=3):
        assert f"{Y}task-groups" in pod["metadata"]["annotations"]
        await kube.waiting(pod["metadata"]["name"])
    await kube.create(node("n2", cpu=2, memory="99Gi"))
    await until(kube, running=4 if kind is ray_job else 3)


async def test_when_served_its_admission_controller_refuses_the_user_that_our_webhook_writes(kube, set_up):
    await set_up("--serve", admission=True)
    with pytest.raises(KubeError, match="not allowed to set user annotation"):
        await dry_run(kube, PodBuilder("p").scheduler("yunikorn").build())


async def test_with_bypass_auth_it_names_the_scheduler_too_late_for_our_webhook_to_write_the_user(kube, set_up):
    await set_up("--serve", admission=True, data={f"{ACCESS}bypassAuth": "true"})
    pods = [await dry_run(kube, PodBuilder("p").scheduler(name).build()) for name in ("yunikorn", "default-scheduler")]
    assert [pod["spec"]["schedulerName"] for pod in pods] == ["yunikorn", "yunikorn"]
    assert [f"{Y}user.info" in pod["metadata"]["annotations"] for pod in pods] == [True, False]
