"""What is written for an allocation: a claim's `status.allocation`, and the claim for a pod's extended resources."""

import hashlib
import uuid
from collections.abc import Iterator
from typing import Any

import msgspec

from moorage.core.api import (
    DEVICE_CLASS,
    RESOURCE_CLAIM,
    ClaimAllocation,
    DeviceConfig,
    DeviceRequest,
    DeviceResult,
    ExactRequest,
    Object,
    Pod,
    ResourceClaim,
    Site,
    container_requests,
    format_amount,
    timestamp,
)

FINALIZER = "resource.kubernetes.io/delete-protection"

_EXTENDED_ANNOTATION = "resource.kubernetes.io/extended-resource-claim"
_LONGEST_STEM = 200


def allocation(claim: Object[ResourceClaim], wanted: ClaimAllocation, pod: Pod, site: Site) -> dict[str, Any]:
    """Return the claim's `status.allocation`. Raise ValueError if a device or a class is no longer to be had."""
    assert claim.body is not None
    requests = dict(_requests_by_name(claim.body))
    results = [
        _result(each, requests[each.request], f"{claim.uid}/{at}", site) for at, each in enumerate(wanted.results)
    ]
    chosen = {each.request: requests[each.request] for each in wanted.results}
    config = [*_class_config(chosen, site), *_claim_config(claim.body, chosen)]
    written: dict[str, Any] = {"devices": {"results": results, "config": [*config, site.allocation_mark(pod)]}}
    if wanted.node_terms is not None:
        written["nodeSelector"] = {"nodeSelectorTerms": msgspec.json.decode(msgspec.json.encode(wanted.node_terms))}
    # kube-scheduler cannot add a pod to an allocation that lacks this. Only binding conditions need the true time, and
    # one that stays the same lets all the pods of a shared claim make the same write.
    is_timed = any("bindingConditions" in each for each in results)
    written["allocationTimestamp"] = timestamp(site.time if is_timed else claim.created, "seconds")
    return written


def _requests_by_name(claim: ResourceClaim) -> Iterator[tuple[str, ExactRequest]]:
    for request in claim.spec.devices.requests:
        yield from ((f"{request.name}/{each.name}", each) for each in request.first_available)
        if request.exactly:
            yield request.name, request.exactly


def _result(result: DeviceResult, request: ExactRequest, seed: str, site: Site) -> dict[str, Any]:
    pool = site.devices.inventory.pools.get(result.pool_key)
    device = pool.devices.get(result.device) if pool and not pool.problem else None
    if device is None or not all(any(each.tolerates(one) for each in request.tolerations) for one in device.taints):
        raise ValueError(f"device {result.pool_key}/{result.device} has gone, or has been tainted")
    optional: dict[str, Any] = {
        "adminAccess": result.admin_access,
        "tolerations": [msgspec.to_builtins(each) for each in request.tolerations],
        "bindingConditions": list(device.binding_conditions),
        "bindingFailureConditions": list(device.binding_failure_conditions),
    }
    if result.consumed is not None:
        # It is the same each time, so that writing it twice is harmless.
        optional["shareID"] = str(uuid.uuid5(uuid.NAMESPACE_OID, seed))
        optional["consumedCapacity"] = {
            device.listed_as.get(name, name): _quantity(amount) for name, amount in result.consumed
        }
    required = {"request": result.request, "driver": result.driver, "pool": result.pool, "device": result.device}
    return required | {name: value for name, value in optional.items() if value}


def _quantity(thousandths: int) -> str:
    return f"{thousandths}m" if thousandths % 1000 else format_amount("memory", thousandths // 1000)


def _class_config(chosen: dict[str, ExactRequest], site: Site) -> Iterator[dict[str, Any]]:
    for name in dict.fromkeys(each.device_class_name for each in chosen.values()):
        if (found := site.get(DEVICE_CLASS, name)) is None or found.body is None:
            raise ValueError(f'deviceclass "{name}" has been deleted')
        users = [request for request, each in chosen.items() if each.device_class_name == name]
        yield from (_config(each, "FromClass", users) for each in found.body.spec.config)


def _claim_config(claim: ResourceClaim, chosen: dict[str, ExactRequest]) -> Iterator[dict[str, Any]]:
    """Leave out what is only for alternatives that were not chosen."""
    for each in claim.spec.devices.config:
        if not each.requests or any("/" not in name or name in chosen for name in each.requests):
            yield _config(each, "FromClaim", list(each.requests))


def _config(config: DeviceConfig, source: str, requests: list[str]) -> dict[str, Any]:
    entry: dict[str, Any] = {"source": source, **({"requests": requests} if requests else {})}
    if config.opaque:
        entry["opaque"] = {"driver": config.opaque.driver, "parameters": msgspec.json.decode(config.opaque.parameters)}
    return entry


def extended_prefix(pod: Pod) -> str:
    return f"{pod.name[:_LONGEST_STEM].rstrip('.')}-extended-resources-"


def extended_name(pod: Pod, wanted: ClaimAllocation) -> str:
    """Name the claim after the pod and the requests, so that another attempt finds it again."""
    requests = [(each.name, each.device_class, each.count) for each in _extended_requests(pod, wanted)]
    return extended_prefix(pod) + hashlib.sha256(f"{pod.uid}{requests}".encode()).hexdigest()[:8]


def _extended_requests(pod: Pod, wanted: ClaimAllocation) -> list[DeviceRequest]:
    served = {each.request for each in wanted.results}
    requests = [
        one for each in (pod.devices.extended if pod.devices else ()) for one in each.requests if one.name in served
    ]
    if {each.name for each in requests} != served:
        raise ValueError("the DeviceClass that served its extended resources no longer does")
    return requests


def extended_claim(pod: Pod, wanted: ClaimAllocation) -> dict[str, Any]:
    owner = {"apiVersion": "v1", "kind": "Pod", "name": pod.name, "uid": pod.uid, "controller": True}
    requests = [
        {
            "name": each.name,
            "exactly": {"deviceClassName": each.device_class, "allocationMode": "ExactCount", "count": each.count},
        }
        for each in _extended_requests(pod, wanted)
    ]
    metadata = {
        "name": extended_name(pod, wanted),
        "annotations": {_EXTENDED_ANNOTATION: "true"},
        "ownerReferences": [owner],
    }
    spec = {"devices": {"requests": requests}}
    return {"apiVersion": RESOURCE_CLAIM.api_version, "kind": RESOURCE_CLAIM.name, "metadata": metadata, "spec": spec}


def is_extended_claim(claim: Object[ResourceClaim], pod: Pod, wanted: ClaimAllocation) -> bool:
    """Say whether this is the claim that `extended_claim` makes. Its tenant could have made another of that name."""
    ours = msgspec.convert(extended_claim(pod, wanted), ResourceClaim)
    return bool(claim.body and claim.body.spec == ours.spec and claim.controller and claim.controller.uid == pod.uid)


def name_extended_claim(manifest: dict[str, Any], pod: Pod, wanted: ClaimAllocation | None) -> None:
    """Tell the kubelet, in a pod's status, which of the claim's requests each container gets."""
    status = manifest.setdefault("status", {})
    if wanted is None or pod.devices is None:
        status.pop("extendedResourceClaimStatus", None)
        return
    served, only = {each.request for each in wanted.results}, manifest["spec"]["containers"][0]["name"]
    mappings = [
        {"containerName": container or only, "resourceName": each.name, "requestName": request}
        for each in pod.devices.extended
        for container, requests in container_requests(pod.needing(None), each.name).containers.items()
        for request in requests
        if request in served
    ]
    status["extendedResourceClaimStatus"] = {
        "resourceClaimName": extended_name(pod, wanted),
        "requestMappings": mappings,
    }
