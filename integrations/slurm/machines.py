"""Holds a job against the cluster's machines: whether it could ever fit, and what --exclusive comes to.

A submitter may not list nodes, so they come from Moorage's query API, which answers whoever may list pods somewhere.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from fractions import Fraction
from typing import Any, NamedTuple, Protocol, runtime_checkable

from msgspec.structs import replace

from moorage.core.decode.gpus import MODELS
from moorage.core.decode.pod import read_pod
from moorage.core.errors import MoorageError
from moorage.core.model.node import Taint
from moorage.core.model.pod import Pod
from moorage.core.model.quantity import format_amount, parse_amount
from moorage.core.model.selectors import Requirement
from moorage.integrations.shared.gpus import GPU, MIG_PREFIX
from moorage.integrations.slurm.placement import HOSTNAME, require
from moorage.integrations.slurm.pod.step_variables import folded
from moorage.integrations.slurm.request import Gpus, Request
from moorage.integrations.slurm.sizing import is_gpu

Manifest = dict[str, Any]

_INSTANCE_TYPE = "node.kubernetes.io/instance-type"
# Kubernetes gives these taints to a node that is down, cordoned or under pressure, which may pass.
_PASSING = "node.kubernetes.io/"


@runtime_checkable
class Asking(Protocol):
    """A source of objects that can also ask Moorage's query API. Files cannot."""

    def ask(self, resource: str, query: Mapping[str, str]) -> Iterable[Manifest]: ...


class _Machine(NamedTuple):
    """A node. `offers` is what it has for jobs when none is running."""

    name: str
    labels: Mapping[str, str]
    model: str
    taints: list[Taint]
    offers: dict[str, int]

    @property
    def gpus(self) -> dict[str, int]:
        return {name: amount for name, amount in sorted(self.offers.items()) if is_gpu(name)}

    def room_for(self, pod: Pod) -> int:
        return min(self.offers.get(name, 0) // amount for name, amount in _requests(pod).items())


def take_whole(job: Manifest, container: Manifest, request: Request, source: Asking) -> Request:
    """Keep the job to machines of one size, and return the request with all their CPUs and GPUs.

    Every pod is alike, so the size is chosen now: of those that will do, the one with the fewest GPUs.
    """
    pod, nodes = _pod_of(job), len(request.tasks)
    try:
        machines = _machines(source, pod)
    except MoorageError as error:
        problem = f"the size of a machine is not known ({error}); ask for -c, --mem and --gres instead"
        raise MoorageError(f"--exclusive: {problem}") from None
    allowed = [each for each in machines if _allows(pod, each) and _tolerates(pod, each, takes_gpus=True)]
    sizes = defaultdict[object, list[_Machine]](list)
    for machine in allowed:
        if machine.room_for(pod):
            sizes[machine.offers["cpu"] // 1000, *machine.gpus.items()].append(machine)
    listed = [each for each in sizes.values() if not _lacking(request, each)]
    if not (enough := [each for each in listed if len(each) >= nodes]):
        most = max(map(len, listed), default=0)
        problem = (
            f"it needs {nodes} machine(s) of one size that have {_amounts(pod)}, and the cluster has {most} for it"
        )
        raise MoorageError(f"--exclusive: {problem}; ask for less, or leave the option out")
    alike = min(enough, key=lambda each: (sum(each[0].gpus.values()), -len(each), each[0].offers["cpu"]))
    require(job["spec"]["template"]["spec"], [[_selecting(alike, allowed)]])

    def rest(name: str) -> int:
        """Return what a machine has left beside the pod's other containers."""
        others = pod.requests.get(name, 0) - parse_amount(name, container["resources"]["requests"].get(name, 0))
        return min(each.offers.get(name, 0) for each in alike) - others

    cpus = Fraction(rest("cpu"), 1000)
    variables = dict(request.variables)
    if "SLURM_NTASKS" not in variables:
        variables["SLURM_TASKS_PER_NODE"] = folded([max(cpus // request.cpus_per_task, 1)] * nodes)
    gpus = tuple(Gpus(count, resource=name) for name, count in alike[0].gpus.items())
    memory = rest("memory") if request.all_memory else request.memory_bytes
    return replace(request, cpus=cpus, gpus=gpus, memory_bytes=memory, variables=variables)


def _selecting(chosen: list[_Machine], allowed: list[_Machine]) -> Manifest:
    """Select by instance type where that means the same, since a cloud's machines come and go under new names."""
    kind = chosen[0].labels.get(_INSTANCE_TYPE)
    if kind and [each for each in allowed if each.labels.get(_INSTANCE_TYPE) == kind] == chosen:
        return {"key": _INSTANCE_TYPE, "operator": "In", "values": [kind]}
    return {"key": HOSTNAME, "operator": "In", "values": [each.labels.get(HOSTNAME, each.name) for each in chosen]}


def check_fit(job: Manifest, request: Request, source: Asking, note: Callable[[str], None]) -> None:
    """Refuse a feature that no machine has, and with --test-only a job that an idle cluster could not run.

    Without --test-only such a job gets a note, since an autoscaler may add the machines.
    """
    pod, nodes = _pod_of(job), len(request.tasks)
    is_plain = nodes == 1 and not (pod.node_terms or MODELS in pod.annotations or any(map(is_gpu, pod.requests)))
    # Such jobs are submitted by the thousand, and nearly always fit.
    if is_plain and not request.test_only:
        return
    try:
        machines = _machines(source, pod)
        over_limit = _over_limit(job, pod, nodes, source)
    except MoorageError as error:
        if request.test_only:
            raise MoorageError(f"--test-only: cannot tell whether the job would fit: {error}") from None
        return
    for feature in sorted({each for choice in request.constraint.labels for each in choice if "=" not in each}):
        if not any(feature in machine.labels for machine in machines) and len(request.constraint.labels) == 1:
            remedy = f"remove it, or write {feature}=true to wait for a node with that label"
            raise MoorageError(f"--constraint: {feature} is no known model of GPU, and no node's label; {remedy}")
    # A flavor may add tolerations.
    is_kueues = "kueue.x-k8s.io/queue-name" in job["metadata"]["labels"]
    allowed = [each for each in machines if _allows(pod, each) and (is_kueues or _tolerates(pod, each))]
    room = sum(min(each.room_for(pod), 1 if request.only_nodes else nodes) for each in allowed)
    problem = over_limit
    if room < nodes:
        problem = (
            f"it needs {nodes} node(s) with {_amounts(pod)}, and even when idle the {len(allowed)} of the cluster's "
            f"{len(machines)} machine(s) that it may use have room for {room}"
        )
    elif lacking := _lacking(request, [each for each in allowed if each.room_for(pod)]):
        problem = f"--nodelist names {lacking[0]}, which is no machine that it may use and that has {_amounts(pod)}"
    if problem and request.test_only:
        raise MoorageError(f"the job could not start: {problem}")
    if problem:
        note(f"the job cannot start until the cluster changes: {problem}")


def _lacking(request: Request, machines: list[_Machine]) -> list[str]:
    """Return the machines of --nodelist that the job must have, and that are not among these."""
    hosts = {each.labels.get(HOSTNAME, each.name) for each in machines}
    return [name for name in request.only_nodes if name not in hosts and len(request.only_nodes) <= len(request.tasks)]


def _over_limit(job: Manifest, pod: Pod, nodes: int, source: Asking) -> str:
    labels = job["metadata"]["labels"]
    if "kueue.x-k8s.io/queue-name" in labels:
        return ""
    queues = {each["name"]: each for each in source.ask("queues", {"namespace": pod.namespace})}
    name = labels.get("moorage.dev/queue", "default")
    while queue := queues.pop(name, None):
        for quota in queue["quotas"]:
            resource = quota["resource"]
            needed = nodes * pod.requests.get(resource, 0)
            if not quota["pool"] and quota["limit"] is not None and needed > _amount(resource, quota["limit"]):
                return f"it needs {format_amount(resource, needed)} {resource}, which is over the queue {name}'s limit"
        name = queue["parent"]
    return ""


def _pod_of(job: Manifest) -> Pod:
    template = job["spec"]["template"]
    metadata = {**template["metadata"], "name": job["metadata"]["name"], "namespace": job["metadata"]["namespace"]}
    try:
        return read_pod({"metadata": metadata, "spec": template["spec"]})
    except ValueError as error:
        raise MoorageError(f"the job's pods could not be scheduled: {error}") from None


def _machines(source: Asking, pod: Pod) -> list[_Machine]:
    keys = {HOSTNAME, _INSTANCE_TYPE, *(each.key for term in pod.node_terms or () for each in term.match_expressions)}
    return [
        _Machine(
            name=row["name"],
            labels=row["detail"]["labels"],
            model=row["gpuModel"],
            taints=[Taint(**each) for each in row["detail"]["taints"]],
            offers={name: _amount(name, number) for name, number in row["detail"]["offers"].items()},
        )
        for row in source.ask("nodes", {"namespace": pod.namespace, "detail": ",".join(sorted(keys))})
    ]


def _amount(resource: str, number: float) -> int:
    return round(number * 1000 if resource == "cpu" else number)


def _requests(pod: Pod) -> dict[str, int]:
    return {name: amount for name, amount in sorted(pod.requests.items()) if amount and name != "pods"}


def _amounts(pod: Pod) -> str:
    return ", ".join(f"{name}={format_amount(name, amount)}" for name, amount in _requests(pod).items())


def _allows(pod: Pod, machine: _Machine) -> bool:
    models = pod.annotations.get(MODELS)
    if models and not Requirement("", "Spells", tuple(models.split(","))).accepts(machine.model):
        return False
    return pod.node_terms is None or any(term.matches(machine.name, machine.labels) for term in pod.node_terms)


def _tolerates(pod: Pod, machine: _Machine, *, takes_gpus: bool = False) -> bool:
    """A pod that takes a machine's GPUs will be given a toleration of the taint that has their name."""
    taken = {GPU if name.startswith(MIG_PREFIX) else name for name in machine.gpus if takes_gpus}
    return all(
        each.effect == "PreferNoSchedule"
        or each.key.startswith(_PASSING)
        or each.key in taken
        or each.tolerated_by(pod)
        for each in machine.taints
    )
