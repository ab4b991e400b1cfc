"""Traces a pod to its job, by controller references and by labels; and keeps the terms of pods that lose their owner.

A `chain` is the objects of job kinds that a pod or a job descends from, the nearest first.

A pod has its queue, its gang and its time limit from its owners, and must gain no right because one is gone, being
deleted or not seen yet. The garbage collector deletes the pod some time after them, or never with `--cascade=orphan`.
Until then a running pod keeps the terms that it had, as an `Orphan`, and a pending one waits.
"""

import math
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from moorage.core.errors import PluginError
from moorage.core.framework.jobs import JobKind, Lookup, PodJobKind
from moorage.core.model.meta import Meta, Owner
from moorage.core.model.objects import POD, Object
from moorage.core.model.pod import Cause, Pod
from moorage.core.model.reading import Reading
from moorage.core.model.restarts import queued_at
from moorage.core.model.scheduling_group import SchedulingGroup
from moorage.core.model.workload import DEFAULT_QUEUE, Member, Membership, Orphan
from moorage.core.policy import Policy
from moorage.core.reasons import WAITING_FOR_OWNER
from moorage.core.state.cluster import ClusterState
from moorage.core.state.jobs import InheritedMetadata, JobId, OwnerId, PodOwnership

# Controller references can form a circle.
_MOST_ANCESTORS = 8
# The API groups of Kubernetes' own controllers of pods.
_BUILT_IN_GROUPS = ("", "apps", "batch")


def may_have_job(pod: Pod, policy: Policy) -> bool:
    """Cheaply rule out the pods that `ownership_of` would find nothing for."""
    if not (policy.admitting_labels or policy.delegates or pod.scheduler in policy.record.scheduler_names):
        return False
    if pod.scheduler in policy.readers or pod.scheduling_group or not policy.job_labels.isdisjoint(pod.labels):
        return True
    return bool(pod.owners and (owner := pod.controller) and owner.kind_id in policy.job_kinds)


def ownership_of(pod: Pod, policy: Policy, lookup: Lookup, lost: Orphan | None = None) -> PodOwnership | None:
    """Find the pod's job and what it inherits. `lost` names the owner that it has lost, if it has.

    Its job is the first of these: the one that its dialect names, unless it needs admission; one that `encloses` it; a
    controller, or an object that a label names; a job of pods alone.
    """
    if not may_have_job(pod, policy):
        return None
    chain = ancestors(pod, policy, lookup)
    if _is_standalone(pod, chain, policy):
        reading = _reading_of(pod, chain, policy, lookup)
        return PodOwnership(None, InheritedMetadata.of(chain), frozenset(lookup.reads), reading=reading)
    # `top` is the reference at which the chain ends: to an owner that is missing, or of a kind that we do not read.
    job, top = _first_job(chain, pod, policy), (chain[-1] if chain else pod).controller
    orphan = job is None and is_part_of_a_job(top, policy)
    # Every operator labels its pods. Without such a label, the owner that the reference names may never have existed.
    has_operator = chain or not policy.job_labels.isdisjoint(pod.labels)
    obstacle = missing_owner(pod, chain, policy) if has_operator else None
    if outer := enclosing_job(pod, chain, policy, lookup):
        job, orphan = outer, False
        chain = chain if outer in chain else [*chain, outer]
        obstacle = obstacle or missing_owner(pod, [outer], policy)
    # A label may put the pod in a gang, such as a PodGroup, where its controller is no gang.
    elif job is None or not (_is_gang(job) or not policy.admitting_labels.isdisjoint(job.labels)):
        named = named_by_label(pod, chain, policy, lookup)
        if named and lost and named[0].kind == lost.kind and not policy.job_kinds[lost.kind].apart:
            # A new job of the old name does not count the old pods, unless it adopts them by a controller reference.
            named = []
        chain, job = [*named, *chain], _first_job(named, pod, policy) or job
        obstacle = obstacle or (missing_owner(pod, named, policy) if named else None)
    inherited, reading = InheritedMetadata.of(chain), _reading_of(pod, chain, policy, lookup)
    owners = tuple(OwnerId(each.kind, each.name) for each in chain if not each.terminating)
    created = queued_at(job) if job and not policy.job_kinds[job.kind].part else None
    group = _scheduling_group(pod, reading, policy, lookup) if pod.scheduling_group else None
    ownership = PodOwnership(None, inherited, frozenset(lookup.reads), False, reading, owners, obstacle, created, group)
    needs_admission = any(label in keys for label in policy.admitting_labels for keys in (pod.labels, inherited.labels))
    if reading and reading.job and not needs_admission:
        return ownership._replace(job=JobId(reading.job[0], pod.namespace, reading.job[1]))
    if job:
        kind = policy.job_kinds[job.kind]
        return ownership._replace(job=JobId(kind.name, pod.namespace, job.name, pod.labels.get(kind.part, "")))
    ownership = ownership._replace(job=None if orphan else _pod_job(pod, policy))
    # A group that is named on the pod has its queue and its minimum, whatever job the pod's labels name.
    if (reading and reading.group) or _has_no_uid(top):
        return ownership
    unseen = list(_named_but_unseen(pod, chain, policy))
    awaited = bool(top and top.kind_id in policy.job_kinds)
    return ownership._replace(orphan=awaited or bool(unseen), obstacle=obstacle or _label_obstacle(pod, top, unseen))


def missing_owner(child: Meta, chain: list[Object[Any]], policy: Policy) -> Cause | None:
    """Return the cause to wait for if an owner is being deleted or is not there."""
    if deleted := next((each for each in chain if each.terminating), None):
        title = f"{policy.job_kinds[deleted.kind].name} {deleted.key}"
        return Cause(WAITING_FOR_OWNER, f"its owner, {title}, is being deleted")
    owner = (chain[-1] if chain else child).controller
    kind = policy.job_kinds.get(owner.kind_id) if owner else None
    # An owner of another API version may exist where our watch cannot see it.
    if owner and kind and owner.api_version in kind.kind.api_versions and not _has_no_uid(owner):
        return waiting_for_owner(child.namespace, kind.name, owner.name)
    return None


def waiting_for_owner(namespace: str, kind: str, name: str) -> Cause:
    return Cause(WAITING_FOR_OWNER, f"its owner, {kind} {namespace}/{name}, is gone or has not been seen yet")


def _has_no_uid(owner: Owner | None) -> bool:
    """No API server accepts such a reference. In a simulation it only makes an evicted pod come back."""
    return owner is not None and not owner.uid


def _is_standalone(pod: Pod, chain: list[Object[Any]], policy: Policy) -> bool:
    """Say whether the pod has a label by which its owner's kind exempts it from the job."""
    exempt = (policy.job_kinds[each.kind].standalone for each in chain)
    return any(labels and not pod.labels.items().isdisjoint(labels.items()) for labels in exempt)


def _named_but_unseen(pod: Pod, chain: list[Object[Any]], policy: Policy) -> Iterator[JobKind]:
    """Yield each kind whose label on the pod names a job that is not among its ancestors."""
    for kind in policy.job_kinds.values():
        unseen = kind.label in pod.labels and all(policy.job_kinds[each.kind].label != kind.label for each in chain)
        if unseen and not kind.encloses and _job_name(kind, pod):
            yield kind


def _label_obstacle(pod: Pod, top: Owner | None, unseen: list[JobKind]) -> Cause | None:
    """Hold back a pod whose label names a missing job, unless an operator that we do not know may have set it."""
    kind = next((kind for kind in unseen if not kind.apart), None)
    if kind is None or (top and top.api_version.rpartition("/")[0] not in _BUILT_IN_GROUPS):
        return None
    label = f"{kind.label}={pod.labels[kind.label]}"
    message = f"the job that its label {label} names is gone or has not been seen yet; remove the label to run it alone"
    return Cause(WAITING_FOR_OWNER, message)


def _reading_of(pod: Pod, chain: list[Object[Any]], policy: Policy, lookup: Lookup) -> Reading | None:
    """Ask the dialect that has the pod's scheduler name, if there is one, what the pod's keys mean."""
    if pod.scheduler not in policy.readers:
        return None
    plugin, system = policy.readers[pod.scheduler]
    assert system.read is not None
    try:
        if not isinstance(reading := system.read(pod, chain, lookup), Reading):
            raise TypeError(f"read must return a Reading, not {reading!r}")
        if reading.job and not isinstance(policy.jobs_by_name.get(reading.job[0]), PodJobKind):
            raise TypeError(f"there is no PodJobKind {reading.job[0]}")
    except Exception as error:  # noqa: BLE001 - whatever a plugin raises fails closed
        return Reading(queue=DEFAULT_QUEUE, obstacle=PluginError(plugin, error).cause)
    return reading


def _scheduling_group(pod: Pod, reading: Reading | None, policy: Policy, lookup: Lookup) -> SchedulingGroup | None:
    """Read the group that the pod's spec names, unless its dialect or its labels put it in another."""
    if policy.group_reader is None or pod.scheduler not in policy.record.scheduler_names:
        return None
    if (reading and (reading.group or reading.job)) or policy.grouped(pod):
        return None
    plugin, reader = policy.group_reader
    try:
        if not isinstance(group := reader.read(pod, lookup), SchedulingGroup):
            raise TypeError(f"read must return a SchedulingGroup, not {group!r}")
    except Exception as error:  # noqa: BLE001 - whatever a plugin raises fails closed
        alone = Membership(kind="pod", name=pod.name, obstacle=PluginError(plugin, error).cause)
        return SchedulingGroup(membership=alone)
    return group


def ancestors(child: Meta, policy: Policy, lookup: Lookup) -> list[Object[Any]]:
    """List the jobs that it descends from, the nearest first."""
    chain: list[Object[Any]] = []
    while (owner := child.controller) and owner.kind_id in policy.job_kinds and len(chain) < _MOST_ANCESTORS:
        found = lookup.get(policy.job_kinds[owner.kind_id].kind, owner.name, child.namespace)
        if found is None or (owner.uid and owner.uid != found.uid):
            break
        chain.append(child := found)
    return chain


def is_part_of_a_job(owner: Owner | None, policy: Policy) -> bool:
    """Say whether an object with this controller belongs to that one's job, even if that has not been seen."""
    kind = policy.job_kinds.get(owner.kind_id) if owner else None
    return kind is not None and not (kind.apart or kind.encloses)


def is_job_itself(found: Object[Any], policy: Policy) -> bool:
    """Say whether an object of a job kind is a job in its own right, unless something `encloses` it."""
    kind = policy.job_kinds[found.kind]
    if kind.encloses and (found.job.apart if found.job else not found.problem):
        # Logs that were written before its kind was read as a job have it without one.
        return False
    if kind.placeholder:
        return not any(owner.kind_id == POD.id or owner.kind_id in policy.job_kinds for owner in found.owners)
    return not (kind.apart or (found.job and found.job.apart) or is_part_of_a_job(found.controller, policy))


def enclosing_job(child: Meta, chain: list[Object[Any]], policy: Policy, lookup: Lookup) -> Object[Any] | None:
    """Return the job that `encloses` a pod or another job: one of its owners, or one that its pods' label names."""
    for kind in policy.enclosing_kinds:
        found = next((each for each in chain if each.kind == kind.kind.id), None) or _named_by(child, kind, lookup)
        if found and is_job_itself(found, policy):
            return found
    return None


def _named_by(child: Meta, kind: JobKind, lookup: Lookup) -> Object[Any] | None:
    """Return the object of this kind that a pod names. A job's templates count only if the two have one controller."""
    if isinstance(child, Pod):
        name = _job_name(kind, child) if kind.label in child.labels else ""
        return lookup.get(kind.kind, name, child.namespace) if name else None
    roles = child.job.roles if isinstance(child, Object) and child.job and child.controller else ()
    named = (_named_by(role.template, kind, lookup) for role in roles)
    return next((each for each in named if each and each.controller == child.controller), None)


def affects_ownership(old: Object[Any] | None, new: Object[Any] | None, policy: Policy) -> bool:
    """Say whether this change to an object may change the `PodOwnership` of the pods that looked it up."""
    if (changed := new or old) and changed.kind not in policy.job_kinds:
        return True

    def facts(each: Object[Any] | None) -> object:
        sort = each and (_is_gang(each), is_job_itself(each, policy))
        return each and (each.uid, each.terminating, each.owners, each.labels, each.annotations, sort)

    return facts(old) != facts(new)


def _first_job(chain: list[Object[Any]], pod: Pod, policy: Policy) -> Object[Any] | None:
    """Return the nearest owner that is a job in its own right, and no part of another."""
    for each in chain:
        if is_job_itself(each, policy):
            part = policy.job_kinds[each.kind].part
            return each if not part or pod.labels.get(part) else None
    return None


def _is_gang(job: Object[Any]) -> bool:
    return job.job is None or job.job.is_gang


def named_by_label(pod: Pod, chain: list[Object[Any]], policy: Policy, lookup: Lookup) -> list[Object[Any]]:
    """Return the chain that starts at a job that the pod names by a label, and does not descend from."""
    owner = pod.controller
    # Several kinds may share a label, and a controller reference then says which is meant.
    taken = policy.job_kinds[owner.kind_id].label if owner and owner.kind_id in policy.job_kinds else None
    for kind in (kind for kind in policy.job_kinds.values() if kind.label in pod.labels and not kind.encloses):
        is_new = kind.label != taken and all(each.kind != kind.kind.id for each in chain)
        if is_new and (found := lookup.get(kind.kind, _job_name(kind, pod), pod.namespace)):
            return [found, *ancestors(found, policy, lookup)]
    return []


def _pod_job(pod: Pod, policy: Policy) -> JobId | None:
    """Name the job of pods alone that a `PodJobKind` puts the pod in, if any does."""
    for _, kind in policy.jobs:
        if isinstance(kind, PodJobKind) and kind.label in pod.labels and (name := _job_name(kind, pod)):
            return JobId(kind.name, pod.namespace, name)
    return None


def _job_name(kind: JobKind | PodJobKind, pod: Pod) -> str:
    """Return the name of the job that the pod's label of this kind stands for, or an empty string."""
    if kind.name_of is None:
        return pod.labels[kind.label]
    try:
        return str(kind.name_of(pod))
    except Exception:  # noqa: BLE001 - a pod that its kind cannot name is not of that kind
        return ""


def record_orphan(state: ClusterState, pod: str, lost: OwnerId) -> ClusterState:
    """Record the pod's present terms, as it is about to lose this owner."""
    member = state.members.get(pod)
    if member is None or member.membership is None or member.pod.finished or pod in state.orphans:
        return state
    orphan = Orphan(
        kind=lost.kind,
        name=lost.name,
        queue=member.membership.queue,
        time_limit=_remaining_time_limit(member, state),
        priority=member.pod.priority,
        preemptible=member.membership.preemptible,
        accounts=member.membership.accounts,
        charges=member.charges,
    )
    return replace(state, orphans=state.orphans.insert(pod, orphan))


def _remaining_time_limit(member: Member, state: ClusterState) -> float | None:
    """Return the pod's own limit or, if that ends sooner, what its job's admission leaves it from the pod's start."""
    own = member.membership.time_limit if member.membership else None
    job_state = state.jobs.get(member.job)
    if not (job_state and job_state.admission_status and (limit := job_state.resolved.terms.time_limit)):
        return own
    ends = job_state.admission_status.since + limit - job_state.admission_status.spent
    return min(max(ends - state.starts.get(member.pod.key, state.time), 1.0), own or math.inf)


def update_orphan(state: ClusterState, pod: str, old: PodOwnership | None, new: PodOwnership | None) -> ClusterState:
    """Record the pod's terms if it has lost an owner, and drop them if an owner of that name has adopted it."""
    owners = new.owners if new else ()
    if orphan := state.orphans.get(pod):
        adopted = OwnerId(orphan.kind, orphan.name) in owners
        return replace(state, orphans=state.orphans.remove(pod)) if adopted else state
    lost = next((owner for owner in old.owners if owner not in owners), None) if old else None
    return record_orphan(state, pod, lost) if lost and pod in state.pods else state


def with_orphan_terms(member: Member, state: ClusterState, policy: Policy) -> Member:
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
    obstacle = (
        waiting_for_owner(pod.namespace, kind.name, orphan.name) if kind and not (kind.apart or kind.wraps) else None
    )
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
