"""Containers get the devices that Moorage allocates, from a real kubelet and a real DRA driver.

The driver is dra-example-driver v0.2.0, and DRA_DRIVER is the path of its program dra-example-kubeletplugin. Its GPUs
are imaginary: a container that is given one gets environment variables that name it, its claim and its configuration.
"""

import os
from pathlib import Path

import pytest

from tests.node.cluster import GPU, NODES
from tests.node.jobs import queue
from tests.node.programs import cdi_containerd
from tests.node.worker import Dra

pytestmark = pytest.mark.skipif(
    not os.environ.get("DRA_DRIVER"), reason="DRA_DRIVER names no dra-example-kubeletplugin: see docs/devices.md"
)

DRIVER, GPUS_PER_NODE = "gpu.example.com", 4
API = "resource.k8s.io/v1"
CLAIMS, TEMPLATES = (f"/apis/{API}/namespaces/default/{each}" for each in ("resourceclaims", "resourceclaimtemplates"))
# Each configuration, and the variables that show it. Neither is the driver's default.
OF_CLASS = {"strategy": "TimeSlicing", "timeSlicingConfig": {"interval": "Long"}}
SLICED = {"SHARING_STRATEGY": "TimeSlicing", "TIMESLICE_INTERVAL": "Long"}
OF_CLAIM = {"strategy": "SpacePartitioning", "spacePartitioningConfig": {"partitionCount": 7}}
PARTITIONED = {"SHARING_STRATEGY": "SpacePartitioning", "PARTITION_COUNT": "7"}
# `show NAME` writes the driver's variables to that file, which appears only once it is whole.
SHOW = "show() { { env | grep ^GPU_DEVICE_ || true; echo end; } >/shared/.$1; mv /shared/.$1 /shared/$1; }\n"


@pytest.fixture(scope="module")
def dra():
    return Dra(Path(os.environ["DRA_DRIVER"]).resolve(strict=True), cdi_containerd(), GPUS_PER_NODE)


@pytest.fixture(scope="module")
def ada(admin, new):
    admin.install(new)
    spec = {
        "selectors": [{"cel": {"expression": f"device.driver == '{DRIVER}'"}}],
        "config": [config(OF_CLASS)],
        # So the devices count as GPUs in quota, and a pod can ask for them without a claim.
        "extendedResourceName": GPU,
    }
    admin.apply({"apiVersion": API, "kind": "DeviceClass", "metadata": {"name": DRIVER}, "spec": spec})
    return admin.researcher()


@pytest.fixture(autouse=True)
def _no_claim_left(cluster):
    """It ends after `jobs`, which removes the pods. A claim that outlived them would keep its devices for ever."""
    yield
    cluster.until("all claims have gone", lambda: not cluster.get(CLAIMS)["items"])


def config(sharing, *requests):
    parameters = {"apiVersion": "gpu.resource.example.com/v1alpha1", "kind": "GpuConfig", "sharing": sharing}
    return {"opaque": {"driver": DRIVER, "parameters": parameters}} | ({"requests": list(requests)} if requests else {})


def request(name, count=1, *, index=None):
    selectors = [{"cel": {"expression": f"device.attributes['{DRIVER}'].index {index}"}}] if index else []
    return {"name": name, "exactly": {"deviceClassName": DRIVER, "count": count, "selectors": selectors}}


def claiming(cluster, job, *requests, configs=()):
    """Give each of the Job's pods a claim of its own, from a template that is made here.

    kubectl would sort the keys of the opaque parameters. Other clients do not, and such a claim is harder to write to.
    """
    name, pod = job["metadata"]["name"], job["spec"]["template"]["spec"]
    devices = {"requests": requests, "config": configs}
    cluster.post(TEMPLATES, {"metadata": {"name": name}, "spec": {"spec": {"devices": devices}}})
    pod["resourceClaims"] = [{"name": "gpus", "resourceClaimTemplateName": name}]
    pod["containers"][0]["resources"]["claims"] = [{"name": "gpus"}]
    return job


def claim_of(cluster, pod):
    """Return the pod's one claim. The pod must be ours, since kube-scheduler runs too and could have allocated it."""
    assert pod["spec"]["schedulerName"] == "moorage"
    claims = cluster.get(CLAIMS)["items"]
    (claim,) = (each for each in claims if each["metadata"]["ownerReferences"][0]["uid"] == pod["metadata"]["uid"])
    return claim


def results(claim):
    return claim["status"].get("allocation", {}).get("devices", {}).get("results", [])


def variables(claim, configured):
    """Return what a container must see that has these requests of the claim, each with its configuration."""
    expected = {}
    for result in (each for each in results(claim) if each["request"] in configured):
        prefix = f"GPU_DEVICE_{result['device'].removeprefix('gpu-')}"
        details = configured[result["request"]] | {"RESOURCE_CLAIM": claim["metadata"]["uid"]}
        expected |= {prefix: result["device"]} | {f"{prefix}_{name}": value for name, value in details.items()}
    return expected


def shown(jobs, name):
    return dict(line.split("=") for line in jobs.written(name)[:-1])


def devices_seen(cluster, jobs, name, configured, count):
    """Check that each pod sees exactly its claim's devices, and return (node, request, device) for all of them."""
    seen = [shown(jobs, f"{name}-{index}") for index in range(count)]
    devices = []
    for pod in jobs.pods(name):
        claim, index = claim_of(cluster, pod), pod["metadata"]["labels"]["batch.kubernetes.io/job-completion-index"]
        assert seen[int(index)] == variables(claim, configured)
        assert {each["pool"] for each in results(claim)} == {pod["spec"]["nodeName"]}
        devices += [(each["pool"], each["request"], each["device"]) for each in results(claim)]
    return sorted(devices)


def test_a_gang_waits_whole_and_then_its_containers_get_the_allocated_devices(cluster, ada, jobs):
    first = jobs.manifest("first", SHOW + "show first-$I; await first-done")
    ada.create(claiming(cluster, first, request("gpu", index="== 3")))
    ((_, _, taken),) = devices_seen(cluster, jobs, "first", {"gpu": SLICED}, 1)
    assert taken == "gpu-3"

    gang = jobs.manifest("gang", SHOW + "show gang-$I; await done", pods=4)
    requests = request("high", index=">= 2"), request("low", index="< 2")
    ada.create(claiming(cluster, gang, *requests, configs=[config(OF_CLAIM, "high")]))
    jobs.waiting("gang", 4, "Unschedulable")
    assert "room for 3 of the 4 pod(s)" in ada.explain("job/gang")
    assert [results(claim_of(cluster, pod)) for pod in jobs.pods("gang")] == [[]] * 4

    jobs.let_go("first-done")
    on_each_node = [("high", "gpu-2"), ("high", "gpu-3"), ("low", "gpu-0"), ("low", "gpu-1")]
    assert devices_seen(cluster, jobs, "gang", {"high": PARTITIONED, "low": SLICED}, 4) == [
        (node, *each) for node in NODES for each in on_each_node
    ]
    jobs.let_go("done")
    assert jobs.outcome("gang") == "Complete"


def test_a_preemption_passes_a_device_on_once_its_victim_has_gone(cluster, admin, ada, jobs):
    admin.apply(queue("owners", guarantee={GPU: 1}), queue("borrowers"))
    # Neither the kubelet nor this driver keeps a device from two pods, so only the scheduler can keep this order.
    training = """
        if [ -e /shared/checkpoint-$I ]; then show resumed-$I; echo resumed >>/shared/order; exit; fi
        trap 'sleep 8; touch /shared/checkpoint-$I; echo saved >>/shared/order; exit 143' TERM
        echo began >>/shared/order
        show borrower-$I
        await never
    """
    borrower = jobs.manifest("borrower", SHOW + training, pods=2, labels={"moorage.dev/queue": "borrowers"})
    ada.create(claiming(cluster, borrower, request("gpus", GPUS_PER_NODE)))
    borrowed = devices_seen(cluster, jobs, "borrower", {"gpus": SLICED}, 2)

    urgent = "echo urgent >>/shared/order; show owner-$I; await done"
    owner = jobs.manifest("owner", SHOW + urgent, labels={"moorage.dev/queue": "owners"})
    ada.create(claiming(cluster, owner, request("gpus"), configs=[config(OF_CLAIM)]))
    (passed_on,) = devices_seen(cluster, jobs, "owner", {"gpus": PARTITIONED}, 1)
    assert passed_on in borrowed
    assert all("owner" in message for message in jobs.events("Preempted"))

    jobs.let_go("done")
    assert (jobs.outcome("owner"), jobs.outcome("borrower")) == ("Complete", "Complete")
    assert jobs.lines("order") == ["began", "began", "saved", "saved", "urgent", "resumed", "resumed"]
    every_device = {f"gpu-{index}" for index in range(GPUS_PER_NODE)}
    assert [every_device - set(shown(jobs, f"resumed-{index}").values()) for index in range(2)] == [set()] * 2


def test_containers_that_ask_for_an_extended_resource_each_get_devices_of_their_own(cluster, ada, jobs):
    asked = {"one": 1, "none": 0, "two": 2}
    job, containers = jobs.manifest("plain", ""), []
    for name, count in asked.items():
        alone = jobs.manifest(name, SHOW + f"show {name}; await done", gpus=count)
        containers.append(alone["spec"]["template"]["spec"]["containers"][0] | {"name": name})
    job["spec"]["template"]["spec"]["containers"] = containers
    ada.create(job)

    seen = {name: shown(jobs, name) for name in asked}
    (pod,) = jobs.pods("plain")
    claim, mappings = claim_of(cluster, pod), pod["status"]["extendedResourceClaimStatus"]["requestMappings"]
    assert seen == {
        name: variables(claim, {each["requestName"]: SLICED for each in mappings if each["containerName"] == name})
        for name in asked
    }
    devices = {name: [each for each in seen[name].values() if each.startswith("gpu-")] for name in asked}
    assert {name: len(each) for name, each in devices.items()} == asked
    assert sorted(devices["one"] + devices["two"]) == sorted({each["device"] for each in results(claim)})
    jobs.let_go("done")
    assert jobs.outcome("plain") == "Complete"
