"""Votes against work that its queue does not take: by state, namespace, number running, or being non-preemptible."""

from moorage.core.api import (
    NAMESPACE,
    About,
    Applicant,
    Cause,
    Queue,
    QueueInfo,
    View,
    Vote,
    Voter,
    format_amount,
    hookimpl,
)


@hookimpl
def moorage_about() -> About:
    return About(rank=60)


@hookimpl
def moorage_voters() -> list[Voter]:
    return [Voter(_vote, tier=0, when=lambda queue: queue.declared, watches=_watches, uses=(NAMESPACE,))]


def _watches(applicant: Applicant, queue: QueueInfo) -> bool:
    """Say whether the vote reads this queue's figures."""
    return queue.spec.max_running is not None or not (applicant.preemptible or queue.path[-1].spec.apart)


def _vote(applicant: Applicant, view: View) -> Vote | Cause:
    path, namespace = applicant.queue.path, applicant.workload.namespace
    for queue in (queue.spec for queue in path):
        if not _admits(queue, namespace, view):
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
    return _vote_on_non_preemptible(applicant)


def _admits(queue: Queue, namespace: str, view: View) -> bool:
    if queue.namespaces is None and queue.namespace_selector is None:
        return True
    selector = queue.namespace_selector
    selected = selector is not None and selector.matches(view.namespace_labels(namespace))
    return selected or namespace in (queue.namespaces or ())


def _vote_on_non_preemptible(applicant: Applicant) -> Vote | Cause:
    """Keep non-preemptible work within guarantees. If it could borrow, other queues could not get theirs back."""
    if not applicant.requests:
        return Vote.ABSTAIN
    covered = set()
    for queue in applicant.queue.path:
        for (pool, resource), guaranteed in sorted(queue.guarantee.items()):
            if guaranteed and pool in applicant.pools and (amount := applicant.requests.get(resource)):
                covered.add(resource)
                if (used := queue.non_preemptible.get((pool, resource), 0)) + amount > guaranteed:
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
