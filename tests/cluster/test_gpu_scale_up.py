"""Waiting shares as an autoscaler sees them, with the test as the autoscaler."""

from moorage.adapters.testing import NodeBuilder, PodBuilder
from moorage.core.api import GPU, RESERVATIONS
from tests.support.device_plugin import device_plugin
from tests.support.kube import condition, eventually, pod_path


async def asking(kube, count):
    """Wait for so many scale-up pods, each as Cluster Autoscaler and Karpenter require a pod to be."""

    async def found():
        pods = await kube.items("Pod", labelSelector="moorage.dev/gpu-scale-up")
        seen = [
            (condition(pod).get("status"), condition(pod).get("reason"), pod["spec"].get("nodeName")) for pod in pods
        ]
        return seen == [("False", "Unschedulable", None)] * count and [pods]

    return (await eventually(found))[0]


async def test_shares_ask_for_whole_gpus_until_their_node_has_come(kube, start):
    shares = PodBuilder("p").gpu_fraction(0.5).requests(cpu=1).node_selector("pool", "cloud").tolerates("gpu")
    await kube.create(shares.replicas(4))
    await start()
    for pod in await asking(kube, 2):
        spec = pod["spec"]
        assert spec["containers"][0]["resources"]["requests"] == {"cpu": "2", GPU: "1"}
        required = spec["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
        assert [term["matchExpressions"] for term in required["nodeSelectorTerms"]] == [
            [
                {"key": "pool", "operator": "In", "values": ["cloud"]},
                {"key": "moorage.dev/shard", "operator": "DoesNotExist"},
            ]
        ]
        assert "gpu" in [each.get("key") for each in spec["tolerations"]]
        assert spec["schedulerName"] not in ("default-scheduler", "moorage")
    async with device_plugin(kube, "n", 2):
        await kube.create(NodeBuilder("n").label("pool", "cloud").allocatable(cpu=4, gpus=2))
        await kube.bound("p-0", "p-1", "p-2", "p-3")
    await asking(kube, 0)


async def test_one_that_is_deleted_comes_back_and_one_whose_share_went_meanwhile_goes(kube, start, tmp_path):
    process = await start()
    await kube.create(PodBuilder("p").gpu_memory(2000))
    (first,) = await asking(kube, 1)
    await kube.request("DELETE", pod_path(first["metadata"]["name"], RESERVATIONS))
    (second,) = await asking(kube, 1)
    assert second["metadata"]["uid"] != first["metadata"]["uid"]
    await process.kill()
    (tmp_path / "data").rename(tmp_path / "lost")
    await kube.delete_pod("p")
    await start()
    await asking(kube, 0)
