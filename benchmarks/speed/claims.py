"""Drains a backlog of pods that ask for GPUs through DRA claims, which the claim controller has already generated."""

import random
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import click

from benchmarks.speed.backlog import drain
from benchmarks.speed.checks import check_placement
from benchmarks.speed.clusters import HOSTNAME, SCHEDULER_NAME, node_name, pod_name
from benchmarks.speed.figures import Figures, Rounds
from benchmarks.speed.stage import PATIENCE_SECONDS, create, staged
from moorage.adapters.testing import (
    DeviceBuilder,
    DeviceClassBuilder,
    DeviceRequestBuilder,
    NodeBuilder,
    PodBuilder,
    ResourceClaimTemplateBuilder,
    ResourceSliceBuilder,
)
from tests.support.dra import CLAIM_CONTROLLER, claims_by_name, consumer, devices_of
from tests.support.kube import Kube, eventually

DRIVER = "gpu.nvidia.com"
DEVICES_PER_NODE = 8
TEMPLATES = {
    "one": DeviceRequestBuilder(),
    "two": DeviceRequestBuilder(count=2),
    "h100": DeviceRequestBuilder().where(f"device.attributes['{DRIVER}'].productName == 'H100'"),
}


async def race(contestants: Mapping[str, Callable], node_count: int, pod_count: int, rounds: int) -> dict[str, Figures]:
    results = Rounds(f"{pod_count:,} pods with claims on {node_count:,} nodes")
    async with staged(0, partial(_fill, node_count, pod_count), [CLAIM_CONTROLLER]) as copy:
        for _ in range(rounds):
            for name, contestant in contestants.items():
                results.add(name, await drain(copy, contestant, pod_count, _check_devices))
    return results.medians()


async def _fill(node_count: int, pod_count: int, kube: Kube) -> None:
    async def all_generated() -> bool:
        return all("resourceClaimStatuses" in pod["status"] for pod in await kube.items("Pod"))

    templates = (ResourceClaimTemplateBuilder(name).request(request) for name, request in TEMPLATES.items())
    await kube.create(DeviceClassBuilder(DRIVER), templates)
    await create(kube, _nodes_and_slices(node_count))
    await create(kube, _pods(pod_count))
    await eventually(all_generated, seconds=PATIENCE_SECONDS, every=3)


def _nodes_and_slices(count: int) -> Iterator[NodeBuilder | ResourceSliceBuilder]:
    """Half the nodes have H100s. Each device has a uuid of its own, as NVIDIA's do."""
    for index in range(count):
        yield NodeBuilder(name := node_name(index)).label(HOSTNAME, name).allocatable(cpu=96, memory="768Gi")
        devices = (
            DeviceBuilder(f"gpu-{at}")
            .attribute("productName", "H100" if index % 2 else "A100")
            .attribute("uuid", f"GPU-{index}-{at}")
            .capacity("memory", "80Gi")
            for at in range(DEVICES_PER_NODE)
        )
        yield ResourceSliceBuilder(name, DRIVER).devices(*devices)


def _pods(count: int) -> Iterator[PodBuilder]:
    """Five of them for each node take three quarters of the devices. Only the older half ask for a model."""
    rng = random.Random(1)
    for index in range(count):
        pod = PodBuilder(pod_name(index)).scheduler(SCHEDULER_NAME)
        pod = pod.requests(cpu=rng.choice([1, 2, 4, 8]), memory=f"{rng.choice([8, 16, 32])}Gi")
        yield pod.claim_template(rng.choice(["one", "one", "one", "two", "h100" if index < count / 2 else "one"]))


async def _check_devices(kube: Kube) -> None:
    """Each pod's claim must be reserved for it, with the right devices of its node, which no other claim has."""
    await check_placement(kube)
    claims, faults = await claims_by_name(kube), []
    for pod in await kube.items("Pod"):
        claim, node = claims[pod["status"]["resourceClaimStatuses"][0]["resourceClaimName"]], pod["spec"]["nodeName"]
        asked, pools = (
            claim["spec"]["devices"]["requests"][0]["exactly"],
            [each.split("/")[0] for each in devices_of(claim)],
        )
        is_right_model = "selectors" not in asked or int(node.rpartition("-")[2]) % 2
        if pools != [node] * asked["count"] or not is_right_model or claim["status"]["reservedFor"] != [consumer(pod)]:
            faults.append(f"{pod['metadata']['name']} does not have its devices")
    given = Counter(device for claim in claims.values() for device in devices_of(claim))
    faults += [f"{device} is given twice" for device, times in given.items() if times > 1]
    if faults:
        raise click.ClickException(", ".join(faults[:10]))
