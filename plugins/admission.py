"""Votes against work that its queue does not take: by state, namespace, number running, or being non-preemptible."""

from moorage.core.api import (
    CLUSTER,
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
    return [Voter(_vote, tier=0, watches=_watches, uses=(NAMESPACE,))]


def _watches(applicant: Applicant, queue: QueueInfo) -> bool:
    return queue.spec.max_running is not None or not applicant.preemptible


def _vote(applicant: Applicant, view: View) -> Vote | Cause:
    path, namespace = applicant.queue.path, applicant.workload.namespace
    for queue in (queue.spec for queue in path):
        if not _admits(queue, namespace, view):
            return Cause("NamespaceNotAllowed", f"queue {queue.name} does not take work from namespace {namespace}")
        if queue.state == "Closed":
            return Cause("QueueClosed", f"queue {queue.name} is closed")
        if queue.state == "Draining" and not applicant.admitted:
            return Cause("QueueClosed", f"queue {queue.name} is draining, and starts no new workloads")
    for info in () if applicant.admitted else path:
        if (most := info.spec.max_running) is not None and info.running >= most:
            return Cause("TooManyRunning", f"queue {info.spec.name} may run {most} workload(s) at once")
    return Vote.ABSTAIN if applicant.preemptible else _vote_on_non_preemptible(applicant)


def _admits(queue: Queue, namespace: str, view: View) -> bool:
    if queue.namespaces is None and queue.namespace_selector is None:
        return True
    selected = queue.namespace_selector is not None and queue.namespace_selector.matches(
        view.namespace_labels(namespace)
    )
    return selected or namespace in (queue.namespaces or ())


def _vote_on_non_preemptible(applicant: Applicant) -> Vote | Cause:
    """What cannot be taken back must not be borrowed, or others could not get their guarantees."""
    if not (applicant.queue.declared and applicant.requests):
        return Vote.ABSTAIN
    covered = False
    for queue in applicant.queue.path:
        for resource, amount in sorted(applicant.requests.items()):
            guaranteed, used = queue.guaranteed((CLUSTER, resource)), queue.non_preemptible.get((CLUSTER, resource), 0)
            covered |= guaranteed > 0
            if guaranteed and used + amount > guaranteed:
                most, taken, wanted = (format_amount(resource, each) for each in (guaranteed, used, amount))
                return Cause(
                    "OverGuarantee",
                    f"non-preemptible work must fit in the {most} {resource} that queue {queue.spec.name} is "
                    f"guaranteed, of which {taken} are taken, and {wanted} more are needed",
                )
    name = applicant.queue.spec.name
    cause = Cause("OverGuarantee", f"non-preemptible work must fit in a guarantee, and queue {name} has none for it")
    return Vote.ABSTAIN if covered else cause
