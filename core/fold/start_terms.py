"""Records each pod's `StartTerms` as it is bound, and holds its member to them from then on."""

from msgspec.structs import replace

from moorage.core.events import Bind
from moorage.core.model.gpus import cost_of
from moorage.core.model.resources import add, total
from moorage.core.model.start_terms import MAX_GRACE_SECONDS, GangTerms, StartTerms
from moorage.core.model.workload import WHOLE, Member, MemberPhase, Membership
from moorage.core.policy import Policy
from moorage.core.state.cluster import ClusterState

_MOST_USERS = 20_000


def terms_of(
    member: Member, policy: Policy, time_limit: float | None = None, max_grace: int = MAX_GRACE_SECONDS
) -> StartTerms:
    """Return the terms that a pod of ours asks for. `time_limit` and `max_grace` are its queue's."""
    pod, membership = member.pod, member.membership
    assert membership is not None
    is_native = not (membership.admission or pod.scheduler in policy.readers)
    return StartTerms(
        queue=membership.queue if is_native else "",
        user=membership.user,
        time_limit=membership.time_limit or time_limit,
        preemptible=membership.preemptible,
        max_grace=max_grace,
        replica=any(owner.controller and owner.kind_id == "ReplicaSet.apps" for owner in pod.owners),
    )


def record_start_terms(state: ClusterState, bind: Bind, policy: Policy) -> ClusterState:
    """Record the terms of the real pods of a bind, and that their user has had a turn."""
    if state.policy.plugins and not state.policy.planner_version:
        # That release let a running pod's time limit be raised, so a limit from its log must not bind now.
        return state
    start_terms, turns, gang = state.start_terms, state.user_turns, _gang_terms(state, bind)
    for binding in bind.bindings:
        member = state.members.get(binding.pod)
        if (
            member
            and member.membership
            and member.pod.uid == binding.uid
            and not (member.pod.expected or member.pod.node)
        ):
            terms = terms_of(member, policy, bind.time_limit, bind.max_grace)
            start_terms = start_terms.insert(binding.pod, replace(terms, gang=gang) if gang else terms)
            if terms.user:
                turns = (turns if len(turns) < _MOST_USERS else ClusterState().user_turns).insert(terms.user, state.seq)
    return replace(state, start_terms=start_terms, user_turns=turns)


def _gang_terms(state: ClusterState, bind: Bind) -> GangTerms | None:
    """Return the terms for pods that make up a gang's minimum: those of its running members, grown if need be."""
    bound = [member for each in bind.bindings if (member := state.members.get(each.pod)) and member.membership]
    minimum = max((member.membership.minimum for member in bound if member.membership), default=1)
    workload_pods = state.workloads.get(bind.workload)
    if minimum <= 1 or workload_pods is None or workload_pods.count(MemberPhase.STARTED)[WHOLE] >= minimum:
        return None
    keys = (key for _, group in workload_pods.having(MemberPhase.STARTED) for key in group)
    former = (terms.gang for key in keys if (terms := state.start_terms.get(key)) and terms.gang)
    # A large gang may fill one pod at a time, so its members are visited only if it has grown.
    first, added = next(former, None), total(cost_of(each.pod) for each in bound)
    if first and first.covers(add(workload_pods.allocated, added)):
        return first
    size = add(total(cost_of(each.pod) for each in workload_pods.running()), added)
    return GangTerms(first.began if first else state.time, {name: float(amount) for name, amount in size.items()})


def with_start_terms(member: Member, state: ClusterState) -> Member:
    """Return the member as its terms have it, if it has any.

    Another scheduler's pod gets terms if it names a queue. It then counts there, and is never evicted.
    """
    pod, asked = member.pod, member.membership
    if not pod.node or (terms := state.start_terms.get(pod.key)) is None or not (asked or terms.queue):
        return member
    membership = asked or Membership(kind="pod", name=pod.name)
    time_limit = min(filter(None, (terms.time_limit, membership.time_limit)), default=None)
    queue, preemptible = membership.queue, membership.preemptible
    if terms.queue and not membership.admission:
        queue, preemptible = terms.queue, terms.preemptible
    agreed = queue, terms.user, time_limit, preemptible
    if asked and agreed == (asked.queue, asked.user, asked.time_limit, asked.preemptible):
        return member
    membership = replace(membership, queue=queue, user=terms.user, time_limit=time_limit, preemptible=preemptible)
    return replace(member, membership=membership)
