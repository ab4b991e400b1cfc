"""Short spellings for scenarios."""

from types import SimpleNamespace

from moorage.adapters.testing import NodeBuilder, OwnerBuilder, PodBuilder, QueueBuilder
from moorage.core.api import Claim, Share, Sharing, hookimpl, timestamp

GPU = "nvidia.com/gpu"
JOB = OwnerBuilder("Job", "job", "batch/v1")
# The default queue, set to preempt whatever work that destroys.
AT_ONCE = QueueBuilder("default").spec(preemptionTiming="Immediate")

# A plugin by which whoever asks has the better claim, which makes for an eviction loop.
_GRABBING = Sharing(
    name="Grabbing",
    divide=lambda account, total, wants, view: [Share(0, 0, 0)] * len(wants),
    order=lambda queue, view: (),
    claim=lambda queue, usage, asking: Claim.GUARANTEED if asking else Claim.BORROWED,
)
GRABBING = {"grabbing": SimpleNamespace(moorage_sharing=hookimpl(lambda: [_GRABBING]))}


def gpu_nodes(count, gpus=8, prefix="n"):
    return [NodeBuilder(f"{prefix}{index}").allocatable(cpu=64, memory="512Gi", gpus=gpus) for index in range(count)]


def gpu_pod(name, gpus=1, queue=None):
    pod = PodBuilder(name).requests(gpus=gpus)
    return pod.queue(queue) if queue else pod


def gang(name, size, gpus=1, queue=None, members=None):
    return gpu_pod(name, gpus, queue).gang(name, size).replicas(members or size)


def each(pods, change):
    return [change(pod) for pod in pods]


def started(result, prefix=""):
    """Give the start of each pod of that prefix that has one."""
    names = (name for name in result.nodes if name.startswith(prefix))
    return {name: result[name].started for name in names if result[name].started is not None}


def running(result, prefix=""):
    return sum(result[name].finished is None for name in started(result, prefix))


def evicted(result):
    return sorted(eviction.name for eviction in result.evictions)


def settings(plugin, **values):
    return {"plugins": {plugin: {"enabled": True, "settings": values}}}


def budget(labels, **spec):
    spec["selector"] = {"matchLabels": labels}
    metadata = {"name": "-".join(labels.values()), "namespace": "default"}
    return {"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": metadata, "spec": spec}


def by(user, pod):
    return pod.annotation("moorage.dev/user", user)


def reservation(name, start, end, labels=None, queues=()):
    """Its times are seconds from the start of a simulation."""
    spec = {"start": timestamp(start), "end": timestamp(end), "nodeLabels": labels or {}, "queues": list(queues)}
    return {"apiVersion": "moorage.dev/v1alpha1", "kind": "Reservation", "metadata": {"name": name}, "spec": spec}
