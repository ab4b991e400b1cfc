"""The demo's nodes and queues. No tree evicts another's work, so each has nodes of its own."""

import json
from collections.abc import Iterator
from typing import Any

from moorage.adapters.testing import NodeBuilder, QueueBuilder
from moorage.core.api import GPU
from moorage.plugins.vendors import NVIDIA

Content = dict[str, Any]

H100, H200, A100, L40S = "NVIDIA-H100-80GB-HBM3", "NVIDIA-H200", "NVIDIA-A100-SXM4-80GB", "NVIDIA-L40S"
POOL = "example.com/pool"

_ZONE = "topology.kubernetes.io/zone"
_KUEUE = "kueue.x-k8s.io/v1beta2"
# By pool: how many nodes, and the model, GPUs and MiB of each.
_GPU_POOLS = {
    "h100": (24, H100, 8, 81559),
    "h200": (10, H200, 8, 143771),
    "a100": (14, A100, 8, 81920),
    "l40s": (6, L40S, 4, 46068),
    "slurm": (6, L40S, 4, 46068),
}
_CPU_NODES = 8
_PRIORITIES = {"low": 10, "normal": 50, "urgent": 90}


def manifests() -> Iterator[Content]:
    yield from (node.build() for node in _nodes())
    for name, value in _PRIORITIES.items():
        yield _object("scheduling.k8s.io/v1", "PriorityClass", name, value=value)
    yield from (queue.build() for queue in _native())
    for dialect in (_kueue, _volcano, _kai, _yunikorn):
        yield from dialect()


def _nodes() -> Iterator[NodeBuilder]:
    def pool(name: str, count: int) -> Iterator[NodeBuilder]:
        for index in range(1, count + 1):
            yield NodeBuilder(f"{name}-{index:02}").label(POOL, name).label(_ZONE, f"eu-north-1{'ab'[index % 2]}")

    for name, (count, model, gpus, memory) in _GPU_POOLS.items():
        for node in pool(name, count):
            sized = node.allocatable(cpu=12 * gpus, memory=f"{128 * gpus}Gi", gpus=gpus)
            yield sized.label(NVIDIA.model_label, model).gpu_memory(memory)
    yield from (node.allocatable(cpu=64, memory="256Gi") for node in pool("cpu", _CPU_NODES))


def _native() -> Iterator[QueueBuilder]:
    yield QueueBuilder("foundation").guarantee(gpus=192).spec(minRuntime="5m")
    yield QueueBuilder("pretraining").guarantee(gpus=112).spec(parent="foundation", weight=2)
    yield QueueBuilder("alignment").guarantee(gpus=48).limit(gpus=64).spec(parent="foundation")
    yield QueueBuilder("evals").guarantee(gpus=24).limit(gpus=32).spec(parent="foundation", order="StrictFIFO")
    yield QueueBuilder("hpc").guarantee(gpus=24).limit(gpus=24)


def _kueue() -> Iterator[Content]:
    yield _object(_KUEUE, "ResourceFlavor", "a100", spec={"nodeLabels": {POOL: "a100"}})
    for team, gpus in (("vision", 64), ("speech", 48)):
        quotas = {GPU: str(gpus), "cpu": str(12 * gpus), "memory": f"{128 * gpus}Gi"}
        flavor = {"name": "a100", "resources": [{"name": name, "nominalQuota": each} for name, each in quotas.items()]}
        spec = {
            "cohortName": "applied",
            "namespaceSelector": {},
            "preemption": {"reclaimWithinCohort": "Any"},
            "resourceGroups": [{"coveredResources": list(quotas), "flavors": [flavor]}],
        }
        yield _object(_KUEUE, "ClusterQueue", team, spec=spec)
        yield _object(_KUEUE, "LocalQueue", team, team, spec={"clusterQueue": team})


def _volcano() -> Iterator[Content]:
    for team, gpus in (("robotics", 48), ("proteins", 40)):
        yield _object("scheduling.volcano.sh/v1beta1", "Queue", team, spec={"capability": {GPU: str(gpus)}})


def _kai() -> Iterator[Content]:
    queues = (("studio", "", 24, 24), ("notebooks", "studio", 10, 14), ("serving", "studio", 14, 16))
    for name, parent, quota, limit in queues:
        gpu, unlimited = {"quota": quota, "limit": limit, "overQuotaWeight": 1}, {"quota": -1, "limit": -1}
        resources = {"gpu": gpu, "cpu": unlimited, "memory": unlimited}
        yield _object("scheduling.run.ai/v2", "Queue", name, spec={"parentQueue": parent, "resources": resources})


def _yunikorn() -> Iterator[Content]:
    queues = [
        {"name": name, "submitacl": "*", "resources": {"guaranteed": {"vcore": least}, "max": {"vcore": most}}}
        for name, least, most in (("etl", 256, 352), ("reports", 96, 128))
    ]
    config = json.dumps({"partitions": [{"name": "default", "queues": queues}]})
    yield _object("v1", "ConfigMap", "yunikorn-configs", "yunikorn", data={"queues.yaml": config})


def _object(api_version: str, kind: str, name: str, namespace: str = "", **fields: Any) -> Content:
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": name, "namespace": namespace}, **fields}
