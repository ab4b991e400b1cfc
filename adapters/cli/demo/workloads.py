"""What the demo's teams submit."""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from moorage.adapters.cli.demo.cluster import POOL, Content
from moorage.core.api import GPU
from moorage.core.simulation.api_server import RUNTIME

ELEMENT_SIZE = "moorage.dev/element-size"

_QUEUE, _KUEUE, _KAI = "moorage.dev/queue", "kueue.x-k8s.io/queue-name", "kai.scheduler/queue"
_VOLCANO, _YUNIKORN = "volcano.sh/queue-name", "yunikorn.apache.org/queue"


class WorkloadSpec(NamedTuple):
    """One workload, before it is written as some kind of object. `pod` is the spec of each of its pods."""

    metadata: dict[str, Any]
    pods: int
    pod: dict[str, Any]


def _job(workload: WorkloadSpec) -> list[Content]:
    spec = {"parallelism": workload.pods, "completions": workload.pods, "template": {"spec": workload.pod}}
    return [{"apiVersion": "batch/v1", "kind": "Job", "metadata": workload.metadata, "spec": spec}]


def _application(workload: WorkloadSpec) -> list[Content]:
    """YuniKorn would otherwise take all of a namespace for one application."""
    workload.metadata["labels"]["yunikorn.apache.org/app-id"] = workload.metadata["name"]
    return _job(workload)


def _array(workload: WorkloadSpec) -> list[Content]:
    """It is what `moorage sbatch --array` makes, with four tasks for each that may run at once."""
    (job,) = _job(workload)
    job["spec"] |= {"completionMode": "Indexed", "completions": 4 * workload.pods, "backoffLimitPerIndex": 0}
    job["spec"]["template"]["metadata"] = {"annotations": {ELEMENT_SIZE: "1"}}
    return [job]


def _pytorch(workload: WorkloadSpec) -> list[Content]:
    counts = {"Master": 1, "Worker": workload.pods - 1}
    roles = {role: {"replicas": count, "template": {"spec": workload.pod}} for role, count in counts.items() if count}
    spec = {"pytorchReplicaSpecs": roles}
    return [{"apiVersion": "kubeflow.org/v1", "kind": "PyTorchJob", "metadata": workload.metadata, "spec": spec}]


def _ray(workload: WorkloadSpec) -> list[Content]:
    head = {**workload.pod, "containers": [_container({"cpu": "2", "memory": "16Gi"})]}
    pods = workload.pods
    workers = {"groupName": "gpu", "replicas": pods, "minReplicas": pods, "template": {"spec": workload.pod}}
    cluster = {"headGroupSpec": {"template": {"spec": head}}, "workerGroupSpecs": [workers]}
    spec = {"shutdownAfterJobFinishes": True, "submissionMode": "HTTPMode", "rayClusterSpec": cluster}
    return [{"apiVersion": "ray.io/v1", "kind": "RayJob", "metadata": workload.metadata, "spec": spec}]


def _volcano_job(workload: WorkloadSpec) -> list[Content]:
    tasks = [{"name": "worker", "replicas": workload.pods, "template": {"spec": workload.pod}}]
    spec = {"queue": workload.metadata["labels"].pop(_VOLCANO), "minAvailable": workload.pods, "tasks": tasks}
    return [{"apiVersion": "batch.volcano.sh/v1alpha1", "kind": "Job", "metadata": workload.metadata, "spec": spec}]


def _pod(workload: WorkloadSpec) -> list[Content]:
    return [{"apiVersion": "v1", "kind": "Pod", "metadata": workload.metadata, "spec": workload.pod}]


def _short_gang(workload: WorkloadSpec) -> list[Content]:
    """Its last pod never comes."""
    metadata, name = workload.metadata, workload.metadata["name"]
    metadata["labels"]["moorage.dev/gang"] = name
    metadata["annotations"]["moorage.dev/gang-size"] = str(workload.pods + 1)
    names = (f"{name}-{index}" for index in range(workload.pods))
    return [_pod(workload._replace(metadata=metadata | {"name": each}))[0] for each in names]


def _container(amounts: Mapping[str, str]) -> dict[str, Any]:
    return {"name": "main", "image": "registry.example.com/main", "resources": {"limits": amounts}}


@dataclass(frozen=True)
class Stream:
    """Workloads of one sort, of which a team has up to `most` unfinished. What has several values is drawn at random.

    - `queue`: the key of a label, and its value.
    - `minutes`: the range of runtimes. Its upper end is the time limit too, if the stream is `limited`.
    - `gpus`: for each pod. A pod without any has `cores`.
    - `pause`: the mean minutes until the team looks at its work again, and submits one more.
    """

    namespace: str
    queue: tuple[str, str]
    names: str
    write: Callable[[WorkloadSpec], list[Content]]
    pool: str
    most: int
    minutes: tuple[float, float]
    pods: Sequence[int] = (1,)
    gpus: Sequence[float] = (0,)
    cores: int = 16
    priority: str = ""
    scheduler: str = ""
    limited: bool = True
    pause: float = 0.5

    def draw(self, rng: random.Random, number: int, slowness: float, left: float = 1.0) -> list[Content]:
        """`left` is how much of its run is still to come, for work that is under way at the start."""
        gpus, seconds = rng.choice(self.gpus), 60 * slowness * left
        annotations = {RUNTIME: f"{max(rng.uniform(*self.minutes) * seconds, 1):.1f}"}
        if self.limited:
            annotations["moorage.dev/time-limit"] = f"{int(self.minutes[1] * slowness * left) + 1}m"
        cores = round(10 * gpus) or self.cores
        amounts = {"cpu": str(cores), "memory": f"{cores * (10 if gpus else 3)}Gi"}
        if gpus >= 1:
            amounts[GPU] = str(gpus)
        elif gpus:
            annotations["gpu-fraction"] = str(gpus)
        pod: dict[str, Any] = {"containers": [_container(amounts)], "nodeSelector": {POOL: self.pool}}
        named = {"priorityClassName": self.priority, "schedulerName": self.scheduler}
        metadata = {
            "name": f"{rng.choice(self.names.split())}-{number}",
            "namespace": self.namespace,
            "labels": dict([self.queue]),
            "annotations": annotations,
        }
        return self.write(WorkloadSpec(metadata, rng.choice(self.pods), pod | {k: v for k, v in named.items() if v}))


# fmt: off
STREAMS = (
    Stream("pretraining", (_QUEUE, "pretraining"), "llm-70b llm-8b moe-16x code-34b", _pytorch, "h100",
           most=5, minutes=(40, 110), pods=(2, 4, 4, 6), gpus=(8,), priority="normal"),
    Stream("pretraining", (_QUEUE, "pretraining"), "ablation lr-sweep data-mix", _pytorch, "h100",
           most=5, minutes=(15, 45), gpus=(4, 8), priority="low"),
    Stream("pretraining", (_QUEUE, "pretraining"), "loss-spike-repro", _pytorch, "h100",
           most=1, minutes=(4, 8), pods=(2,), gpus=(8,), priority="urgent", pause=7),
    Stream("alignment", (_QUEUE, "alignment"), "rlhf dpo reward-model", _ray, "h100",
           most=6, minutes=(30, 80), pods=(1, 2), gpus=(8,)),
    Stream("evals", (_QUEUE, "evals"), "mmlu humaneval gsm8k long-context", _job, "h100",
           most=9, minutes=(15, 45), gpus=(2, 4, 4, 8)),
    Stream("vision", (_KUEUE, "vision"), "vit-large segmenter diffusion-xl clip", _pytorch, "a100",
           most=12, minutes=(30, 90), pods=(1, 2), gpus=(4, 8)),
    Stream("speech", (_KUEUE, "speech"), "asr-stream tts diarize", _job, "a100",
           most=6, minutes=(10, 30), gpus=(8,), pause=5),
    Stream("robotics", (_VOLCANO, "robotics"), "grasp-policy sim2real world-model", _volcano_job, "h200",
           most=5, minutes=(30, 90), pods=(1, 2), gpus=(8,)),
    Stream("proteins", (_VOLCANO, "proteins"), "fold docking md-sim", _volcano_job, "h200",
           most=6, minutes=(30, 90), pods=(1, 2), gpus=(4,)),
    Stream("notebooks", (_KAI, "notebooks"), "nb-amara nb-chen nb-ines nb-jonas nb-priya nb-tomas", _pod, "l40s",
           most=18, minutes=(40, 180), gpus=(0.25, 0.5, 0.5, 0.75), scheduler="kai-scheduler", limited=False),
    Stream("serving", (_KAI, "serving"), "embedder reranker guardrail", _pod, "l40s",
           most=10, minutes=(120, 400), gpus=(0.5, 1, 2), scheduler="kai-scheduler", limited=False),
    Stream("data", (_YUNIKORN, "root.etl"), "dedup tokenize crawl-filter", _application, "cpu",
           most=6, minutes=(30, 70), pods=(2, 3), cores=30),
    Stream("data", (_YUNIKORN, "root.reports"), "daily-costs data-quality", _application, "cpu",
           most=3, minutes=(20, 50), cores=32),
    Stream("hpc", (_QUEUE, "hpc"), "climate-ensemble", _array, "slurm", most=1, minutes=(30, 60), pods=(4,), gpus=(2,)),
    # These never start, each for a reason of its own, until their owners give up.
    Stream("alignment", (_QUEUE, "alignmnet"), "red-team", _job, "h100", most=1, minutes=(20, 30), gpus=(4,)),
    Stream("evals", (_QUEUE, "evals"), "needle-test", _job, "h100",
           most=1, minutes=(5, 9), gpus=(1,), scheduler="morage"),
    Stream("hpc", (_QUEUE, "hpc"), "cfd-solver", _short_gang, "slurm",
           most=1, minutes=(20, 30), pods=(3,), gpus=(1,), scheduler="moorage"),
    Stream("data", (_QUEUE, "default"), "graph-join", _job, "cpu", most=1, minutes=(20, 30), cores=96),
)
# Short tasks keep the page moving. An hour of them would take too long to simulate, so they begin in the present.
SHORT_TASKS = Stream("hpc", (_QUEUE, "hpc"), "monte-carlo param-scan lattice", _array, "slurm",
                most=3, minutes=(0.2, 0.7), pods=(5,), gpus=(1,), pause=0.1)
# fmt: on
