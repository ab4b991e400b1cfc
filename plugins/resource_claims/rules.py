"""The filters, the scorer and the allotter for a pod's claims. All of them ask `ClaimMatcher` about one node."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from moorage.core.api import (
    EXTENDED,
    MAX_SCORE,
    WAITING_FOR_DEVICE,
    Cause,
    ClaimAllocation,
    ClaimUse,
    DevicePool,
    DeviceUsage,
    Mask,
    Node,
    NodeInfo,
    Nodes,
    Pod,
    PodClaim,
    Refusal,
    View,
    allotment_of,
    allotted_claims,
)
from moorage.plugins.resource_claims.allocator import Allocated, allocate, clashes

_MOST_ALTERNATIVES = 8
_PLANNED = " (held)"


class ClaimMatcher:
    """Allocates one pod's claims on any node. It first gathers what the pods on other nodes have taken.

    `_held` has the allocations that count on every node: of the remote pools, and of the claims that pods share.
    """

    def __init__(self, pod: Pod, view: View) -> None:
        assert pod.devices is not None
        self._needs = pod.devices
        self._remote: Sequence[DevicePool] = ()
        self._held: dict[str, ClaimAllocation] = {}
        if self._needs.crosses_nodes:
            self._remote = view.devices.inventory.pools_of("")
            for pool in self._remote:
                self._held.update(view.devices.allocations_in(pool.key, ClaimUse.UNATTACHED))
            self._held.update(allocations_of(view.device_sharers()))
        known = ((claim, claim.allocation or self._held.get(claim.key)) for claim in self._needs.claims)
        self._given = {claim.entry: allocation for claim, allocation in known if allocation}
        # A pod may name one claim twice.
        self._open = list(
            {one.key or one.entry: one for one in self._needs.claims if one.entry not in self._given}.values()
        )

    def on(self, info: NodeInfo) -> Allocated | str:
        """Allocate the claims that have no devices yet, or say what the node lacks."""
        node = info.node
        if lacking := self._lack_beside_claims(node, info.pods):
            return lacking
        if not ((claims := self._claims_on(node)) or self._given):
            return Allocated([], [])
        pools = [*(node.devices.pools if node.devices else ()), *self._remote]
        pools.sort(key=lambda pool: pool.key)
        taken = {**self._held, **(node.devices.unattached if node.devices else {}), **dict(allocations_of(info.pods))}
        if self._is_held_for_another(taken, pools):
            return "had the devices of its claim held for another pod"
        own = (each for each in self._given.values() if not any(map(each.has_same_devices, taken.values())))
        return allocate(claims, node, pools, DeviceUsage.of([*taken.values(), *own]))

    def allotment(self, info: NodeInfo) -> Mapping[str, str]:
        """It has the allocated claims too, so that the pod keeps their devices whatever becomes of other users."""
        found = self.on(info)
        if isinstance(found, str):
            return {}
        new = dict(zip((one.key or one.entry for one in self._claims_on(info.node)), found.allocations, strict=True))
        own = {one.entry: new[one.key or one.entry] for one in self._needs.claims if one.entry not in self._given}
        return allotment_of(self._given | own | ({EXTENDED: new[EXTENDED]} if EXTENDED in new else {}))

    def _is_held_for_another(self, taken: Mapping[str, ClaimAllocation], pools: Sequence[DevicePool]) -> bool:
        """A pod that joined a shared claim would keep its devices from a hold that waits for them."""
        own = {claim.key + _PLANNED for claim in self._needs.claims}
        planned = [allocation for key, allocation in taken.items() if key.endswith(_PLANNED) and key not in own]
        by_key = {pool.key: pool for pool in pools}
        return bool(planned) and any(clashes(each, planned, by_key.get) for each in self._given.values())

    def _claims_on(self, node: Node) -> list[PodClaim]:
        backed = (each for each in self._needs.extended if not by_device_plugin(node, each.name))
        requests = tuple((request,) for each in backed for request in each.requests)
        return [*self._open, PodClaim(entry=EXTENDED, requests=requests)] if requests else self._open

    def _lack_beside_claims(self, node: Node, pods: Sequence[Pod]) -> str:
        for each in self._given.values():
            if each.node_terms is not None and not any(
                term.matches(node.name, node.labels) for term in each.node_terms
            ):
                return "couldn't reach the devices of a claim that is already allocated"
        for asked in self._needs.extended:
            if offered := by_device_plugin(node, asked.name):
                others = (each for pod in pods if pod.devices for each in pod.devices.extended)
                # Where the node has no such devices through DRA, the plugin `resources` has the same figures.
                is_mixed = node.allocatable[asked.name] != offered or self._needs.added.get(asked.name, 0) < 0
                if is_mixed and asked.amount + sum(each.amount for each in others if each.name == asked.name) > offered:
                    return f"didn't have enough {asked.name} from their device plugin"
            elif not asked.requests and asked.name in node.allocatable:
                return f"offered {asked.name} only to claims, since no DeviceClass has it as its extendedResourceName"
        return ""


def by_device_plugin(node: Node, resource: str) -> int:
    """Return how much of an extended resource the node's own status offers."""
    return node.allocatable.get(resource, 0) - (node.devices.offers.get(resource, 0) if node.devices else 0)


def allocations_of(pods: Iterable[Pod]) -> Iterator[tuple[str, ClaimAllocation]]:
    """Yield what placed pods hold, each under a key that is the same for pods that share the claim."""
    for pod in pods:
        if pod.devices:
            keys = {claim.entry: claim.key for claim in pod.devices.claims}
            held = {claim.entry: claim.allocation for claim in pod.devices.claims if claim.allocation}
            for entry, allocation in {**held, **allotted_claims(pod.allotted)}.items():
                # What a hold has chosen may still be a victim's, so it is not yet the claim's for others to join.
                is_planned = pod.held and entry not in held
                yield (keys.get(entry) or f"{pod.key}/{entry}") + (_PLANNED if is_planned else ""), allocation


def check_claims(pod: Pod, view: View) -> Cause | None:
    return Cause(WAITING_FOR_DEVICE, pod.devices.waits) if pod.devices and pod.devices.waits else None


def check_empty_node(pod: Pod, info: NodeInfo, view: View) -> Refusal | None:
    """Refuse a node whose devices would not do even if no pod were on it."""
    found = ClaimMatcher(pod, view).on(NodeInfo(info.node, (), {}))
    return Refusal(f"node(s) {found}") if isinstance(found, str) else None


def check_node(pod: Pod, info: NodeInfo, view: View) -> Refusal | None:
    if not any(other.devices for other in info.pods):
        return None
    found = ClaimMatcher(pod, view).on(info)
    return Refusal(f"node(s) {found}", eviction_helps=True) if isinstance(found, str) else None


def check_across_nodes(pod: Pod, nodes: Nodes, view: View) -> Iterator[tuple[Refusal, Mask]]:
    """Check a pod that shares a claim or could get a remote device. Any pod that holds one may be in its way."""
    matcher, rows, is_any_held = ClaimMatcher(pod, view), defaultdict(list), bool(view.device_sharers())
    for row, info in enumerate(nodes):
        if isinstance(found := matcher.on(info), str):
            rows[found, is_any_held or any(other.devices for other in info.pods)].append(row)
    for (lacking, eviction_helps), refused in rows.items():
        mask = np.zeros(len(nodes), np.bool_)
        mask[refused] = True
        yield Refusal(f"node(s) {lacking}", eviction_helps), mask


def score(pod: Pod, info: NodeInfo, view: View) -> int:
    """Prefer the nodes on which the pod gets earlier alternatives of its `firstAvailable` requests."""
    found = ClaimMatcher(pod, view).on(info)
    if isinstance(found, str) or not found.passed_over:
        return 0
    points = sum(_MOST_ALTERNATIVES - each for each in found.passed_over)
    return MAX_SCORE * points // (_MOST_ALTERNATIVES * len(found.passed_over))


def allot(pod: Pod, nodes: Nodes, view: View) -> Mapping[str, str]:
    (info,) = nodes
    return ClaimMatcher(pod, view).allotment(info)
