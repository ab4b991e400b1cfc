"""Traces a pod to its job, and a job to those that it descends from.

Keeps a pod from gaining any right because its owner is gone, being deleted, or not seen yet.

A pod has its queue, its gang and its time limit from its owners. The garbage collector deletes it some time after them,
or never if they were deleted with `--cascade=orphan`. Until then a running pod keeps the terms that it had, and a
pending one waits.
"""

import math
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from moorage.core.errors import PluginError
from moorage.core.framework.jobs import JobKind, Lookup, PodJobKind
from moorage.core.model.meta import Meta, Owner
from moorage.core.model.objects import Object
from moorage.core.model.pod import Cause, Pod
from moorage.core.model.reading import Reading
from moorage.core.model.workload import DEFAULT_QUEUE, Member, Membership, Orphan
from moorage.core.policy import Policy
from moorage.core.reasons import WAITING_FOR_OWNER
from moorage.core.state.cluster import ClusterState
from moorage.core.state.jobs import InheritedMetadata, JobId, OwnerId, PodOwnership

# Controller references can form a circle.
_MOST_GENERATIONS = 8
# The API groups of Kubernetes' own controllers of pods.
_BUILT_IN_GROUPS = ("", "apps", "batch")


def may_have_job(pod: Pod, policy: Policy) -> bool:
    if not (policy.admitting_labels or policy.delegates or pod.scheduler in policy.record.scheduler_names):
        return False
    if pod.scheduler in policy.readers or not policy.job_labels.isdisjoint(pod.labels):
        return True
    return bool(pod.owners and (owner := pod.controller) and owner.kind_id in policy.job_kinds)


def ownership_of(pod: Pod, policy: Policy, lookup: Lookup, lost: Orphan | None = None) -> PodOwnership | None:
    """Find the pod's job. `lost` names the owner that it has lost, if it has."""
    if not may_have_job(pod, policy):
        return None
    line = ancestors(pod, policy, lookup)
    if _is_standalone(pod, line, policy):
        reading = _reading_of(pod, line, policy, lookup)
        return PodOwnership(None, InheritedMetadata.of(line), frozenset(lookup.reads), reading=reading)
    job, top = _job_in(line, pod, policy), (line[-1] if line else pod).controller
    orphan = job is None and is_part_of_a_job(top, policy)
    # Every operator labels its pods. Without such a label the reference may be all that there ever was of the owner.
    is_operated = line or not policy.job_labels.isdisjoint(pod.labels)
    obstacle = missing_owner(pod, line, policy) if is_operated else None
    # A label may name a gang within something that is none, as a PodGroup's does.
    if job is None or not (_is_gang(job) or not policy.admitting_labels.isdisjoint(job.labels)):
        named = named_by_label(pod, line, policy, lookup)
        if named and lost and named[0].kind == lost.kind and not policy.job_kinds[lost.kind].apart:
            # A new job of the old name does not count the old pods, unless it adopts them by a controller reference.
            named = []
        line, job = [*named, *line], _job_in(named, pod, policy) or job
        obstacle = obstacle or (missing_owner(pod, named, policy) if named else None)
    inherited, reading = InheritedMetadata.of(line), _reading_of(pod, line, policy, lookup)
    owners = tuple(OwnerId(each.kind, each.name) for each in line if not each.terminating)
    created = job.created if job and not policy.job_kinds[job.kind].part else None
    ownership = PodOwnership(None, inherited, frozenset(lookup.reads), False, reading, owners, obstacle, created)
    admitted = any(label in keys for label in policy.admitting_labels for keys in (pod.labels, inherited.labels))
    if reading and reading.job and not admitted:
        return ownership._replace(job=JobId(reading.job[0], pod.namespace, reading.job[1]))
    if job:
        kind = policy.job_kinds[job.kind]
        return ownership._replace(job=JobId(kind.name, pod.namespace, job.name, pod.labels.get(kind.part, "")))
    ownership = ownership._replace(job=None if orphan else _pod_job(pod, policy))
    # A group that is named on the pod has its queue and its minimum, whatever job the pod's labels name.
    if (reading and reading.group) or _is_nominal(top):
        return ownership
    unseen = list(_named_but_unseen(pod, line, policy))
    awaited = bool(top and top.kind_id in policy.job_kinds)
    return ownership._replace(orphan=awaited or bool(unseen), obstacle=obstacle or _label_obstacle(pod, top, unseen))


def missing_owner(child: Meta, line: list[Object[Any]], policy: Policy) -> Cause | None:
    """Name an owner that is being deleted or is not there. `line` has the child's ancestors, the nearest first."""
    if going := next((each for each in line if each.terminating), None):
        title = f"{policy.job_kinds[going.kind].name} {going.key}"
        return Cause(WAITING_FOR_OWNER, f"its owner, {title}, is being deleted")
    owner = (line[-1] if line else child).controller
    kind = policy.job_kinds.get(owner.kind_id) if owner else None
    # An owner of another API version may exist where our watch cannot see it.
    if owner and kind and owner.api_version in kind.kind.api_versions and not _is_nominal(owner):
        return waiting_for_owner(child.namespace, kind.name, owner.name)
    return None


def waiting_for_owner(namespace: str, kind: str, name: str) -> Cause:
    return Cause(WAITING_FOR_OWNER, f"its owner, {kind} {namespace}/{name}, is gone or has not been seen yet")


def _is_nominal(owner: Owner | None) -> bool:
    """Say whether it has no uid. No API server takes that, and in a simulation it only makes an evicted pod return."""
    return owner is not None and not owner.uid


def _is_standalone(pod: Pod, line: list[Object[Any]], policy: Policy) -> bool:
    exempt = (policy.job_kinds[each.kind].standalone for each in line)
    return any(labels and not pod.labels.items().isdisjoint(labels.items()) for labels in exempt)


def _named_but_unseen(pod: Pod, line: list[Object[Any]], policy: Policy) -> Iterator[JobKind]:
    """Yield each kind whose label on the pod names a job that is not among its ancestors."""
    for kind in policy.job_kinds.values():
        unseen = kind.label in pod.labels and all(policy.job_kinds[each.kind].label != kind.label for each in line)
        if unseen and (_ask(kind, pod) if kind.name_of else pod.labels[kind.label]):
            yield kind


def _label_obstacle(pod: Pod, top: Owner | None, unseen: list[JobKind]) -> Cause | None:
    """Hold back a pod whose label names a missing job, unless an operator that we do not know may have set it."""
    kind = next((kind for kind in unseen if not kind.apart), None)
    if kind is None or (top and top.api_version.rpartition("/")[0] not in _BUILT_IN_GROUPS):
        return None
    label = f"{kind.label}={pod.labels[kind.label]}"
    return Cause(
        WAITING_FOR_OWNER,
        f"the job that its label {label} names is gone or has not been seen yet; remove the label to run it alone",
    )


def _reading_of(pod: Pod, line: list[Object[Any]], policy: Policy, lookup: Lookup) -> Reading | None:
    if pod.scheduler not in policy.readers:
        return None
    plugin, system = policy.readers[pod.scheduler]
    assert system.read is not None
    try:
        if not isinstance(reading := system.read(pod, line, lookup), Reading):
            raise TypeError(f"read must return a Reading, not {reading!r}")
        if reading.job and not isinstance(policy.jobs_by_name.get(reading.job[0]), PodJobKind):
            raise TypeError(f"there is no PodJobKind {reading.job[0]}")
    except Exception as error:  # noqa: BLE001 - whatever a plugin raises fails closed
        return Reading(queue=DEFAULT_QUEUE, obstacle=PluginError(plugin, error).cause)
    return reading


def ancestors(child: Meta, policy: Policy, lookup: Lookup) -> list[Object[Any]]:
    """List the jobs that it descends from, the nearest first."""
    line: list[Object[Any]] = []
    while (owner := child.controller) and owner.kind_id in policy.job_kinds and len(line) < _MOST_GENERATIONS:
        found = lookup.get(policy.job_kinds[owner.kind_id].kind, owner.name, child.namespace)
        if found is None or (owner.uid and owner.uid != found.uid):
            break
        line.append(child := found)
    return line


def is_part_of_a_job(owner: Owner | None, policy: Policy) -> bool:
    """Say so of whatever has this controller, whether or not that has been seen."""
    kind = policy.job_kinds.get(owner.kind_id) if owner else None
    return kind is not None and not kind.apart


def affects_ownership(old: Object[Any] | None, new: Object[Any] | None, policy: Policy) -> bool:
    if (changed := new or old) and changed.kind not in policy.job_kinds:
        return True

    def facts(each: Object[Any] | None) -> object:
        return each and (each.uid, each.terminating, each.owners, each.labels, each.annotations, _is_gang(each))

    return facts(old) != facts(new)


def _job_in(line: list[Object[Any]], pod: Pod, policy: Policy) -> Object[Any] | None:
    """Return the first that is a job in its own right."""
    for each in line:
        kind = policy.job_kinds[each.kind]
        if not (kind.apart or is_part_of_a_job(each.controller, policy)):
            return each if not kind.part or pod.labels.get(kind.part) else None
    return None


def _is_gang(job: Object[Any]) -> bool:
    return job.job is None or job.job.is_gang


def named_by_label(pod: Pod, line: list[Object[Any]], policy: Policy, lookup: Lookup) -> list[Object[Any]]:
    owner = pod.controller
    # Several kinds may share a label, and a controller reference then says which is meant.
    taken = policy.job_kinds[owner.kind_id].label if owner and owner.kind_id in policy.job_kinds else None
    for kind in policy.job_kinds.values():
        if kind.label in pod.labels and kind.label != taken and all(each.kind != kind.kind.id for each in line):
            name = _ask(kind, pod) if kind.name_of else pod.labels[kind.label]
            if found := lookup.get(kind.kind, name, pod.namespace):
                return [found, *ancestors(found, policy, lookup)]
    return []


def _pod_job(pod: Pod, policy: Policy) -> JobId | None:
    for _, kind in policy.jobs:
        if isinstance(kind, PodJobKind) and kind.label in pod.labels and (name := _ask(kind, pod)):
            return JobId(kind.name, pod.namespace, name)
    return None


def _ask(kind: JobKind | PodJobKind, pod: Pod) -> str:
    assert kind.name_of is not None
    try:
        return str(kind.name_of(pod))
    except Exception:  # noqa: BLE001 - a pod that its kind cannot name is not of that kind
        return ""


def own_membership(ownership: PodOwnership, pod: Pod, policy: Policy) -> tuple[Pod, Membership]:
    """Return the pod and its membership, where it is not in its job's gang."""
    reading = ownership.reading
    membership = policy.membership(
        ownership.inherited.merged_into(pod), grouping=pod, group=reading.group if reading else None
    )
    return reading.applied(pod, membership) if reading else (pod, membership)


def remember_terms(state: ClusterState, pod: str, lost: OwnerId) -> ClusterState:
    """Record the pod's present terms, as it is about to lose this owner."""
    member = state.members.get(pod)
    if member is None or member.membership is None or member.pod.finished or pod in state.orphans:
        return state
    orphan = Orphan(
        kind=lost.kind,
        name=lost.name,
        queue=member.membership.queue,
        time_limit=_time_limit(member, state),
        priority=member.pod.priority,
        preemptible=member.membership.preemptible,
        accounts=member.membership.accounts,
        charges=member.charges,
    )
    return replace(state, orphans=state.orphans.insert(pod, orphan))


def _time_limit(member: Member, state: ClusterState) -> float | None:
    """Return the pod's own limit or, if that ends sooner, what its job's admission leaves it from the pod's start."""
    own, job_state = member.membership.time_limit if member.membership else None, state.jobs.get(member.job)
    if not (job_state and job_state.admission_status and (limit := job_state.resolved.terms.time_limit)):
        return own
    ends = job_state.admission_status.since + limit - job_state.admission_status.spent
    return min(max(ends - state.starts.get(member.pod.key, state.time), 1.0), own or math.inf)


def follow_owners(state: ClusterState, pod: str, old: PodOwnership | None, new: PodOwnership | None) -> ClusterState:
    """Record the pod's terms if it has lost an owner, and drop them if an owner of that name has adopted it."""
    owners = new.owners if new else ()
    if orphan := state.orphans.get(pod):
        adopted = OwnerId(orphan.kind, orphan.name) in owners
        return replace(state, orphans=state.orphans.remove(pod)) if adopted else state
    lost = next((owner for owner in old.owners if owner not in owners), None) if old else None
    return remember_terms(state, pod, lost) if lost and pod in state.pods else state


def with_former_terms(member: Member, state: ClusterState, policy: Policy) -> Member:
    """Return the member with the terms that were recorded when it lost an owner, if it has lost one."""
    pod, membership = member.pod, member.membership
    if (orphan := state.orphans.get(pod.key)) is None:
        return member
    if membership is None:
        # Another scheduler bound it, and it counts in a queue only because we admitted its job.
        if not (pod.node and orphan.charges):
            return member
        membership = Membership(kind="pod", name=pod.name)
    kind = policy.job_kinds.get(orphan.kind)
    # The pods of a Deployment, say, need no gang, and so can start without it.
    obstacle = waiting_for_owner(pod.namespace, kind.name, orphan.name) if kind and not kind.apart else None
    membership = replace(
        membership,
        obstacle=membership.obstacle or obstacle,
        queue=orphan.queue,
        time_limit=orphan.time_limit,
        preemptible=orphan.preemptible,
        accounts=orphan.accounts,
    )
    pod = replace(pod, never_preempts=True, priority=orphan.priority)
    return Member(pod, membership, member.job, member.charges or orphan.charges)
