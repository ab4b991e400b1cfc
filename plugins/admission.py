"""Votes against work that its queue does not take: by state, namespace, number running, or being non-preemptible."""

from moorage.core.api import (
    NAMESPACE,
    About,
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
    covered = set()
    for queue in applicant.queue.path:
        for (pool, resource), guaranteed in sorted(queue.guarantee.items()):
            if guaranteed and pool in applicant.pools and (amount := applicant.requests.get(resource)):
                covered.add(resource)
                used = queue.non_preemptible.get((pool, resource), 0) - applicant.replaces.get((pool, resource), 0)
                if used + amount > guaranteed:
                    most, taken, wanted = (format_amount(resource, each) for each in (guaranteed, used, amount))
                    figures = f"{most} {resource}, of which {taken} are taken, and {wanted} more are needed"
                    return _refusal(f"queue {queue.spec.name}'s is {figures}")
    lacking = sorted(resource for resource in applicant.requests.keys() - covered if "/" in resource or not covered)
    if covered and not lacking:
        return Vote.ABSTAIN
    what = next((resource for resource in lacking if "/" in resource), "it")
    return _refusal(f"queue {applicant.queue.spec.name} has none for {what} wherever its pods may land")


def _refusal(detail: str) -> Cause:
    why = "See its moorage.dev/preemptible, and whether its podFailurePolicy would fail it if it were stopped"
    return Cause("OverGuarantee", f"non-preemptible work must fit in a guarantee, and {detail}. {why}")
