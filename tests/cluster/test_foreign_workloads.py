"""Workloads that others make, on a real API server with the real Job controller and kube-scheduler.

The tests with a real MultiKueue manager need KUEUE and KUEUE_CRDS. The one with AppWrapper's controller needs
APPWRAPPER, its binary, and APPWRAPPER_CRD. Both programs listen only on loopback.
"""

import asyncio
import base64
import os
import shutil
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
import yaml

from moorage.adapters.testing import JobBuilder, NodeBuilder
from tests.support.actors import acting, kubelets
from tests.support.control_plane import ControlPlane, free_port, running
from tests.support.followed import JOBS, WORKLOADS, Followed
from tests.support.foreign import WRAPPER, controlled, workload, wrapper
from tests.support.helm import documents, widest_rbac
from tests.support.kube import administering, collection, eventually, pod_path
from tests.support.kueue import VERSION, K, admission_check, checked_by, flavor, priorities, queue, thing
from tests.support.real_kueue import install_kueue, kueue_running
from tests.support.webhook import attempt, delete_kueue_objects, install_kueue_crds, put, webhook_called

SERVE = ("--serve", "kueue")
WRAPPERS = collection(WRAPPER, "AppWrapper", "default")


@pytest.fixture(scope="module")
def plane(plane, tmp_path_factory):
    """A manager watches without a resource version, which with the WatchList feature needs a newer etcd than ours."""
    if not os.environ.get("KUEUE"):
        yield plane
        return

    async def grant():
        async with administering(own) as kube:
            await kube.create(thing("v1", "Namespace", "moorage-system"), documents(widest_rbac()))

    with ControlPlane(plane.programs, tmp_path_factory.mktemp("worker"), ["--feature-gates=WatchList=false"]) as own:
        asyncio.run(grant())
        yield own


@pytest.fixture(scope="module", autouse=True)
def _controllers(plane):
    with plane.controller_manager("job-controller"), plane.kube_scheduler("default-scheduler"):
        yield


@pytest.fixture(autouse=True)
async def _cluster(kube):
    await install_kueue_crds(kube)
    nodes = [NodeBuilder(name).allocatable(cpu=8).label("pool", name) for name in ("other", "ours")]
    within = {"withinClusterQueue": "LowerPriority"}
    await kube.create(nodes, flavor(nodeLabels={"pool": "ours"}), priorities(9), queue("q", 2, preemption=within))
    async with acting(kube, kubelets):
        yield
    await kube.request("DELETE", JOBS, propagationPolicy="Background")
    await kube.request("DELETE", collection(VERSION, "WorkloadPriorityClass"))
    await delete_kueue_objects(kube)
    for pod in await kube.items("Pod"):
        await attempt(kube.patch(pod_path(pod["metadata"]["name"]), {"metadata": {"finalizers": None}}))


def batch(name, pods=2):
    return JobBuilder(name).parallelism(pods).completions(pods).backoff_limit(0).requests(cpu=1).queue("q").suspend()


async def once(kube, name, **wanted):
    """Wait until each of these conditions of a Workload is true or false, or is true for this reason."""

    async def found():
        stored = await kube.request("GET", f"{WORKLOADS}/{name}")
        listed = stored.get("status", {}).get("conditions", ())
        known = {each["type"]: each["status"] == "True" and each["reason"] for each in listed}
        return all(want in (known.get(key), bool(known.get(key))) for key, want in wanted.items()) and stored

    return await eventually(found, 60)


async def set_condition(kube, name, kind, reason):
    condition = {"type": kind, "status": "True", "reason": reason, "lastTransitionTime": "2020-01-01T00:00:00Z"}
    patch = [{"op": "add", "path": "/status/conditions/-", "value": condition | {"message": "so says its maker"}}]
    await kube.request("PATCH", f"{WORKLOADS}/{name}/status", patch, "application/json-patch+json")


async def test_a_job_takes_over_its_prebuilt_workload_across_a_restart_and_leaves_the_spec_alone(kube, start, tmp_path):
    (made,), process = await kube.create(workload("w", pods=2, priority=3)), await start(*SERVE)
    admission = (await once(kube, "w", Admitted=True))["status"]["admission"]
    assert admission["podSetAssignments"] == [
        {"name": "main", "count": 2, "flavors": {"cpu": "any"}, "resourceUsage": {"cpu": "2"}}
    ]
    behind = await Followed.submitted(kube, batch("behind"))
    await behind.workload(QuotaReserved=False)
    job = await Followed.submitted(kube, batch("j").prebuilt_workload_label("w"))
    pods = await job.runs(2)
    assert set(pods.values()) == {"ours"}

    await process.kill()
    shutil.rmtree(tmp_path / "data")
    process = await start(*SERVE)
    assert await job.runs(2) == pods
    await job.succeed()
    finished = await once(kube, "w", Finished="Succeeded")
    assert finished["spec"] == made["spec"]
    assert [each["uid"] for each in finished["metadata"]["ownerReferences"]] == [job.created["metadata"]["uid"]]
    await behind.runs(2)
    assert len((await kube.request("GET", WORKLOADS))["items"]) == 2
    await process.stop()
    assert not process.logged("cannot update a job")
    process.replayed()


async def test_an_outside_controller_is_told_of_an_eviction_and_says_when_its_workload_is_over(kube, start):
    await kube.create(controlled(workload("w", pods=2)), workload("next", pods=2, priority=-1))
    process = await start(*SERVE)
    await once(kube, "w", Admitted=True)
    high = await Followed.submitted(kube, batch("high").workload_priority_class("p9"))
    await once(kube, "w", Evicted="Preempted", QuotaReserved=False)
    await high.runs(2)
    await high.succeed()
    await once(kube, "w", Admitted=True)
    await set_condition(kube, "w", "Finished", "ItsOwnReason")
    await once(kube, "next", Admitted=True)
    await set_condition(kube, "next", "DeactivationTarget", "EvictedOnManagerCluster")
    stopped = await once(kube, "next", Evicted="Deactivated", DeactivationTarget=False)
    assert stopped["spec"]["active"] is False
    await once(kube, "w", Finished="ItsOwnReason")
    await process.stop()
    process.replayed()


@asynccontextmanager
async def managing(worker, directory):
    """Give the administrator of a second cluster, whose real Kueue sends all the jobs of its queue q to the worker."""
    reach = yaml.safe_load(worker.admin_kubeconfig.read_text())
    reach["clusters"][0]["cluster"] = {
        "server": worker.url,
        "certificate-authority-data": base64.b64encode(worker.ca.read_bytes()).decode(),
    }
    parameters = {"apiGroup": K[:-1], "kind": "MultiKueueConfig", "name": "all"}
    source = {"kubeConfig": {"locationType": "Secret", "location": "worker"}}
    with ControlPlane(worker.programs, directory) as plane:
        async with administering(plane) as manager:
            await install_kueue(manager, port := free_port())
            await manager.create(
                thing("v1", "Secret", "worker", "kueue-system", stringData={"kubeconfig": yaml.safe_dump(reach)}),
                thing(VERSION, "MultiKueueCluster", "worker", spec={"clusterSource": source}),
                thing(VERSION, "MultiKueueConfig", "all", spec={"clusters": ["worker"]}),
                admission_check("remote", f"{K}multikueue", active=None, parameters=parameters),
                flavor(),
                priorities(1),
                queue("q", 100, **checked_by("remote")),
            )
            with kueue_running(plane, port, integrations={"frameworks": ["batch/job"]}):
                yield manager


@pytest.mark.skipif(not os.environ.get("KUEUE"), reason="KUEUE names no binary of Kueue, nor KUEUE_CRDS its CRDs")
async def test_a_real_multikueue_manager_runs_its_job_here_and_again_after_a_preemption(plane, kube, start, tmp_path):
    async def copy_of(job):
        return Followed(kube, await eventually(lambda: attempt(kube.request("GET", job.path)), 120))

    async with webhook_called(kube, start, *SERVE) as webhook, managing(plane, tmp_path) as manager:
        sent = batch("j").workload_priority_class("p1").managed_by(f"{K}multikueue")
        job = await Followed.submitted(manager, sent)
        first = await (await copy_of(job)).runs(2)
        assert set(first.values()) == {"ours"}
        assert (await job.workload(Admitted=True))["status"]["clusterName"] == "worker"

        high = await Followed.submitted(kube, batch("high").workload_priority_class("p9"))
        await job.workload(Evicted=True)
        await high.runs(2)
        await high.succeed()
        again = await copy_of(job)
        assert (await again.runs(2, 120)).keys().isdisjoint(first)
        await again.succeed()
        await job.workload(Finished="Succeeded")
        assert (await job.read())["status"]["succeeded"] == 2
        assert not webhook.process.logged("cannot update a job")


@pytest.mark.skipif(not os.environ.get("APPWRAPPER"), reason="APPWRAPPER names no binary, nor APPWRAPPER_CRD its CRD")
async def test_a_real_app_wrapper_is_admitted_preempted_and_finished(plane, kube, start, tmp_path):
    await put(kube, yaml.safe_load(await asyncio.to_thread(Path(os.environ["APPWRAPPER_CRD"]).read_text)))
    await eventually(lambda: attempt(kube.request("GET", WRAPPERS)))
    silent = {"metrics": {"bindAddress": "0"}, "health": {"bindAddress": "0"}}
    config = {"config.yaml": yaml.safe_dump({"webhooksEnabled": False, "controllerManager": silent})}
    await kube.create(thing("v1", "ConfigMap", "appwrapper-operator-config", "default", data=config))
    await kube.create(queue("default", 9))
    environment = {"KUBECONFIG": str(plane.admin_kubeconfig), "NAMESPACE": "default"}
    with (
        running([os.environ["APPWRAPPER"]], tmp_path / "appwrapper.log", env=environment),
        plane.controller_manager("garbage-collector-controller"),
    ):
        async with webhook_called(kube, start, *SERVE) as webhook:
            inner = JobBuilder("inner").parallelism(2).completions(2).requests(cpu=1).suspend(False)
            (made,) = await kube.create(wrapper("aw", inner))
            assert made["spec"]["suspend"]
            wrapped, job = Followed(kube, made), Followed(kube, inner.build())
            assert set((await job.runs(2)).values()) == {"ours"}
            assert [each["name"] for each in (await wrapped.workload(Admitted=True))["spec"]["podSets"]] == ["aw-0"]

            high = await Followed.submitted(kube, batch("high").workload_priority_class("p9"))
            await high.runs(2)
            assert not await job.pods()
            await high.succeed()
            await job.runs(2, 60)
            await job.succeed()
            await wrapped.workload(Finished="Succeeded")
            assert len((await kube.request("GET", WORKLOADS))["items"]) == 2
            assert not webhook.process.logged("cannot update a job")
            await kube.request("DELETE", WRAPPERS)
