"""The nodes and pods of the speed benchmarks."""

import random
from collections.abc import Iterator

from moorage.adapters.testing import NodeBuilder, PodBuilder

SCHEDULER_NAME = "moorage"
HOSTNAME = "kubernetes.io/hostname"
ZONE = "topology.kubernetes.io/zone"
GPU = "nvidia.com/gpu"
ZONES = 3
REPLICAS = 50


def node_name(index: int) -> str:
    return f"node-{index:05}"


def pod_name(index: int) -> str:
    return f"pod-{index:05}"


def nodes(count: int) -> Iterator[NodeBuilder]:
    for index in range(count):
        node = NodeBuilder(name := node_name(index)).label(HOSTNAME, name).label(ZONE, f"zone-{index % ZONES}")
        if index % 4 == 0:
            yield node.allocatable(cpu=96, memory="768Gi", gpus=8).taint(GPU)
        else:
            yield node.allocatable(cpu=64, memory="256Gi")


def pods(count: int) -> Iterator[PodBuilder]:
    """Give pods of 30 sizes, some with GPUs and some tied to a zone: 360 shapes."""
    rng = random.Random(1)
    for index in range(count):
        pod = PodBuilder(pod_name(index)).scheduler(SCHEDULER_NAME).label("team", f"team-{index % 20}")
        pod = pod.requests(cpu=rng.choice(["250m", "500m", 1, 2, 3, 4]), memory=f"{rng.choice([1, 2, 4, 8, 16])}Gi")
        if rng.random() < 0.15:
            pod = pod.requests(gpus=rng.choice([1, 2])).tolerates(GPU)
        yield pod.node_selector(ZONE, f"zone-{rng.randrange(ZONES)}") if rng.random() < 0.3 else pod


def unlike_pods(count: int) -> Iterator[PodBuilder]:
    """No two ask for the same."""
    return (pod.requests(memory=f"{1024 + index}Mi") for index, pod in enumerate(pods(count)))


def spread_pods(count: int) -> Iterator[PodBuilder]:
    """Give services whose replicas each need a node of their own, and must be spread evenly over the zones."""
    for index in range(count):
        service = index // REPLICAS
        own = {"app": f"app-{service}"}
        pod = PodBuilder(pod_name(index)).scheduler(SCHEDULER_NAME).label("app", own["app"])
        pod = pod.requests(cpu=1 + service % 4, memory=f"{2 + service % 5}Gi")
        yield pod.anti_affinity(own, HOSTNAME).spread(own, ZONE)


def running_pods(count: int, node_count: int) -> Iterator[PodBuilder]:
    """With 30 of these on each node, about half of it is left."""
    for index in range(count):
        pod = PodBuilder(f"running-{index:06}").scheduler(SCHEDULER_NAME).label("team", f"team-{index % 20}")
        yield pod.requests(cpu=1, memory="4Gi").tolerates(GPU).on(node_name(index % node_count))


def unplaceable_pods(count: int) -> Iterator[PodBuilder]:
    """Each asks for too many cores, for too many GPUs or for a zone that there is not. A fifth are in gangs."""
    for index, pod in enumerate(pods(count)):
        flawed = (pod.requests(cpu=128), pod.requests(gpus=16), pod.node_selector(ZONE, "nowhere"))[index // 10 % 3]
        flawed = flawed.named(f"waiting-{index:05}")
        yield flawed.gang(f"gang-{index // 10}", 10) if index // 10 % 5 == 0 else flawed
