"""Notes on what a what-if's short run cannot show."""

import math
from collections.abc import Iterable, Iterator

from moorage.core.fold.queues import translate
from moorage.core.insight.answers import Ref
from moorage.core.insight.context import QueryContext
from moorage.core.insight.targets import find
from moorage.core.model.quantity import timestamp
from moorage.core.state.cluster import ClusterState


def unknown_users(submitted: Iterable[Ref], changed: ClusterState, context: QueryContext) -> Iterator[str]:
    """Warn of work that a limit for each user would judge otherwise, once the webhook had named its user."""
    limited = {
        queue.spec.name
        for queue in context.planner.view(changed).queues()
        if any(each.spec.user_limit or each.spec.user_max_running is not None for each in queue.path)
    }
    targets = filter(None, (find(ref, changed, context.policy) for ref in submitted)) if limited else ()
    memberships = (member.membership for target in targets for member in target.members)
    for queue in sorted(limited & {each.queue for each in memberships if each and not each.user}):
        yield f"queue {queue} limits each user; to count what you run already, set the annotation moorage.dev/user"


def overruns(changed: ClusterState, context: QueryContext) -> Iterator[str]:
    """Count, for each new or edited Reservation, the other queues' running pods that would not end before it."""
    state, before = context.state, translate(context.state, context.policy).reservations
    for name, reservation in sorted(translate(changed, context.policy).reservations.items()):
        if reservation == before.get(name) or reservation.end <= context.now:
            continue
        queues = context.planner.view(changed).queues()
        own = {queue.spec.name for queue in queues if any(each.spec.name in reservation.queues for each in queue.path)}
        nodes, count = {node.name for node in state.nodes.values() if reservation.covers(node)}, 0
        for key, start in state.starts.items():
            pod, membership = state.members[key].pod, state.members[key].membership
            if membership and membership.queue not in own and pod.node in nodes and not pod.terminating:
                count += start + (membership.time_limit or math.inf) > reservation.start
        if count:
            when = timestamp(reservation.start, "seconds")
            yield f"{count} pod(s) that run now may still be on the nodes of Reservation {name} at {when}"
