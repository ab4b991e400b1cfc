"""What looks wrong with a queue that is valid, such as a misspelt resource or a guarantee that cannot be met."""

from collections.abc import Iterator

from moorage.core.errors import did_you_mean
from moorage.core.model.queue import spoken
from moorage.core.planning.cache.capacity import Capacity
from moorage.core.planning.quota.tree import QueueNode


def warnings_on(queue_node: QueueNode, capacity: Capacity) -> Iterator[str]:
    """Yield them for one of Moorage's own queues. Until there are nodes, nothing is compared with the cluster."""
    queue, parent = queue_node.queue, queue_node.parent
    if queue_node.isolated_root or parent is None:
        return
    for account, limit in sorted(queue.limit.items()):
        if (promised := sum(child.guarantee.get(account, 0) for child in queue_node.children.values())) > limit:
            guaranteed, most = spoken(account, promised), spoken(account, limit)
            yield f"its children are guaranteed {guaranteed}, above its limit of {most}"
    named = {resource for _, resource in (*queue.guarantee, *queue.limit, *queue.lending)}
    named.update(queue.user_limit, queue.budget.hours if queue.budget else ())
    if not (named or queue_node.guarantee) or not (offered := {resource for _, resource in capacity.accounts()}):
        return
    for resource in sorted(named - offered):
        yield f"no node offers {resource}{did_you_mean(resource, offered)}"
    root = queue_node.path[-1].parent
    assert root is not None
    for account in sorted(account for account, amount in queue.guarantee.items() if amount and account[1] in offered):
        if (promised := root.guarantee.get(account, 0)) > (size := capacity.size(account)):
            guaranteed, most = spoken(account, promised), spoken(account, size)
            yield f"all queues together are guaranteed {guaranteed}, and the nodes offer {most}"
