"""Divides a pod's extended resource among the requests of a claim, for a node that offers it through DRA."""

from typing import NamedTuple

from moorage.core.model.devices import ContainerResources
from moorage.core.model.pod import Pod


class ContainerRequests(NamedTuple):
    """The number of devices by request, and the requests by container. A pod's only container has an empty name."""

    counts: dict[str, int]
    containers: dict[str, list[str]]


def container_requests(pod: Pod, resource: str) -> ContainerRequests:
    """Give each container a request. An init container reuses later containers' devices, as with a device plugin.

    The pod is as it was observed, and the counts add up to its effective request.
    """
    containers = pod.containers or (ContainerResources("", pod.requests),)
    place = sorted(name for name in pod.requests if "/" in name).index(resource)
    asking = {f"container-{at}-request-{place}": each for at, each in enumerate(containers) if resource in each.amounts}
    counts = {request: each.amounts[resource] for request, each in asking.items() if not each.init}
    mapped = {asking[request].name: [request] for request in counts}
    spare = {f"init-request-{place}": extra} if (extra := pod.requests[resource] - sum(counts.values())) > 0 else {}
    for at, each in enumerate(asking.values()):
        if each.init:
            later = {request: counts[request] for request in list(asking)[at:] if request in counts}
            mapped[each.name] = _covering(each.amounts[resource], later | spare)
    return ContainerRequests(counts | spare, mapped)


def _covering(amount: int, counts: dict[str, int]) -> list[str]:
    """Choose requests with so many devices together. One is best, since Kubernetes 1.34 maps no more to a container."""
    if enough := [(count, request) for request, count in counts.items() if count >= amount]:
        return [min(enough)[1]]
    chosen = []
    for request in sorted(counts, key=counts.__getitem__, reverse=True):
        if amount > 0:
            chosen.append(request)
            amount -= counts[request]
    return chosen
