"""Work that names no LocalQueue, on a real API server."""

import pytest
import yaml

from moorage.adapters.testing import NodeBuilder, PodBuilder
from tests.support import kueue as k
from tests.support.kube import collection, eventually
from tests.support.webhook import delete_kueue_objects, dry_run, install_kueue_crds, job, webhook_called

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
