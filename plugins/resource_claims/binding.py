"""Writes a decision's devices on the pod's claims before its bind, and takes that back if the bind is given up.

A pod is ready only once the watch shows each claim allocated as decided, and reserved for the pod. That watch is in
order, so every allocation that anybody wrote earlier has been seen by then, and is checked against ours.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from moorage.core.api import (
    EXTENDED,
    POD,
    RESOURCE_CLAIM,
    WAITING_FOR_DEVICE,
    Cause,
    ClaimAllocation,
    ClaimUse,
    Object,
    Pod,
    PodClaim,
    Progress,
    ResourceClaim,
    Site,
    Write,
    allotted_claims,
)
from moorage.plugins.resource_claims import manifests
from moorage.plugins.resource_claims.allocator import clashes


def prepare(pod: Pod, site: Site) -> Progress:
    assert pod.devices is not None
    allotted, names = allotted_claims(pod.allotted), {each.entry: each.claim for each in pod.claim_sources}
    if missing := names.keys() - allotted.keys():
        raise ValueError(f'no devices were chosen for its claim "{min(missing)}"')
    steps = [_extended(pod, allotted.get(EXTENDED), site)]
    for claim in (each for each in pod.devices.claims if each.entry != EXTENDED):
        found = site.get(RESOURCE_CLAIM, names[claim.entry], pod.namespace)
        if found is None and names[claim.entry] and not _is_generated(pod, claim):
            raise ValueError(f'resourceclaim "{names[claim.entry]}" has been deleted')
        if found is None:
            steps.append(_waiting(f'its resourceclaim "{claim.entry}" to be created'))
        elif allotted[claim.entry].spec not in ("", claim.spec):
            raise ValueError(f'resourceclaim "{found.name}" is not the one that its devices were chosen for')
        else:
            steps.append(_allocate(pod, found, allotted[claim.entry], site))
    waiting = next((each.waiting for each in steps if each.waiting), None)
    return Progress(waiting, [write for each in steps for write in each.writes])


def _is_generated(pod: Pod, claim: PodClaim) -> bool:
    return any(each.entry == claim.entry and each.template for each in pod.claim_sources)


def _waiting(what: str, *writes: Write) -> Progress:
    return Progress(Cause(WAITING_FOR_DEVICE, f"it waits for {what}"), writes)


def _allocate(pod: Pod, claim: Object[ResourceClaim], wanted: ClaimAllocation, site: Site) -> Progress:
    """Bring one claim to where it is allocated as wanted, reserved for the pod, and its devices are ready."""
    state, title = site.devices.claims[claim.key], f'resourceclaim "{claim.name}"'
    if claim.terminating or claim.body is None:
        raise ValueError(f"{title} is being deleted" if claim.terminating else f"{title} cannot be read")
    if state.allocation and not state.allocation.has_same_devices(wanted):
        if state.use is ClaimUse.RELEASING:
            return _waiting(f"{title} to be released by its last pod")
        raise ValueError(f"{title} has been allocated other devices")
    if not (state.allocation or wanted.spec or claim.name.startswith(manifests.extended_prefix(pod))):
        raise ValueError(f"{title} has lost its allocation")
    if _is_oversold(claim.key, wanted, site, ClaimUse.RUNNING, ClaimUse.UNATTACHED):
        raise ValueError(f"a device that was chosen for {title} has been given to another claim")
    if site.devices.to_release and _is_oversold(claim.key, wanted, site, *ClaimUse):
        return _waiting(f"a device of {title} to be released by the claim that had it")
    write = partial(Write, RESOURCE_CLAIM, claim.name, claim.namespace, uid=claim.uid)
    version = {"apiVersion": claim.api_version} if claim.api_version else {}
    reserved = {"reservedFor": [{"resource": "pods", "name": pod.name, "uid": pod.uid}]}
    if state.allocation is None:
        status, undone = (
            {"allocation": manifests.allocation(claim, wanted, pod, site), **reserved},
            f"{title} lost its allocation",
        )
        # With the finalizer, the claim controller takes the allocation back after the claim's last pod.
        protect = write(patch={**version, "metadata": {"finalizers": [manifests.FINALIZER]}}, undone=undone)
        return _waiting(
            f"{title} to be allocated", protect, write(patch={**version, "status": status}, status=True, undone=undone)
        )
    if not any(each.uid == pod.uid for each in claim.body.status.reserved_for):
        undone = f"{title} lost its reservation"
        reserve = write(patch={**version, "status": reserved}, status=True, purpose=pod.uid, undone=undone)
        return _waiting(f"{title} to be reserved for it", reserve)
    return _binding_conditions(claim.body, title)


def _is_oversold(claim: str, wanted: ClaimAllocation, site: Site, *uses: ClaimUse) -> bool:
    """Say whether the wanted devices, capacities or counters are taken by other claims with these uses."""
    pools = {result.pool_key for result in wanted.results}
    others = {key: each for pool in pools for key, each in site.devices.allocations_in(pool, *uses) if key != claim}
    return bool(others) and clashes(wanted, list(others.values()), site.devices.inventory.pools.get)


def _binding_conditions(claim: ResourceClaim, title: str) -> Progress:
    waiting = Progress()
    for result in claim.status.allocation.devices.results if claim.status.allocation else ():
        device = result.driver, result.pool, result.device
        statuses = (each for each in claim.status.devices if (each.driver, each.pool, each.device) == device)
        true = {one.type for each in statuses for one in each.conditions or () if one.status == "True"}
        if failed := true.intersection(result.binding_failure_conditions):
            raise ValueError(f"device {'/'.join(device)} of {title} reports {min(failed)}")
        if unmet := set(result.binding_conditions) - true:
            waiting = _waiting(f"device {'/'.join(device)} of {title} to report {min(unmet)}")
    return waiting


def _extended(pod: Pod, wanted: ClaimAllocation | None, site: Site) -> Progress:
    """Create and allocate the claim that serves the pod's extended resources, and name it in the pod's status."""
    name = manifests.extended_name(pod, wanted) if wanted else ""
    if wanted:
        if (claim := site.get(RESOURCE_CLAIM, name, pod.namespace)) is None:
            undone = f'resourceclaim "{name}" was deleted'
            manifest = manifests.extended_claim(pod, wanted)
            create = Write(RESOURCE_CLAIM, name, pod.namespace, create=manifest, purpose="create", undone=undone)
            return _waiting(f'resourceclaim "{name}" to be created', create)
        if not manifests.is_extended_claim(claim, pod, wanted):
            raise ValueError(f'resourceclaim "{name}" exists, and is not the one for its extended resources')
        if (progress := _allocate(pod, claim, wanted, site)).waiting:
            return progress
    if pod.extended_claim == name:
        return Progress()
    # An earlier attempt on another node may have named a claim, and the kubelet would wait for that.
    edit = partial(manifests.name_extended_claim, pod=pod, wanted=wanted)
    undone = "its status.extendedResourceClaimStatus was not kept, so the API server's gate DRAExtendedResource is off"
    write = Write(POD, pod.name, pod.namespace, edit=edit, uid=pod.uid, status=True, undone=undone)
    return _waiting("its status to name the claim for its extended resources", write)


def undo(site: Site) -> Iterator[tuple[Sequence[Pod], Write]]:
    """Release the claims that are reserved only for our pending pods, or that the claim controller has left behind.

    Pods that have ended are the claim controller's to take out, so those go first.
    """
    for key in sorted(site.devices.to_release):
        (namespace, _, name), state = key.partition("/"), site.devices.claims[key]
        claim = site.get(RESOURCE_CLAIM, name, namespace)
        consumers = claim.body.status.reserved_for if claim and claim.body else ()
        if {each.uid for each in consumers} == state.abandoned:
            pods = [pod for each in consumers if (pod := site.pod(f"{namespace}/{each.name}"))]
            edit = partial(_release, uids=state.abandoned, is_ours=state.terms is not None)
            purpose = ",".join(sorted(state.abandoned))
            yield (
                pods,
                Write(
                    RESOURCE_CLAIM, name, namespace, edit=edit, uid=state.uid, status=True, purpose=purpose, undone=""
                ),
            )


def _release(claim: dict[str, Any], uids: frozenset[str], is_ours: bool) -> None:
    """An allocation that no scheduler made is an administrator's, and stays."""
    status = claim.get("status") or {}
    if {each.get("uid") for each in status.get("reservedFor") or ()} != uids:
        return
    if is_ours or manifests.FINALIZER in (claim["metadata"].get("finalizers") or ()):
        status.clear()
    status.pop("reservedFor", None)
