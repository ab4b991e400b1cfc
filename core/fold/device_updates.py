"""Keeps the `DeviceIndex` up to date after each event, and with it the nodes, pods and jobs that follow from it."""

from collections import defaultdict
from collections.abc import Collection, Iterable

from msgspec.structs import replace
from rpds import HashTrieMap

from moorage.core.events import Event, Observed, Started, Wait
from moorage.core.fold.devices.claims import claim_state_of, is_on_node, named_claims, named_templates, reserved_pods
from moorage.core.fold.devices.inventory import inventory_of, node_with_devices, with_slices
from moorage.core.fold.devices.needs import CLAIM_STATE, as_lost, uses_devices
from moorage.core.fold.devices.prices import INVENTORY
from moorage.core.fold.indexes import put
from moorage.core.fold.jobs.index import index_pod, update_job
from moorage.core.model.device_index import NO_DEVICES, ClaimState, ClaimUse, DeviceIndex, Inventory, moved
from moorage.core.model.dra import (
    CLAIM_TEMPLATE,
    DEVICE_CLASS,
    DEVICE_TAINT_RULE,
    DRA_KINDS,
    RESOURCE_CLAIM,
    RESOURCE_SLICE,
)
from moorage.core.model.objects import POD
from moorage.core.model.pod import Pod
from moorage.core.policy import Policy
from moorage.core.state.cluster import ClusterState

KINDS = frozenset(kind.id for kind in DRA_KINDS)


def bears_on_devices(event: Event, state: ClusterState) -> bool:
    """Say whether the event needs `index_devices`. None does in a cluster without DRA, and `Started` rebuilds all."""
    if state.devices is not NO_DEVICES:
        return not isinstance(event, Started | Wait)
    if not isinstance(event, Observed):
        return False
    found = event.object
    return bool(found.claim_sources or found.extended_claim) if isinstance(found, Pod) else found.kind in KINDS


def index_devices(before: ClusterState, state: ClusterState, policy: Policy) -> ClusterState:
    """Follow up one event, which turned `before` into `state`."""
    changed: dict[str, set[str]] = defaultdict(set)
    if (entries := state.change_log.since(before.change_log)) is None:
        # One event changed more than the change log keeps.
        entries = {(POD.id, key) for key in (*before.pods, *state.pods)}
        entries |= {(kind, key) for kind in KINDS for key in (*before.objects(kind), *state.objects(kind))}
    for kind, key in entries:
        changed[kind].add(key)
    state, nodes = _index_inventory(before, state, changed, policy)
    state, claims = _index_users(before, state, changed[POD.id], changed[RESOURCE_CLAIM.id])
    state = _forget_lost_claims(before, state, changed[POD.id], policy)
    pods = {pod for key in changed[CLAIM_TEMPLATE.id] for pod in state.devices.template_users.get(key, ())}
    jobs = set[str]()
    for key in sorted(claims):
        former = state.devices.claims.get(key)
        state = _keep_lost_claims(state, key) if _loses_allocation(before, state, key) else state
        state = replace(state, devices=_with_claim(state, key, policy))
        if (claim := state.devices.claims.get(key)) != former:
            found = (each.objects(RESOURCE_CLAIM.id).get(key) for each in (before, state))
            pods.update(state.devices.users.get(key, ()), *map(reserved_pods, found))
            jobs.update(state.dependents.get((CLAIM_STATE, key), ()))
            nodes |= _nodes_kept_by(former, state.devices.inventory) | _nodes_kept_by(claim, state.devices.inventory)
    if state.devices.inventory is not before.devices.inventory:
        jobs.update(state.dependents.get(INVENTORY, ()))
    if state.devices.inventory.classes != before.devices.inventory.classes:
        pods.update(key for key, pod in state.pods.items() if uses_devices(pod, before) or uses_devices(pod, state))
        jobs.update(state.jobs)
        nodes.update(state.nodes)
    return _update(_update_nodes(state, nodes), pods, jobs, policy)


def _index_inventory(
    before: ClusterState, state: ClusterState, changed: dict[str, set[str]], policy: Policy
) -> tuple[ClusterState, set[str]]:
    if changed[DEVICE_CLASS.id] or changed[DEVICE_TAINT_RULE.id]:
        inventory, nodes = inventory_of(state, policy.devices), set(state.nodes)
    elif slices := {key: before.objects(RESOURCE_SLICE.id).get(key) for key in changed[RESOURCE_SLICE.id]}:
        inventory, nodes = with_slices(state.devices.inventory, slices, state, policy.devices)
    else:
        return state, set()
    return replace(state, devices=replace(state.devices, inventory=inventory)), nodes


def _index_users(
    before: ClusterState, state: ClusterState, pods: Iterable[str], claims: Collection[str]
) -> tuple[ClusterState, set[str]]:
    """Update who names and who reserves each claim, and return the claims whose state may have changed."""
    index, stale = state.devices, set(claims)
    users, template_users, reserved, running = index.users, index.template_users, index.reserved, index.running_users
    for key in claims:
        was, now = (reserved_pods(each.objects(RESOURCE_CLAIM.id).get(key)) for each in (before, state))
        reserved = moved(reserved, key, was, now)
    for key in pods:
        old, new = before.pods.get(key), state.pods.get(key)
        was, now = named_claims(old), named_claims(new)
        ran, runs = was if is_on_node(old, before) else set(), now if is_on_node(new, state) else set()
        # A pod that waits bears on a claim only by coming or going.
        stale.update(was ^ now, ran, runs, reserved.get(key, ()))
        running = moved(running, key, ran, runs)
        if old is not new:
            users = moved(users, key, was, now)
            template_users = moved(template_users, key, named_templates(old), named_templates(new))
    index = replace(index, users=users, template_users=template_users, reserved=reserved, running_users=running)
    return replace(state, devices=index), stale


def _loses_allocation(before: ClusterState, state: ClusterState, key: str) -> bool:
    former, found = before.devices.claims.get(key), state.objects(RESOURCE_CLAIM.id).get(key)
    if not (former and former.allocation):
        return False
    return not (found and found.uid == former.uid and found.body and found.body.status.allocation)


def _keep_lost_claims(state: ClusterState, claim: str) -> ClusterState:
    """Keep the devices of the pods whose claim has gone, which a tenant brings about by removing its finalizer."""
    lost = state.lost_claims
    for key in state.devices.running_users.get(claim, ()):
        if state.pods[key].node and key not in lost and (needs := state.members[key].pod.devices):
            lost = lost.insert(key, tuple(as_lost(each) for each in needs.claims if each.allocation))
    return replace(state, lost_claims=lost)


def _forget_lost_claims(before: ClusterState, state: ClusterState, pods: Iterable[str], policy: Policy) -> ClusterState:
    for key in filter(state.lost_claims.__contains__, pods) if state.lost_claims else ():
        old, new = before.pods.get(key), state.pods.get(key)
        if old is None or new is None or new.finished or new.uid != old.uid:
            state = index_pod(replace(state, lost_claims=state.lost_claims.remove(key)), key, policy)
    return state


def _with_claim(state: ClusterState, key: str, policy: Policy) -> DeviceIndex:
    index, found = state.devices, state.objects(RESOURCE_CLAIM.id).get(key)
    former, claim = index.claims.get(key), claim_state_of(found, state, policy) if found else None
    if claim == former:
        return index
    to_release = claim and claim.use is ClaimUse.RELEASING
    return replace(
        index,
        claims=put(index.claims, key, claim),
        claims_by_pool=moved(index.claims_by_pool, key, _pools_of(former), _pools_of(claim)),
        to_release=put(index.to_release, key, True if to_release else None),
    )


def _pools_of(claim: ClaimState | None) -> set[str]:
    return {result.pool_key for result in claim.allocation.results} if claim and claim.allocation else set()


def _nodes_kept_by(claim: ClaimState | None, inventory: Inventory) -> set[str]:
    """Name the nodes whose devices an unattached claim keeps, with "" for remote pools."""
    pools = map(inventory.pools.get, _pools_of(claim) if claim and claim.use is ClaimUse.UNATTACHED else ())
    return {pool.node for pool in pools if pool}


def _update_nodes(state: ClusterState, names: Collection[str]) -> ClusterState:
    if not names:
        return state
    nodes, change_log = state.nodes, state.change_log
    for observed in filter(None, map(state.observed_nodes.get, sorted(names))):
        if (node := node_with_devices(observed, state.devices)) != nodes[observed.name]:
            nodes, change_log = nodes.insert(node.name, node), change_log.then(node.kind, node.name)
    if "" in names:
        change_log = change_log.then(RESOURCE_CLAIM.id, "")
    return replace(state, nodes=nodes, change_log=change_log)


def _update(state: ClusterState, pods: Iterable[str], jobs: Iterable[str], policy: Policy) -> ClusterState:
    for key in sorted(jobs):
        if job_state := state.jobs.get(key):
            state = update_job(state, job_state.resolved.id, policy, resolve_again=True)
    for key in sorted(filter(state.pods.__contains__, pods)):
        state = index_pod(state, key, policy)
    return state


def rebuild_devices(state: ClusterState, policy: Policy) -> ClusterState:
    """Work out `devices` and `nodes` from the facts alone."""
    state = replace(state, devices=NO_DEVICES, nodes=state.observed_nodes)
    pods = [key for key, pod in state.pods.items() if pod.claim_sources or pod.extended_claim]
    if not (pods or any(map(state.objects, KINDS))):
        return state
    claims = list(state.objects(RESOURCE_CLAIM.id))
    state = replace(state, devices=DeviceIndex(inventory_of(state, policy.devices)))
    state, _ = _index_users(ClusterState(), state, pods, claims)
    for key in claims:
        state = replace(state, devices=_with_claim(state, key, policy))
    nodes = {name: node_with_devices(node, state.devices) for name, node in state.observed_nodes.items()}
    return replace(state, nodes=HashTrieMap(nodes))
