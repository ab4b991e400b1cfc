"""What `kubectl get clusterqueues,localqueues` shows."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from moorage.core.api import Account, Amounts, JobInfo, Object, Patch, Phase, QueueInfo, View, format_amount, timestamp
from moorage.integrations.kueue.admission_sharing import usage_status
from moorage.integrations.kueue.keys import cohort_name, ours, theirs
from moorage.integrations.kueue.objects import (
    ADMISSION_CHECK,
    CLUSTER_QUEUE,
    COHORT,
    LOCAL_QUEUE,
    PROVISIONING_CONFIG,
    ClusterQueueSpec,
    InactiveReason,
    LocalQueueSpec,
    RawObject,
    spec_of,
)
from moorage.integrations.kueue.provisioning_config import config_of, is_provisioning
from moorage.integrations.kueue.queues import BY_USAGE
from moorage.integrations.kueue.settings import Settings

_LARGEST_SHARE = 2**63 - 1
_SCOPE_WITHOUT_EFFECT = ", and its admissionScope has no effect until admissionFairSharing.usageHalfLifeTime is set"


def statuses(view: View, settings: Settings) -> Iterator[Patch]:
    queues = {queue.spec.name: queue for queue in view.queues()}
    by_queue: dict[str, list[JobInfo]] = defaultdict(list)
    by_local: dict[str, list[JobInfo]] = defaultdict(list)
    for job in view.jobs():
        by_queue[job.admission_status.queue if job.admission_status and reserves(job) else job.terms.queue].append(job)
        by_local[job.terms.tenant].append(job)
    for found in view.objects(CLUSTER_QUEUE):
        queue = queues[ours(found.name)]
        flavors = _flavors(queue, queue.usage, borrowed=True)
        status = _status(found, by_queue[queue.spec.name], _inactivity(queue), flavors, view)
        if not (queue.problem or settings.usage_sharing) and _asks_for_sharing(found):
            status["conditions"][0]["message"] += _SCOPE_WITHOUT_EFFECT
        if unchecked := usage_of(list(filter(awaits_checks, by_queue[queue.spec.name]))):
            status["flavorsUsage"] = _flavors(queue, Counter(queue.usage) - Counter(unchecked), borrowed=True)
        yield Patch(kind=CLUSTER_QUEUE, name=found.name, uid=found.uid, body=status | _share(queue), status=True)
    for found in view.objects(LOCAL_QUEUE):
        cluster, inactivity = cluster_queue_of(found, queues)
        flavors = _flavors(cluster, usage_of(by_local[found.key]), borrowed=False) if cluster else []
        status = _status(found, by_local[found.key], inactivity, flavors, view)
        if cluster and any(map(awaits_checks, by_local[found.key])):
            admitted = [job for job in by_local[found.key] if not awaits_checks(job)]
            status["flavorsUsage"] = _flavors(cluster, usage_of(admitted), borrowed=False)
        if settings.usage_sharing:
            status["fairSharing"] = usage_status(found, view)
        yield Patch(
            kind=LOCAL_QUEUE, name=found.name, namespace=found.namespace, uid=found.uid, body=status, status=True
        )
    for found in view.objects(COHORT):
        if share := _share(queues[cohort_name(found.name)]):
            yield Patch(kind=COHORT, name=found.name, uid=found.uid, body=share, status=True)
    yield from _provisioning_checks(view)


def _asks_for_sharing(found: Object[RawObject]) -> bool:
    return spec_of(found, ClusterQueueSpec).admission_scope.admission_mode == BY_USAGE


def _provisioning_checks(view: View) -> Iterator[Patch]:
    """Say of each AdmissionCheck whose controller Moorage is whether it is active."""
    configs = {each.name: each for each in view.objects(PROVISIONING_CONFIG)}
    for found in filter(is_provisioning, view.objects(ADMISSION_CHECK)):
        try:
            config_of(found, configs.get)
            active = _active(found, True, "Active", "it can ask for nodes", view)
        except ValueError as error:
            active = _active(found, False, "BadParametersRef", str(error), view)
        yield Patch(kind=ADMISSION_CHECK, name=found.name, uid=found.uid, body={"conditions": [active]}, status=True)


def _active(found: Object[RawObject], is_active: bool, reason: str, message: str, view: View) -> dict[str, Any]:
    true, known = str(is_active), found.body.status.conditions if found.body else ()
    times = (each.last_transition_time.timestamp() for each in known if (each.type, each.status) == ("Active", true))
    since = timestamp(next(times, view.time), "seconds")
    return {"type": "Active", "status": true, "reason": reason, "message": message, "lastTransitionTime": since}


def reserves(job: JobInfo) -> bool:
    has_grants = bool(job.admission_status and job.admission_status.grants)
    return job.phase is Phase.ADMITTED or (job.phase is Phase.STOPPING and has_grants)


def awaits_checks(job: JobInfo) -> bool:
    return reserves(job) and bool(job.admission_status and job.admission_status.awaits_checks)


def _status(
    found: Object[RawObject],
    jobs: Sequence[JobInfo],
    inactivity: tuple[str, str] | None,
    flavors: list[Any],
    view: View,
) -> dict[str, Any]:
    reason, message = inactivity or ("Ready", "it can admit new workloads")
    active = _active(found, inactivity is None, reason, message, view)
    reserving = sum(map(reserves, jobs))
    deactivated = sum(
        job.phase is Phase.WAITING and bool(job.terms.halt and job.terms.halt.reason == "Deactivated") for job in jobs
    )
    return {
        "conditions": [active],
        "pendingWorkloads": sum(job.phase is not Phase.FINISHED for job in jobs) - reserving - deactivated,
        "reservingWorkloads": reserving,
        "admittedWorkloads": reserving - sum(map(awaits_checks, jobs)),
        "flavorsReservation": flavors,
        "flavorsUsage": flavors,
    }


def _inactivity(queue: QueueInfo) -> tuple[str, str] | None:
    if queue.problem:
        # A cohort's problem is passed down to the queues in it.
        *_, origin = (each for each in queue.path if each.problem == queue.problem)
        return str(origin.spec.details or InactiveReason.INVALID), queue.problem
    return ("Stopped", "it is stopped") if queue.spec.state == "Closed" else None


def cluster_queue_of(
    local: Object[RawObject], queues: dict[str, QueueInfo]
) -> tuple[QueueInfo | None, tuple[str, str] | None]:
    try:
        spec = spec_of(local, LocalQueueSpec)
    except ValueError as error:
        return None, ("Invalid", str(error))
    cluster = queues.get(ours(spec.cluster_queue))
    if cluster is None or not cluster.declared:
        return None, ("ClusterQueueDoesNotExist", f"there is no ClusterQueue {spec.cluster_queue}")
    if spec.stop_policy != "None":
        return cluster, ("Stopped", "it is stopped")
    if inactivity := _inactivity(cluster):
        return cluster, ("ClusterQueueIsInactive", f"ClusterQueue {spec.cluster_queue} is inactive: {inactivity[1]}")
    return cluster, None


def usage_of(jobs: Sequence[JobInfo]) -> Amounts:
    usage: Counter[Account] = Counter()
    for job in filter(reserves, jobs):
        for role in job.job.roles:
            if job.admission_status and (grant := job.admission_status.grant(role.name)):
                for name, flavor in grant.flavors.items():
                    usage[flavor, name] += job.quota[role.name].get(name, 0) * min(role.left, grant.count)
    return usage


def _flavors(queue: QueueInfo, usage: Amounts, *, borrowed: bool) -> list[Any]:
    flavors: dict[str, list[dict[str, str]]] = defaultdict(list)
    for (flavor, name), nominal in queue.spec.guarantee.items():
        used = usage.get((flavor, name), 0)
        figures = {"total": used, "borrowed": max(used - nominal, 0)} if borrowed else {"total": used}
        flavors[flavor].append({"name": name, **{key: format_amount(name, amount) for key, amount in figures.items()}})
    return [{"name": theirs(flavor), "resources": resources} for flavor, resources in flavors.items()]


def _share(queue: QueueInfo) -> dict[str, Any]:
    if not (queue.spec.admission and queue.spec.admission.order):
        return {}
    (share,) = queue.spec.admission.order(queue)
    return {"fairSharing": {"weightedShare": math.ceil(min(share, _LARGEST_SHARE))}}
