"""Admission checks and autoscalers on a real API server, with the test as their controllers."""

import json
import shutil

import pytest

from moorage.adapters.testing import JobBuilder, NodeBuilder
from tests.support.actors import loose_crd
from tests.support.followed import JOBS, WORKLOADS, Followed
from tests.support.kube import collection, eventually
from tests.support.kueue import VERSION, admission_check, checked_by, flavor, provisioning_check, queue, thing
from tests.support.webhook import attempt, delete_kueue_objects, install_kueue_crds, put

SERVE = ("--serve", "kueue")
CHECKS = collection(VERSION, "AdmissionCheck")
REQUESTS = collection("autoscaling.x-k8s.io/v1", "ProvisioningRequest", "default")
TEMPLATES = collection("v1", "PodTemplate", "default")


@pytest.fixture(autouse=True)
async def _cluster(kube):
    await install_kueue_crds(kube)
    yield
    await kube.request("DELETE", JOBS, propagationPolicy="Background")
    await kube.request("DELETE", CHECKS)
    await kube.request("DELETE", collection(VERSION, "ProvisioningRequestConfig"))
    await delete_kueue_objects(kube)


async def submitted(kube):
    return await Followed.submitted(kube, JobBuilder("j").requests(cpu=1).queue("q").suspend())


async def template_once(job, *, suspended):
    async def found():
        spec = (await job.read())["spec"]
        return spec["suspend"] == suspended and spec["template"]

    return await eventually(found)


async def answer(kube, name, check, state, **fields):
    """Apply one entry, as a check's controller does."""
    entry = {"name": check, "state": state, "message": "", "lastTransitionTime": "2020-01-01T00:00:00Z", **fields}
    body = {
        "apiVersion": VERSION,
        "kind": "Workload",
        "metadata": {"name": name},
        "status": {"admissionChecks": [entry]},
    }
    path, options = f"{WORKLOADS}/{name}/status", {"fieldManager": check, "force": "true"}
    await kube.request("PATCH", path, body, "application/apply-patch+yaml", **options)


async def test_checks_start_and_reject_a_job_across_a_restart_and_no_answer_is_lost(kube, start, proxy, tmp_path):
    async def answer_just_before(call, forward):
        await answer(kube, json.loads(call.body)["metadata"]["name"], "a", "Ready", podSetUpdates=[update])
        return await forward()

    update = {"name": "main", "annotations": {"ticket": "7"}, "nodeSelector": {"zone": "a"}}
    await kube.create(NodeBuilder("n").allocatable(cpu=4), flavor(), queue("q", 1, **checked_by("a", "b")))
    for check in map(admission_check, "ab"):
        (made,) = await kube.create(check)
        await kube.patch(f"{CHECKS}/{made['metadata']['name']}/status", {"status": check.build()["status"]})
    proxy.inject("PUT status", answer_just_before)
    job, process = await submitted(kube), await start(*SERVE, via=proxy)
    workload = await job.workload(QuotaReserved=True, Admitted=False)
    assert [each["state"] for each in workload["status"]["admissionChecks"]] == ["Ready", "Pending"]

    await process.kill()
    assert (await job.read())["spec"]["suspend"]
    shutil.rmtree(tmp_path / "data")
    await answer(kube, workload["metadata"]["name"], "b", "Ready")
    process = await start(*SERVE)
    template = await template_once(job, suspended=False)
    assert (template["metadata"]["annotations"], template["spec"]["nodeSelector"]) == ({"ticket": "7"}, {"zone": "a"})

    await answer(kube, workload["metadata"]["name"], "b", "Rejected")
    assert (await job.workload(Evicted="Deactivated", QuotaReserved=False))["spec"]["active"] is False
    assert "annotations" not in (await template_once(job, suspended=True))["metadata"]
    await process.stop()
    assert not process.logged("cannot update a job")
    process.replayed()


async def test_a_job_starts_on_its_second_provisioning_request_and_leaves_nothing_behind(kube, start):
    async def listed(path):
        return (await kube.request("GET", path))["items"]

    async def autoscale(attempt, outcome):
        async def requested():
            return [each for each in await listed(REQUESTS) if each["metadata"]["name"].endswith(f"-grow-{attempt}")]

        name = (await eventually(requested))[0]["metadata"]["name"]
        template = (await kube.request("GET", f"{TEMPLATES}/ppt-{name}-main"))["template"]
        assert template["spec"]["nodeSelector"] == {"pool": "new"}
        condition = {"type": outcome, "status": "True", "lastTransitionTime": "2020-01-01T00:00:00Z"}
        await kube.patch(f"{REQUESTS}/{name}/status", {"status": {"conditions": [condition]}})
        return name

    async def cleaned_up():
        return not (await listed(REQUESTS) or await listed(TEMPLATES))

    await put(kube, loose_crd("autoscaling.x-k8s.io/v1", "ProvisioningRequest"))
    await eventually(lambda: attempt(kube.request("GET", REQUESTS)))
    check = provisioning_check(retryStrategy={"backoffBaseSeconds": 0})
    await kube.create(flavor(nodeLabels={"pool": "new"}), check, queue("q", 1, **checked_by("grow")))
    job, process = await submitted(kube), await start(*SERVE)
    await autoscale(1, "Failed")
    name = await autoscale(2, "Provisioned")
    annotations = (await template_once(job, suspended=False))["metadata"]["annotations"]
    assert annotations["autoscaling.x-k8s.io/consume-provisioning-request"] == name
    await autoscale(2, "CapacityRevoked")
    await job.workload(Evicted="Deactivated", QuotaReserved=False)
    await eventually(cleaned_up)

    async def status_of_check():
        return (await kube.request("GET", f"{CHECKS}/grow")).get("status")

    assert (await eventually(status_of_check))["conditions"][0]["status"] == "True"
    await process.stop()
    assert not process.logged("cannot update a job")
    process.replayed()


async def test_a_job_that_fits_no_node_starts_once_cluster_autoscaler_shows_itself(kube, start):
    await kube.create(flavor(), queue("q", 1))
    job = await submitted(kube)
    await start(*SERVE)
    await job.workload(QuotaReserved=False)
    await kube.create(thing("v1", "ConfigMap", "cluster-autoscaler-status", "kube-system"))
    try:
        await template_once(job, suspended=False)
    finally:
        await kube.request("DELETE", f"{collection('v1', 'ConfigMap', 'kube-system')}/cluster-autoscaler-status")
