"""Works out a claim's `ClaimState`: its allocation, who keeps it, and which pod is charged for it."""

import math
from collections.abc import Iterator

from moorage.core.model import dra
from moorage.core.model.device_index import ChargeGroup, ClaimState, ClaimUse
from moorage.core.model.devices import MOST_CONSUMERS, ClaimAllocation, DeviceResult, qualified
from moorage.core.model.meta import object_key
from moorage.core.model.objects import Object
from moorage.core.model.pod import Pod
from moorage.core.model.quantity import parse_thousandths
from moorage.core.model.workload import Member
from moorage.core.policy import Policy
from moorage.core.state.cluster import ClusterState

_NO_CLAIM = dra.ResourceClaim()


def claim_state_of(claim: Object[dra.ResourceClaim], state: ClusterState, policy: Policy) -> ClaimState:
    body, ours = claim.body or _NO_CLAIM, policy.record.scheduler_names
    uses, abandoned = set[ClaimUse](), set[str]()
    for consumer in body.status.reserved_for:
        pod = state.pods.get(object_key(claim.namespace, consumer.name))
        if not _is_pod(consumer):
            uses.add(ClaimUse.UNATTACHED)
        elif pod is None or pod.uid != consumer.uid or pod.finished or (pod.terminating and not pod.node):
            uses.add(ClaimUse.RELEASING)
        elif is_on_node(pod, state):
            uses.add(ClaimUse.RUNNING)
        elif pod.scheduler in ours:
            uses.add(ClaimUse.RELEASING)
            abandoned.add(pod.uid)
        else:
            uses.add(ClaimUse.UNATTACHED)
    allocation = _allocation(body.status.allocation) if body.status.allocation else None
    terms = body.status.allocation.devices.terms if body.status.allocation else None
    if terms and not uses:
        # Its tenant took the finalizer off, so the claim controller has left our allocation behind.
        uses.add(ClaimUse.RELEASING)
    holder, payers = _holder_and_payers(claim.key, state)
    return ClaimState(
        uid=claim.uid,
        spec=body.spec,
        problem=claim.problem,
        terminating=claim.terminating,
        owner=claim.controller.uid if claim.controller else "",
        allocation=allocation,
        use=next((use for use in ClaimUse if use in uses), ClaimUse.UNATTACHED) if allocation else None,
        holder=holder,
        payers=payers,
        abandoned=frozenset(abandoned if uses == {ClaimUse.RELEASING} else ()),
        terms=terms,
        is_full=len(body.status.reserved_for) >= MOST_CONSUMERS,
        is_shared=len(state.devices.users.get(claim.key, ())) > 1,
    )


def _holder_and_payers(claim: str, state: ClusterState) -> tuple[str, dict[ChargeGroup, str]]:
    """The pod that started first keeps the charge, so that a later one cannot move it."""
    running = state.devices.running_users.get(claim, ())
    if len(state.devices.users.get(claim, ())) <= 1:
        return next(iter(running), ""), {}
    members = [state.members[key] for key in running if key in state.members]
    members.sort(key=lambda each: (each.pod.terminating, state.starts.get(each.pod.key, math.inf), each.pod.key))
    staying = (each for each in reversed(members) if not each.pod.terminating)
    payers = {group: each.pod.key for each in staying if (group := charge_group(each))}
    return members[0].pod.key if members else "", payers


def charge_group(member: Member) -> ChargeGroup | None:
    own = member.membership
    return ChargeGroup(own.queue, own.user, own.preemptible) if own and not own.admission else None


def reserved_pods(claim: Object[dra.ResourceClaim] | None) -> set[str]:
    """Give the keys of the pods that a claim is reserved for."""
    if claim is None or claim.body is None:
        return set()
    return {object_key(claim.namespace, each.name) for each in claim.body.status.reserved_for if _is_pod(each)}


def named_claims(pod: Pod | None) -> set[str]:
    """Give the keys of the claims that a pod names. One that has finished uses none."""
    if pod is None or pod.finished:
        return set()
    names = (pod.extended_claim, *(each.claim for each in pod.claim_sources))
    return {object_key(pod.namespace, name) for name in names if name}


def named_templates(pod: Pod | None) -> set[str]:
    if pod is None or pod.finished:
        return set()
    return {object_key(pod.namespace, each.template) for each in pod.claim_sources if each.template}


def _is_pod(consumer: dra.Consumer) -> bool:
    return (consumer.api_group, consumer.resource) == ("", "pods")


def is_on_node(pod: Pod | None, state: ClusterState) -> bool:
    return bool(pod and (pod.node or pod.key in state.assumed) and not pod.finished)


def _allocation(allocated: dra.AllocationResult) -> ClaimAllocation:
    selector = allocated.node_selector
    return ClaimAllocation(tuple(_results(allocated)), selector.node_selector_terms if selector else None)


def _results(allocated: dra.AllocationResult) -> Iterator[DeviceResult]:
    for each in allocated.devices.results:
        try:
            amounts = sorted(each.consumed_capacity.items())
            consumed = tuple((qualified(name, each.driver), parse_thousandths(amount)) for name, amount in amounts)
        except ValueError:
            # It is safe to take the device as wholly used.
            consumed = None
        shared = consumed if each.share_id else None
        yield DeviceResult(each.request, each.driver, each.pool, each.device, each.admin_access, shared)
