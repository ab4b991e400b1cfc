"""Works out a pod's `DeviceNeeds`: its claims with their classes resolved, and what they take of nodes and quota."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache

import msgspec
from msgspec.structs import replace

from moorage.core.fold.devices.claims import charge_group
from moorage.core.fold.devices.inventory import resource_of_class
from moorage.core.framework.jobs import Lookup
from moorage.core.model import dra
from moorage.core.model.base import NOTHING
from moorage.core.model.device_index import ClaimState, ClaimUse, ClassSummary, Inventory
from moorage.core.model.devices import (
    EXTENDED,
    MOST_CONSUMERS,
    MOST_RESULTS,
    ClaimAllocation,
    ClaimSource,
    DeviceConstraint,
    DeviceNeeds,
    DeviceRequest,
    ExtendedResource,
    PodClaim,
    allotted_claims,
)
from moorage.core.model.extended_resources import container_requests
from moorage.core.model.meta import object_key
from moorage.core.model.pod import Pod
from moorage.core.model.quantity import parse_thousandths
from moorage.core.model.resources import Resources, add, total
from moorage.core.model.workload import Member
from moorage.core.policy import Policy
from moorage.core.state.cluster import ClusterState

# In `ClusterState.dependents`, the kind under which a job depends on a claim's `ClaimState`.
CLAIM_STATE = "<claim state>"

_LOST = " (lost)"
_RELEASING = 'resourceclaim "{}" is being released, after an attempt to bind that was given up'


def uses_devices(pod: Pod, state: ClusterState) -> bool:
    """Say whether DRA bears on the pod at all. One that has finished holds nothing."""
    if pod.finished:
        return False
    extended = state.devices.inventory.extended
    return bool(pod.claim_sources or pod.extended_claim or (extended and not extended.keys().isdisjoint(pod.requests)))


def pod_with_needs(pod: Pod, state: ClusterState, policy: Policy, *, from_template: bool = False) -> Pod:
    """Return an observed pod with its needs. With `from_template` it need not wait for its claims to be generated."""
    return pod.needing(needs_of(pod, state, policy, from_template=from_template)) if uses_devices(pod, state) else pod


def with_shared_charges(member: Member, state: ClusterState) -> Member:
    """Spare a member the charge for each shared claim that another pod of its `ChargeGroup` pays for."""
    needs, group = member.pod.devices, charge_group(member)
    if not (needs and needs.crosses_nodes and group):
        return member
    claims, cost = list(needs.claims), needs.cost
    for at, claim in enumerate(claims):
        found = state.devices.claims.get(claim.key)
        if found and found.payers.get(group, member.pod.key) != member.pod.key:
            claims[at], cost = replace(claim, paid_by_other=True), add(cost, claim.cost(), -1)
    return replace(member, pod=replace(member.pod, devices=replace(needs, claims=tuple(claims), cost=cost)))


def needs_of_template(template: Pod, state: ClusterState, policy: Policy, lookup: Lookup) -> DeviceNeeds | None:
    """Return the needs of the pods that a job's role will have, and record in `lookup` what they depend on."""
    if not uses_devices(template := replace(template, finished=False), state):
        return None
    sources = []
    for source in template.claim_sources:
        # A job that is made of pods has one of those as its template, whose generated claims are its own.
        has_template = source.template and lookup.get(dra.CLAIM_TEMPLATE, source.template, template.namespace)
        sources.append(replace(source, claim="") if has_template else source)
    lookup.reads.update((CLAIM_STATE, object_key(template.namespace, each.claim)) for each in sources if each.claim)
    fresh = replace(template, uid="", node="", allotted=(), extended_claim="", claim_sources=tuple(sources))
    needs = needs_of(fresh, state, policy, from_template=True)
    kinds = ((dra.RESOURCE_CLAIM if each.claim else dra.CLAIM_TEMPLATE, each) for each in sources)
    found = (state.objects(kind.id).get(object_key(fresh.namespace, one.claim or one.template)) for kind, one in kinds)
    return replace(needs, written=max((each.created for each in found if each), default=0.0))


def replacement_of(pod: Pod, state: ClusterState, policy: Policy) -> Pod:
    """Return a placed pod as the one that would replace it: pending, and with new claims from its templates."""
    fresh = replace(pod.needing(None), node="", allotted=())
    return fresh.needing(needs_of_template(fresh, state, policy, Lookup(state.objects)))


def needs_of(pod: Pod, state: ClusterState, policy: Policy, *, from_template: bool) -> DeviceNeeds:
    inventory, allotted = state.devices.inventory, allotted_claims(pod.allotted)
    claims, waits = list[PodClaim](), list[str]()
    lost = _lost_claims(pod, state) if pod.node else {}
    for source in pod.claim_sources:
        claim, problem = _claim(pod, source, state, policy, from_template=from_template)
        claim = replace(claim, allocation=allotted[source.entry]) if source.entry in allotted else claim
        claim = lost.get(source.entry, claim)
        is_repeated = claim.key and any(other.key == claim.key for other in claims)
        claims.append(replace(claim, paid_by_other=True) if is_repeated else claim)
        waits.append(problem)
    added = total(_on_node(claim) for claim in claims if _is_held_by(pod, claim, state))
    cost = total(map(_cost, claims))
    extended = tuple(_extended(pod, inventory))
    for each in extended:
        moved, also = _extended_amounts(each, inventory)
        added, cost = add(added, moved), add(cost, also)
    allocation = allotted.get(EXTENDED) or (_extended_allocation(pod, state) if pod.node else None)
    if EXTENDED in lost or allocation:
        claims.append(lost.get(EXTENDED) or PodClaim(entry=EXTENDED, allocation=allocation))
    waits += [_RELEASING.format(key.partition("/")[2]) for key in _abandoned(pod, state)]
    named = [name for claim in claims for name in _classes_of(claim)]
    named += [inventory.extended[each.name] for each in extended]
    classes = [inventory.classes[name] for name in named if name in inventory.classes]
    return DeviceNeeds(
        claims=tuple(claims),
        extended=extended,
        added=added,
        cost=add(cost, added, -1),
        waits="" if pod.node else next(filter(None, waits), ""),
        crosses_nodes=any(claim.key for claim in claims) or any(each.remote for each in classes),
        has_faults=any(each.has_faults for each in classes),
    )


def as_lost(claim: PodClaim) -> PodClaim:
    """Return a running pod's claim as it counts once its object has gone. Another claim may take the name."""
    key = claim.key.removesuffix(_LOST) + _LOST if claim.key else ""
    return replace(claim, key=key, paid_by_other=False)


def claims_to_record(pod: Pod) -> tuple[PodClaim, ...]:
    """Return a placed pod's allocated claims for its `StartTerms`, without what only served to choose the devices."""
    recorded = []
    for claim in pod.devices.claims if pod.devices else ():
        if claim.allocation:
            chosen = (tuple(each for each, _ in alternatives) for alternatives in claim.counts())
            requests = tuple(tuple(replace(one, selectors=(), tolerations=()) for one in each) for each in chosen)
            allocation = ClaimAllocation(claim.allocation.results)
            recorded.append(PodClaim(entry=claim.entry, key=claim.key, requests=requests, allocation=allocation))
    return tuple(recorded)


def _lost_claims(pod: Pod, state: ClusterState) -> dict[str, PodClaim]:
    """By entry, the claims that were deleted or deallocated under a placed pod, as the log or its terms have them."""
    lost = {each.entry: each for each in state.lost_claims.get(pod.key, ())}
    if (terms := state.start_terms.get(pod.key)) and terms.claims:
        names = {each.entry: each.claim for each in pod.claim_sources} | {EXTENDED: pod.extended_claim}
        for each in terms.claims:
            found = state.devices.claims.get(object_key(pod.namespace, names.get(each.entry, "")))
            kept = found.allocation if found and found.use is not ClaimUse.RELEASING else None
            if each.allocation and not (kept and kept.has_same_devices(each.allocation)):
                lost.setdefault(each.entry, as_lost(each))
    return lost


def _is_held_by(pod: Pod, claim: PodClaim, state: ClusterState) -> bool:
    """Pods that share a claim could share a node, so it is taken from the node's sums for only one that is there."""
    if not claim.key:
        return True
    found = state.devices.claims.get(claim.key)
    return bool(pod.node) and not claim.paid_by_other and (found is None or found.holder in ("", pod.key))


_cost = lru_cache(maxsize=1024)(PodClaim.cost)


@lru_cache(maxsize=1024)
def _classes_of(claim: PodClaim) -> frozenset[str]:
    return frozenset(each.device_class for alternatives in claim.requests for each in alternatives)


def _abandoned(pod: Pod, state: ClusterState) -> Iterator[str]:
    for key in sorted(state.devices.reserved.get(pod.key, ())):
        if pod.uid in state.devices.claims[key].abandoned:
            yield key


def _claim(
    pod: Pod, source: ClaimSource, state: ClusterState, policy: Policy, *, from_template: bool
) -> tuple[PodClaim, str]:
    """Return one of the pod's claims, and why the pod must wait for it, if it must."""
    key, classes = object_key(pod.namespace, source.claim), state.devices.inventory.classes
    if found := state.devices.claims.get(key) if source.claim else None:
        claim, problem = _resolved(source.entry, found.spec, pod, classes, policy)
        allocation = None if found.use is ClaimUse.RELEASING else found.allocation
        is_shared = not source.template or found.is_shared
        claim = replace(claim, key=key if is_shared else "", allocation=allocation)
        generated_for = pod if source.template and not from_template else None
        problem = _trouble_with(found, generated_for) or ("" if allocation else problem)
        return claim, problem and f'resourceclaim "{source.claim}" {problem}'
    if not source.template:
        return PodClaim(entry=source.entry), f'resourceclaim "{source.claim}" not found'
    template = state.objects(dra.CLAIM_TEMPLATE.id).get(object_key(pod.namespace, source.template))
    if template is None or template.body is None:
        problem = f"cannot be read: {template.problem}" if template else "not found"
        return PodClaim(entry=source.entry), f'resourceclaimtemplate "{source.template}" {problem}'
    claim, problem = _resolved(source.entry, template.body.spec.spec, pod, classes, policy)
    if not (problem or from_template):
        return claim, f'its resourceclaim "{source.entry}" has not been created from "{source.template}" yet'
    return claim, problem and f'resourceclaimtemplate "{source.template}" {problem}'


def _trouble_with(claim: ClaimState, generated_for: Pod | None) -> str:
    if claim.problem:
        return f"cannot be read: {claim.problem}"
    if claim.terminating:
        return "is being deleted"
    if generated_for and claim.owner != generated_for.uid:
        return "was not created for this pod"
    return f"is reserved for {MOST_CONSUMERS} pods, which is the most" if claim.is_full else ""


def _resolved(
    entry: str, spec: dra.ClaimSpec, pod: Pod, classes: Mapping[str, ClassSummary], policy: Policy
) -> tuple[PodClaim, str]:
    """Return the claim that a spec asks for, and what keeps it from being allocated anywhere."""
    exacts = (each for one in spec.devices.requests for each in (one.exactly, *one.first_available) if each)
    named = sorted({each.device_class_name for each in exacts})
    summaries = tuple((name, _summary(name, classes.get(name), pod, policy)) for name in named)
    claim, problem = _resolved_once(entry, msgspec.json.encode(spec, order="sorted"), summaries)
    missing = (f'asks for deviceclass "{name}", which does not exist' for name in named if name not in classes)
    return claim, problem or next(missing, "")


def _summary(name: str, found: ClassSummary | None, pod: Pod, policy: Policy) -> ClassSummary:
    """Return a class as it counts for this pod. One that runs goes on counting after its class has been deleted."""
    own, gpu = (resource_of_class(name, policy.devices),), policy.devices.gpu.resource
    summary = found or ClassSummary(own, own, (), 0, remote=False, has_faults=False)
    _, dialect = policy.readers.get(pod.scheduler, ("", None))
    if dialect and dialect.gpu_classes and dialect.gpu_classes in name and gpu not in summary.resources:
        return summary._replace(resources=(*summary.resources, gpu))
    return summary


@lru_cache(maxsize=1024)
def _resolved_once(entry: str, spec: bytes, classes: tuple[tuple[str, ClassSummary], ...]) -> tuple[PodClaim, str]:
    devices, problems = msgspec.json.decode(spec, type=dra.ClaimSpec).devices, list[str]()
    requests = []
    for request in devices.requests:
        alternatives = [(f"{request.name}/{each.name}", each) for each in request.first_available]
        alternatives = [(request.name, request.exactly)] if request.exactly else alternatives
        problems += [] if alternatives else [f'has neither exactly nor firstAvailable in request "{request.name}"']
        problems += [f'{why} in request "{name}"' for name, each in alternatives if (why := _flaw(each))]
        requests.append(tuple(_request(name, each, dict(classes)) for name, each in alternatives))
    constraints = tuple(
        DeviceConstraint(each.match_attribute or each.distinct_attribute, each.requests, not each.match_attribute)
        for each in devices.constraints
    )
    problems += ["has a constraint of an unknown kind" for each in constraints if not each.attribute]
    if sum(min((1 if each.takes_all else each.count for each in one), default=0) for one in requests) > MOST_RESULTS:
        problems.append(f"asks for more than {MOST_RESULTS} devices, which is the most that one claim can have")
    digest = hashlib.sha256(spec).hexdigest()[:16]
    return PodClaim(entry=entry, requests=tuple(requests), constraints=constraints, spec=digest), "".join(problems[:1])


def _flaw(request: dra.ExactRequest) -> str:
    if request.allocation_mode not in ("", "ExactCount", "All"):
        return f"has the unknown allocationMode {request.allocation_mode!r}"
    try:
        _capacity(request)
    except ValueError as error:
        return f"has a wrong capacity ({error})"
    return "has a count below 1" if request.count < 1 and request.allocation_mode != "All" else ""


def _capacity(request: dra.ExactRequest) -> tuple[tuple[str, int], ...]:
    asked = request.capacity.requests if request.capacity else NOTHING
    amounts = tuple((name, parse_thousandths(quantity)) for name, quantity in sorted(asked.items()))
    if any(not 0 <= amount < 2**63 for _, amount in amounts):
        raise ValueError("it is out of range")
    return amounts


def _request(name: str, request: dra.ExactRequest, classes: Mapping[str, ClassSummary]) -> DeviceRequest:
    summary, takes_all = classes[request.device_class_name], request.allocation_mode == "All"
    return DeviceRequest(
        name=name,
        device_class=request.device_class_name,
        count=max(summary.most, 1) if takes_all else min(max(request.count, 1), MOST_RESULTS + 1),
        takes_all=takes_all,
        selectors=tuple(each.cel.expression for each in request.selectors),
        admin_access=request.admin_access,
        tolerations=request.tolerations,
        capacity=() if _flaw(request) else _capacity(request),
        # Admin access takes no device from anybody.
        resources=() if request.admin_access else summary.resources,
        on_node=() if request.admin_access else summary.on_node,
    )


@lru_cache(maxsize=1024)
def _on_node(claim: PodClaim) -> Resources:
    """Return what the claim takes of its node's sums, whichever alternatives and devices it gets."""
    least: list[Resources] = []
    for alternatives in filter(None, claim.counts()):
        names = set.intersection(*({*each.on_node} for each, _ in alternatives))
        counts = (1 if each.takes_all and not claim.allocation else count for each, count in alternatives)
        least.append(dict.fromkeys(sorted(names), min(counts)))
    return total(least)


def _extended(pod: Pod, inventory: Inventory) -> Iterable[ExtendedResource]:
    for name in sorted(inventory.extended.keys() & pod.requests.keys()):
        device_class = inventory.extended[name]
        summary = inventory.classes[device_class]
        counts = container_requests(pod, name).counts if name in summary.answers_to else {}
        requests = (
            DeviceRequest(name=request, device_class=device_class, count=count, on_node=summary.on_node)
            for request, count in counts.items()
        )
        yield ExtendedResource(name, pod.requests[name], tuple(requests))


def _extended_amounts(asked: ExtendedResource, inventory: Inventory) -> tuple[Resources, Resources]:
    """Return how an extended resource changes the pod's requests, and how its cost."""
    summary = inventory.classes[inventory.extended[asked.name]]
    if not asked.requests:
        return {}, {}
    itself = {asked.name: asked.amount}
    cost = add(dict.fromkeys(summary.resources, asked.amount), itself, -1)
    # A device plugin may serve it instead, and then takes only its own name from the node.
    names = summary.on_node if asked.name.startswith(dra.IMPLICIT_PREFIX) else summary.on_node[:1]
    return add(dict.fromkeys(names, asked.amount), itself, -1), cost


def _extended_allocation(pod: Pod, state: ClusterState) -> ClaimAllocation | None:
    found = state.devices.claims.get(object_key(pod.namespace, pod.extended_claim)) if pod.extended_claim else None
    return found.allocation if found else None
