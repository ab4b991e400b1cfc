"""A GPU that loses its reservation pod while it is shared goes to nobody else."""

import asyncio

import pytest

from moorage.adapters.testing import NodeBuilder, PodBuilder
from moorage.core.api import ALLOTTED, RESERVATIONS
from tests.support.device_plugin import device_plugin, uuid
from tests.support.kube import eventually, pod_path

FIRST = pod_path("n-gpu-0", RESERVATIONS)


def share(name, fraction=0.6):
    return PodBuilder(name).gpu_fraction(fraction)


def whole(name):
    return PodBuilder(name).requests(gpus=1)


async def named(kube, name):
    await kube.bound(name)
    return (await kube.pod(name))["metadata"]["annotations"][f"{ALLOTTED}gpu-uuids"]


async def until_reserved(kube, plugin, *gpus):
    """Wait until there is a reservation pod for each of these GPUs, and no other."""

    async def is_so():
        pods = await kube.items("Pod", fieldSelector=f"metadata.namespace={RESERVATIONS}")
        return sorted(plugin.gpus.get(pod["metadata"]["uid"], [""])[0] for pod in pods) == sorted(gpus)

    await eventually(is_so)


async def force_delete(kube):
    await kube.request("DELETE", FIRST, gracePeriodSeconds="0")


async def evict(kube):
    await kube.request(
        "POST", f"{FIRST}/eviction", {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "n-gpu-0"}}
    )


async def fail(kube):
    await kube.patch(f"{FIRST}/status", {"status": {"phase": "Failed", "reason": "Evicted"}})


@pytest.mark.parametrize("lose", [force_delete, evict, fail])
async def test_no_pod_is_given_the_gpu_before_it_is_reserved_again(kube, start, lose):
    await start()
    async with device_plugin(kube, "n", 3) as plugin:
        await kube.create(NodeBuilder("n").allocatable(gpus=3), share("a"))
        assert await named(kube, "a") == uuid(0)
        plugin.reporting = False
        await lose(kube)
        # The device plugin would give either of them the first GPU.
        await kube.create(whole("whole"), share("apart"), share("joins", 0.4))
        for name in ("whole", "apart", "joins"):
            await kube.waiting(name, "WaitingForDevice", "to be reserved again")
        plugin.reporting = True
        await kube.bound("whole")
        (own,) = await eventually(lambda: plugin.gpus_of("whole"))
        assert {own, await named(kube, "apart")} == {uuid(1), uuid(2)}
        assert await named(kube, "joins") != own
        await until_reserved(kube, plugin, uuid(0), await named(kube, "apart"))
        assert plugin.rejected == []


async def test_it_is_found_among_the_free_gpus_after_a_restart_with_no_log(kube, start, tmp_path):
    process = await start()
    async with device_plugin(kube, "n", 4) as plugin:
        await kube.create(NodeBuilder("n").allocatable(gpus=4), share("a"))
        assert await named(kube, "a") == uuid(0)
        await process.kill()
        (tmp_path / "data").rename(tmp_path / "lost")
        plugin.order.reverse()
        await force_delete(kube)
        await start()
        await until_reserved(kube, plugin, uuid(0))
        await kube.create(share("joins", 0.4))
        assert await named(kube, "joins") == uuid(0)
        for name in ("a", "joins"):
            await kube.delete_pod(name)
        await until_reserved(kube, plugin)


async def test_a_gpu_that_another_pod_took_closes_the_node_until_that_ends(kube, start):
    process = await start()
    async with device_plugin(kube, "n", 3) as plugin:
        await kube.create(NodeBuilder("n").allocatable(gpus=3), share("a"))
        await kube.bound("a")
        await process.kill()
        await force_delete(kube)
        await kube.create(whole("taker").scheduler("other").on("n"))
        assert await eventually(lambda: plugin.gpus_of("taker")) == [uuid(0)]
        await start()
        await until_reserved(kube, plugin, uuid(1), uuid(2))
        await asyncio.sleep(1)
        await kube.create(whole("whole"), share("joins", 0.4))
        for name in ("whole", "joins"):
            await kube.waiting(name, saying="lost its reservation pod")
        await kube.finish("taker")
        assert await named(kube, "joins") == uuid(0)
        await kube.bound("whole")
        assert await eventually(lambda: plugin.gpus_of("whole")) != [uuid(0)]
        assert "deletionTimestamp" not in (await kube.pod("a"))["metadata"]


async def test_replicas_that_no_label_tells_of_are_not_taken_for_two_gpus(kube, start):
    await start()
    await kube.create(NodeBuilder("n").allocatable(gpus=2), share("a"))
    async with device_plugin(kube, "n", 1) as plugin:
        await kube.bound("a")
    await kube.create(share("b"))
    second = await eventually(lambda: kube.items("Pod", fieldSelector="metadata.name=n-gpu-1"))
    plugin.gpus[second[0]["metadata"]["uid"]] = [uuid(0)]
    await plugin.sync()
    await kube.waiting("b", "SchedulerError", "gave out one GPU twice")
