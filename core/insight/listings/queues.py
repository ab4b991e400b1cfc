"""The tree of queues as a list, with the quota of each."""

from collections.abc import Iterable, Iterator

from moorage.core.insight.answers import Page, QueueRow, Quota, number
from moorage.core.insight.context import QueryContext
from moorage.core.insight.listings.overview import HEADLINE_RESOURCES
from moorage.core.insight.listings.paging import page_of
from moorage.core.insight.questions import AskQueues
from moorage.core.model.queue import CLUSTER, Account, Amounts
from moorage.core.planning.queues.info import QueueInfo


def queues(context: QueryContext, asked: AskQueues) -> Page[QueueRow]:
    view = context.planner.view(context.state)
    tops = [queue for queue in view.queues() if len(queue.path) == 1]
    # One that only some pods name, and that does not exist, is a fact about those pods.
    shown = [each for each in tops if each.declared or each.running or (each.waiting and not each.problem)] or [
        each for each in tops if not each.problem
    ]
    return page_of(list(with_descendants(shown)), _queue_row, asked, context)


def with_descendants(queues: Iterable[QueueInfo]) -> Iterator[QueueInfo]:
    for queue in queues:
        yield queue
        yield from with_descendants(queue.children)


def _queue_row(queue: QueueInfo) -> QueueRow:
    spec, usage, pending = queue.spec, queue.usage, queue.pending
    # A queue that admits jobs has its own quota for its share, in each flavor.
    share = queue.guarantee if spec.admission else _share(queue)
    accounts = {*usage, *pending, *queue.guarantee, *spec.limit}
    accounts |= {account for account in share if account[0] == CLUSTER and account[1] in HEADLINE_RESOURCES}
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
