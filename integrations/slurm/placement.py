"""Keeps a job's pods to the machines that its options name, by affinity."""

from collections.abc import Sequence
from typing import Any

from moorage.core.decode.first_hosts import FIRST_HOSTS
from moorage.core.decode.gpus import MODELS
from moorage.core.errors import MoorageError
from moorage.integrations.slurm.request import Request

Manifest = dict[str, Any]

HOSTNAME = "kubernetes.io/hostname"
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def confine(job: Manifest, request: Request, gpu_model: str) -> None:
    """Apply --nodelist, --exclude, --constraint and the GPUs' model."""
    template, wanted = job["spec"]["template"], request.constraint
    # A model matches if all its words do, so joining two demands both.
    if models := ",".join("-".join(filter(None, (gpu_model, each))) for each in wanted.models) or gpu_model:
        template["metadata"]["annotations"][MODELS] = models
    if wanted.shared_label:
        template["metadata"]["annotations"]["moorage.dev/topology-required"] = wanted.shared_label
    needs_others = 0 < len(request.only_nodes) < len(request.tasks)
    if needs_others:
        _put_first_pods(job, request.only_nodes)
    lists = {"In": () if needs_others else request.only_nodes, "NotIn": request.excluded_nodes}
    if named := [{"key": HOSTNAME, "operator": key, "values": [*names]} for key, names in lists.items() if names]:
        require(template["spec"], [named])
    if wanted.labels:
        require(template["spec"], [[each for label in choice for each in _having(label)] for choice in wanted.labels])
    if request.only_nodes and len(request.tasks) > 1:
        own = {"matchLabels": {"batch.kubernetes.io/job-name": job["metadata"]["name"]}}
        apart = template["spec"].setdefault("affinity", {}).setdefault("podAntiAffinity", {})
        apart[REQUIRED] = [*apart.get(REQUIRED, ()), {"labelSelector": own, "topologyKey": HOSTNAME}]


def _put_first_pods(job: Manifest, hosts: Sequence[str]) -> None:
    """Affinity is the same for all of a Job's pods, so this takes an annotation that only Moorage reads."""
    template = job["spec"]["template"]
    if "kueue.x-k8s.io/queue-name" in job["metadata"]["labels"] or template["spec"]["schedulerName"] != "moorage":
        raise MoorageError("--nodelist: in a LocalQueue, or with another scheduler, it must list all the job's nodes")
    template["metadata"]["annotations"][FIRST_HOSTS] = ",".join(hosts)


def require(pod: Manifest, choices: Sequence[Sequence[Manifest]]) -> None:
    """Narrow the pod's node affinity to nodes that meet all the expressions of any one choice."""
    required = pod.setdefault("affinity", {}).setdefault("nodeAffinity", {}).setdefault(REQUIRED, {})
    required["nodeSelectorTerms"] = [
        {**term, "matchExpressions": [*term.get("matchExpressions", ()), *choice]}
        for term in required.get("nodeSelectorTerms", [{}])
        for choice in choices
    ]


def _having(label: str) -> list[Manifest]:
    key, _, value = label.partition("=")
    if value:
        return [{"key": key, "operator": "In", "values": [value]}]
    return [{"key": key, "operator": "Exists"}, {"key": key, "operator": "NotIn", "values": ["false"]}]
