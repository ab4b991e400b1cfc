"""Asks the plugins for the queues, pools and node reservations that a state's objects declare."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from moorage.core.errors import PluginError
from moorage.core.framework.jobs import Lookup
from moorage.core.framework.queueing import QueueForest, QueueSource
from moorage.core.framework.queues import Queue
from moorage.core.model.device_index import Inventory
from moorage.core.model.queue import Amounts, NodeReservation, Pool
from moorage.core.policy import Policy
from moorage.core.state.cluster import ClusterState


class Declared(NamedTuple):
    """What the objects declare, by name."""

    queues: dict[str, Queue]
    pools: dict[str, Pool]
    reservations: dict[str, NodeReservation]


def translate(state: ClusterState, policy: Policy) -> Declared:
    """Translate every object. A translation that fails gives an invalid queue."""
    declared = Declared({}, {}, {})
    for plugin, source in policy.queues:
        for name, translation in _translations(source, state):
            try:
                translated = list(translation())
                if not all(isinstance(each, Queue | Pool | NodeReservation) and each.name for each in translated):
                    raise TypeError("a queue source must give queues and pools, each with a name")
            except Exception as error:  # noqa: BLE001 - whatever a plugin raises fails closed
                translated = [Queue(name=name or plugin, problem=str(PluginError(plugin, error)))]
            for each in translated:
                if isinstance(each, Queue):
                    declared.queues.setdefault(each.name, _with_classes_counted(each, state.devices.inventory))
                elif isinstance(each, Pool):
                    declared.pools.setdefault(each.name, each)
                else:
                    declared.reservations.setdefault(each.name, each)
    return declared


def dynamic_queue(name: str, state: ClusterState, policy: Policy) -> Queue | None:
    """Ask the plugins for a queue that no object declares, as YuniKorn's placement rules create."""
    inventory = state.devices.inventory
    for plugin, source in policy.queues:
        if isinstance(source, QueueForest) and source.sprout:
            try:
                if queue := source.sprout(name, Lookup(state.objects, inventory.counted)):
                    return replace(_with_classes_counted(queue, inventory), name=name)
            except Exception as error:  # noqa: BLE001 - whatever a plugin raises fails closed
                return Queue(name=name, problem=str(PluginError(plugin, error)))
    return None


def _with_classes_counted(queue: Queue, inventory: Inventory) -> Queue:
    """Make a quota on a DeviceClass bind, although the class's devices count under another resource name."""
    if not inventory.classes or queue.admission:
        return queue

    def by_account(amounts: Amounts) -> Amounts:
        pools = dict.fromkeys(pool for pool, _ in amounts)
        quotas = {pool: {name: amounts[own, name] for own, name in amounts if own == pool} for pool in pools}
        return {(pool, name): amount for pool in pools for name, amount in inventory.counted(quotas[pool]).items()}

    return replace(
        queue,
        guarantee=by_account(queue.guarantee),
        limit=by_account(queue.limit),
        lending=by_account(queue.lending),
        user_limit=inventory.counted(queue.user_limit),
        budget=queue.budget and queue.budget._replace(hours=inventory.counted(queue.budget.hours)),
    )


def _translations(
    source: QueueSource | QueueForest, state: ClusterState
) -> list[tuple[str, Callable[[], Iterable[Queue | Pool | NodeReservation]]]]:
    if isinstance(source, QueueForest):
        return [("", partial(source.translate, Lookup(state.objects, state.devices.inventory.counted)))]
    objects = sorted(state.objects(source.kind.id).items())
    return [(found.name, partial(source.translate, found)) for _, found in objects]
