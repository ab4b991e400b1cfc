"""The cluster in a few figures."""

from collections.abc import Iterable

from moorage.adapters.insight.answers import Overview, numbers
from moorage.adapters.insight.listings.roll import Entry
from moorage.adapters.insight.standpoint import Standpoint
from moorage.core.model.gpus import GPU
from moorage.core.model.quantity import timestamp
from moorage.core.model.queue import CLUSTER

HEADLINE_RESOURCES = ("cpu", "memory", GPU)


def overview(standpoint: Standpoint, entries: Iterable[Entry], oldest: float, now: float) -> Overview:
    view, sight = standpoint.planner.view(standpoint.state), standpoint.sight
    states = [entry.situation.state for entry in entries]
    return Overview(
        as_of=standpoint.moment,
        oldest=timestamp(oldest),
        now=timestamp(now),
        namespaces=None if sight.namespaces is None else sorted(sight.namespaces),
        nodes=len(standpoint.state.nodes),
        running=states.count("Running"),
        waiting=states.count("Waiting"),
        capacity=numbers({name: view.capacity((CLUSTER, name)) for name in HEADLINE_RESOURCES}),
        used=numbers({name: view.taken((CLUSTER, name)) for name in HEADLINE_RESOURCES}),
    )
