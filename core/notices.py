"""Warnings for the owners of work that Moorage cannot read as a job, and so neither gangs nor queues."""

from collections.abc import Container, Iterable
from typing import Any, NamedTuple

from moorage.core.fold.jobs.ownership import ownership_of
from moorage.core.framework.jobs import Lookup
from moorage.core.framework.webhooks import Mutator
from moorage.core.model.meta import Owner, kind_id
from moorage.core.model.objects import Kind, pod_reference
from moorage.core.model.pod import Pod
from moorage.core.model.workload import QUEUE_LABEL
from moorage.core.policy import Policy
from moorage.core.state.jobs import PodOwnership

# The reasons of Events.
UNKNOWN_KIND, UNKNOWN_VERSION, UNKNOWN_GROUP = "UnknownJobKind", "UnknownVersion", "SchedulingGroupIgnored"

_GANG_KEYS = "the label moorage.dev/gang and the annotation moorage.dev/gang-size"


class Notice(NamedTuple):
    """A warning Event, and the object that is to get it."""

    about: Owner
    reason: str
    message: str


def operator_api_groups(policy: Policy) -> list[str]:
    """List the API groups of job kinds that look like Kubernetes' own, as Spark's does."""
    groups = {kind.kind.api_version.rpartition("/")[0] for kind in policy.job_kinds.values()}
    return sorted(group for group in groups if group.endswith(".k8s.io"))


def _is_built_in(api_version: str, policy: Policy) -> bool:
    """Say whether it is of one of Kubernetes' own API groups, and not of an operator's."""
    group = api_version.rpartition("/")[0]
    return "." not in group or (group.endswith(".k8s.io") and group not in operator_api_groups(policy))


def queue_labels(policy: Policy) -> list[str]:
    """List the labels that submit a job to a queue of ours or of Kueue's."""
    asked = {each.label for _, each in policy.webhooks if isinstance(each, Mutator)}
    return sorted(policy.admitting_labels | (asked & {QUEUE_LABEL}))


def notice_on_pod(pod: Pod, policy: Policy, lookup: Lookup) -> Notice | None:
    """Return a notice if this pod of ours seems to be one of several and is scheduled alone, or outside its group."""
    if pod.node or pod.finished or pod.terminating or pod.scheduler not in policy.record.scheduler_names:
        return None
    notice = _notice_on_controller(pod, policy)
    if not (notice or pod.scheduling_group):
        return None
    ownership = ownership_of(pod, policy, lookup)
    if pod.scheduling_group and (why := _why_group_is_ignored(pod, ownership, policy)):
        message = f"Moorage does not go by the scheduling group {pod.scheduling_group.partition('/')[0]}, since {why}"
        return Notice(pod.controller or pod_reference(pod), UNKNOWN_GROUP, message)
    if ownership and (ownership.job or ownership.group or (ownership.reading and ownership.reading.group)):
        return None
    return None if policy.grouped(pod) else notice


def warning_for_job(api_version: str, kind: str, labels: Container[str], policy: Policy) -> str:
    """Return a warning for an object of a kind or version that is not read as a job, or else an empty string."""
    if known := policy.job_kinds.get(kind_id(api_version, kind)):
        return "" if api_version in known.kind.api_versions else _version_warning(known.kind, api_version)
    label = next((label for label in queue_labels(policy) if label in labels), None)
    return ignored_label_warning(api_version, kind, label) if label and not _is_built_in(api_version, policy) else ""


def ignored_label_warning(api_version: str, kind: str, label: str) -> str:
    """Word the warning for a queue label on an object of a kind that is not read as a job."""
    return (
        f"Moorage does not read a {kind_id(api_version, kind)} as a job, so its label {label} does not queue it,"
        " and if it is suspended it stays so. See that the jobs or pods that it makes have the label, or add the kind"
        " with a plugin"
    )


def notice_on_crd(kind: Kind[Any], served: Iterable[str], policy: Policy) -> Notice:
    """Return the notice for a kind that the cluster serves only in versions that we cannot read."""
    name = f"{kind.plural}.{kind.api_version.rpartition('/')[0]}"
    is_job = kind.id in policy.job_kinds
    message = (
        f"the cluster serves {kind.name} as {', '.join(served)}, and Moorage reads only {_versions(kind)}. It sees none"
        f" of these objects{', so they get no gang and no queue' if is_job else ''}. Install a release that serves a"
        " version that Moorage reads, or upgrade Moorage"
    )
    return Notice(Owner("apiextensions.k8s.io/v1", "CustomResourceDefinition", name), UNKNOWN_VERSION, message)


def _notice_on_controller(pod: Pod, policy: Policy) -> Notice | None:
    if (owner := pod.controller) is None or _is_built_in(owner.api_version, policy):
        return None
    if owner.kind_id in policy.job_kinds:
        warning = warning_for_job(owner.api_version, owner.kind, (), policy)
        return Notice(owner, UNKNOWN_VERSION, warning) if warning else None
    message = (
        f"Moorage does not read a {owner.kind_id} as a job, so its pods start and are evicted one by one, and get"
        f" nothing from its labels. To start them together, give them {_GANG_KEYS}, or add the kind with a plugin"
    )
    return Notice(owner, UNKNOWN_KIND, message)


def _why_group_is_ignored(pod: Pod, ownership: PodOwnership | None, policy: Policy) -> str:
    if policy.group_reader is None:
        return "no plugin reads it"
    if ownership is None or ownership.group is None:
        return "its pods' labels or annotations put them in another workload"
    if ownership.job and not policy.admitting_labels.isdisjoint([*pod.labels, *ownership.inherited.labels]):
        return "its pods' job is admitted and placed by its queue"
    return ""


def _version_warning(kind: Kind[Any], api_version: str) -> str:
    return (
        f"Moorage reads a {kind.name} only as {_versions(kind)}, and this one is {api_version}. Unless the cluster"
        " serves both, the job gets no gang and no queue; then install a release of its operator that does"
    )


def _versions(kind: Kind[Any]) -> str:
    return " or ".join(kind.api_versions)
