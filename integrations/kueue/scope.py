"""Which jobs and pods are Kueue's to admit, by their kind and their namespace."""

from collections.abc import Mapping
from typing import Any

from moorage.core.api import NAMESPACE, RESERVATIONS, Lookup, Object, Requirement, Selector
from moorage.integrations.kueue.keys import NATIVE_QUEUE
from moorage.integrations.kueue.settings import Settings

_NAME = "kubernetes.io/metadata.name"
_BATCH_JOB = "batch/job"
_FRAMEWORKS = {
    "Job.batch": _BATCH_JOB,
    "CronJob.batch": _BATCH_JOB,
    "Deployment.apps": "deployment",
    "StatefulSet.apps": "statefulset",
}
# Each of these is queued through its pods.
_OF_PODS = frozenset(["pod", "deployment", "statefulset", "leaderworkerset.x-k8s.io/leaderworkerset"])


def takes_kind(kind: str, settings: Settings) -> bool:
    """Say whether `integrations.frameworks` has the kind with this id. Without that setting, it has all."""
    if (listed := settings.integrations.frameworks) is None:
        return True
    if kind == "Pod":
        return not _OF_PODS.isdisjoint(listed)
    name, _, group = kind.partition(".")
    return _FRAMEWORKS.get(kind, f"{group}/{name.lower()}") in listed


def takes_namespace(name: str, labels: Mapping[str, str], settings: Settings) -> bool:
    selector = settings.managed_jobs_namespace_selector
    return selector is None or selector.selector().matches({**labels, _NAME: name})


def takes_pod(
    labels: Mapping[str, str], namespace: str, namespace_labels: Mapping[str, str], settings: Settings
) -> bool:
    return settings.integrations.pod_options.selects(labels, {**namespace_labels, _NAME: namespace})


def is_in_scope(job: Object[Any], lookup: Lookup, settings: Settings) -> bool:
    if not takes_kind(job.kind, settings):
        return False
    # The namespace is looked up only if it matters, since the job is then resolved again whenever that changes.
    return settings.managed_jobs_namespace_selector is None or takes_namespace(
        job.namespace, _namespace_labels(job, lookup), settings
    )


def unlabelled_namespaces(settings: Settings) -> Selector:
    """Select the namespaces in which work that names no queue may be taken. The schedulers' own never are."""
    spared = Requirement(_NAME, "NotIn", ("kube-system", "moorage-system", RESERVATIONS, settings.namespace))
    given = settings.managed_jobs_namespace_selector
    return Selector((spared, *(given.selector().requirements if given else ())))


def must_name_a_queue(job: Object[Any], lookup: Lookup, settings: Settings) -> bool:
    """Say whether `manageJobsWithoutQueueName` holds this job back, given that it has no LocalQueue."""
    if not (settings.manage_jobs_without_queue_name and job.job and job.job.suspendable) or NATIVE_QUEUE in job.labels:
        return False
    return unlabelled_namespaces(settings).matches({**_namespace_labels(job, lookup), _NAME: job.namespace})


def _namespace_labels(job: Object[Any], lookup: Lookup) -> Mapping[str, str]:
    return found.labels if (found := lookup.get(NAMESPACE, job.namespace)) else {}
