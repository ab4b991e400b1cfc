"""The cluster in a few figures."""

from collections.abc import Iterable

from moorage.core.insight.answers import Overview, numbers
from moorage.core.insight.context import QueryContext
from moorage.core.insight.listings.workload_index import Entry
from moorage.core.model.gpus import GPU
from moorage.core.model.quantity import timestamp
from moorage.core.model.queue import CLUSTER

HEADLINE_RESOURCES = ("cpu", "memory", GPU)


def overview(context: QueryContext, entries: Iterable[Entry], oldest: float, now: float) -> Overview:
    view, visibility = context.planner.view(context.state), context.visibility
    states = [entry.situation.state for entry in entries]
    return Overview(
        as_of=context.moment,
        oldest=timestamp(oldest),
        now=timestamp(now),
        namespaces=None if visibility.namespaces is None else sorted(visibility.namespaces),
        nodes=len(context.state.nodes),
        running=states.count("Running"),
        waiting=states.count("Waiting"),
        capacity=numbers({name: view.capacity((CLUSTER, name)) for name in HEADLINE_RESOURCES}),
        used=numbers({name: view.taken((CLUSTER, name)) for name in HEADLINE_RESOURCES}),
    )
