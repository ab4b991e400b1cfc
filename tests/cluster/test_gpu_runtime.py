"""What a sharing pod is given under each way of setting NVIDIA's software up."""

import json

import pytest

from moorage.adapters.testing import NodeBuilder, PodBuilder
from moorage.core.api import RESERVATIONS
from tests.support.device_plugin import device_plugin, uuid
from tests.support.kube import collection, eventually
from tests.support.webhook import CRDS, attempt, dry_run, put, webhook_called

POLICIES = collection("nvidia.com/v1", "ClusterPolicy")
CLASSES = collection("node.k8s.io/v1", "RuntimeClass")
PLAIN, QUALIFIED = uuid(0), f"k8s.device-plugin.nvidia.com/gpu={uuid(0)}"
SCHEMA = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
CRD = {
    "apiVersion": "apiextensions.k8s.io/v1",
    "kind": "CustomResourceDefinition",
    "metadata": {"name": "clusterpolicies.nvidia.com"},
    "spec": {
        "group": "nvidia.com",
        "scope": "Cluster",
        "names": {"kind": "ClusterPolicy", "plural": "clusterpolicies"},
        "versions": [{"name": "v1", "served": True, "storage": True, "schema": SCHEMA}],
    },
}
# What the GPU Operator's chart installs by default.
DEFAULTS = {"cdi": {"enabled": True}, "operator": {"runtimeClass": "nvidia"}, "toolkit": {"enabled": True}}


@pytest.fixture
async def install(kube):
    async def install(spec, *classes, **fields):
        for name in classes:
            metadata = {"name": name}
            await kube.create(
                {
                    "apiVersion": "node.k8s.io/v1",
                    "kind": "RuntimeClass",
                    "metadata": metadata,
                    "handler": name,
                    **fields,
                }
            )
        if spec is not None:
            await put(kube, CRD)
            policy = {"apiVersion": "nvidia.com/v1", "kind": "ClusterPolicy", "metadata": {"name": "p"}, "spec": spec}
            await eventually(lambda: attempt(kube.create(policy)))

    yield install
    await kube.request("DELETE", CLASSES)
    await attempt(kube.request("DELETE", POLICIES))
    await attempt(kube.request("DELETE", f"{CRDS}/{CRD['metadata']['name']}"))

    async def is_gone():
        return await attempt(kube.request("GET", f"{CRDS}/{CRD['metadata']['name']}")) is None

    await eventually(is_gone)


def share(name="a"):
    return PodBuilder(name).gpu_fraction(0.5).build()


async def started(kube, *pods):
    """Run the first pod, and return it with its reservation pod."""
    async with device_plugin(kube, "n", 2):
        await kube.create(NodeBuilder("n").label("gpu", "yes").allocatable(cpu=4, gpus=2), *pods)
        await kube.bound("a")
    return await kube.pod("a"), await kube.pod("n-gpu-0", RESERVATIONS)


def visible_devices(pod):
    (path,) = (
        each["valueFrom"]["fieldRef"]["fieldPath"]
        for each in pod["spec"]["containers"][0]["env"]
        if each["name"] == "NVIDIA_VISIBLE_DEVICES"
    )
    return pod["metadata"]["annotations"][path.split("'")[1]]


@pytest.mark.parametrize(
    ("spec", "classes", "runtime_class", "devices"),
    [
        pytest.param(DEFAULTS, ["nvidia", "nvidia-cdi"], "nvidia", QUALIFIED, id="the operator's defaults"),
        pytest.param(DEFAULTS | {"operator": {"runtimeClass": "gpu"}}, ["gpu"], "gpu", QUALIFIED, id="a renamed class"),
        pytest.param(DEFAULTS | {"cdi": {"enabled": False}}, ["nvidia"], None, PLAIN, id="CDI off"),
        pytest.param(None, ["nvidia"], "nvidia", PLAIN, id="only a class"),
        pytest.param(None, [], None, PLAIN, id="neither"),
    ],
)
async def test_only_sharing_pods_get_the_class(kube, start, install, spec, classes, runtime_class, devices):
    await install(spec, *classes)
    async with webhook_called(kube, start):
        pod, reservation = await started(kube, share())
        whole = await dry_run(kube, PodBuilder("whole").requests(gpus=1).build())
    assert (pod["spec"].get("runtimeClassName"), visible_devices(pod)) == (runtime_class, devices)
    assert [each["spec"].get("runtimeClassName") for each in (reservation, whole)] == [None, None]
    assert {"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"} in pod["spec"]["tolerations"]


async def test_the_nri_plugin_is_told_in_an_annotation(kube, start, install):
    await install({"cdi": {"enabled": True, "nriPluginEnabled": True}})
    async with webhook_called(kube, start):
        pod, _ = await started(kube, share())
    assert "runtimeClassName" not in pod["spec"]
    assert pod["metadata"]["annotations"]["nvidia.cdi.k8s.io/container.main"] == QUALIFIED


async def test_the_class_brings_its_overhead_and_nodes_and_a_pods_own_class_stays(kube, start, install):
    fields = {"overhead": {"podFixed": {"cpu": "10m"}}, "scheduling": {"nodeSelector": {"gpu": "yes"}}}
    await install(DEFAULTS, "nvidia", "nvidia-legacy", **fields)
    legacy = share()
    legacy["spec"]["runtimeClassName"] = "nvidia-legacy"
    async with webhook_called(kube, start):
        plain = (await dry_run(kube, share("plain")))["spec"]
        pod, _ = await started(kube, legacy)
    assert (plain["overhead"], plain["nodeSelector"]) == ({"cpu": "10m"}, {"gpu": "yes"})
    assert (pod["spec"]["runtimeClassName"], visible_devices(pod)) == ("nvidia-legacy", PLAIN)


async def test_a_pod_that_was_made_before_the_class_says_that_it_lacks_it(kube, start, install):
    await install(DEFAULTS)
    async with webhook_called(kube, start):
        await started(kube, share())

    async def warnings():
        return [message for _, reason, message in await kube.events("a") if reason == "GpuNotExposed"]

    assert "without the RuntimeClass nvidia" in (await eventually(warnings))[0]


async def test_with_cdi_the_configured_class_is_not_the_reservation_pods(kube, start, install, tmp_path):
    await install(DEFAULTS, "nvidia", "mine")
    config = tmp_path / "config.json"
    config.write_text(json.dumps({"plugins": {"gpus": {"settings": {"runtimeClassName": "mine"}}}}))
    async with webhook_called(kube, start, "--config", config):
        pod, reservation = await started(kube, share())
    assert [each["spec"].get("runtimeClassName") for each in (pod, reservation)] == ["mine", None]
    assert visible_devices(pod) == QUALIFIED
