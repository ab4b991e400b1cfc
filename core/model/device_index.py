"""The state's index of DRA: the pools of devices, what each class stands for, and where each claim stands."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import msgspec
from rpds import HashTrieMap

from moorage.core.model.base import NOTHING
from moorage.core.model.devices import ClaimAllocation, DevicePool
from moorage.core.model.dra import IMPLICIT_PREFIX, ClaimSpec
from moorage.core.model.resources import Resources
from moorage.core.model.start_terms import StartTerms

_EMPTY: HashTrieMap[Any, Any] = HashTrieMap()

# A set of keys for each key.
KeySets: TypeAlias = "HashTrieMap[str, HashTrieMap[str, bool]]"


class ClassSummary(NamedTuple):
    """What a request for a DeviceClass implies, given the devices that the class selects.

    Attributes:
        resources, on_node: As in `DeviceRequest`.
        answers_to: The extended resources that it serves on nodes that have no device plugin for them.
        most: The most of its devices that one node reaches, or 0 if there are none.
        remote: Some of them are in a remote pool.
        has_faults: Its selectors fail on some device.
    """

    resources: tuple[str, ...]
    on_node: tuple[str, ...]
    answers_to: tuple[str, ...]
    most: int
    remote: bool
    has_faults: bool


class Inventory(msgspec.Struct, frozen=True, eq=False):
    """All that follows from the DeviceClasses, ResourceSlices and DeviceTaintRules. A change makes a new object.

    Attributes:
        slices: By pool, its slices of any generation.
        pools_by_node: By node, or under "" for the remote ones.
        tally: Counts of devices by class and trait, from which `classes` is made without visiting any device.
        extended: By resource name, the class whose devices some node offers under that name.
    """

    slices: KeySets = _EMPTY
    pools: HashTrieMap[str, DevicePool] = _EMPTY
    pools_by_node: KeySets = _EMPTY
    tally: Mapping[tuple[str, str, Any], int] = {}
    classes: Mapping[str, ClassSummary] = NOTHING
    extended: Mapping[str, str] = NOTHING

    def pools_of(self, node: str) -> tuple[DevicePool, ...]:
        return tuple(self.pools[key] for key in sorted(self.pools_by_node.get(node, ())))

    def counted(self, quota: Resources) -> Resources:
        """Put each class that a quota names by its implicit resource under the resource that its devices count as.

        Classes that count as one resource add up, unless the quota names that resource too.
        """
        kept, renamed = dict[str, int](), dict[str, int]()
        for name, amount in quota.items():
            summary = self.classes.get(name.removeprefix(IMPLICIT_PREFIX)) if name.startswith(IMPLICIT_PREFIX) else None
            if summary and (resource := summary.resources[0]) != name:
                renamed[resource] = renamed.get(resource, 0) + amount
            else:
                kept[name] = amount
        return renamed | kept


class ClaimUse(enum.Enum):
    """Who keeps an allocated claim's devices, going by its `status.reservedFor`."""

    RUNNING = enum.auto()
    """A pod that occupies a node. The devices are free once all such pods have gone."""
    UNATTACHED = enum.auto()
    """Nobody, another scheduler's pending pod, or something that is no pod. The devices stay taken."""
    RELEASING = enum.auto()
    """Only pods that have ended, or whose binds we gave up. The planner counts the devices as free already."""


class ChargeGroup(NamedTuple):
    """Pods that share a claim are charged for it once if they agree in all this, and so count against the same limits.

    The charge can then pass from one of them to another with no check. A pod of an admitted job pays for itself.
    """

    queue: str
    user: str
    preemptible: bool


class ClaimState(NamedTuple):
    """All that a pod's needs take from a claim, so that its pods are worked out again only when this changes.

    Attributes:
        owner: The uid of the object that controls it.
        use: None while it has no allocation.
        holder: Of the pods that use it on a node, the one whose requests include its devices.
        payers: Of those pods, the one that is charged for it in each `ChargeGroup`.
        abandoned: If it is `RELEASING`, the uids of our pending pods that it is still reserved for.
        terms: If Moorage made its allocation, those of the pod that it was made for.
        is_full: It is reserved for as many pods as it can be.
        is_shared: Several pods name it.
    """

    uid: str
    spec: ClaimSpec
    problem: str
    terminating: bool
    owner: str
    allocation: ClaimAllocation | None
    use: ClaimUse | None
    holder: str
    payers: Mapping[ChargeGroup, str]
    abandoned: frozenset[str]
    terms: StartTerms | None
    is_full: bool
    is_shared: bool


class DeviceIndex(msgspec.Struct, frozen=True, eq=False):
    """The index itself. It is `NO_DEVICES` in a cluster that has never had a DRA object, or a pod with a claim.

    Attributes:
        claims: By key.
        claims_by_pool: By pool, the claims that have some of its devices.
        to_release: The claims that are `RELEASING`.
        users, template_users: By claim, the pods that name it, and by template those whose claims come from it.
        running_users: By claim, those of its users that occupy a node.
        reserved: By pod, the claims whose `reservedFor` names it.
    """

    inventory: Inventory = Inventory()
    claims: HashTrieMap[str, ClaimState] = _EMPTY
    claims_by_pool: KeySets = _EMPTY
    to_release: HashTrieMap[str, bool] = _EMPTY
    users: KeySets = _EMPTY
    template_users: KeySets = _EMPTY
    running_users: KeySets = _EMPTY
    reserved: KeySets = _EMPTY

    def allocations_in(self, pool: str, *uses: ClaimUse) -> Iterator[tuple[str, ClaimAllocation]]:
        """Yield the key and the allocation of each claim with one of these uses that has devices of the pool."""
        for key in sorted(self.claims_by_pool.get(pool, ())):
            if (claim := self.claims[key]).allocation and claim.use in uses:
                yield key, claim.allocation


NO_DEVICES = DeviceIndex()


def moved(sets: KeySets, value: str, old: set[str], new: set[str]) -> KeySets:
    """Take a value out of the sets of the `old` keys, and put it into those of the `new` ones."""
    for key in old - new:
        rest = sets[key].remove(value)
        sets = sets.insert(key, rest) if rest else sets.remove(key)
    for key in new - old:
        sets = sets.insert(key, sets.get(key, _EMPTY).insert(value, True))
    return sets
