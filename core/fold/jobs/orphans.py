"""Keeps a pod from gaining any right because its owner is gone, being deleted, or not seen yet.

A pod has its queue, its gang and its time limit from its owners. The garbage collector deletes it some time after them,
or never if they were deleted with `--cascade=orphan`. Until then a running pod keeps the terms that it had, and a
pending one waits.
"""

import math

from msgspec.structs import replace

from moorage.core.fold.jobs.claims import OwnerId, PodOwnership, waiting_for_owner
from moorage.core.model.orphan import Orphan
from moorage.core.model.workload import Member, Membership
from moorage.core.policy import Policy
from moorage.core.state.cluster import ClusterState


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
