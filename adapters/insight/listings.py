"""The overview, and the lists of queues and workloads."""

from collections.abc import Iterable, Iterator
from functools import cache

from moorage.adapters.insight.answers import Overview, Page, QueueRow, Quota, WorkloadRow, number, numbers
from moorage.adapters.insight.paging import page_of
from moorage.adapters.insight.questions import AskQueues, AskWorkloads
from moorage.adapters.insight.roll import Entry
from moorage.adapters.insight.standpoint import Standpoint
from moorage.core.model.gpus import GPU, cost_of
from moorage.core.model.quantity import timestamp
from moorage.core.model.queue import CLUSTER, Account, Amounts
from moorage.core.model.resources import total
from moorage.core.planning.queues.info import QueueInfo
from moorage.core.planning.view import View

_HEADLINE = ("cpu", "memory", GPU)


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
        capacity=numbers({name: view.capacity((CLUSTER, name)) for name in _HEADLINE}),
        used=numbers({name: view.taken((CLUSTER, name)) for name in _HEADLINE}),
    )


def queues(standpoint: Standpoint, asked: AskQueues) -> Page[QueueRow]:
    view = standpoint.planner.view(standpoint.state)
    tops = [queue for queue in view.queues() if len(queue.path) == 1]
    # One that only some pods name, and that does not exist, is a fact about those pods.
    shown = [each for each in tops if each.declared or each.running or (each.waiting and not each.problem)] or [
        each for each in tops if not each.problem
    ]
    return page_of(list(_with_descendants(shown)), _queue_row, asked, standpoint)


def workloads(standpoint: Standpoint, entries: Iterable[Entry], asked: AskWorkloads) -> Page[WorkloadRow]:
    state, sight = standpoint.state, standpoint.sight
    matching = list(_matching(entries, asked, standpoint.planner.view(state)))
    seen = (
        matching if sight.namespaces is None else [each for each in matching if sight.sees(each.target.ref.namespace)]
    )
    # A count of the hidden ones would let their names be guessed.
    hidden, sought = 0 if asked.search else len(matching) - len(seen), asked.search.lower()
    if sought:
        seen = [each for each in seen if sought in f"{each.target.ref.namespace}/{each.target.ref.name}".lower()]
    places = standpoint.planner.places(state, standpoint.now)

    def place(entry: Entry) -> int | None:
        return places.get(pending.workload_key or "") if (pending := entry.situation.pending) else None

    if asked.state == "Waiting":
        seen.sort(key=lambda entry: (place(entry) or len(places) + 1, entry.situation.queue))
    return page_of(seen, lambda entry: _workload_row(entry, place(entry), standpoint), asked, standpoint, hidden)


def _matching(entries: Iterable[Entry], asked: AskWorkloads, view: View) -> Iterable[Entry]:
    @cache
    def within() -> set[str]:
        named = [queue for queue in view.queues() if queue.spec.name == asked.queue]
        return {asked.queue, *(queue.spec.name for queue in _with_descendants(named))}

    if asked.state == "Waiting":
        entries = (each for each in entries if each.situation.waits)
    elif asked.state:
        entries = (each for each in entries if each.situation.state == asked.state)
    if asked.namespace:
        entries = (each for each in entries if each.target.ref.namespace == asked.namespace)
    if asked.queue:
        entries = (each for each in entries if each.situation.queue in within())
    if asked.node:
        entries = (each for each in entries if any(member.pod.node == asked.node for member in each.situation.placed))
    return entries


def _with_descendants(queues: Iterable[QueueInfo]) -> Iterator[QueueInfo]:
    for queue in queues:
        yield queue
        yield from _with_descendants(queue.children)


def _queue_row(queue: QueueInfo) -> QueueRow:
    spec, usage, pending = queue.spec, queue.usage, queue.pending
    # A queue that admits jobs has its own quota for its share, in each flavor.
    share = queue.guarantee if spec.admission else _share(queue)
    accounts = {*usage, *pending, *queue.guarantee, *spec.limit}
    accounts |= {account for account in share if account[0] == CLUSTER and account[1] in _HEADLINE}
    # Its usage in a pool matters only where it has quota there. Other accounts can be named after users.
    kept = (each for each in accounts if each[0] == CLUSTER or each in queue.guarantee or each in spec.limit)
    quotas = [
        Quota(
            resource=resource,
            pool=pool,
            used=number(resource, usage.get(account := (pool, resource), 0)),
            pending=number(
                resource, pending.get((CLUSTER, resource) if _is_only_flavor(queue, account) else account, 0)
            ),
            guarantee=number(resource, guaranteed := queue.guaranteed(account)),
            share=number(resource, guaranteed if spec.admission else share.get(account, 0)),
            limit=number(resource, spec.limit[account]) if account in spec.limit else None,
        )
        for pool, resource in sorted(kept)
        if resource != "pods" or (pool, resource) in spec.limit
    ]
    return QueueRow(
        name=spec.name,
        parent=queue.path[1].spec.name if len(queue.path) > 1 else "",
        state=spec.state,
        problem=queue.problem,
        running=queue.running,
        waiting=queue.waiting,
        quotas=quotas,
    )


def _share(queue: QueueInfo) -> Amounts:
    """A tree with rules of its own takes what those give it."""
    if not (queue.spec.apart and queue.children):
        return queue.fair_share()
    shares = [child.fair_share() for child in queue.children]
    return {account: sum(each.get(account, 0) for each in shares) for account in set[Account]().union(*shares)}


def _is_only_flavor(queue: QueueInfo, account: Account) -> bool:
    """What waits has no flavor yet, unless there is but one."""
    return bool(queue.spec.admission) and [each for each in queue.guarantee if each[1] == account[1]] == [account]


def _workload_row(entry: Entry, place: int | None, standpoint: Standpoint) -> WorkloadRow:
    (target, situation), state = entry, standpoint.state
    live = [member.pod for member in target.members if not member.pod.finished]
    # A real pod that waits for its node stands beside the expected one that keeps its quota.
    pods = live if situation.pending and situation.pending.pod.expected else [pod for pod in live if not pod.expected]
    stop = target.dossier.tenure.stop if target.dossier and target.dossier.tenure else None
    starts = (state.starts.get(member.pod.key, member.pod.created) for member in situation.placed)
    return WorkloadRow(
        workload=target.ref,
        queue=situation.queue,
        state=situation.state,
        priority=max((member.pod.priority for member in target.members), default=0),
        pods=len(pods) or len(target.members),
        placed=len(situation.placed),
        requests=numbers(total(map(cost_of, pods))),
        created=timestamp(target.created),
        since=timestamp(min(starts, default=stop.time if stop else target.created)),
        place=place,
        reason=situation.cause.reason,
        message=standpoint.sight.told(situation.cause.message),
    )
