"""Keeps the `Inventory`: all the pools, the resource names that each class counts as, and what each node offers."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from msgspec.structs import replace

from moorage.core.fold.devices.pools import pool_of
from moorage.core.model.device_index import ClaimUse, ClassSummary, DeviceIndex, Inventory, moved
from moorage.core.model.devices import MOST_RESULTS, Device, DevicePool, NodeDevices
from moorage.core.model.dra import DEVICE_CLASS, DEVICE_TAINT_RULE, IMPLICIT_PREFIX, RESOURCE_SLICE, DeviceClass
from moorage.core.model.gpus import DeviceTypes
from moorage.core.model.node import Node
from moorage.core.model.objects import Object
from moorage.core.model.resources import accrue, add
from moorage.core.state.cluster import ClusterState

# The traits in the tally. Each is counted with a class and a detail.
_ALSO_IN = "also in"  # Devices that are in this other class too. With the class itself, all its devices.
_SHARED = "shared"  # Devices that allow several allocations.
_REMOTE = "remote"  # Devices of remote pools.
_FAULTY = "faulty"  # Devices on which the class's selectors fail.
_ON_NODE = "on node"  # Nodes that have this many of its devices.

_Tally = dict[tuple[str, str, Any], int]


def inventory_of(state: ClusterState, types: DeviceTypes) -> Inventory:
    """Build the inventory from the objects alone."""
    return with_slices(Inventory(), dict.fromkeys(state.objects(RESOURCE_SLICE.id)), state, types)[0]


def with_slices(
    inventory: Inventory,
    before: Mapping[str, Object[Any] | None],
    state: ClusterState,
    types: DeviceTypes,
) -> tuple[Inventory, set[str]]:
    """Take in the changed slices, given by name as they were `before`, and name the nodes whose pools changed."""
    objects, classes = state.objects(RESOURCE_SLICE.id), _readable(state, DEVICE_CLASS.id)
    slices, stale = inventory.slices, set[str]()
    for name, old in before.items():
        was, now = _pool_keys(old), _pool_keys(objects.get(name))
        slices = moved(slices, name, was, now)
        stale |= was | now
    specs = {name: each.body.spec for name, each in classes.items() if each.body}
    rules = [each.body.spec for each in _readable(state, DEVICE_TAINT_RULE.id).values() if each.body]
    pools, by_node, nodes = inventory.pools, inventory.pools_by_node, set[str]()
    for key in stale:
        own = {name: objects[name].body.spec for name in slices.get(key, ())}
        former, pool = pools.get(key), pool_of(key, own, specs, rules) if own else None
        was, now = ({each.node} if each else set[str]() for each in (former, pool))
        pools, by_node = pools.insert(key, pool) if pool else pools.discard(key), moved(by_node, key, was, now)
        nodes |= was | now
    updated, tally = Inventory(slices, pools, by_node), dict(inventory.tally)
    for node in nodes:
        accrue(tally, _tally(node, inventory.pools_of(node)), -1)
        accrue(tally, _tally(node, updated.pools_of(node)), 1)
    summaries = _summaries(classes, tally, types)
    return replace(updated, tally=tally, classes=summaries, extended=_extended(summaries)), nodes - {""}


def resource_of_class(name: str, types: DeviceTypes) -> str:
    """Return the resource name of a class that has no `extendedResourceName`."""
    return types.by_class.get(name, IMPLICIT_PREFIX + name)


def _readable(state: ClusterState, kind: str) -> dict[str, Object[Any]]:
    return {name: each for name, each in sorted(state.objects(kind).items()) if each.body}


def _pool_keys(found: Object[Any] | None) -> set[str]:
    return {f"{found.body.spec.driver}/{found.body.spec.pool.name}"} if found and found.body else set()


def _tally(node: str, pools: Iterable[DevicePool]) -> _Tally:
    tally, here = Counter[tuple[str, str, Any]](), Counter[str]()
    for device in (each for pool in pools for each in pool.devices.values()):
        here.update(device.classes)
        tally.update((name, _FAULTY, None) for name in device.faults)
        for name in device.classes:
            tally.update((name, _ALSO_IN, other) for other in device.classes)
            tally[name, _SHARED, None] += device.allow_multiple_allocations
            tally[name, _REMOTE, None] += not node
    tally.update((name, _ON_NODE, count) for name, count in here.items() if node)
    return tally


def _summaries(
    classes: Mapping[str, Object[DeviceClass]], tally: _Tally, types: DeviceTypes
) -> dict[str, ClassSummary]:
    """Name each class's resource, and the others that it counts as so that no class is a way round their quota."""
    # Of several classes with one extended resource, the newest has it, and of those the first by name.
    winner_last = sorted(classes.values(), key=lambda each: (-each.created, each.name), reverse=True)
    winners = {each.body.spec.extended_resource_name: each.name for each in winner_last if each.body}
    extended = {name: resource for resource, name in winners.items() if resource}
    own = {name: extended.get(name) or resource_of_class(name, types) for name in classes}
    summaries = {}
    for name in classes:
        size, remote = tally.get((name, _ALSO_IN, name), 0), tally.get((name, _REMOTE, None), 0)
        common = {other: count for other in classes if (count := tally.get((name, _ALSO_IN, other)))}
        around = [other for other, count in common.items() if count == size and other in extended]
        vendors = [other for other in common if other in types.by_class]
        sure = [own[other] for other in (name, *around, *vendors) if common.get(other, 0) == size]
        most = max((count for each, trait, count in tally if (each, trait) == (name, _ON_NODE)), default=0)
        summaries[name] = ClassSummary(
            resources=tuple(dict.fromkeys(own[other] for other in (name, *around, *vendors))),
            on_node=() if remote or (name, _SHARED, None) in tally else tuple(dict.fromkeys(sure)),
            answers_to=(IMPLICIT_PREFIX + name, *([extended[name]] if name in extended else ())),
            most=min(most + remote, MOST_RESULTS),
            remote=bool(remote),
            has_faults=(name, _FAULTY, None) in tally,
        )
    return summaries


def _extended(summaries: Mapping[str, ClassSummary]) -> dict[str, str]:
    offered = {name: each for name, each in summaries.items() if each.most}
    answering = {resource: name for name, each in offered.items() for resource in each.answers_to}
    return {each.resources[0]: name for name, each in offered.items()} | answering


def node_with_devices(node: Node, index: DeviceIndex) -> Node:
    """Return an observed node with the devices of its pools."""
    if not (pools := index.inventory.pools_of(node.name)):
        return node
    offers, listed = Counter[str](), defaultdict[str, tuple[tuple[str, str], ...]](tuple)
    for pool in pools:
        for resource, found in _by_resource(pool, index.inventory.classes).items():
            offers[resource] += _most_at_once(found, pool)
            listed[resource] += tuple((pool.key, each.name) for each in found)
    unattached = dict(each for pool in pools for each in index.allocations_in(pool.key, ClaimUse.UNATTACHED))
    devices = NodeDevices(pools=pools, by_resource=dict(listed), offers=dict(+offers), unattached=unattached)
    return replace(node, allocatable=add(node.allocatable, devices.offers), devices=devices)


def _by_resource(pool: DevicePool, classes: Mapping[str, ClassSummary]) -> dict[str, list[Device]]:
    by_resource = defaultdict(list)
    for device in () if pool.problem else pool.devices.values():
        for resource in sorted({classes[name].resources[0] for name in device.classes}):
            by_resource[resource].append(device)
    return by_resource


def _most_at_once(devices: Collection[Device], pool: DevicePool) -> int:
    """Bound how many of these can be allocated together. A partitionable GPU lists all its possible partitions."""
    by_set = defaultdict(list)
    for device in devices:
        by_set[min(device.counters, default="").rpartition("/")[0]].append(device)
    most = 0
    for peers in by_set.values():
        least = {name: min(each.counters.get(name, 0) for each in peers) for name in peers[0].counters}
        most += min([len(peers), *(pool.counters[name] // amount for name, amount in least.items() if amount > 0)])
    return most
