"""Moorage with KAI's own programs: in the place of its scheduler beside its pod grouper, and delegating to it."""

import asyncio

import pytest

from moorage.adapters.testing import JobBuilder
from tests.support import dialects as d
from tests.support.actors import loose_crd
from tests.support.control_plane import ControlPlane
from tests.support.helm import documents, widest_rbac
from tests.support.kube import administering, collection, condition, eventually
from tests.support.kueue import thing
from tests.support.programs import find_programs
from tests.support.real_kai import grouper_running, install_kai, kai_running, needs_kai
from tests.support.webhook import attempt, webhook_called

pytestmark = needs_kai

JOB_SET = ("jobset.x-k8s.io/v1alpha2", "JobSet")
GROUPS = collection("scheduling.run.ai/v2alpha2", "PodGroup", "default")
QUEUE, MIN_MEMBER = "kai.scheduler/queue", "kai.scheduler/batch-min-member"
PATIENCE = 180


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    """One of its own, since the other tests have other CRDs of the same names."""

    async def install(plane):
        async with administering(plane) as kube:
            await kube.create(thing("v1", "Namespace", "moorage-system"), documents(widest_rbac()), loose_crd(*JOB_SET))
            await install_kai(kube)
            await kube.create(d.kai_queue("q"))

    with ControlPlane(find_programs(), tmp_path_factory.mktemp("plane")) as plane:
        asyncio.run(install(plane))
        with plane.controller_manager("job-controller"), grouper_running(plane):
            yield plane


@pytest.fixture(autouse=True)
async def _cluster(kube):
    yield
    await kube.request("DELETE", collection("batch/v1", "Job", "default"), propagationPolicy="Background")


async def add_node(kube, name, gpus):
    node = d.node(name, gpus=gpus).build()
    node["status"]["conditions"] = [{"type": "Ready", "status": "True"}]
    await kube.create(node)


async def settled(kube, job, bound, waiting):
    """Wait until the grouper has seen all the Job's pods, so many are bound, and the rest have been told why not."""

    async def reached():
        pods = await kube.items("Pod", labelSelector=f"batch.kubernetes.io/job-name={job}")
        grouped = [pod for pod in pods if "pod-group-name" in pod["metadata"].get("annotations", {})]
        said = sorted(condition(pod).get("status", "") for pod in grouped)
        return said == ["False"] * waiting + ["True"] * bound

    await eventually(reached, PATIENCE, 0.3)


def job_spec(pods, labels=None):
    spec = d.kai_pod("p").build()["spec"] | {"restartPolicy": "Never"}
    return {"parallelism": pods, "template": {"metadata": {"labels": labels or {}}, "spec": spec}}


def job_of(job_set, name, pods):
    """The Job that the JobSet's operator would make for one of its replicated jobs."""
    names = {"jobset-name": job_set["metadata"]["name"], "replicatedjob-name": name, "job-index": "0"}
    labels = {f"jobset.sigs.k8s.io/{key}": value for key, value in names.items()}
    job = thing("batch/v1", "Job", name, "default", spec=job_spec(pods, labels)).build()
    owner = {"apiVersion": JOB_SET[0], "kind": JOB_SET[1], "controller": True}
    job["metadata"]["ownerReferences"] = [owner | {key: job_set["metadata"][key] for key in ("name", "uid")}]
    return job


async def test_a_job_is_scheduled_by_the_group_that_the_grouper_makes(kube, start):
    await add_node(kube, "a", 1)
    await start("--serve", "kai")
    await kube.create(
        thing("batch/v1", "Job", "j", "default", spec=job_spec(3)).label(QUEUE, "q").annotation(MIN_MEMBER, "2")
    )
    await settled(kube, "j", 0, 3)
    await add_node(kube, "b", 1)
    await settled(kube, "j", 2, 1)

    async def allocated():
        groups = (await kube.request("GET", GROUPS))["items"]
        figures = [each.get("status", {}).get("resourcesStatus", {}).get("allocated", {}) for each in groups]
        return [each.get("nvidia.com/gpu") for each in figures] == ["2"]

    await eventually(allocated, PATIENCE, 0.3)


async def test_an_ordered_job_set_starts_with_its_first_job_and_then_its_next_whole(kube, start):
    sizes = {"driver": 1, "workers": 2}
    jobs = [{"name": name, "replicas": 1, "template": {"spec": job_spec(pods)}} for name, pods in sizes.items()]
    spec = {"startupPolicy": {"startupPolicyOrder": "InOrder"}, "replicatedJobs": jobs}
    await eventually(lambda: attempt(kube.request("GET", collection(*JOB_SET))))
    await add_node(kube, "a", 2)
    await start("--serve", "kai")
    (job_set,) = await kube.create(thing(*JOB_SET, "s", "default", spec=spec).label(QUEUE, "q"))
    await kube.create(job_of(job_set, "driver", 1))
    await settled(kube, "driver", 1, 0)
    await kube.create(job_of(job_set, "workers", 2))
    await settled(kube, "workers", 0, 2)
    await add_node(kube, "b", 1)
    await settled(kube, "workers", 2, 0)


async def test_a_delegated_job_is_bound_by_the_real_kai(plane, kube, start):
    await add_node(kube, "a", 1)
    job = JobBuilder("d").parallelism(2).requests(gpus=1).suspend(False).label(QUEUE, "q").annotation(MIN_MEMBER, "2")
    async with webhook_called(kube, start, "--delegate", "kai"), kai_running(plane, period="200ms"):
        await kube.create(job)
        await settled(kube, "d", 0, 2)
        await add_node(kube, "b", 1)
        await settled(kube, "d", 2, 0)
    requests = (await kube.request("GET", collection("scheduling.run.ai/v1alpha2", "BindRequest")))["items"]
    assert sorted(each["spec"]["selectedNode"] for each in requests) == ["a", "b"]
