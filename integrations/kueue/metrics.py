"""Kueue's main metrics, under its names and labels, so that dashboards and alerts go on working."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress

from moorage.core.api import Amounts, JobInfo, Lookup, Metric, Object, Phase, QueueInfo, Sample, View
from moorage.integrations.kueue.keys import PRIORITY_CLASS, ours, theirs
from moorage.integrations.kueue.metric_labels import custom_labels, labelled, of_local_queue
from moorage.integrations.kueue.objects import CLUSTER_QUEUE, LOCAL_QUEUE, ClusterQueueSpec, RawObject, spec_of
from moorage.integrations.kueue.settings import Settings
from moorage.integrations.kueue.status import awaits_checks, cluster_queue_of, reserves, usage_of
from moorage.integrations.kueue.visibility import is_pending
from moorage.integrations.kueue.workloads import eviction_reason, preemption_reason
from moorage.integrations.shared.schema import amount_of

# Only the leader reports or counts any of these.
_ROLE = "leader"
_QUEUE = ("cluster_queue", "replica_role")
_CLASS = (*_QUEUE, "priority_class")
_ACCOUNT = (*_QUEUE, "cohort", "flavor", "resource")
_WAITS = (1.0, *(2.5 * 2**step for step in range(13)))

PENDING = Metric("kueue_pending_workloads", "gauge", "Workloads that wait", (*_QUEUE, "status"))
ADMITTED_NOW = Metric("kueue_admitted_active_workloads", "gauge", "Admitted, and not finished", _QUEUE)
RESERVING_NOW = Metric("kueue_reserving_active_workloads", "gauge", "Workloads that hold quota", _QUEUE)
STATUS = Metric("kueue_cluster_queue_status", "gauge", "1 for the status that it has", (*_QUEUE, "status"))
USAGE = Metric("kueue_cluster_queue_resource_usage", "gauge", "The quota in use", _ACCOUNT)
RESERVATION = Metric("kueue_cluster_queue_resource_reservation", "gauge", "The quota that is reserved", _ACCOUNT)
NOMINAL = Metric("kueue_cluster_queue_nominal_quota", "gauge", "Its nominal quota", _ACCOUNT)
BORROWING = Metric("kueue_cluster_queue_borrowing_limit", "gauge", "Its borrowing limit, if it has one", _ACCOUNT)
LENDING = Metric("kueue_cluster_queue_lending_limit", "gauge", "Its lending limit, if it has one", _ACCOUNT)
LOCAL_STATUS = Metric("kueue_status", "gauge", "1 for what its condition Active is", (*_QUEUE, "active"))

ADMITTED = Metric("kueue_admitted_workloads", "counter", "Admissions", _CLASS)
RESERVED = Metric("kueue_quota_reserved_workloads", "counter", "Reservations of quota", _CLASS)
FINISHED = Metric("kueue_finished_workloads", "counter", "Workloads that succeeded or failed", _CLASS)
EVICTED = Metric("kueue_evicted_workloads", "counter", "Evictions", (*_CLASS, "reason", "underlying_cause"))
PREEMPTED = Metric(
    "kueue_preempted_workloads", "counter", "Preemptions", ("preempting_cluster_queue", "replica_role", "reason")
)
ADMISSION_WAIT = Metric("kueue_admission_wait_time_seconds", "histogram", "The wait for admission", _CLASS, _WAITS)
QUOTA_WAIT = Metric("kueue_quota_reserved_wait_time_seconds", "histogram", "The wait for quota", _CLASS, _WAITS)


def gauges(view: View, settings: Settings) -> Iterator[Sample]:
    by_queue, by_local = defaultdict[str, list[JobInfo]](list), defaultdict[str, list[JobInfo]](list)
    for job in view.jobs():
        by_queue[job.admission_status.queue if job.admission_status and reserves(job) else job.terms.queue].append(job)
        by_local[job.terms.tenant].append(job)
    for found in view.objects(CLUSTER_QUEUE):
        if queue := view.queue(ours(found.name)):
            samples = _of_cluster_queue(found, queue, by_queue[queue.spec.name], settings)
            yield from labelled(samples, custom_labels(found, "ClusterQueue", settings.metrics))
    if settings.metrics.local_queue_metrics.enable:
        queues = {queue.spec.name: queue for queue in view.queues()}
        for found in view.objects(LOCAL_QUEUE):
            queue, inactivity = cluster_queue_of(found, queues)
            samples = _of_local_queue(queue, by_local[found.key], is_active=inactivity is None)
            yield from of_local_queue(samples, found, settings.metrics)


def _counts(jobs: Sequence[JobInfo], labels: tuple[str, ...]) -> Iterator[Sample]:
    pending = Counter("inadmissible" if job.cause else "active" for job in jobs if is_pending(job))
    yield from (Sample(PENDING, (*labels, each), pending[each]) for each in ("active", "inadmissible"))
    yield Sample(RESERVING_NOW, labels, sum(map(reserves, jobs)))
    # A rate misses the first rise of a series that was not there.
    yield from (Sample(each, (*labels, ""), 0) for each in (ADMITTED, RESERVED, FINISHED))


def _admitted(jobs: Sequence[JobInfo]) -> list[JobInfo]:
    return [job for job in jobs if reserves(job) and not awaits_checks(job)]


def _of_cluster_queue(
    found: Object[RawObject], queue: QueueInfo, jobs: Sequence[JobInfo], settings: Settings
) -> Iterator[Sample]:
    labels = (found.name, _ROLE)
    yield from _counts(jobs, labels)
    for source, number in ((None, 0), *((job.source, 1) for job in _admitted(jobs))):
        yield from labelled([Sample(ADMITTED_NOW, labels, number)], custom_labels(source, "Workload", settings.metrics))
    status = "pending" if queue.problem or queue.spec.state == "Closed" else "active"
    status = "terminating" if found.terminating else status
    yield from (Sample(STATUS, (*labels, each), each == status) for each in ("pending", "active", "terminating"))
    # Its status says so if it cannot be read.
    with suppress(ValueError):
        unchecked = usage_of(list(filter(awaits_checks, jobs)))
        yield from _quotas(spec_of(found, ClusterQueueSpec), queue, unchecked, labels)


def _of_local_queue(queue: QueueInfo | None, jobs: Sequence[JobInfo], *, is_active: bool) -> Iterator[Sample]:
    """Yield samples in the form of a ClusterQueue's, with no name."""
    labels, admitted = ("", _ROLE), _admitted(jobs)
    yield from _counts(jobs, labels)
    yield Sample(ADMITTED_NOW, labels, len(admitted))
    yield from (Sample(LOCAL_STATUS, (*labels, each), each == str(is_active)) for each in ("True", "False", "Unknown"))
    for metric, usage in ((RESERVATION, usage_of(jobs)), (USAGE, usage_of(admitted))):
        for flavor, name in queue.spec.guarantee if queue else ():
            amount = float(usage.get((flavor, name), 0)) / (1000 if name == "cpu" else 1)
            yield Sample(metric, (*labels, "", theirs(flavor), name), amount)


def _quotas(spec: ClusterQueueSpec, queue: QueueInfo, unchecked: Amounts, labels: tuple[str, ...]) -> Iterator[Sample]:
    usage = queue.usage
    for flavor in (flavor for group in spec.resource_groups for flavor in group.flavors):
        for quota in flavor.resources:
            account, unit = (*labels, spec.cohort_name, flavor.name, quota.name), 1000 if quota.name == "cpu" else 1
            reserved, unused = (each.get((ours(flavor.name), quota.name), 0) for each in (usage, unchecked))
            yield Sample(RESERVATION, account, float(reserved) / unit)
            yield Sample(USAGE, account, float(reserved - unused) / unit)
            given = {NOMINAL: quota.nominal_quota, BORROWING: quota.borrowing_limit, LENDING: quota.lending_limit}
            for metric, quantity in given.items():
                if quantity is not None:
                    yield Sample(metric, account, amount_of(quota.name, quantity, "") / unit)


def relabel(sample: Sample, job: JobInfo, lookup: Lookup, settings: Settings) -> Iterator[Sample]:
    """Give a count its ClusterQueue's custom labels, and make the same for the job's LocalQueue."""
    queue = lookup.get(CLUSTER_QUEUE, sample.labels[0])
    yield from labelled([sample], custom_labels(queue, "ClusterQueue", settings.metrics))
    if sample.metric is not PREEMPTED:
        local = lookup.get(LOCAL_QUEUE, job.terms.tenant.partition("/")[2], job.source.namespace)
        yield from of_local_queue([sample], local, settings.metrics)


def count(before: JobInfo, after: JobInfo, settings: Settings) -> Iterator[Sample]:
    """Count a change of phase, or passed checks. What a restart only reads back was counted when it happened."""
    record = after.admission_status
    if record is None or not record.queue.startswith(ours("")):
        return
    named = (after.source.labels.get(PRIORITY_CLASS), after.job.priority_class)
    priority_class = next(filter(None, (*named, *(role.priority_class for role in after.job.roles))), "")
    labels = (theirs(record.queue), _ROLE, priority_class)
    if after.phase is Phase.ADMITTED and record.admitted_at == after.time:
        stop = before.admission_status.stop if before.admission_status else None
        waited = max(after.time - (stop.time if stop else after.source.created), 0.0)
        if before.phase is not Phase.ADMITTED:
            yield from (Sample(RESERVED, labels), Sample(QUOTA_WAIT, labels, waited))
        if not record.awaits_checks:
            yield from (Sample(ADMITTED, labels), Sample(ADMISSION_WAIT, labels, waited))
    elif after.phase is Phase.FINISHED and after.job.outcome:
        yield Sample(FINISHED, labels)
    elif before.phase is Phase.ADMITTED and (stop := record.stop) and stop.time == after.time:
        reason, _, cause = eviction_reason(stop).partition("DueTo")
        yield Sample(EVICTED, (*labels, reason, cause))
        if reason == "Preempted" and stop.rival:
            yield Sample(PREEMPTED, (theirs(stop.rival), _ROLE, preemption_reason(record, stop, settings)))
