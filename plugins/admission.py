"""Votes against work that its queue does not take: by state, namespace, number running, or being non-preemptible."""

from collections.abc import Collection, Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

from moorage.core.api import (
    NAMESPACE,
    About,
    Account,
    Applicant,
    Cause,
    QueueInfo,
    View,
    Vote,
    Voter,
    format_amount,
    hookimpl,
)
from moorage.plugins.keys import REQUIRE_QUEUE


class _Bound(NamedTuple):
    """The most of one account that a queue's non-preemptible work may hold."""

    queue: QueueInfo
    account: Account
    most: int


@hookimpl
def moorage_about() -> About:
    return About(rank=60)


@hookimpl
def moorage_voters() -> list[Voter]:
    return [
        Voter(
            _vote,
            tier=0,
            when=lambda queue: queue.declared or queue.among_declared,
            watches=_watches,
            uses=(NAMESPACE,),
        )
    ]


def _watches(applicant: Applicant, queue: QueueInfo) -> bool:
    """Say whether the vote reads this queue's figures."""
    return queue.spec.max_running is not None or not (applicant.preemptible or queue.path[-1].spec.apart)


def _vote(applicant: Applicant, view: View) -> Vote | Cause:
    path, namespace = applicant.queue.path, applicant.workload.namespace
    labels = view.namespace_labels(namespace)
    if not applicant.queue.declared and labels.get(REQUIRE_QUEUE, "false") != "false":
        return Cause(
            "NamespaceNotAllowed", f"work in namespace {namespace} must name a Queue, with the label moorage.dev/queue"
        )
    for queue in (queue.spec for queue in path):
        if not queue.takes_work_from(namespace, labels):
            return Cause("NamespaceNotAllowed", f"queue {queue.name} does not take work from namespace {namespace}")
        if queue.state == "Closed":
            return Cause("QueueClosed", f"queue {queue.name} is closed")
        if queue.state == "Draining" and not applicant.admitted:
            return Cause("QueueClosed", f"queue {queue.name} is draining, and starts no new workloads")
    for info in path:
        if not applicant.admitted and (most := info.spec.max_running) is not None and info.running >= most:
            return Cause("TooManyRunning", f"queue {info.spec.name} may run {most} workload(s) at once")
    if applicant.preemptible or path[-1].spec.apart or path[0].spec.admission:
        return Vote.ABSTAIN
    return _vote_on_non_preemptible(applicant) if applicant.queue.declared or _has_guarantees(view) else Vote.ABSTAIN


def _has_guarantees(view: View) -> bool:
    return any(queue.guarantee and not (queue.path[-1].spec.apart or queue.spec.admission) for queue in view.queues())


def _vote_on_non_preemptible(applicant: Applicant) -> Vote | Cause:
    """Keep non-preemptible work within guarantees. If it could borrow, other queues could not get theirs back.

    A Deployment may go beyond them as it rolls out, and its newest pods can then be taken back.
    """
    if not applicant.requests:
        return Vote.ABSTAIN
    listed = list(_listed(applicant))
    unlisted = applicant.requests.keys() - {resource for _, (_, resource), _ in listed}
    brought = list(_brought(listed, unlisted))
    for queue, account, most in (*listed, *(() if applicant.mends_gang else brought)):
        (_, resource), used = account, queue.non_preemptible.get(account, 0) - applicant.replaces.get(account, 0)
        if used + (amount := applicant.requests[resource]) > most:
            size, taken, wanted = (format_amount(resource, each) for each in (most, used, amount))
            figures = f"{size} {resource}, of which {taken} are taken, and {wanted} more are needed"
            if resource in unlisted:
                return _refusal(f"queue {queue.spec.name}'s lists no {resource}, and on these nodes brings {figures}")
            return _refusal(f"queue {queue.spec.name}'s is {figures}")
    lacking = sorted(each for each in unlisted - {resource for _, (_, resource), _ in brought} if "/" in each)
    if listed and not lacking:
        return Vote.ABSTAIN
    what = lacking[0] if lacking else "it"
    return _refusal(f"queue {applicant.queue.spec.name} has none for {what} wherever its pods may land")


def _listed(applicant: Applicant) -> Iterator[_Bound]:
    """Yield the guarantees on its path that are sure to cover something that it asks for."""
    for queue in applicant.queue.path:
        for (pool, resource), amount in sorted(queue.guarantee.items()):
            if amount and pool in applicant.pools and applicant.requests.get(resource):
                yield _Bound(queue, (pool, resource), amount)


def _brought(listed: Iterable[_Bound], unlisted: Collection[str]) -> Iterator[_Bound]:
    """Yield what these guarantees bring of the resources that none lists: as much as the nodes have beside them.

    More would leave other queues' guaranteed devices without the CPU to use them. Only devices bring other devices.
    """
    for (_, pool), bounds in groupby(listed, key=lambda bound: (bound.queue.spec.name, bound.account[0])):
        own = [each for each in bounds if each.account[1] != "pods"]
        for resource in sorted(each for each in unlisted if each != "pods"):
            sources = (each for each in own if "/" in each.account[1] or "/" not in resource)
            if most := max((each.queue.brought_by(each.account, resource) for each in sources), default=0):
                yield _Bound(own[0].queue, (pool, resource), most)


def _refusal(detail: str) -> Cause:
    why = "See its moorage.dev/preemptible, and whether its podFailurePolicy would fail it if it were stopped"
    return Cause("OverGuarantee", f"non-preemptible work must fit in a guarantee, and {detail}. {why}")
