"""Work that names no LocalQueue, on a real API server."""

import pytest
import yaml

from moorage.adapters.testing import NodeBuilder, OwnerBuilder, PodBuilder
from moorage.integrations.kueue.terms import workload_name_of
from tests.support import kueue as k
from tests.support.foreign import controlled
from tests.support.kube import collection, eventually
from tests.support.webhook import delete_kueue_objects, dry_run, install_kueue_crds, job, service, webhook_called

JOBS = collection("batch/v1", "Job", "default")
QUEUE_NAME = f"{k.K}queue-name"


@pytest.fixture(autouse=True)
async def _crds(kube):
    await install_kueue_crds(kube)
    yield
    await kube.request("DELETE", JOBS, propagationPolicy="Background")
    await delete_kueue_objects(kube)


async def test_kueues_own_file_holds_back_a_job_until_it_names_a_queue(kube, start, tmp_path):
    configuration = {
        "apiVersion": f"config.{k.K}v1beta2",
        "kind": "Configuration",
        "webhook": {"port": 9443},
        "manageJobsWithoutQueueName": True,
        "integrations": {"frameworks": ["batch/job", "pod"]},
        "resources": {"quotaCheckStrategy": "IgnoreUndeclared"},
    }
    (path := tmp_path / "kueue.yaml").write_text(yaml.safe_dump(configuration))
    await kube.create(NodeBuilder("n").allocatable(cpu=4), k.flavor(), k.queue("q", 4))
    async with webhook_called(kube, start, "--serve", "kueue", "--config", str(path)):
        assert (await dry_run(kube, PodBuilder("p").scheduler("default-scheduler").build()))["spec"]["schedulingGates"]
        assert not (await dry_run(kube, job("j", namespace="kube-system")))["spec"]["suspend"]
        (created,) = await kube.create(job("j"))
        assert created["spec"]["suspend"]

        async def says_why():
            workloads = await kube.request("GET", collection(k.VERSION, "Workload", "default"))
            return f"needs the label {QUEUE_NAME}" in str(workloads)

        async def suspension_is(value):
            return (await kube.request("GET", f"{JOBS}/j"))["spec"]["suspend"] is value

        await eventually(says_why)
        await kube.patch(f"{JOBS}/j", {"spec": {"suspend": False}})
        await eventually(lambda: suspension_is(True))
        await kube.patch(f"{JOBS}/j", {"metadata": {"labels": {QUEUE_NAME: "q"}}})
        await eventually(lambda: suspension_is(False))
        (workload,) = (await kube.request("GET", collection(k.VERSION, "Workload", "default")))["items"]
        assert workload["spec"]["queueName"] == "q"


async def test_a_default_local_queue_takes_new_jobs_and_an_outage_stops_none(kube, start):
    async with webhook_called(kube, start, "--serve", "kueue") as webhook:
        assert not (await dry_run(kube, job("j")))["spec"]["suspend"]
        await kube.create(k.local_queue("default", "q"))
        taken = await dry_run(kube, job("j"))
        assert (taken["metadata"]["labels"][QUEUE_NAME], taken["spec"]["suspend"]) == ("default", True)
        await webhook.process.kill()
        assert not (await dry_run(kube, job("j")))["spec"]["suspend"]


async def test_a_stateful_sets_new_pod_takes_its_place_in_the_workload_that_kueue_admitted(kube, start):
    await kube.create(NodeBuilder("n").allocatable(cpu=9), k.flavor(), k.queue("q", 2))
    (parent,) = await kube.create(service("StatefulSet", "db", {QUEUE_NAME: "q"}))
    uid = parent["metadata"]["uid"]
    owner = OwnerBuilder("StatefulSet", "db", "apps/v1").uid(uid)
    name = workload_name_of("StatefulSet.apps", "db", uid)
    pod_set = {"name": "main", "count": 2, "template": parent["spec"]["template"]}
    workload = k.thing(k.VERSION, "Workload", name, "default", spec={"queueName": "q", "podSets": [pod_set]})
    await kube.create(controlled(workload, "StatefulSet", "db", "apps/v1", uid))
    assignment = {"name": "main", "count": 2, "flavors": {"cpu": "any"}, "resourceUsage": {"cpu": "2"}}
    status = {"admission": {"clusterQueue": "q", "podSetAssignments": [assignment]}}
    await kube.patch(f"{collection(k.VERSION, 'Workload', 'default')}/{name}/status", {"status": status})

    def pod(ordinal):
        made = PodBuilder(f"db-{ordinal}").requests(cpu=1).owner(owner)
        return made.annotation(f"{k.K}pod-suspending-parent", "statefulset")

    try:
        async with webhook_called(kube, start, "--serve", "kueue"):
            created = await kube.create(pod(0), pod(1), pod(2))
            assert all(each["spec"]["schedulingGates"] for each in created)
            await kube.bound("db-0", "db-1")

            async def the_third_lacks_quota():
                listed = (await kube.request("GET", collection(k.VERSION, "Workload", "default")))["items"]
                admitted = {each["metadata"]["name"][:8]: "admission" in each.get("status", {}) for each in listed}
                return admitted == {"stateful": True, "pod-db-2": False}

            await eventually(the_third_lacks_quota)
    finally:
        await kube.request("DELETE", collection("apps/v1", "StatefulSet", "default"), propagationPolicy="Background")
