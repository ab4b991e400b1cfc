"""Explains an eviction: who got the capacity, and by which rule, from the state on which it was decided."""

from moorage.core.events import Evict, Record
from moorage.core.framework.queues import QueueInfo
from moorage.core.insight.answers import Eviction
from moorage.core.insight.context import QueryContext
from moorage.core.insight.targets import key_of, ref_of
from moorage.core.model.admission import Ground
from moorage.core.model.gpus import cost_of
from moorage.core.model.quantity import format_amount, timestamp
from moorage.core.model.queue import CLUSTER, Account
from moorage.core.model.workload import Member, Workload


def eviction_of(record: Record, victims: list[str], before: QueryContext) -> Eviction:
    evict, state, visibility = record.event, before.state, before.visibility
    assert isinstance(evict, Evict)
    rule, why, by, queue = evict.ground.value, "", None, ""
    if evict.hold and (workload_pods := state.workloads.get(evict.workload)):
        preemptor, victim = workload_pods.workload(), state.members.get(victims[0])
        if visibility.sees(preemptor.namespace) and (pending := workload_pods.pending()):
            by = ref_of(key_of(pending[0]))
        queue = preemptor.queue
        if evict.ground is Ground.PREEMPTED and victim and victim.membership:
            if victim.membership.queue == queue:
                rule, why = "Priority", _by_priority(victim, preemptor, seen=by is not None)
            else:
                rule, why = "Reclaim", _by_reclaim(victim, preemptor, before)
    message = "; ".join(filter(None, (visibility.message_of(evict.cause), why)))
    return Eviction(time=timestamp(record.time), pods=len(victims), rule=rule, by=by, by_queue=queue, message=message)


def _by_priority(victim: Member, preemptor: Workload, *, seen: bool) -> str:
    theirs = f", against {preemptor.priority}" if seen else ""
    return f"within a queue priority decides, and its own was {victim.pod.priority}{theirs}"


def _by_reclaim(victim: Member, preemptor: Workload, before: QueryContext) -> str:
    """Compare the two queues where their paths from the root part, in the resource that best explains the reclaim."""
    assert victim.membership is not None
    queues = {each.spec.name: each for each in before.planner.view(before.state).queues()}
    paths = (reversed(queues[name].path) for name in (victim.membership.queue, preemptor.queue))
    parted = ((ours, theirs) for ours, theirs in zip(*paths, strict=False) if ours.spec.name != theirs.spec.name)
    if (pair := next(parted, None)) is None:
        return ""
    accounts = [account for account, _ in victim.charges] or [(CLUSTER, name) for name in cost_of(victim.pod)]

    def excess(account: Account) -> tuple[bool, bool, bool]:
        over = pair[0].usage.get(account, 0) > max(pair[0].guaranteed(account), _share(pair[0], account) or 0)
        return over and account[1] != "pods", account[1] == before.policy.devices.gpu.resource, account[1] == "cpu"

    account = max(accounts, key=excess)
    return ", and ".join(_describe_usage(queue, account) for queue in pair)


def _share(queue: QueueInfo, account: Account) -> int | None:
    return None if queue.spec.admission else queue.fair_share().get(account, 0)


def _describe_usage(queue: QueueInfo, account: Account) -> str:
    resource, share = account[1], _share(queue, account)
    used = format_amount(resource, queue.usage.get(account, 0))
    guarantee = format_amount(resource, queue.guaranteed(account))
    fair = "" if share is None else f", fair share {format_amount(resource, share)}"
    return f"queue {queue.spec.name} had {used} {resource} (guarantee {guarantee}{fair})"
